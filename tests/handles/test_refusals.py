"""What reopening would get wrong is refused by name, and so is a file that has changed."""

import bz2
import gzip
import lzma
import mmap
import os
import pickle
import queue
import shutil
import socket
import sqlite3
import tarfile
import tempfile
import threading
import warnings
import zipfile
from concurrent.futures import Future
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import h5py
import handle_cases as make
import lmdb
import netCDF4
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from handle_cases import CASES, ROWS, closing, deleted, shut, written
from tango.common.det_hash import det_hash

from tango_safeloader import check, lazy
from tango_safeloader._handles.proxy import recipe_of
from tango_safeloader._util.errors import HandleError, OpenForWriting, Refusal, SafeLoaderWarning


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with make.inside(tmp_path), make.cleanup:
        yield


def after(handle, action):
    action(handle)
    return handle


def without(name, handle):
    shutil.rmtree(name) if os.path.isdir(name) else os.remove(name)
    return handle


def executed(sql):
    return after(make.database(), lambda connection: connection.execute(sql))


def pipe():
    reader, writer = os.pipe()
    os.close(writer)
    return open(reader, "rb")


def stale_transaction():
    env = make.lmdb_writer()
    old = env.begin()
    with env.begin(write=True) as txn:
        txn.put(b"key", b"newer")
    return old


def write_transaction():
    txn = make.lmdb_writer().begin(write=True)
    make.cleanup.callback(txn.abort)
    return txn


def running_thread():
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    make.cleanup.callback(stop.set)
    return thread


def coerced_parquet():
    table = pa.table({"t": pa.array([1], pa.timestamp("ns"))})
    pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    return pq.ParquetFile("a.parquet", coerce_int96_timestamp_unit="s")


def large_pytables_writer():
    file = make.pytables_writer()
    file.flush()
    os.truncate("a.h5", 1 << 30)  # Sparse.
    return file


REFUSED = {
    "closed hdf5": (lambda: shut(make.h5()), "closed"),
    "deleted hdf5": (lambda: without("a.h5", make.h5()), "deleted"),
    "anonymous hdf5": (lambda: make.h5_writer().create_dataset(None, data=ROWS), "no name"),
    "closed lmdb": (lambda: shut(make.lmdb_reader()), "closed"),
    "deleted lmdb": (lambda: without("store", make.lmdb_reader()), "deleted"),
    "lmdb write transaction": (write_transaction, "uncommitted"),
    "lmdb stale transaction": (stale_transaction, "changed since"),
    "lmdb ended transaction": (
        lambda: after(make.lmdb_reader().begin(), lambda txn: txn.abort()),
        "ended",
    ),
    "lmdb cursor": (lambda: make.lmdb_reader().begin().cursor(), "which database"),
    "closed sqlite": (lambda: shut(make.database()), "closed"),
    "deleted sqlite": (lambda: without("a.db", make.database()), "deleted"),
    "sqlite transaction": (lambda: executed("DELETE FROM t"), "uncommitted"),
    "sqlite temporary table": (lambda: executed("CREATE TEMP TABLE extra (n)"), "extra"),
    "sqlite exclusive": (lambda: executed("PRAGMA locking_mode = EXCLUSIVE"), "locks"),
    "sqlite function": (
        lambda: after(make.database(), lambda c: c.create_function("twice", 1, abs)),
        "twice",
    ),
    "sqlite like": (
        lambda: after(make.database(), lambda c: c.create_function("like", 2, max)),
        "like",
    ),
    "sqlite collation": (
        lambda: after(make.database(), lambda c: c.create_collation("odd", max)),
        "odd",
    ),
    "sqlite pending rows": (lambda: make.database().execute("SELECT n FROM t"), "not fetched"),
    "closed pytables": (lambda: shut(make.pytables()), "closed"),
    "large pytables writer": (large_pytables_writer, "open for writing"),
    "closed netcdf": (lambda: shut(make.netcdf_writer()), "closed"),
    "diskless netcdf": (lambda: closing(netCDF4.Dataset("m.nc", "w", diskless=True)), "disk"),
    "closed arrow": (lambda: shut(pa.memory_map(written())), "closed"),
    "deleted arrow": (lambda: deleted(pa.memory_map(written())), "deleted"),
    "deleted parquet": (lambda: deleted(pq.ParquetFile(make.parquet("a.bin"))), "deleted"),
    "parquet options": (coerced_parquet, "options"),
    "deleted file": (lambda: deleted(open(written(), "rb")), "deleted"),
    "deleted gzip": (lambda: deleted(gzip.open(written(gzip.compress(b"a")))), "deleted"),
    "text in a loop": (lambda: after(open(written(b"a\nb\n")), next), "position"),
    "pipe": (pipe, "pipe"),
    "socket": (lambda: closing(socket.socket()), "socket"),
    "tar stream": (lambda: tarfile.open(make.tarred(), "r|"), "stream mode"),
    "anonymous mmap": (lambda: mmap.mmap(-1, 10), "anonymous"),
    "deleted mmap": (lambda: deleted(make.mapped()), "deleted"),
    "closed mmap": (lambda: shut(make.mapped()), "closed"),
    "running thread": (running_thread, "thread"),
    "pending future": (Future, "never finish"),
    "filled simple queue": (lambda: make.filled(queue.SimpleQueue()), "items"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_a_reason_and_a_fix(name):
    build, reason = REFUSED[name]
    (problem,) = check({"handle": build()}).problems
    assert problem.path == "dataset['handle']"
    assert reason in problem.reason
    assert problem.fix


WRITERS = {
    "text": lambda: open("out", "w"),
    "append": lambda: open("out", "ab"),
    "update": lambda: open(written(), "r+b"),
    "raw": lambda: open("out", "wb", buffering=0),
    "temporary": lambda: tempfile.NamedTemporaryFile(dir="."),
    "gzip": lambda: gzip.open("out", "wb"),
    "text over gzip": lambda: gzip.open("out", "wt"),
    "zip": lambda: zipfile.ZipFile("out", "w"),
    "tar": lambda: tarfile.open("out", "w"),
    "tar.gz": lambda: tarfile.open("out", "w:gz"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_writer_is_refused_even_once_closed(name):
    with WRITERS[name]() as handle, pytest.raises(OpenForWriting, match="is open for writing"):
        ForkingPickler.dumps(handle)
    with pytest.raises(OpenForWriting, match="was open for writing"):
        recipe_of(handle)


@pytest.mark.parametrize("opener", [bz2.open, lzma.open, pa.OSFile])
def test_other_writers_are_refused_while_open(opener):
    with opener("out", "wb") as handle, pytest.raises(OpenForWriting):
        ForkingPickler.dumps(handle)


def test_a_copy_of_a_temporary_file_does_not_delete_it():
    file = make.temporary()
    with pickle.loads(ForkingPickler.dumps(file)) as twin:
        assert twin.read() == make.DATA
    del twin
    assert os.path.exists(file.name)


# A file's identity


def replace(path):
    shutil.copy(path, "twin")
    os.replace("twin", path)


def test_a_replaced_file_is_refused():
    make.h5().close()
    proxy = lazy(h5py.File, "a.h5")
    replace("a.h5")
    with pytest.raises(HandleError, match=r"a\.h5 was replaced"):
        proxy["x"]
    with pytest.raises(Refusal, match=r"a\.h5 was replaced"):
        pickle.dumps(proxy)


def test_an_open_file_that_was_replaced_is_refused():
    file = make.h5()
    replace("a.h5")
    with pytest.raises(Refusal, match="replaced"):
        pickle.dumps(file)


STORED = {"hdf5 file": "a.h5", "lmdb reader": "store/data.mdb", "sqlite pragmas": "a.db"}


@pytest.fixture(params=STORED)
def stored(request):
    """The path of a file, and a function that reads it through a result cached earlier."""
    case = CASES[request.param]
    handle = case.make()
    cached = pickle.dumps(handle)
    handle.close()
    return STORED[request.param], lambda: case.read(pickle.loads(cached)) == case.expected


def test_a_cached_result_refuses_a_file_that_is_gone(stored):
    path, reads = stored
    os.remove(path)
    with pytest.raises(HandleError, match="No such file"):
        reads()
    assert not os.path.exists(path)


def test_a_cached_result_refuses_another_size(stored):
    path, reads = stored
    os.truncate(path, os.path.getsize(path) + 4096)
    with pytest.raises(HandleError, match="when this result was stored"):
        reads()


def test_a_cached_result_with_no_digest_refuses_another_time(stored):
    path, reads = stored
    os.utime(path, (1, 1))
    with pytest.raises(HandleError, match="was modified"):
        reads()


def test_a_cached_result_accepts_a_restored_copy(stored):
    path, reads = stored
    shutil.copy2(path, "backup")
    os.replace("backup", path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", SafeLoaderWarning)
        assert reads()


@pytest.mark.parametrize(
    "name", [name for name in CASES if "writer" in name and "swmr" not in name] + ["sqlite wal"]
)
def test_closing_a_writer_is_no_change(name):
    case = CASES[name]
    writer = case.make()
    cached = pickle.dumps(writer)
    writer.close()
    with warnings.catch_warnings():
        warnings.simplefilter("error", SafeLoaderWarning)
        assert case.read(pickle.loads(cached)) == case.expected


def test_a_hash_changes_with_the_file_alone():
    file = closing(make.h5_writer())
    first = det_hash(file["x"])
    assert det_hash(file["x"]) == first
    file["x"][0] = -1
    assert det_hash(file["x"]) != first


def test_a_hash_sees_what_is_still_in_the_write_ahead_log():
    connection = make.database("a.db", "PRAGMA journal_mode = WAL")
    first = det_hash(connection)
    assert det_hash(connection) == first
    connection.execute("INSERT INTO t VALUES (zeroblob(10000), 1, 1)")
    connection.commit()
    assert det_hash(connection) != first


@pytest.mark.parametrize(
    ("build", "read"),
    [
        (lambda: lmdb.open("relative"), lambda env: env.stat()["entries"] == 0),
        (lambda: closing(netCDF4.Dataset("relative.nc", "w")), lambda nc: not nc.variables),
    ],
)
def test_a_relative_name_is_found_after_a_change_of_directory(build, read):
    handle = build()
    os.mkdir("elsewhere")
    with make.inside("elsewhere"):
        assert read(pickle.loads(pickle.dumps(handle)))


def test_a_cached_environment_shares_one_that_the_user_opened_since():
    env = make.lmdb_reader()
    cached = pickle.dumps(env)
    env.close()
    env = lmdb.open("store", readonly=True, lock=False)
    assert pickle.loads(cached).__wrapped__ is env
    assert not Path("store/lock.mdb").exists()


def test_a_database_at_rest_gets_no_log():
    connection = make.database("a.db", "PRAGMA journal_mode = WAL")
    cached = pickle.dumps(connection)
    connection.close()
    reopened = pickle.loads(cached)
    assert isinstance(reopened, sqlite3.Connection)
    assert make.numbers(reopened) == ROWS
    assert os.listdir() == ["a.db"]
