"""The cache of decoded chunks: shared, bounded, never stale, and proof against stuck workers."""

import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch

from tango_safeloader import BlockShuffleSampler, HDF5Dataset, SafeDataLoader
from tango_safeloader._hdf5.chunks.cache import cache_for
from tango_safeloader._hdf5.io import arenas
from tango_safeloader._util import machine, shared_memory

fcntl = pytest.importorskip("fcntl")

pytestmark = [
    pytest.mark.skipif(not shared_memory.in_memory(), reason="needs anonymous shared files"),
    pytest.mark.filterwarnings("ignore:Shuffled reads"),
]

ROWS, WIDTH = 640, 1024
ROW_BYTES = 4 * WIDTH
VALUES = np.arange(ROWS * WIDTH, dtype="i4").reshape(ROWS, WIDTH)


def make(folder, chunks=(16, WIDTH), cache_bytes=1e7):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=chunks, compression=1, shuffle=True)
        file["row"] = np.arange(ROWS)
    return HDF5Dataset(folder / "a.h5", ["x", "row"], cache_bytes=cache_bytes)


def cache_of(dataset):
    return dataset._hdf5.sources.cache()


def rows_decoded(dataset):
    return cache_of(dataset).decoded_bytes / ROW_BYTES


def read_epoch(dataset, **options):
    seen = []
    for batch in SafeDataLoader(
        dataset, batch_size=32, shuffle="sampler" not in options, **options
    ):
        assert np.array_equal(batch["x"], VALUES[batch["row"]])
        seen += batch["row"].tolist()
    assert sorted(seen) == list(range(ROWS))


def memory_held(arena):
    return os.fstat(arena.segment.fd).st_blocks * 512


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("chunks", "workers", "start_method"),
    [
        ((16, WIDTH), 0, "auto"),
        ((16, WIDTH), 3, "auto"),
        ((1, WIDTH), 2, "auto"),
        ((160, 100), 2, "auto"),
        ((16, WIDTH), 2, "fork"),
        ((16, WIDTH), 1, "spawn"),
    ],
)
@pytest.mark.slow
def test_each_chunk_is_decoded_once(tmp_path, monkeypatch, chunks, workers, start_method):
    monkeypatch.setattr(arenas, "_PATIENCE_SECONDS", 30)  # A busy machine may stall a worker.
    dataset = make(tmp_path, chunks)
    for _ in range(1 if start_method == "spawn" else 2):
        read_epoch(dataset, num_workers=workers, start_method=start_method)
        assert rows_decoded(dataset) == ROWS


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("chunks", [(1, WIDTH), (16, WIDTH), (24, 300)])
@pytest.mark.slow
def test_a_small_cache_evicts_and_stays_in_bounds(tmp_path, chunks, workers):
    gc.collect()
    dataset = make(tmp_path, chunks, cache_bytes=400_000)
    arena = cache_of(dataset).arena
    before = memory_held(arena)
    for _ in range(2):
        read_epoch(dataset, num_workers=workers)
    assert rows_decoded(dataset) > ROWS
    assert 290_000 < memory_held(arena) - before <= 400_000 + 4096
    dataset.close()
    assert memory_held(arena) <= before + 4096


def test_block_shuffling_decodes_once_with_a_small_cache(tmp_path):
    dataset = make(tmp_path, cache_bytes=200 * ROW_BYTES)
    read_epoch(dataset, sampler=BlockShuffleSampler(dataset, window=4))
    assert ROWS <= rows_decoded(dataset) < ROWS + 4 * 16  # Each lap skips the end of the ring.


@pytest.mark.parametrize("cache_bytes", [0, "0", "512", 6e4])
def test_bands_too_large_for_the_cache_are_read_without(tmp_path, cache_bytes):
    dataset = make(tmp_path, cache_bytes=cache_bytes)
    read_epoch(dataset)
    assert cache_of(dataset) is None or rows_decoded(dataset) == 0


def test_automatic_caches_are_one_within_a_quarter_of_this_ranks_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("tango_safeloader._hdf5.chunks.cache._automatic", None)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    allowed = machine.available_memory() / 4 / 8
    datasets = [make(tmp_path, cache_bytes="auto"), HDF5Dataset(tmp_path / "a.h5", "x")]
    assert cache_of(datasets[0]) is cache_of(datasets[1])
    assert allowed / 2 < cache_of(datasets[0]).size < allowed
    gone = weakref.ref(cache_of(datasets[0]))
    for dataset in datasets:
        dataset.close()
    assert gone() is None


@pytest.mark.parametrize("size", ["4e5", np.array(400_000), torch.tensor(4e5)], ids=repr)
def test_the_size_may_be_anything_that_converts_to_a_number(tmp_path, size):
    assert cache_of(make(tmp_path, cache_bytes=size)).size == 400_000


def test_a_copy_by_plain_pickle_has_a_cache_of_its_own(tmp_path):
    dataset = make(tmp_path)
    read_epoch(dataset)
    assert rows_decoded(pickle.loads(pickle.dumps(dataset))) == 0


def test_a_private_cache_where_memory_cannot_be_shared(tmp_path, monkeypatch):
    dataset = make(tmp_path, cache_bytes=400_000)
    with monkeypatch.context() as other_system:
        other_system.setattr(shared_memory, "in_memory", lambda: False)
        read_epoch(dataset)
    assert not cache_of(dataset).shared and rows_decoded(dataset) > ROWS


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_changed_in_place_serves_no_stale_rows(tmp_path, workers):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        stored = file.create_dataset("x", data=np.ones((8, 8), "u1"), chunks=(8, 4))
        offset = stored.id.get_chunk_info(0).byte_offset
    dataset = HDF5Dataset(path, "x")
    loader = SafeDataLoader(dataset, batch_size=1, num_workers=workers, persistent_workers=True)
    assert [batch["x"][0, 0] for batch in loader] == [1] * 8 and cache_of(dataset).decoded_bytes
    before = path.stat()
    with open(path, "r+b") as raw:
        raw.seek(offset)
        raw.write(b"\x02" * 32)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `rsync --inplace -t` may.
    assert [batch["x"][0, 0] for batch in loader] == [2] * 8


def hold_every_lock(cache, locked):
    fcntl.lockf(cache.arena.segment.fd, fcntl.LOCK_EX)
    locked.send(True)
    signal.pause()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_holds_the_locks_blocks_nobody_and_leaves_none(tmp_path):
    dataset, fork = make(tmp_path, chunks=(160, WIDTH)), multiprocessing.get_context("fork")
    dataset[0]
    ours, theirs = fork.Pipe()
    holder = fork.Process(target=hold_every_lock, args=(cache_of(dataset), theirs))
    holder.start()
    try:
        assert ours.poll(60)
        read_epoch(dataset, num_workers=2)
        assert rows_decoded(dataset) == 160
    finally:
        holder.kill()
        holder.join()
    read_epoch(dataset, num_workers=2)
    assert rows_decoded(dataset) == ROWS


def overwrite_for_ever(cache):
    for tag in itertools.cycle(range(1, 9)):
        cache.insert([tag], np.full(100_000, tag, "u1"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_reader_can_tell_when_its_block_was_overwritten():
    cache = cache_for(350_000)
    writer = multiprocessing.get_context("fork").Process(target=overwrite_for_ever, args=(cache,))
    writer.start()
    hits, deadline = 0, time.monotonic() + 60
    try:
        for tag in itertools.cycle(range(1, 9)):
            if position := cache.find(tag):
                block = np.ndarray(100_000, "u1", cache.ring, position % cache.capacity).copy()
                if position >= cache.oldest():
                    assert block.min() == block.max() == tag
                    hits += 1
            if hits == 3000 or time.monotonic() > deadline:
                break
    finally:
        writer.kill()
        writer.join()
    assert hits


def test_workers_outlive_the_parents_cache(tmp_path):
    dataset = make(tmp_path)
    loader = SafeDataLoader(dataset, batch_size=8, num_workers=2)
    batches = []
    for batch in loader:
        batches.append(batch["x"])
        if len(batches) == 11:
            dataset.close()
    assert np.array_equal(torch.cat(batches), VALUES)


def test_threads_share_one_dataset(tmp_path):
    dataset = make(tmp_path, cache_bytes=400_000)
    batches = np.random.default_rng(0).integers(0, ROWS, (60, 16))
    with ThreadPoolExecutor(4) as pool:
        for rows, batch in zip(batches, pool.map(dataset._read_batch, batches), strict=True):
            assert np.array_equal(batch["x"], VALUES[rows])
