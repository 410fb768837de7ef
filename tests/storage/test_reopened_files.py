"""A file that is opened for each item stays open in HDF5, for the reads that are left to h5py."""

import shutil
from functools import partial

import h5py
import numpy as np
import pytest
from h5py import File

from tango_safeloader.storage import open_files
from tests.storage.random_files import outcome
from tests.storage.test_unchanged_h5py import (
    ROWS,
    in_worker,
    loader_of,
    open_in_hdf5,
    replace,
    rewrite,
    settle,
    write,
)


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
def test_hdf5_opens_the_file_twice_however_often_the_dataset_does(path, read):
    values, openings = zip(*in_worker(read_and_watch, read, path), strict=True)
    assert list(values) == [read(path, row) for row in range(6)]
    assert openings[0] == [] and len(openings[1]) == 1
    assert list(openings[1:]) == [openings[1]] * 5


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
def test_a_change_between_openings_is_seen(path, change):
    assert in_worker(label_around, change, path) == (["label 3"] * 3, ["label 103"] * 4)


def test_another_process_can_write_to_it_meanwhile(path):
    loader = loader_of(*[partial(label, path)] * 3, open_in_hdf5, persistent_workers=True)
    assert list(loader) == [*["label 3"] * 3, 1]
    relabel(path)
    assert list(loader)[:3] == ["label 103"] * 3


def test_it_is_closed_where_hdf5_is_made_to_lock_every_file(path, monkeypatch):
    monkeypatch.setenv("HDF5_USE_FILE_LOCKING", "TRUE")
    assert list(loader_of(*[partial(label, path)] * 3, open_in_hdf5)) == [*["label 3"] * 3, 0]


def with_each_driver(path):
    return [label(path, driver=driver) for driver in (None, None, "stdio", None, "core", None)]


def test_the_dataset_can_still_open_it_with_any_driver(path):
    assert in_worker(with_each_driver, path) == ["label 3"] * 6


def use_after_close(path):
    for _ in range(3):
        with File(path) as file:
            datasets = [file[name] for name in ("labels", "table", "g/z", "packed")]
            for dataset in datasets:
                dataset[()]
            x = file["x"]
    return [
        *(outcome(dataset.__getitem__, ()) for dataset in datasets),
        outcome(x.read_direct, np.zeros(ROWS.shape)),
        outcome(np.asarray, x, "f8"),
    ]


def test_its_datasets_are_closed_for_the_user(path):
    wanted = use_after_close(path)
    assert in_worker(use_after_close, path) == wanted and {kind for kind, _ in wanted} == {"raises"}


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
    return size, open_in_hdf5()


def test_a_chunk_cache_that_was_asked_for_is_used_and_then_freed(path):
    assert in_worker(chunk_cache_in_use, path) == (123_456, 0)
