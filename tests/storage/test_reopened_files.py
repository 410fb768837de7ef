"""A file that is opened for each item stays open in HDF5, for the reads that are left to h5py."""

import itertools
import os
import shutil
import subprocess
import sys
from functools import partial
from operator import attrgetter, itemgetter
from pathlib import Path

import h5py
import numpy as np
import pytest
from h5py import File
from harness import CLEAN

from tango_safeloader._hdf5.io import open_files
from tests.storage import test_unchanged_h5py as unchanged
from tests.storage.random_files import outcome
from tests.storage.test_unchanged_h5py import (
    ROWS,
    note_files_left_open,  # noqa: F401
    open_in_hdf5,
    replace,
    rewrite,
    settle,
    write,
)

# These tests count what HDF5 has open, and a fork would have what other tests have left open.
in_worker = partial(unchanged.in_worker, start_method=CLEAN)
loader_of = partial(unchanged.loader_of, start_method=CLEAN)


@pytest.fixture
def path(tmp_path):
    return str(write(tmp_path / "data.h5"))


def label(path, row=3, **options):
    with File(path, **options) as file:
        return file["labels"].asstr()[row]


def converted_row(path, row):
    with File(path) as file:
        file["x"].read_direct(out := np.zeros(100), np.s_[row])
        return out[1] + file["packed"].astype("f8")[row, 1]


def open_files_in_hdf5():
    return [each.id for each in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)]


def read_and_watch(read, path):
    return [(read(path, row), open_files_in_hdf5()) for row in range(6)]


@pytest.mark.parametrize("read", [label, converted_row])
def test_hdf5_opens_the_file_once_however_often_the_dataset_does(path, read):
    values, openings = zip(*in_worker(read_and_watch, read, path), strict=True)
    assert list(values) == [read(path, row) for row in range(6)]
    assert len(openings[0]) == 1 and list(openings) == [openings[0]] * 6


def label_around(change, path):
    before = [label(path) for _ in range(3)]
    change(path)
    at_once = label(path)
    settle()
    return before, [at_once, *(label(path) for _ in range(3))]


def relabel(path):
    with File(path, "r+") as file:
        file["labels"][3] = "label 103"


def relabel_with_stdio(path):
    with File(path, "r+", "stdio") as file:
        file["labels"][3] = "label 103"


@pytest.mark.parametrize("change", [rewrite, replace, relabel, relabel_with_stdio])
@pytest.mark.slow
def test_a_change_between_openings_is_seen(path, change):
    assert in_worker(label_around, change, path) == (["label 3"] * 3, ["label 103"] * 4)


def test_another_process_can_write_to_it_meanwhile(path):
    loader = loader_of(*[partial(label, path)] * 3, open_in_hdf5, persistent_workers=True)
    assert list(loader) == [*["label 3"] * 3, 1]
    relabel(path)
    assert list(loader)[:3] == ["label 103"] * 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and tries a lock")
@pytest.mark.parametrize("later", ["TRUE", "FALSE"])
def test_it_holds_no_lock_where_hdf5_is_made_to_lock_every_file(path, later):
    if later == "FALSE" and h5py.version.hdf5_version_tuple < (2,):
        pytest.skip("this HDF5 does not tell whether it has locked a file")
    program = Path(__file__).with_name("programs") / "locking_forced.py"
    env = {**os.environ, "HDF5_USE_FILE_LOCKING": "TRUE"}
    subprocess.run([sys.executable, program, path, later], env=env, check=True)


def close_everything(path):
    for identifier in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        File(identifier).close()


def test_the_dataset_may_close_all_that_hdf5_has_open(path):
    assert in_worker(label_around, close_everything, path) == (["label 3"] * 3, ["label 3"] * 4)


def open_at_a_fork(path):
    before = [label(path) for _ in range(3)], open_in_hdf5()
    if not (child := os.fork()):
        os._exit(0 if label(path) == "label 3" else 1)
    return before, open_in_hdf5(), os.waitpid(child, 0)[1], label(path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_forked_child_does_not_share_it(path):
    assert in_worker(open_at_a_fork, path) == ((["label 3"] * 3, 1), 1, 0, "label 3")


def read_after_relinking(link, target):
    with File(link) as file:
        os.remove(link)
        os.symlink(target, link)
        held = file["labels"][3], float(file[file["x"].ref][0, 0]), float(file["x"][0, 0])
    return held, label(link)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_open_file_stays_itself_when_its_link_is_turned_to_another(path, tmp_path):
    other, link = write(tmp_path / "b.h5", first=100), tmp_path / "latest.h5"
    for _ in range(2):  # The second time, HDF5 first opens the file after the change.
        link.unlink(missing_ok=True)
        link.symlink_to(path)
        assert in_worker(read_after_relinking, link, other) == ((b"label 3", 0, 0), "label 103")


def with_each_driver(path):
    return [label(path, driver=driver) for driver in (None, None, "stdio", None, "core", None)]


def test_the_dataset_can_still_open_it_with_any_driver(path):
    assert in_worker(with_each_driver, path) == ["label 3"] * 6


def use_after_close(path):
    uses = [len, list, np.asarray, attrgetter("shape"), attrgetter("dtype"), itemgetter(())]
    uses += [itemgetter(slice(0, 0)), lambda dataset: dataset.read_direct(np.zeros(ROWS.shape))]
    reads = [itemgetter(()), lambda dataset: dataset.astype("f8")[()], lambda dataset: None]
    seen = []
    for name, read, use in itertools.product(("x", "labels", "table", "g/z"), reads, uses):
        with File(path) as file:
            file["packed"][0]
            outcome(read, dataset := file[name])
        seen.append(outcome(use, dataset))
    return seen


def test_its_datasets_are_closed_for_the_user(path):
    assert in_worker(use_after_close, path) == use_after_close(path)


def visit_all(paths):
    open_files._MAX_CLOSED_FILES = 4
    return {label(path) for _ in range(3) for path in paths}, open_in_hdf5()


def test_few_files_stay_open(path):
    paths = [shutil.copy(path, f"{path}{number}") for number in range(10)]
    settle()
    assert in_worker(visit_all, paths) == ({"label 3"}, 4)


def hold_after_a_look(paths):
    open_files._MAX_CLOSED_FILES = 4
    looks = {label(path) for path in paths}
    files, openings = list(map(File, paths)), []
    for _ in range(100):
        assert {file["labels"].asstr()[3] for file in files} == looks
        openings.append(open_files_in_hdf5())
    return openings[-2:]


@pytest.mark.slow
def test_files_that_are_then_held_are_not_opened_again_and_again(path):
    paths = [shutil.copy(path, f"{path}{number}") for number in range(6)]
    settle()
    last_but_one, last = in_worker(hold_after_a_look, paths)
    assert last == last_but_one and len(last) == 6


def chunk_cache_in_use(path):
    for _ in range(3):
        with File(path, rdcc_nbytes=123_456) as file:
            file["labels"][3]
            kept = file._stored[0].dataset("/packed")
            size = kept.id.get_access_plist().get_chunk_cache()[1]
    return size, kept.id.valid


def test_a_chunk_cache_that_was_asked_for_is_used_and_then_freed(path):
    assert in_worker(chunk_cache_in_use, path) == (123_456, False)
