"""A cached result that holds a split, in a project that was copied or moved."""

import copy
import gc
import os
import pickle
import shutil

import h5py
import pytest
from tango import Step
from tango.common.det_hash import det_hash
from tango.workspaces import LocalWorkspace

from tango_safeloader import HDF5Dataset
from tango_safeloader._steps.hdf5.hdf5_step import HDF5Step
from tango_safeloader._util.errors import HandleError

pytestmark = pytest.mark.filterwarnings("error::tango_safeloader._util.errors.SafeLoaderWarning")


def write(path, values):
    with h5py.File(path, "w") as file:
        file["run/x"] = values
    return str(path)


class Keep(Step):
    def run(self, value):
        return value


class Copies(Step):
    def run(self, value):
        return [copy.copy(value["train"]), copy.deepcopy(value["test"])]


class EachSplit(Step):
    def run(self, value):
        yield from value.values()


class Make(Step):
    def run(self):
        return write(self.work_dir.absolute() / "made.h5", [1, 2, 3, 4])


class Find(Step):
    CACHEABLE = False

    def run(self):
        return os.path.abspath("a.h5")


def numbers(splits):
    return sorted(int(split[index]["x"]) for split in splits for index in range(len(split)))


@pytest.fixture
def old(tmp_path, monkeypatch):
    (folder := tmp_path / "old").mkdir()
    monkeypatch.chdir(folder)
    write("a.h5", [1, 2])
    write("b.h5", [3, 4])
    return folder


def relocate(old, how, monkeypatch):
    """After a copy, the old files hold other values, so reading them cannot go unnoticed."""
    gc.collect()  # Results that Tango's objects still hold keep their files open.
    new = old.with_name("new")
    monkeypatch.chdir(old.parent)
    if how == "moved":
        old.rename(new)
    else:
        shutil.copytree(old, new, symlinks=True, copy_function=how)
        for path in old.rglob("*.h5"):
            with h5py.File(path, "r+") as file:
                file["run/x"][:] = 0
    monkeypatch.chdir(new)
    return new


FIELDS = {"x": "run/x"}
HALVES = {"train": 0.5, "test": 0.5}
DATA = {
    "glob": lambda: HDF5Step(path="*.h5", fields=FIELDS, splits=HALVES, split_by="row"),
    "absolute": lambda: HDF5Step(path=os.path.abspath("*.h5"), fields=FIELDS),
    "files": lambda: HDF5Step(fields=FIELDS, splits={"train": "b.h5", "test": "a.h5"}),
    "groups": lambda: HDF5Step(path="*.h5", fields="x", groups="*", splits=HALVES, split_by="file"),
    "made by a step": lambda: HDF5Step(path=Make(), fields=FIELDS, splits=HALVES),
}


@pytest.mark.parametrize("how", ["moved", shutil.copy])
@pytest.mark.parametrize("data", DATA)
@pytest.mark.slow
def test_it_reads_the_files_that_the_config_names(old, monkeypatch, data, how):
    def results():
        workspace = LocalWorkspace("workspace")
        twice = Keep(value=Keep(value=DATA[data]())).result(workspace)
        each = EachSplit(value=DATA[data]()).result(workspace)
        fresh = DATA[data]().result(workspace)
        return [numbers(twice.values()), numbers(each), numbers(fresh.values())]

    assert results() == [[1, 2, 3, 4]] * 3
    steps = sorted(os.listdir("workspace/cache"))
    relocate(old, how, monkeypatch)
    assert results() == [[1, 2, 3, 4]] * 3
    assert sorted(os.listdir("workspace/cache")) == steps


def test_the_files_may_be_renamed_and_the_run_start_elsewhere(old, monkeypatch):
    Keep(value=HDF5Step(path="a.h5", fields=FIELDS)).result(LocalWorkspace("workspace"))
    os.replace("a.h5", old.parent / "renamed.h5")
    write("a.h5", [8, 9])
    monkeypatch.chdir(old.parent)
    step, workspace = (
        Keep(value=HDF5Step(path="renamed.h5", fields=FIELDS)),
        LocalWorkspace("old/workspace"),
    )
    assert step in workspace.step_cache and numbers(step.result(workspace).values()) == [1, 2]


def test_a_path_from_an_uncached_step_is_asked_for_again_and_checked(old, monkeypatch):
    def result():
        step = Keep(value=HDF5Step(path=Find(), fields=FIELDS))
        return numbers(step.result(LocalWorkspace("workspace")).values())

    def rewrite(values):
        gc.collect()
        write("a.h5", values)

    assert result() == [1, 2]
    relocate(old, shutil.copy2, monkeypatch)
    assert result() == [1, 2]
    rewrite([5, 6])
    with pytest.raises(HandleError, match=r"new.a\.h5 was modified"):
        result()
    rewrite(range(500))
    with pytest.raises(HandleError, match=r"new.a\.h5 has .* bytes"):
        result()


def test_without_the_config_only_files_in_the_workspace_are_followed(old, monkeypatch):
    steps = [Keep(value=DATA[data]()) for data in ("made by a step", "absolute")]
    for step in steps:
        step.ensure_result(LocalWorkspace("workspace"))
    relocate(old, shutil.copy, monkeypatch)
    workspace = LocalWorkspace("workspace")
    made, outside = (workspace.step_cache[workspace.step_info(step.unique_id)] for step in steps)
    assert numbers(made.values()) == [1, 2, 3, 4]
    with pytest.raises(HandleError, match=r"old.*was modified"):
        numbers(outside.values())


def test_outside_the_cache_a_split_pickles_and_hashes_as_any_dataset(old):
    split = HDF5Step(path="a.h5", fields=FIELDS).result(LocalWorkspace("workspace"))["train"]
    alike = HDF5Dataset("a.h5", FIELDS)
    assert pickle.dumps(split) == pickle.dumps(alike) and det_hash(split) == det_hash(alike)


def test_a_copy_of_a_split_moves_as_the_split_does(old, monkeypatch):
    def result():
        return numbers(Copies(value=DATA["glob"]()).result(LocalWorkspace("workspace")))

    assert result() == [1, 2, 3, 4]
    relocate(old, shutil.copy, monkeypatch)
    assert result() == [1, 2, 3, 4]
