"""A file that changes under a cached result, or under a dataset that was chosen from it."""

import gc
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys

import h5py
import numpy as np
import pytest
from harness import ref
from tango import Step
from tango.common import DatasetDict
from tango.step import StepIndexer
from tango.workspaces import LocalWorkspace

from tango_safeloader import HDF5Dataset, SafeDataLoader, SafeLoaderStep, lazy
from tango_safeloader._hdf5.io import identity
from tango_safeloader._steps.hdf5.hdf5_step import HDF5Step
from tango_safeloader._util.errors import HandleError, InputError

pytestmark = pytest.mark.filterwarnings("error::tango_safeloader._util.errors.SafeLoaderWarning")


def write(values, path="a.h5"):
    gc.collect()  # HDF5 does not write a file that this process still has open.
    with h5py.File(path, "w") as file:
        file["x"] = values


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write([1, 2])


class Rows:
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return 2

    def __getitem__(self, index):
        source = self.source[0] if type(self.source) in (list, np.ndarray) else self.source
        return {"x": (h5py.File(source) if isinstance(source, str) else source)["x"][index]}


DATASETS = {
    "open": lambda: Rows(h5py.File("a.h5")),
    "lazy": lambda: Rows(lazy(h5py.File, "a.h5")),
    "named": lambda: Rows("a.h5"),
    "listed": lambda: Rows(["a.h5"] * 1000),
    "in an array": lambda: Rows(np.array(["a.h5"] * 1000)),
    "HDF5Dataset": lambda: HDF5Dataset("a.h5", "x"),
}


class Open(Step):
    CACHEABLE = False

    def run(self, how, rewrites=False):
        if rewrites:
            write([1, 2])
        return DATASETS[how]()


class Total(SafeLoaderStep):
    def run(self, dataset=None, how=None):
        loader = self.dataloader(DATASETS[how]() if how else dataset)
        return sum(batch["x"].item() for batch in loader)


class Handle(Step):
    def run(self):
        return h5py.File("a.h5")["x"]


def result(step):
    return step.result(LocalWorkspace("workspace"))


@pytest.mark.parametrize("made_by", ["itself", "another step"])
@pytest.mark.parametrize("how", DATASETS)
@pytest.mark.slow
def test_a_result_whose_id_does_not_follow_its_file(how, made_by):
    def total():
        return result(Total(how=how) if made_by == "itself" else Total(dataset=Open(how=how)))

    assert total() == 3
    os.utime("a.h5", (1, 1))
    assert total() == 3
    write([5, 6])
    with pytest.raises(InputError, match=r"made from a\.h5, and that file has changed") as caught:
        total()
    os.remove(str(caught.value).rsplit("delete ", 1)[1][:-1])
    assert total() == 3


@pytest.mark.slow
def test_a_copied_project_is_checked_by_its_own_file_and_a_missing_one_is_no_change(monkeypatch):
    assert result(Total(how="open")) == 3
    shutil.copytree(".", "../copy", copy_function=shutil.copy)
    write([5, 6])
    monkeypatch.chdir("../copy")
    assert result(Total(how="open")) == 3
    os.remove("a.h5"), os.remove("../project/a.h5")
    assert result(Total(how="open")) == 3


def test_from_another_folder_and_with_a_time_in_the_future(monkeypatch):
    os.utime("a.h5", (2**32, 2**32))
    assert result(Total(how="open")) == 3
    write([5, 6])
    monkeypatch.chdir("..")
    with pytest.raises(InputError, match="that file has changed"):
        Total(how="open").result(LocalWorkspace("project/workspace"))


class Eager(Step):
    CACHEABLE = True

    def run(self, path):
        with h5py.File(path) as file:
            return DatasetDict({"train": [{"x": value} for value in file["x"][:]]})


class Held(Step):
    def run(self, path):
        return DatasetDict({"train": Rows(h5py.File(path))})


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.slow
def test_a_step_that_reads_its_file_and_closes_it(is_cached):
    def total():
        return result(
            Total(dataset=StepIndexer(Eager(path="a.h5", cache_results=is_cached), "train"))
        )

    assert total() == 3
    write([5, 6])
    with pytest.raises(InputError, match="that file has changed"):
        result(Eager(path="a.h5")) if is_cached else total()


def test_a_cached_dataset_does_not_read_the_original_for_a_copy_that_has_changed(monkeypatch):
    result(Held(path="a.h5"))
    shutil.copytree(".", "../copy")
    monkeypatch.chdir("../copy")
    write([5, 6])
    with pytest.raises(InputError, match="that file has changed"):
        result(Total(dataset=StepIndexer(Held(path="a.h5"), "train")))


class Database(Step):
    def run(self):
        return lazy(sqlite3.connect, "a.db")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/locks")
@pytest.mark.parametrize("is_locked", [False, True])
def test_a_database_is_hashed_unless_that_would_drop_its_locks(is_locked):
    writer = sqlite3.connect("a.db", isolation_level=None)
    writer.execute("CREATE TABLE rows AS SELECT 7")
    if is_locked:
        writer.execute("BEGIN EXCLUSIVE")
    result(Database())
    if is_locked:
        other = "import sqlite3; sqlite3.connect('a.db', timeout=0).execute('BEGIN EXCLUSIVE')"
        done = subprocess.run([sys.executable, "-c", other], capture_output=True, timeout=60)
        assert b"database is locked" in done.stderr
    else:
        os.utime("a.db", (1, 1))
        assert result(Database()).execute("SELECT * FROM rows").fetchall() == [(7,)]
    writer.close()


def test_a_file_that_the_run_itself_writes_may_change():
    assert result(Total(dataset=Open(how="open", rewrites=True))) == 3
    write([5, 6])
    assert result(Total(dataset=Open(how="open", rewrites=True))) == 3


@pytest.mark.parametrize("flags", [(), ("-j", "2")])
def test_under_tango_run(project, flags):
    write([1, 2], project.folder / "a.h5")
    project.add("own_dataset.py")
    config = project.config(
        data={"type": "own", "path": "a.h5"}, total={"type": "sum", "dataset": ref("data")}
    )
    command = (config, "-i", "own_dataset", "-w", "workspace")
    project.tango(*command)
    write([5, 6], project.folder / "a.h5")
    assert "that file has changed" in " ".join(project.tango(*command, *flags, fails=True).split())


@pytest.mark.parametrize("keeps_time", [False, True])
@pytest.mark.slow
def test_a_cached_handle_knows_its_content(keeps_time):
    result(Handle())
    before = os.stat("a.h5")
    os.utime("a.h5", (1, 1))
    assert result(Handle())[1] == 2
    write([5, 6])
    if keeps_time:
        os.utime("a.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(HandleError, match=r"a\.h5 was modified"):
        result(Handle())[1]


def test_a_cached_handle_stays_strict_once_it_is_open_and_hashes_as_the_first_did():
    before = pickle.dumps(result(Handle()))
    cached = result(Handle())
    assert cached[1] == 2 and pickle.dumps(cached) == before
    write([5, 6], "b.h5")
    shutil.copyfile("b.h5", "a.h5")
    with pytest.raises(HandleError, match=r"a\.h5 was modified"):
        cached[1]


@pytest.mark.skipif(not shutil.which("touch"), reason="runs the cure")
def test_a_file_too_large_to_hash_goes_by_its_time_and_the_cure_works(monkeypatch):
    monkeypatch.setattr(identity, "_HASHED_UNASKED", 10)
    result(Handle())
    os.utime("a.h5", (1, 1))
    with pytest.raises(HandleError, match="only copied or touched") as caught:
        result(Handle())[1]
    subprocess.run(str(caught.value).split("touched: ")[1], shell=True, check=True)
    assert result(Handle())[1] == 2


CHOSEN = {
    "where": lambda: HDF5Dataset("a.h5", "x", where={"name": "x", "min": 1}),
    "classes": lambda: HDF5Dataset("a.h5", {"x": {"name": "x", "classes": True}}),
    "split": lambda: HDF5Dataset("a.h5", "x").split({"train": 1.0})["train"],
    "step": lambda: result(HDF5Step(path="a.h5", fields=["x"]))["train"],
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("how", CHOSEN)
@pytest.mark.slow
def test_rows_that_were_chosen_from_other_content_are_refused(how, workers):
    loader = SafeDataLoader(CHOSEN[how](), num_workers=workers)
    if how == "step":  # It knows the digest.
        os.utime("a.h5", (1, 1))
    assert len(list(loader)) == 2
    write([0, 6], "b.h5")
    shutil.copyfile("b.h5", "a.h5")
    with pytest.raises(HandleError, match=r"a\.h5 was modified"):
        list(loader)
