"""Proxies pass for the real thing, open late, never write, and keep few files open."""

import copy
import json
import os
import pickle
import shutil
from collections.abc import Iterable, Sized
from multiprocessing.reduction import ForkingPickler
from operator import methodcaller, setitem
from pathlib import Path

import h5py
import handle_cases as make
import numpy as np
import pytest
from handle_cases import CASES, ROWS

from tango_safeloader import SafeDataLoader, lazy, register_handle
from tango_safeloader._handles.proxy import is_proxy
from tango_safeloader._hdf5.io.open_files import file_bound
from tango_safeloader._util.errors import HandleError, InputError, ReadOnlyError, Refusal


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with make.inside(tmp_path), make.cleanup:
        yield


def sent(handle):
    return pickle.loads(ForkingPickler.dumps(handle))


def is_open(name):
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return os.path.realpath(name) in links


@pytest.mark.parametrize(
    "name",
    [
        *("hdf5 file", "hdf5 dataset", "lmdb reader", "lmdb transaction", "sqlite"),
        *("sqlite cursor", "pytables table", "pandas store", "netcdf group"),
        *("arrow parquet", "text file", "gzip", "zip", "npz"),
    ],
)
def test_a_proxy_has_its_class_and_only_its_protocols(name):
    handle = CASES[name].make()
    proxy = sent(handle)
    assert is_proxy(proxy)
    assert isinstance(proxy, type(handle))
    assert type(proxy.__wrapped__) is type(handle)
    for protocol in (Sized, Iterable):
        assert issubclass(type(proxy), protocol) == isinstance(handle, protocol)
    assert callable(proxy) == callable(handle)


def test_a_dataset_proxy_reads_like_a_dataset():
    proxy = sent(make.h5()["x"])
    assert (len(proxy), proxy.shape, proxy[-1], proxy.attrs["unit"]) == (8, (8,), 17, "m")
    assert np.asarray(proxy).tolist() == list(proxy) == ROWS


def test_leaving_a_with_block_closes_only_the_copy():
    file = open(make.written(), "rb")
    with sent(file) as proxy:
        assert proxy.read(2) == b"01"
    assert proxy.closed
    assert file.read(2) == b"01"


@pytest.mark.parametrize("name", ["hdf5 writer latest", "lmdb writer", "pytables writer"])
def test_closing_an_alias_leaves_the_writer_open(name):
    case = CASES[name]
    writer = case.make()
    with copy.deepcopy(writer) as alias:
        assert case.read(alias) == case.expected
    assert case.read(writer) == case.expected


def test_closing_a_pytables_proxy_frees_the_file():
    file = make.pytables()
    proxy = sent(file)
    file.close()
    with proxy:
        assert make.c_rows(proxy) == ROWS
    assert not is_open("a.h5")


def test_a_proxy_passes_on_the_state_that_it_has_reached():
    proxy = sent(open(make.written(), "rb"))
    proxy.read(4)
    assert sent(proxy).read() == make.DATA[4:]
    variable = sent(make.netcdf()["group/packed"])
    variable.set_auto_maskandscale(False)
    assert make.rows(sent(variable)) == ROWS


WRITES = {
    "hdf5 writer latest": lambda file: file.create_group("new"),
    "hdf5 dataset": lambda dataset: setitem(dataset, 0, 1),
    "hdf5 group": lambda group: setitem(group["x"].attrs, "a", 1),
    "lmdb writer": methodcaller("begin", write=True),
    "lmdb transaction": methodcaller("put", b"a", b"b"),
    "sqlite": methodcaller("execute", "DELETE FROM t"),
    "sqlite wal": lambda connection: connection.cursor().execute("DELETE FROM t"),
    "sqlite in memory": methodcaller("executescript", "DROP TABLE t"),
    "pytables writer": methodcaller("create_group", "/", "new"),
    "pytables earray": methodcaller("append", [1]),
    "pandas writer": methodcaller("remove", "frame"),
    "netcdf writer": methodcaller("createDimension", "new"),
    "netcdf unmasked": lambda variable: setitem(variable, 0, 1),
    "binary file": methodcaller("write", b"a"),
    "zip": methodcaller("writestr", "new", b"a"),
}


@pytest.mark.parametrize("name", [name for name in WRITES if name in CASES])
def test_a_write_says_that_workers_are_read_only(name):
    case = CASES[name]
    handle = case.make()
    proxy = sent(handle)
    with pytest.raises(ReadOnlyError, match="workers are read-only"):
        WRITES[name](proxy)
    assert case.read(sent(proxy)) == case.expected


def test_a_write_in_a_worker_fails_in_the_main_process():
    file = make.closing(make.h5_writer())
    loader = SafeDataLoader([file["x"]], collate_fn=lambda xs: setitem(xs[0], 0, 1), num_workers=1)
    with pytest.raises(ReadOnlyError, match="workers are read-only"):
        list(loader)
    assert make.x_rows(file) == ROWS


def test_lazy_opens_on_first_use_and_once():
    calls = []
    proxy = lazy(lambda: calls.append(1) or ROWS)
    assert "lazy" in repr(proxy)
    copy.deepcopy(proxy)
    assert not calls
    assert (len(proxy), proxy[0], isinstance(proxy, list), calls) == (8, 10, True, [1])
    assert not callable(proxy)


def test_a_lazy_hdf5_file_is_not_opened_to_be_sent():
    make.h5().close()
    proxy = sent(lazy(h5py.File, "a.h5"))
    assert isinstance(proxy, h5py.File)
    assert not is_open("a.h5")
    with make.inside("/"):
        assert make.x_rows(proxy) == ROWS
    assert is_open("a.h5")


@pytest.mark.parametrize(
    ("opener", "mode"), [(h5py.File, "w"), (h5py.File, "a"), (h5py.File, "r+"), (open, "wb")]
)
def test_lazy_refuses_a_write_mode(opener, mode):
    with pytest.raises(InputError, match="empty or corrupt"):
        lazy(opener, make.written(), mode)
    assert Path("a.bin").read_bytes() == make.DATA


def test_lazy_refuses_an_open_handle():
    with pytest.raises(InputError, match=r"not lazy\(open\(path\)\)"):
        lazy(make.h5())


class Raster:
    def __init__(self, path):
        self.path = path
        self.cells = (cell for cell in Path(path).read_bytes())


class Misdescribed:
    pass


def test_a_registered_type_is_reopened():
    raster = Raster(make.written())
    with pytest.raises(TypeError, match="generator"):
        pickle.dumps(raster)
    register_handle(Raster, lambda raster: lazy(Raster, raster.path))
    for twin in (pickle.loads(pickle.dumps(raster)), copy.deepcopy(raster), sent(raster)):
        assert isinstance(twin, Raster)
        assert bytes(twin.cells) == make.DATA


def test_a_description_must_be_lazy():
    register_handle(Misdescribed, lambda obj: "path")
    with pytest.raises(Refusal, match="must return lazy"):
        pickle.dumps(Misdescribed())


def test_5000_files_need_few_descriptors_and_flat_memory(project):
    with h5py.File("seed.h5", "w") as file:
        file["x"] = ROWS
    for index in range(5000):
        shutil.copyfile("seed.h5", f"{index}.h5")
    total, evicted, early, growth = json.loads(project.script("many_proxies.py"))
    assert (total, evicted, early) == (5000 * ROWS[1], True, ROWS)
    assert growth < 40 << 20  # An open file costs about half a megabyte.


def copies(count):
    make.h5().close()
    return [shutil.copyfile("a.h5", f"{index}.h5") for index in range(count)]


@pytest.mark.slow
def test_dropped_proxies_do_not_count_against_the_bound_on_open_files():
    first, *others = copies(file_bound() + 10)
    kept = lazy(h5py.File, first)
    real = kept.__wrapped__
    for name in others:
        assert lazy(h5py.File, name)["x"][1] == ROWS[1]
        assert not is_open(name)
    assert kept.__wrapped__ is real


def test_a_file_and_its_map_count_as_one_open_file():
    names = copies(file_bound())
    files = [lazy(h5py.File, name) for name in names]
    assert [file["x"][1] for file in files] == [ROWS[1]] * len(names)
    assert is_open(names[0])


def test_a_member_pickles_alike_whatever_was_read():
    make.h5().close()
    file = lazy(h5py.File, "a.h5")
    before = pickle.dumps(file["x"])
    assert file["x"][1] == ROWS[1] and file["x"].name == "/x" and file["x"].attrs["unit"] == "m"
    assert pickle.dumps(file["x"]) == before and pickle.loads(before)[:].tolist() == ROWS
    assert pickle.loads(pickle.dumps(file["x"].attrs))["unit"] == "m"


def test_a_proxy_follows_its_file_as_it_changes():
    make.h5().close()
    rows = lazy(h5py.File, "a.h5")["x"]
    assert rows[1] == ROWS[1]
    with h5py.File("b.h5", "w") as other:
        other["first"], other["x"] = np.zeros(10_000), [5, 6]
    Path("a.h5").write_bytes(Path("b.h5").read_bytes())
    assert (rows.shape, rows[1]) == ((2,), 6)
    os.truncate("a.h5", 100)
    with pytest.raises(HandleError, match=r"a\.h5 was truncated"):
        rows[1]
