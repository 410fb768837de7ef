"""The fast readers give what h5py gives, and are really the ones that read."""

import os
import shutil
import sys
import warnings
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch

from tango_safeloader import HDF5Dataset, lazy
from tango_safeloader._hdf5.chunks.chunked import ChunkedArray
from tango_safeloader._loader.collate import SafeCollator
from tango_safeloader._util.errors import HandleError

NUMBERS = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16 g".split()  # noqa: SIM905


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        assert got.is_contiguous() and got.data_ptr() % 64 == 0
        assert_same(got.numpy(), wanted.numpy())
    elif isinstance(wanted, dict):
        assert list(got) == list(wanted)
        assert_same(list(got.values()), list(wanted.values()))
    elif isinstance(wanted, list):
        for one, other in zip(got, wanted, strict=True):
            assert_same(one, other)
    elif isinstance(wanted, (np.ndarray, np.generic)):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype == object:
            assert_same(list(got), list(wanted))
        else:
            assert np.array_equal(got, wanted)
    else:
        assert got == wanted


def assert_reads_as_h5py(paths, name, rng=None, batches=3, **options):
    """Compare all three ways of reading, and return the dataset."""
    rng = rng or np.random.default_rng(0)
    paths = paths if isinstance(paths, list) else [paths]
    items = []
    for path in paths:
        with h5py.File(path) as file:
            stored = file[name]
            items += [{"x": stored[row]} for row in range(len(stored))]
    dataset, count = HDF5Dataset(paths, {"x": name}, **options), len(items)
    assert len(dataset) == count
    drawn = [rng.integers(-count, count, rng.integers(1, 20)) for _ in range(batches)]
    for rows in (*drawn, rng.permutation(count), np.arange(count)[::-1]):
        wanted = [items[row] for row in rows]
        assert_same(dataset._read_batch(rows), SafeCollator()(wanted))
        assert_same(dataset.__getitems__(rows.tolist()), wanted)
        assert_same(dataset[rows[0]], wanted[0])
    for wrong in (count, -count - 1):
        with pytest.raises(IndexError, match=str(wrong)):
            dataset._read_batch(np.array([0, wrong]))
    return dataset


def entry_of(dataset, name="x"):
    return dataset._hdf5.sources.open(0).entry(f"/{name}")


def fallbacks(dataset, name="x"):
    """How many chunks h5py decoded."""
    return entry_of(dataset, name).decoder.fallbacks


def random_values(rng, shape, dtype):
    values = rng.integers(0, 2 if dtype.kind == "b" else 100, shape)
    scale = {"f": 0.37, "c": 0.37 - 2j}.get(dtype.kind, 1 if dtype.itemsize == 1 else 257)
    return (values * scale).astype(dtype)


def write_random(path, rng):
    """Returns whether every chunk was written."""
    dtype = np.dtype(rng.choice(NUMBERS))
    if dtype.char != "g":
        dtype = dtype.newbyteorder(rng.choice(["<", ">"]))
    shape = (int(rng.integers(1, 40)), *rng.integers(1, 9, rng.integers(0, 4)).tolist())
    options = {}
    if rng.random() < 0.75:
        whole = rng.random() < 0.5
        rows = 1 if rng.random() < 0.3 else int(rng.integers(1, shape[0] + 4))
        options = dict(
            chunks=(rows, *(n if whole else int(rng.integers(1, n + 1)) for n in shape[1:])),
            maxshape=(None, *shape[1:]) if rows > shape[0] or rng.random() < 0.3 else None,
            compression="gzip" if rng.random() < 0.6 else None,
            shuffle=rng.random() < 0.4,
            fletcher32=rng.random() < 0.3,
        )
    if dtype.kind in "iuf" and rng.random() < 0.5:
        options["fillvalue"] = 7
    complete = rng.random() < 0.7
    user_block, version = rng.choice([0, 0, 512, 2048]), rng.choice(["earliest", "latest"])
    with h5py.File(path, "w", userblock_size=user_block, libver=str(version)) as file:
        file["padding"] = np.zeros(rng.integers(1, 9), "u1")  # Puts the data out of alignment.
        stored = file.create_dataset("x", shape, dtype, **options)
        written = shape[0] if complete else int(rng.integers(0, shape[0]))
        if written:
            stored[:written] = random_values(rng, (written, *shape[1:]), dtype)
    return complete


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_layouts(tmp_path, seed):
    taken, rng = Counter(), np.random.default_rng(seed)
    paths = [tmp_path / f"{case}.h5" for case in range(70)]
    for case, (path, complete) in enumerate([(path, write_random(path, rng)) for path in paths]):
        cache_bytes = [0, "auto", int(rng.integers(5000, 8000))][case % 3]
        dataset = assert_reads_as_h5py(path, "x", rng, cache_bytes=cache_bytes)
        entry = entry_of(dataset)
        if not isinstance(entry, ChunkedArray):
            assert type(entry) is np.ndarray or not complete
            taken["mapped"] += complete
        elif complete and entry.decoder.pipeline.verifies and cache_bytes:
            assert entry.decoder.fallbacks == 0, entry.layout
            taken["decoded"] += 1
            taken["indexed"] += entry.decoder.index is not None
        elif not complete:
            taken["filled in"] += entry.decoder.fallbacks > 0
    assert len(+taken) == 4, taken


@pytest.mark.parametrize("seed", range(10))
def test_files_that_differ_in_every_way(tmp_path, seed):
    rng, paths = np.random.default_rng(seed), [tmp_path / f"{i}.h5" for i in range(3)]
    for path in paths:
        write_random(path, rng)
    assert_reads_as_h5py(paths, "x", rng)


@pytest.mark.parametrize("dtypes", [("f4", "f4", "f4"), (">i2",) * 3, ("u1", ">i2", "f4")])
def test_files_that_differ_in_storage(tmp_path, dtypes):
    storage = [{}, dict(chunks=(4, 2), compression="gzip"), dict(chunks=(3, 5), compression="gzip")]
    paths = [tmp_path / f"{i}.h5" for i in range(4)]
    for i, (dtype, options) in enumerate(zip(dtypes, storage, strict=True)):
        with h5py.File(paths[i], "w") as file:
            file.create_dataset("x", data=np.arange(50).reshape(10, 5) + i, dtype=dtype, **options)
    with h5py.File(paths[3], "w") as file:
        file.create_dataset("x", (0, 5), dtypes[0])
    assert_reads_as_h5py([paths[3], paths[0], paths[3], *paths[1:]], "x")


def test_no_thread_reads_a_raw_chunk_while_another_is_inside_hdf5(tmp_path):
    """HDF5 is not thread-safe, and before 3.16 h5py's read_direct_chunk takes no lock."""
    values = np.arange(64, dtype="u1").reshape(8, 8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(8, 4), compression=1)
    dataset = HDF5Dataset(tmp_path / "a.h5", "x")
    file, decoder = dataset._hdf5.sources.open(0), entry_of(dataset).decoder
    kept = file.kept("/x")
    source = SimpleNamespace(kept=lambda name: kept)  # Takes no lock.
    with ThreadPoolExecutor(1) as pool:
        with h5py._objects.phil:
            reading = pool.submit(decoder.decoded, source, 1)
            assert not wait([reading], timeout=0.3).done
        assert bytes(reading.result(timeout=60)) == values[:, 4:].tobytes()


@pytest.mark.parametrize("cache_bytes", [0, "auto", 1_500_000])
@pytest.mark.parametrize("chunks", [(1, 64, 64), (16, 64, 64), (40, 16, 24)])
@pytest.mark.slow
def test_chunks_large_enough_for_threads(tmp_path, chunks, cache_bytes):
    values = np.random.default_rng(0).integers(0, 60_000, (130, 64, 64)).astype("u4")
    filters = dict(compression=1, shuffle=True, fletcher32=True)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=chunks, **filters)
    dataset = assert_reads_as_h5py(tmp_path / "a.h5", "x", batches=1, cache_bytes=cache_bytes)
    assert fallbacks(dataset) == 0


@pytest.mark.parametrize("byte", [0, 255])
def test_checksums_at_their_extremes(tmp_path, byte):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        values = np.full((2, 300_000), byte, "u1")
        file.create_dataset("x", data=values, chunks=(1, 300_000), fletcher32=True)
    assert fallbacks(assert_reads_as_h5py(tmp_path / "a.h5", "x")) == 0


@pytest.mark.parametrize("rows", [1, 2])
def test_a_chunk_stored_without_some_of_its_filters(tmp_path, rows):
    values = np.arange(6 * 8, dtype="<i4").reshape(6, 8) * 1001
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset(
            "x", data=values, chunks=(rows, 8), shuffle=True, compression="gzip"
        )
        stored.id.write_direct_chunk((2, 0), zlib.compress(values[2 : 2 + rows].tobytes()), 0b01)
        stored.id.write_direct_chunk((4, 0), values[4 : 4 + rows].tobytes(), 0b11)
    dataset = assert_reads_as_h5py(tmp_path / "a.h5", "x", cache_bytes=0)
    assert np.array_equal(dataset._read_batch(np.arange(6))["x"], values)
    assert fallbacks(dataset) == 0


@pytest.mark.parametrize("chunked", [False, True])
def test_a_type_whose_bytes_are_not_numpys(tmp_path, chunked):
    narrow = h5py.h5t.STD_I16LE.copy()
    narrow.set_precision(12)
    narrow.set_offset(3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        narrow.commit(file.id, b"type")
        stored = file.create_dataset("x", (20,), file["type"], chunks=(8,) if chunked else None)
        stored[:] = np.arange(-10, 10)
    assert assert_reads_as_h5py(tmp_path / "a.h5", "x")[0]["x"] == -10


def write_unusual(file, kind, folder):
    values = np.arange(60, dtype="f4").reshape(12, 5)
    if kind in ("virtual", "link"):
        with h5py.File(folder / "source.h5", "w") as source:
            source["x"] = values
    if kind == "virtual":
        layout = h5py.VirtualLayout((14, 5), "f4")
        layout[:12] = h5py.VirtualSource("source.h5", "x", (12, 5))
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    elif kind == "link":
        file["x"] = h5py.ExternalLink("source.h5", "x")
    elif kind == "external":
        file.create_dataset("x", data=values, external=str(folder / "raw.bin"))
    elif kind == "compact":
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("x", data=values, dcpl=properties)
    elif kind in ("ragged", "even"):
        stored = file.create_dataset("x", (6,), h5py.vlen_dtype("i4"))
        for row in range(6):
            stored[row] = np.arange(row if kind == "ragged" else 3) + row
    elif kind == "subarray":
        file.create_dataset("x", (12,), np.dtype(("f4", (5,))))[...] = values
    else:
        file["x"] = {
            "text": np.array(["a", "", "né"], h5py.string_dtype()),
            "text table": np.array([["a", "b"], ["c", "d"]], h5py.string_dtype()),
            "fixed text": np.array([b"a", b"bcd", b""]),
            "compound": np.array([(1, 2.5), (3, 4.5)], np.dtype("u1,>f8", align=True)),
            "empty rows": np.zeros((4, 0)),
        }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        *("virtual", "link", "external", "compact", "ragged", "even", "subarray"),
        *("text", "text table", "fixed text", "compound", "empty rows"),
    ],
)
@pytest.mark.slow
def test_unusual_storage_and_types(tmp_path, kind):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        write_unusual(file, kind, tmp_path)
    entry = entry_of(assert_reads_as_h5py(tmp_path / "a.h5", "x"))
    assert isinstance(entry, np.ndarray) == (kind in ("fixed text", "compound"))
    assert_reads_as_h5py(
        [tmp_path / "a.h5", shutil.copy(tmp_path / "a.h5", tmp_path / "b.h5")], "x"
    )


@pytest.mark.parametrize("codec", ["lzf", "scaleoffset", "Zstd", "Blosc"])
def test_other_filters_are_cached_too(tmp_path, codec):
    options = {"lzf": dict(compression="lzf"), "scaleoffset": dict(scaleoffset=0)}.get(codec)
    options = options or getattr(pytest.importorskip("hdf5plugin"), codec)()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        values = np.arange(3000).reshape(30, 100) // 7
        file.create_dataset("x", data=values, chunks=(8, 60), **options)
    assert fallbacks(assert_reads_as_h5py(tmp_path / "a.h5", "x")) == 4 * 2


def test_a_matlab_header(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["x"] = np.arange(40.0).reshape(10, 4)
    with open(tmp_path / "a.mat", "r+b") as raw:
        raw.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert type(entry_of(assert_reads_as_h5py(tmp_path / "a.mat", "x"))) is np.ndarray


@pytest.mark.parametrize("library", ["tables", "netCDF4"])
def test_files_from_other_libraries(tmp_path, library):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = pytest.importorskip(library)
    path, values = str(tmp_path / "a.h5"), np.random.default_rng(0).random((50, 7))
    if library == "tables":
        with module.open_file(path, "w") as file:
            filters = module.Filters(5, "zlib", shuffle=True, fletcher32=True)
            file.create_array("/", "plain", values)
            file.create_earray("/", "packed", obj=values, filters=filters, chunkshape=(8, 7))
    else:
        with module.Dataset(path, "w") as file:
            axes = [file.createDimension(*axis) for axis in (("row", 50), ("column", 7))]
            file.createVariable("plain", "f8", axes)[:] = values
            filters = dict(zlib=True, fletcher32=True, chunksizes=(8, 3))
            file.createVariable("packed", "f8", axes, **filters)[:] = values
    assert type(entry_of(assert_reads_as_h5py(path, "plain"), "plain")) is np.ndarray
    assert fallbacks(assert_reads_as_h5py(path, "packed"), "packed") == 0


@pytest.mark.parametrize("cache_bytes", [0, "auto"])
@pytest.mark.parametrize("chunks", [(1, 4096), (8, 4096), (8, 2048)])
@pytest.mark.parametrize("filters", [dict(compression="gzip"), dict(fletcher32=True)])
def test_a_corrupt_chunk_is_named(tmp_path, filters, chunks, cache_bytes):
    path, values = tmp_path / "a.h5", np.random.default_rng(0).integers(0, 9, (40, 4096), "u2")
    with h5py.File(path, "w") as file:
        stored = file.create_dataset("scans/x", data=values, chunks=chunks, **filters)
        where = stored.id.get_chunk_info_by_coord((16, 0))
    with open(path, "r+b") as raw:
        raw.seek(where.byte_offset + where.size // 2, os.SEEK_SET)
        raw.write(b"spoilt")
    dataset = HDF5Dataset(path, "scans/x", cache_bytes=cache_bytes)
    for _ in range(2):  # A failure leaves nothing in the cache, and no lock.
        with pytest.raises(HandleError) as caught:
            dataset._read_batch(np.arange(40))
        assert all(part in str(caught.value) for part in (str(path), "/scans/x", "(16, 0)"))
    assert np.array_equal(dataset[39]["scans/x"], values[39])


def test_a_missing_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = dict(chunks=(4,), compression=256, allow_unknown_filter=True)
        file.create_dataset("x", (4,), "u1", **options).id.write_direct_chunk((0,), b"abcd")
    with pytest.raises(HandleError, match=r"filter 256.*hdf5plugin"):
        HDF5Dataset(tmp_path / "a.h5", "x")[0]


@pytest.mark.parametrize("part", [b"TREE", b"HEAP", b"SNOD"])
def test_a_proxy_names_its_damaged_file(tmp_path, part):
    path = tmp_path / "damaged.h5"
    with h5py.File(path, "w", libver="earliest") as file:
        file["x"] = [1, 2, 3]
    path.write_bytes(path.read_bytes().replace(part, b"????"))
    with pytest.raises((KeyError, OSError, RuntimeError), match=r"damaged\.h5"):
        lazy(h5py.File, path)["x"][0]


def compressed_zeros(megabytes):
    """A zlib stream, made of one block again and again since compressing would take seconds."""
    raw = zlib.compressobj(wbits=-15)
    block = raw.compress(bytes(10**6)) + raw.flush(zlib.Z_FULL_FLUSH)
    checksum = (megabytes * 10**6 % 65521) << 16 | 1
    return b"\x78\x9c" + block * megabytes + raw.flush() + checksum.to_bytes(4, "big")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_giant_chunk_is_refused_by_name_where_it_does_not_fit(project, tmp_path):
    with h5py.File(tmp_path / "giant.h5", "w") as file:
        options = dict(maxshape=(None,), compression="gzip")
        giant = file.create_dataset("giant", (3,), "f8", chunks=(500_000_000,), **options)
        giant.id.write_direct_chunk((0,), compressed_zeros(4000))
        file.create_dataset("large", data=[1.0, 2.0, 3.0], chunks=(2_000_000,), **options)
    output = project.script("little_memory.py")
    assert "large: [1.0, 2.0, 3.0]" in output
    assert "giant.h5. Each of its chunks" in output


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_a_large_file_leaves_the_address_space_to_the_program(project):
    with h5py.File(project.folder / "sparse.h5", "w") as file:
        file.create_dataset("x", (3 << 20, 1024), "uint8")[-1] = 7
    assert "read 7, and had room" in project.script("little_address_space.py")
