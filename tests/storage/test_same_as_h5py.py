"""Seeded random datasets and selections give exactly what h5py gives, however they are reached."""

import os
import time
from collections import Counter
from contextlib import nullcontext

import h5py
import numpy as np
import pytest

from benchmarks.simulated.object_store import served
from tango_safeloader import SafeDataLoader, lazy
from tango_safeloader._dataset.files.paths import list_files
from tango_safeloader._handles.kinds.hdf5_files import remote_file
from tango_safeloader._handles.kinds.hdf5_proxies import stored_file
from tango_safeloader._hdf5.arrays import Array
from tango_safeloader._hdf5.chunks.cache import cache_for
from tango_safeloader._hdf5.chunks.chunked import ChunkedArray
from tango_safeloader._hdf5.io import own_opening
from tests.storage.random_files import exact, observe, outcome, random_selection, write_file

SEEDS = range(int(os.environ.get("HDF5_TEST_SEEDS", "4")))
NAMES = [str(number) for number in range(40)]

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(params=["map", "map of a small file", "positioned reads"])
def paths(request, written, monkeypatch):
    monkeypatch.setattr(own_opening, "_MAX_COPIED", 1 << 30 if "small" in request.param else 0)
    if request.param == "positioned reads":
        request.getfixturevalue("as_on_a_mount")
    for path in written:
        os.utime(path)  # So that no version of it is open yet.
    time.sleep(0.03)
    return written


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    return [write_file(folder / f"{seed}.h5", seed, len(NAMES)) for seed in SEEDS]


@pytest.fixture(scope="module")
def wanted(written):
    return [Observer(written)[index] for index in range(len(Observer(written)))]


class Observer:
    def __init__(self, paths, opener=h5py.File):
        self.paths, self.opener = paths, opener

    def __len__(self):
        return len(self.paths) * len(NAMES)

    def __getitem__(self, index):
        seed, number = divmod(index, len(NAMES))
        with self.opener(self.paths[seed]) as file:
            return observe(file, NAMES[number], seed)


def assert_all_equal(got, wanted):
    pairs = enumerate(zip(got, wanted, strict=True))
    different = [
        (divmod(index, len(NAMES)), ours, theirs)
        for index, lists in pairs
        for ours, theirs in zip(*lists, strict=True)
        if ours != theirs
    ]
    assert not different, f"{len(different)} differ, such as {str(different[:3])[:3000]}"


def test_through_proxies(paths, wanted):
    observer = Observer(paths, lambda path: lazy(h5py.File, path))
    assert_all_equal([observer[index] for index in range(len(observer))], wanted)


def test_through_urls(written, wanted):
    with served(written[0].parent) as (url, _):
        listed = list_files([f"{url}/{path.name}" for path in written])
        observer = Observer(listed, lambda each: nullcontext(remote_file(str(each))))
        assert_all_equal([observer[index] for index in range(len(observer))], wanted)


def test_through_h5py_in_workers(paths, wanted):
    loader = SafeDataLoader(Observer(paths), batch_size=10, collate_fn=list, num_workers=2)
    for _ in range(2):  # The second epoch goes by the catalog and the cache.
        assert_all_equal([item for batch in loader for item in batch], wanted)


@pytest.mark.parametrize("cache_bytes", [0, 5000, "auto"])
def test_arrays_with_any_cache(paths, cache_bytes, monkeypatch):
    # Chunks that another test has left in the shared cache would never be looked up.
    monkeypatch.setattr("tango_safeloader._hdf5.chunks.cache._automatic", None)
    cache, ways = cache_for(cache_bytes), Counter()
    for seed, path in enumerate(paths):
        rng, file = np.random.default_rng(seed), stored_file(lazy(h5py.File, path))
        with h5py.File(path, driver="core") as reference:
            for name in NAMES:
                array, dataset = Array(file, f"/{name}", cache), reference[name]
                for _ in range(6):
                    selection = random_selection(rng, dataset.shape)
                    theirs = outcome(dataset.__getitem__, selection)
                    if theirs != ("raises", "OSError"):
                        assert outcome(array.read, selection) == theirs, (seed, name, selection)
                if dataset.shape and dataset.size:
                    assert_rows_equal(array, dataset[()], rng)
                ways.update(ways_taken(file.entry(array.name)))
    contiguous = {"ndarray", "Records"} if file.source().memory else {"ContiguousArray"}
    assert set(ways) == {*contiguous, "ArrayLayout", "ChunkedArray", "listed", "filled"}


def assert_rows_equal(array, whole, rng):
    for shape in ((1,), (7,), (3, 20), (0,)):
        rows = rng.integers(0, len(whole), shape)
        assert repr(exact(array.read_rows(rows))) == repr(exact(whole[rows]))
    if whole.dtype.kind in "iuf":
        rows, out = rng.permutation(len(whole)), np.empty(whole.shape, "f8")
        assert array.read_rows(rows, out) is out and (out == whole[rows].astype("f8")).all()
        array.read_into(out[:1], slice(-1, None))
        assert (out[0] == whole[-1].astype("f8")).all()
        array.read_into(same := np.empty_like(whole[::2]), slice(0, None, 2))
        assert (same == whole[::2]).all()


def ways_taken(entry):
    yield type(entry).__name__
    if isinstance(entry, ChunkedArray):
        decoder = entry.decoder
        if decoder.index is not None and decoder.index[:, 0].all():
            assert not decoder.fallbacks
            yield "listed"
        elif decoder.fallbacks:
            yield "filled"
