"""One case for each kind of handle: how to make it, how to read it, and what that must give.

A case is made in an empty working directory, from relative paths, and read from another.
"""

import bz2
import contextlib
import contextvars
import functools
import gzip
import io
import json
import logging
import lzma
import mmap
import os
import queue
import random
import sqlite3
import struct
import subprocess
import sys
import tarfile
import tempfile
import textwrap
import threading
import weakref
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import lmdb
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import tables

ROWS = list(range(10, 18))
DATA = b"0123456789"


@dataclass
class Case:
    make: Callable[[], Any]
    read: Callable[[Any], Any]
    expected: Any
    store: bool
    """Plain pickle must carry it too."""
    writer: bool
    """Sending it flushes its file."""


CASES: dict[str, Case] = {}
cleanup = contextlib.ExitStack()


def case(name, make, read, expected=ROWS, writer=False):
    store = name.startswith(("hdf5", "lmdb", "sqlite", "pytables", "pandas", "netcdf", "arrow"))
    # Plain pickle looks up the exact class.
    CASES[name] = Case(make, read, expected, store and "subclass" not in name, writer)


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def make(name, folder):
    Path(folder).mkdir(exist_ok=True)
    with inside(folder):
        return CASES[name].make()


def run_python(code, folder):
    """The standard output of a new interpreter that can import this module."""
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def lazy(*args):
    import tango_safeloader  # Not at the top: one test needs these cases without the package.

    return tango_safeloader.lazy(*args)


def closing(handle):
    cleanup.callback(handle.close)
    return handle


def rows(array):
    return array[:].tolist()


def x_rows(group):
    return rows(group["x"])


class Cases:
    """A dataset whose items are what each handle gives."""

    def __init__(self, handles):
        self.handles = handles

    def __len__(self):
        return len(self.handles)

    def __getitem__(self, index):
        name = list(self.handles)[index]
        try:
            return name, CASES[name].read(self.handles[name]), os.getpid()
        except Exception as error:  # Let the other kinds have their turn.
            return name, repr(error), os.getpid()


# HDF5


def h5_writer(name="a.h5", **options):
    file = h5py.File(name, "w", **options)
    file.create_dataset("x", data=ROWS, chunks=(4,), maxshape=(None,)).attrs["unit"] = "m"
    file["x"].dims[0].label = "row"
    file["group/x"], file["type"] = ROWS, np.dtype("<i2")
    file["soft"] = h5py.SoftLink("/group/x")
    file["records"] = np.array([(row, 0.5) for row in ROWS], dtype=[("n", "i4"), ("f", "f4")])
    file["words"] = ["é", "b"]
    return file


def h5(name="a.h5", **options):
    h5_writer(name, **options).close()
    return h5py.File(name, "r", **options)


def h5_with(fill):
    h5_writer("source.h5").close()
    with h5_writer() as file:
        fill(file)
    return h5py.File("a.h5")


def add_virtual(file):
    layout = h5py.VirtualLayout((8,), "i8")
    layout[:] = h5py.VirtualSource(os.path.abspath("source.h5"), "x", (8,))
    file.create_virtual_dataset("y", layout, fillvalue=-1)


def add_link(file):
    file["y"] = h5py.ExternalLink(os.path.abspath("source.h5"), "/x")


def add_zstd(file):
    file.create_dataset("y", data=ROWS * 500, **hdf5plugin.Zstd())


def h5_reference(region):
    with h5_writer() as file:
        file.attrs["to"] = file["x"].regionref[2:4] if region else file["x"].ref
    file = h5py.File("a.h5")
    return file, file.attrs["to"]


def h5_own_cache():
    file, access = h5(), h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(101, 12345, 0.5)
    return h5py.Dataset(h5py.h5d.open(file.id, b"x", access))


def h5_swmr():
    file = closing(h5_writer(libver="latest"))
    dataset = file["x"]
    file.swmr_mode = True
    dataset.resize((9,))
    dataset[8] = 99
    return dataset


def h5_over(opener):
    h5_writer().close()
    return h5py.File(opener(Path("a.h5")))


def gzipped(path):
    Path("a.gz").write_bytes(gzip.compress(path.read_bytes()))
    return gzip.open("a.gz")


class Scans(h5py.File):
    def __init__(self, scale):
        h5_writer().close()
        super().__init__("a.h5")
        self.scale = scale

    def first(self):
        return int(self["x"][0]) * self.scale


case("hdf5 file", h5, x_rows)
case("hdf5 group", lambda: h5()["group"], x_rows)
case("hdf5 dataset", lambda: h5()["x"], rows)
case("hdf5 datatype", lambda: h5()["type"], lambda t: t.dtype.str, "<i2")
case("hdf5 attrs", lambda: h5()["x"].attrs, lambda attrs: attrs["unit"], "m")
case("hdf5 dims", lambda: h5()["x"].dims, lambda dims: dims[0].label, "row")
case("hdf5 dimension", lambda: h5()["x"].dims[0], lambda dim: dim.label, "row")
case("hdf5 astype", lambda: h5()["x"].astype("f4"), lambda view: view[:].dtype.str, "<f4")
case("hdf5 fields", lambda: h5()["records"].fields("n"), rows)
case("hdf5 asstr", lambda: h5()["words"].asstr(), rows, ["é", "b"])
case("hdf5 keys", lambda: h5()["group"].keys(), list, ["x"])
case("hdf5 file id", lambda: h5().id, lambda id: x_rows(h5py.File(id)))
case("hdf5 group id", lambda: h5()["group"].id, lambda id: x_rows(h5py.Group(id)))
case("hdf5 dataset id", lambda: h5()["x"].id, lambda id: rows(h5py.Dataset(id)))
case("hdf5 reference", lambda: h5_reference(False), lambda h: rows(h[0][h[1]]))
case("hdf5 region", lambda: h5_reference(True), lambda h: h[0]["x"][h[1]].tolist(), [12, 13])
case("hdf5 soft link", lambda: h5()["soft"], rows)
case("hdf5 external link", lambda: h5_with(add_link), lambda file: rows(file["y"]))
case("hdf5 external dataset", lambda: h5_with(add_link)["y"], rows)
case("hdf5 virtual", lambda: h5_with(add_virtual)["y"], rows)
case("hdf5 plugin filter", lambda: h5_with(add_zstd)["y"], lambda y: y[:8].tolist())
case("hdf5 subclass", lambda: Scans(3), lambda f: (isinstance(f, Scans), f.first()), (True, 30))
case("hdf5 stdio", lambda: h5(os.path.abspath("a.h5"), driver="stdio"), x_rows)
case("hdf5 core", lambda: h5(driver="core"), x_rows)
case("hdf5 family", lambda: h5(os.path.abspath("%d.h5"), driver="family", memb_size=2048), x_rows)
case("hdf5 split", lambda: h5(os.path.abspath("a"), driver="split"), x_rows)
case("hdf5 in memory", lambda: closing(h5_writer("m", driver="core", backing_store=False)), x_rows)
case("hdf5 over BytesIO", lambda: h5_over(lambda path: io.BytesIO(path.read_bytes())), x_rows)
case("hdf5 over a file", lambda: h5_over(lambda path: open(path, "rb")), x_rows)
case("hdf5 over gzip", lambda: h5_over(gzipped), x_rows)
case(
    "hdf5 file's chunk cache",
    lambda: h5(rdcc_nbytes=54321, rdcc_nslots=103, rdcc_w0=0.25)["x"],
    lambda x: x.id.get_access_plist().get_chunk_cache(),
    (103, 54321, 0.25),
)
case(
    "hdf5 dataset's chunk cache",
    h5_own_cache,
    lambda x: x.id.get_access_plist().get_chunk_cache(),
    (101, 12345, 0.5),
)
for libver in ("earliest", "v108", "v110", "latest"):
    case(
        f"hdf5 writer {libver}", lambda v=libver: closing(h5_writer(libver=v)), x_rows, writer=True
    )
case("hdf5 swmr writer", h5_swmr, rows, [*ROWS, 99], writer=True)
case("hdf5 lazy", lambda: h5().close() or lazy(h5py.File, "a.h5"), x_rows)


# LMDB


def lmdb_writer(name="store", **options):
    env = lmdb.open(os.path.abspath(name), max_dbs=4, **options)
    with env.begin(write=True) as txn:
        txn.put(b"key", b"main")
        txn.put(b"key", b"first", db=env.open_db(b"first", txn))
        txn.put(b"key", b"second", db=env.open_db(b"second", txn, dupsort=True))
    return env


def lmdb_reader(**options):
    lmdb_writer(**options).close()
    with contextlib.suppress(OSError):
        os.remove("store/lock.mdb")
    return lmdb.open(os.path.abspath("store"), readonly=True, lock=False, max_dbs=4, **options)


def lmdb_named(in_transaction):
    env = lmdb_writer()
    db = env.open_db(b"second", dupsort=True)
    return env.begin(db) if in_transaction else (env, db)


def lmdb_get(env, db=None):
    with env.begin(db) as txn:
        return txn.get(b"key")


def lmdb_buffer(txn):
    return type(txn.get(b"key")).__name__, bytes(txn.get(b"key"))


case("lmdb reader", lmdb_reader, lmdb_get, b"main")
case("lmdb single file", lambda: lmdb_reader(subdir=False), lmdb_get, b"main")
case("lmdb writer", lmdb_writer, lmdb_get, b"main")
case("lmdb database", lambda: lmdb_named(False), lambda h: lmdb_get(*h), b"second")
case("lmdb open_db", lmdb_reader, lambda env: lmdb_get(env, env.open_db(b"first")), b"first")
case("lmdb transaction", lambda: lmdb_reader().begin(), lmdb_buffer, ("bytes", b"main"))
case(
    "lmdb buffers", lambda: lmdb_writer().begin(buffers=True), lmdb_buffer, ("memoryview", b"main")
)
case("lmdb named transaction", lambda: lmdb_named(True), methodcaller("get", b"key"), b"second")
case("lmdb lazy", lambda: lmdb_reader().close() or lazy(lmdb.open, "store"), lmdb_get, b"main")


# sqlite


def database(name="a.db", *statements, attributes=(), **options):
    connection = closing(sqlite3.connect(name, **options))
    for statement in ("CREATE TABLE t (n, word, point POINT)", *statements):
        connection.execute(statement).fetchall()
    connection.executemany("INSERT INTO t VALUES (?, 'Word', '[1, 2]')", zip(ROWS))
    connection.commit()
    for attribute, value in dict(attributes).items():
        setattr(connection, attribute, value)
    return connection


def first(sql):
    return lambda connection: connection.execute(sql).fetchall()[0][0]


def numbers(connection, table="t"):
    return [row[0] for row in connection.execute(f"SELECT n FROM {table}")]


def attached(main, other):
    connection = database(main)
    connection.execute("ATTACH ? AS 'the other'", (other,))
    connection.execute("CREATE TABLE 'the other'.u AS SELECT n FROM t")
    return connection


def converting(flags):
    sqlite3.register_converter("POINT", json.loads)
    cleanup.callback(sqlite3.converters.pop, "POINT", None)
    return database(detect_types=flags)


def converted(connection):
    return connection.execute('SELECT point, +point AS "p [point]" FROM t').fetchall()[0]


def wal_at_rest():
    database("a.db", "PRAGMA journal_mode = WAL").close()
    return closing(sqlite3.connect("file:a.db?immutable=1", uri=True))


def used_cursor():
    cursor = database(attributes={"row_factory": sqlite3.Row}).cursor()
    cursor.execute("SELECT count(*) FROM t").fetchone()
    return cursor


class Catalogue(sqlite3.Connection):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.table = "t"

    def numbers(self):
        return numbers(self, self.table)


def word(connection):
    return connection.execute("SELECT word FROM t").fetchall()[0]["word"]


case("sqlite", lambda: database("odd ?#% name.db"), numbers)
case("sqlite wal", lambda: database("a.db", "PRAGMA journal_mode = WAL"), numbers, writer=True)
case("sqlite wal at rest", wal_at_rest, numbers)
case("sqlite in memory", lambda: database(":memory:"), numbers)
case("sqlite empty", lambda: closing(sqlite3.connect(":memory:")), first("SELECT 1"), 1)
case("sqlite attached file", lambda: attached(":memory:", "b.db"), lambda c: numbers(c, "u"))
case("sqlite attached memory", lambda: attached("a.db", ":memory:"), lambda c: numbers(c, "u"))
case(
    "sqlite factories",
    lambda: database(attributes={"row_factory": sqlite3.Row, "text_factory": bytes}),
    word,
    b"Word",
)
case("sqlite isolation", lambda: database(isolation_level=None), lambda c: c.isolation_level, None)
case("sqlite no types", lambda: converting(0), converted, ("[1, 2]", "[1, 2]"))
case("sqlite decltypes", lambda: converting(sqlite3.PARSE_DECLTYPES), converted, ([1, 2], "[1, 2]"))
case("sqlite colnames", lambda: converting(sqlite3.PARSE_COLNAMES), converted, ("[1, 2]", [1, 2]))
case(
    "sqlite pragmas",
    lambda: database("a.db", "PRAGMA case_sensitive_like = 1", "PRAGMA cache_size = 77"),
    lambda c: (first("SELECT 'a' LIKE 'A'")(c), first("PRAGMA cache_size")(c)),
    (0, 77),
)
if sys.version_info < (3, 11):  # It cannot copy a database in memory.
    del CASES["sqlite in memory"], CASES["sqlite attached file"], CASES["sqlite attached memory"]
case("sqlite subclass", lambda: database(factory=Catalogue), methodcaller("numbers"))
case("sqlite cursor", used_cursor, word, "Word")


# PyTables


def pytables_writer(**options):
    file = closing(tables.open_file(os.path.abspath("a.h5"), "w", **options))
    file.create_array("/group", "x", np.array(ROWS), createparents=True).attrs.unit = "m"
    file.create_carray("/", "c", obj=np.array(ROWS), filters=tables.Filters(3, "blosc"))
    file.create_earray("/", "e", obj=np.array(ROWS))
    file.create_vlarray("/", "v", obj=np.array(ROWS))
    file.create_table("/", "t", np.array([(row,) for row in ROWS], dtype=[("n", "i4")]))
    file.create_soft_link("/", "soft", "/c")
    return file


def pytables(**options):
    pytables_writer().close()
    return closing(tables.open_file("a.h5", **options))


def pandas_store(mode):
    pd.DataFrame({"n": ROWS}).to_hdf("store.h5", key="frame", format="table")
    return closing(pd.HDFStore(os.path.abspath("store.h5"), mode))


def c_rows(file):
    return rows(file.root.c)


case("pytables file", pytables, c_rows)
case("pytables writer", pytables_writer, c_rows, writer=True)
case(
    "pytables in memory",
    lambda: pytables_writer(driver="H5FD_CORE", driver_core_backing_store=0).root.c,
    rows,
)
case(
    "pytables options",
    lambda: pytables(root_uep="/group", chunk_cache_size=4321),
    lambda file: (rows(file.root.x), file.params["CHUNK_CACHE_SIZE"]),
    (ROWS, 4321),
)
case("pytables root", lambda: pytables().root, lambda root: rows(root.c))
case("pytables group", lambda: pytables().root.group, x_rows)
case("pytables array", lambda: pytables().root.group.x, rows)
case("pytables carray", lambda: pytables().root.c, rows)
case("pytables earray", lambda: pytables().root.e, rows)
case("pytables vlarray", lambda: pytables().root.v, lambda v: v[0].tolist())
case(
    "pytables table", lambda: pytables().root.t, lambda t: t.read_where("n > 16").tolist(), [(17,)]
)
case("pytables soft link", lambda: pytables().root.soft, rows)
case("pytables column", lambda: pytables().root.t.cols.n, rows)
case("pytables columns", lambda: pytables().root.t.cols, lambda cols: rows(cols.n))
case("pytables attributes", lambda: pytables().root.group.x.attrs, lambda a: str(a.unit), "m")
case("pandas store", lambda: pandas_store("r"), lambda store: store["frame"].n.tolist())
case("pandas writer", lambda: pandas_store("a"), lambda s: pd.read_hdf(s).n.tolist(), writer=True)


# netCDF


def netcdf_writer(format="NETCDF4"):
    dataset = netCDF4.Dataset(os.path.abspath("a.nc"), "w", format=format)
    cleanup.callback(lambda: dataset.isopen() and dataset.close())
    dataset.createDimension("row", 8)
    dataset.createVariable("x", "i4", ("row",))[:] = ROWS
    if format == "NETCDF4":
        packed = dataset.createVariable("/group/packed", "i2", ("row",), fill_value=10)
        packed[:] = ROWS
        packed.scale_factor = 2
    return dataset


def netcdf(format="NETCDF4"):
    netcdf_writer(format).close()
    return closing(netCDF4.Dataset(os.path.abspath("a.nc")))


def netcdf_packed(switch):
    variable = netcdf()["group/packed"]
    getattr(variable, switch)(False)
    return variable


def netcdf_raw():
    dataset = netcdf()
    dataset.set_auto_maskandscale(False)
    return dataset


case("netcdf dataset", netcdf, x_rows)
case("netcdf classic", lambda: netcdf("NETCDF3_CLASSIC"), x_rows)
case("netcdf writer", netcdf_writer, x_rows, writer=True)
case("netcdf classic writer", lambda: netcdf_writer("NETCDF3_CLASSIC"), x_rows, writer=True)
case("netcdf group", lambda: netcdf()["group"], lambda g: g["packed"][:2].tolist(), [None, 22])
case("netcdf dimension", lambda: netcdf().dimensions["row"], len, 8)
case("netcdf unmasked", lambda: netcdf_packed("set_auto_mask"), lambda v: rows(v)[:2], [20, 22])
case("netcdf unscaled", lambda: netcdf_packed("set_auto_scale"), lambda v: rows(v)[:2], [None, 11])
case("netcdf settings", netcdf_raw, lambda dataset: rows(dataset["group/packed"]))


# Arrow


def written(data=DATA, name="a.bin"):
    Path(name).write_bytes(data)
    return name


def skip(file, count=3):
    file.read(count)
    return file


def ipc(name="a.arrow", last=ROWS[4:]):
    with pa.ipc.new_file(name, pa.schema({"n": pa.int64()})) as writer:
        for batch in (ROWS[:4], last):
            writer.write_table(pa.table({"n": batch}))
    return name


def parquet(name="a.parquet", values=ROWS):
    pq.write_table(pa.table({"n": values, "word": ["a"] * 8}), name, compression="none")
    return os.path.abspath(name)


def after_read_at():
    file = pa.OSFile(written())
    file.read_at(1, 1)
    return file


def ipc_rows(reader):
    return reader.read_all()["n"].to_pylist()


def parquet_rows(reader):
    return reader.read()["n"].to_pylist()


def ipc_twins():
    return [pa.ipc.open_file(ipc(f"{n}.arrow", [n] * 4)) for n in (1, 2)]


def parquet_twins():
    orders = (ROWS, ROWS[::-1])
    return [pq.ParquetFile(parquet(f"{i}.parquet", order)) for i, order in enumerate(orders)]


read = methodcaller("read")
case("arrow memory map", lambda: skip(pa.memory_map(written())), read, DATA[3:])
case("arrow OSFile", lambda: skip(pa.OSFile(written())), read, DATA[3:])
case("arrow OSFile after read_at", after_read_at, lambda file: file.read_at(2, 0), b"01")
case("arrow buffer", lambda: skip(pa.BufferReader(DATA)), read, DATA[3:])
case("arrow ipc mapped", lambda: pa.ipc.open_file(pa.memory_map(ipc())), ipc_rows)
case("arrow ipc in memory", lambda: pa.ipc.open_file(Path(ipc()).read_bytes()), ipc_rows)
case("arrow ipc twins", ipc_twins, lambda twins: [ipc_rows(t)[-1] for t in twins], [1, 2])
case("arrow parquet", lambda: pq.ParquetFile(parquet()), parquet_rows)
case("arrow parquet mapped", lambda: pq.ParquetFile(parquet(), memory_map=True), parquet_rows)
case("arrow parquet over a file", lambda: pq.ParquetFile(open(parquet(), "rb")), parquet_rows)
case("arrow parquet over BytesIO", lambda: pq.ParquetFile(in_memory(parquet())), parquet_rows)
case("arrow parquet twins", parquet_twins, lambda ts: [parquet_rows(t)[0] for t in ts], [10, 17])
case(
    "arrow parquet dictionary",
    lambda: pq.ParquetFile(parquet(), read_dictionary=["word"]),
    lambda reader: pa.types.is_dictionary(reader.read()["word"].type),
    True,
)


# Files and archives


def after_a_line(file):
    file.readline()
    return file


def text(data=b"a\nb\r\nc\rd", **options):
    return after_a_line(open(written(data), **options))


def shut(handle):
    handle.close()
    return handle


def temporary():
    file = closing(tempfile.NamedTemporaryFile("rb", dir=os.getcwd()))
    Path(file.name).write_bytes(DATA)
    return file


def zipped():
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", DATA)
    return "a.zip"


def tarred(mode="w"):
    with tarfile.open("a.tar", mode) as archive:
        archive.add(written(), "member")
    return "a.tar"


def npz():
    np.savez_compressed("a.npz", x=ROWS, objects=np.array([{"a": 1}]))
    return "a.npz"


def in_memory(name):
    return io.BytesIO(Path(name).read_bytes())


def extract(archive):
    return archive.extractfile("member").read()


RAW_LZMA = {"format": lzma.FORMAT_RAW, "filters": [{"id": lzma.FILTER_LZMA2}]}

case("binary file", lambda: skip(open(written(), "rb")), read, DATA[3:])
case("raw file", lambda: skip(open(written(), "rb", buffering=0)), read, DATA[3:])
case("file from a descriptor", lambda: open(os.open(written(), os.O_RDONLY), "rb"), read, DATA)
case("text file", text, list, ["b\n", "c\n", "d"])
case("text newline=''", lambda: text(newline=""), list, ["b\r\n", "c\r", "d"])
case("text newline=LF", lambda: text(newline="\n"), list, ["b\r\n", "c\rd"])
case("text newline=CR", lambda: text(newline="\r"), list, ["\nc\r", "d"])
case(
    "text at its end",
    lambda: skip(open(written(b"a\r\n")), 100),
    lambda file: (file.read(), file.seek(0), file.read()),
    ("", 0, "a\n"),
)
case("text utf-16", lambda: text("a\né".encode("utf-16"), encoding="utf-16"), read, "é")
case("text errors", lambda: text(b"a\n\xff", encoding="ascii", errors="replace"), read, "\ufffd")
case(
    "text over gzip",
    lambda: after_a_line(gzip.open(written(gzip.compress(b"a\nb")), "rt")),
    read,
    "b",
)
case("text over BytesIO", lambda: after_a_line(io.TextIOWrapper(io.BytesIO(b"a\nb"))), read, "b")
case("closed file", lambda: shut(open(written())), lambda file: file.closed, True)
case("closed bz2", lambda: shut(bz2.open(written(bz2.compress(DATA)))), lambda f: f.closed, True)
case("stdout", lambda: sys.__stdout__, lambda stream: stream is sys.__stdout__, True)
case("temporary file", temporary, read, DATA)
for codec in (gzip, bz2, lzma):
    packed = codec.compress(DATA)
    case(codec.__name__, lambda c=codec, p=packed: skip(c.open(written(p))), read, DATA[3:])
    case(
        f"{codec.__name__} over BytesIO",
        lambda c=codec, p=packed: skip(c.open(io.BytesIO(p))),
        read,
        DATA[3:],
    )
case(
    "lzma raw", lambda: lzma.open(written(lzma.compress(DATA, **RAW_LZMA)), **RAW_LZMA), read, DATA
)
case("zip", lambda: zipfile.ZipFile(zipped()), methodcaller("read", "member"), DATA)
case("zip over BytesIO", lambda: zipfile.ZipFile(in_memory(zipped())), lambda z: z.testzip(), None)
case("zip member", lambda: skip(zipfile.ZipFile(zipped()).open("member")), read, DATA[3:])
case(
    "zip path",  # From Python 3.12 it pickles itself, by the path that it was given.
    lambda: zipfile.Path(os.path.abspath(zipped()), "member"),
    methodcaller("read_bytes"),
    DATA,
)
case("zip closed", lambda: shut(zipfile.ZipFile(zipped())), methodcaller("namelist"), ["member"])
case("tar", lambda: tarfile.open(tarred()), extract, DATA)
case("tar.gz", lambda: tarfile.open(tarred("w:gz")), extract, DATA)
case("tar over BytesIO", lambda: tarfile.open(fileobj=in_memory(tarred())), extract, DATA)
case("tar member", lambda: skip(tarfile.open(tarred()).extractfile("member")), read, DATA[3:])
case("npz", lambda: np.load(npz()), x_rows)
case("npz over BytesIO", lambda: np.load(in_memory(npz())), x_rows)
case("npz objects", lambda: np.load(npz(), allow_pickle=True), lambda z: z["objects"][0], {"a": 1})


# Maps


def memmap(mode="r"):
    padding = bytes(70_000)  # More than a page, and not a whole number of them.
    return np.memmap(written(padding + np.array(ROWS).tobytes()), "i8", mode, len(padding))


def mapped():
    with open(written(), "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def changed(array):
    array[0] = 99
    return array


def deleted(handle):
    os.remove("a.bin")
    return handle


def is_mapped(obj):
    while obj is not None and not isinstance(obj, mmap.mmap):
        obj = obj.obj if isinstance(obj, memoryview) else getattr(obj, "base", None)
    name = "/a.bin"
    return obj is not None and any(
        line.endswith(name) and int(line.split("-")[0], 16) == np.frombuffer(obj, "u1").ctypes.data
        for line in Path("/proc/self/maps").read_text().splitlines()
    )


def by_reference(name, make, expected, cls=np.memmap):
    case(
        name, make, lambda view: (type(view), is_mapped(view), view.tolist()), (cls, True, expected)
    )


def windows():
    return np.lib.stride_tricks.sliding_window_view(memmap(), 7)


by_reference("memmap", memmap, ROWS)
by_reference("memmap slice", lambda: memmap()[3:], ROWS[3:])
by_reference("memmap reversed", lambda: memmap()[::-2], ROWS[::-2])
by_reference("memmap transposed", lambda: memmap()[:4].reshape(2, 2).T, [[10, 12], [11, 13]])
by_reference("memmap being written", lambda: changed(memmap("r+")), [99, *ROWS[1:]])
by_reference("memmap copy-on-write", lambda: memmap("c"), ROWS)
by_reference("ndarray view", lambda: np.asarray(memmap())[2:], ROWS[2:], np.ndarray)
by_reference("ndarray windows", windows, [ROWS[:7], ROWS[1:]], np.ndarray)
by_reference("frombuffer", lambda: np.frombuffer(mapped(), "u1", 2, 1), [49, 50], np.ndarray)
by_reference("memoryview of mmap", lambda: memoryview(mapped())[1:3], [49, 50], memoryview)
case("memmap modified privately", lambda: changed(memmap("c")), rows, [99, *ROWS[1:]])
case("memmap of a deleted file", lambda: deleted(memmap()), rows)
case("mmap", lambda: skip(mapped()), lambda m: (is_mapped(m), m.read()), (True, DATA[3:]))
case("memoryview", lambda: memoryview(np.array(ROWS).tobytes()).cast("q"), lambda v: v.tolist())


# Python things


class Target:
    value = 7

    def get(self):
        return self.value


TARGET = Target()  # Keeps weak references alive here, and does not travel with them.


def held(lock):
    lock.acquire()
    return lock


def with_value(local):
    local.value = 7
    return local


def filled(waiting):
    waiting.put(7)
    return waiting


def set_event():
    event = threading.Event()
    event.set()
    return event


def used_pool():
    pool = cleanup.enter_context(ThreadPoolExecutor(2))
    pool.submit(int).result()
    return pool


def handled_logger():
    logger = logging.getLogger("handle cases")
    logger.handlers = [logging.StreamHandler(sys.__stderr__)]
    return logger, logger.handlers[0]


def local_cache():
    @functools.lru_cache(maxsize=5)
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    return factorial


def waits(condition):
    with condition:
        return condition.wait(0)


case("module", lambda: h5py.h5z, lambda module: module is h5py.h5z, True)
case("lock", threading.Lock, methodcaller("acquire", False), True)
case("rlock", lambda: held(threading.RLock()), methodcaller("acquire", False), True)
case("condition", threading.Condition, waits, False)
case("event", set_event, methodcaller("wait", 0), True)
case("semaphore", lambda: threading.Semaphore(1), methodcaller("acquire", False), True)
case("queue", lambda: filled(queue.Queue()), methodcaller("get_nowait"), 7)
case("simple queue", queue.SimpleQueue, lambda waiting: filled(waiting).get_nowait(), 7)
case("thread local", lambda: with_value(threading.local()), lambda local: local.value, 7)
case("thread pool", used_pool, lambda pool: pool.submit(abs, -7).result(), 7)
case("weakref", lambda: weakref.ref(TARGET), lambda reference: reference().value, 7)
case("dead weakref", lambda: weakref.ref(Target()), lambda reference: reference(), None)
case("weak method", lambda: weakref.WeakMethod(TARGET.get), lambda reference: reference()(), 7)
case("weak values", lambda: weakref.WeakValueDictionary(a=TARGET), lambda d: d["a"].value, 7)
case("weak keys", lambda: weakref.WeakKeyDictionary({TARGET: 7}), lambda d: [*d.values()], [7])
case("struct", lambda: struct.Struct(">H"), methodcaller("unpack", b"\0\7"), (7,))
case("system random", random.SystemRandom, methodcaller("randrange", 7, 8), 7)
case("lru_cache", local_cache, lambda f: (f(3), f.cache_info().maxsize), (6, 5))
case("context variable", lambda: contextvars.ContextVar("v", default=7), methodcaller("get"), 7)
case(
    "logger",
    handled_logger,
    lambda h: (h[0].name, h[1].stream.fileno()),
    ("handle cases", 2),
)
