"""Every kind of handle, through real workers and through Tango's cache."""

import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import dill
import handle_cases
import numpy as np
import pytest
from handle_cases import CASES, ROWS, Cases

from tango_safeloader import SafeDataLoader, check, portable
from tango_safeloader._handles import kind_table
from tango_safeloader._handles.kinds.maps import recipe_for_memory
from tango_safeloader._handles.proxy import reduction

STORES = [name for name, case in CASES.items() if case.store]


def contents(folder):
    """Hashed by another process: closing a file here would drop this one's SQLite locks."""
    program = Path(__file__).parent / "programs" / "digests.py"
    return json.loads(subprocess.check_output([sys.executable, program], cwd=folder))


@pytest.fixture(autouse=True)
def close_handles():
    with handle_cases.cleanup:
        yield


@pytest.fixture(scope="module", params=["forkserver", "spawn"])
def trip(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with handle_cases.cleanup:
        handles = {name: handle_cases.make(name, folder / name) for name in CASES}
        check([handles[name] for name, case in CASES.items() if case.writer]).raise_if_failed()
        dataset, before = Cases(handles), contents(folder)
        loader = SafeDataLoader(
            dataset,
            batch_size=None,
            collate_fn=lambda item: item,
            num_workers=2,
            start_method=request.param,
        )
        items = {name: (value, pid) for name, value, pid in loader}
        after = contents(folder)
        parent = {name: value for name, value, _ in map(dataset.__getitem__, range(len(dataset)))}
    return SimpleNamespace(items=items, before=before, after=after, parent=parent)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_worker_reads_it_and_nothing_is_disturbed(trip, name):
    value, pid = trip.items[name]
    assert pid != os.getpid()
    assert value == CASES[name].expected
    assert trip.after[name] == trip.before[name]
    assert trip.parent[name] == CASES[name].expected


@pytest.mark.parametrize("name", STORES)
@pytest.mark.slow
def test_a_store_survives_deep_copies_and_the_cache(name, tmp_path):
    case, handle = CASES[name], handle_cases.make(name, tmp_path)
    assert case.read(copy.deepcopy(handle)) == case.expected
    cached = dill.loads(dill.dumps(handle))
    passed_on = pickle.loads(pickle.dumps(cached))
    assert case.read(cached) == case.expected
    assert case.read(passed_on) == case.expected


def test_importing_the_package_only_turns_errors_into_successes(project):
    before, after = json.loads(project.script("outcomes.py", stderr=subprocess.DEVNULL))
    assert {"binary file/hash", "memmap/spawn", "tar over BytesIO/copy"} <= before.keys()
    changed = {key.partition("/")[0] for key in before if after.get(key) != before[key]}
    # h5py pickles an id to nothing: that cannot be loaded, and hashes alike for every file.
    ids = ("file id", "group id", "dataset id", "attrs", "dims", "dimension")
    assert changed <= {f"hdf5 {name}" for name in ids}
    mended = after.keys() - before.keys()
    assert {f"{name}/hash" for name in STORES if "lazy" not in name} <= after.keys()
    for name in ("module", "text file", "gzip", "zip", "tar", "npz", "mmap"):
        assert {f"{name}/spawn", f"{name}/copy"} <= mended


def test_no_optional_library_is_imported_for_the_user(project):
    assert project.script("optional_libraries.py") == "\n0\n"


@pytest.mark.parametrize(
    "kind", [kind for kind in kind_table.kinds() if kind.cls], ids=lambda k: k.name
)
def test_the_installed_libraries_have_each_class_in_the_table(kind):
    assert kind_table.kind_of(kind.real_class()).name == kind.name


def carried(obj):
    return pickle.loads(pickle.dumps(portable(SimpleNamespace(obj=obj)))).obj


@pytest.mark.parametrize(
    "name", ["hdf5 dataset", "sqlite", "netcdf group", "binary file", "zip", "memmap", "lock"]
)
def test_two_references_stay_one(name, tmp_path):
    handle = handle_cases.make(name, tmp_path)
    first, (second,) = carried((handle, [handle]))
    assert first is second
    assert first is not handle


class Reopener:
    def __init__(self, file):
        self.file = file

    def __getstate__(self):
        return {"file": "left behind"}


class Reducer(handle_cases.Scans):
    def __reduce__(self):
        return str, ("its own way",)


def test_a_class_that_pickles_itself_is_left_to_it(tmp_path):
    with handle_cases.inside(tmp_path):
        file = Reducer(1)
    holder, reduced = carried((Reopener(file["x"]), file))
    assert (holder.file, reduced) == ("left behind", "its own way")


def test_many_views_share_one_map(tmp_path):
    array = handle_cases.make("memmap being written", tmp_path)
    descriptors = len(os.listdir("/proc/self/fd"))
    views = carried([array[index % 8 :] for index in range(500)])
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2
    views[0][1] = -1
    assert views[1][0] == -1
    assert array[1] == ROWS[1]


def test_a_read_only_map_stays_read_only(tmp_path):
    array = carried(handle_cases.make("memmap slice", tmp_path))
    assert (array.mode, array.filename) == ("r", str(tmp_path / "a.bin"))
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1


class Memory:
    def __init__(self, array):
        self.recipe = recipe_for_memory(array.ctypes.data, array.nbytes)

    def __reduce__(self):
        return reduction(self.recipe)


def test_mapped_memory_is_found_by_its_address(tmp_path):
    array = handle_cases.make("memmap", tmp_path)
    head, tail = pickle.loads(pickle.dumps([Memory(array[:2]), Memory(array[2:])]))
    assert tail.view("i8").tolist() == ROWS[2:]
    assert head.base is tail.base
    head[:] = 0
    assert array.tolist() == ROWS


def test_other_memory_has_no_recipe(tmp_path):
    assert Memory(np.arange(8)).recipe is None
    for name in ("memmap modified privately", "memmap of a deleted file"):
        assert Memory(handle_cases.make(name, tmp_path / name)).recipe is None
