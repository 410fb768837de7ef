"""The cache of decoded rows: shared, bounded, never stale, and proof against dying workers."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch

from tango_safeloader import BlockShuffleSampler, HDF5Dataset, SafeDataLoader, machine
from tango_safeloader.errors import SafeLoaderWarning
from tango_safeloader.storage import cache_memory, shared_memory
from tango_safeloader.storage.chunk_cache import table_bytes

pytestmark = [
    pytest.mark.skipif(not shared_memory.in_memory(), reason="needs anonymous shared files"),
    pytest.mark.filterwarnings("ignore:Shuffled reads"),
]

ROWS, WIDTH = 640, 1024
ROW_BYTES = 4 * WIDTH
VALUES = np.arange(ROWS * WIDTH, dtype="i4").reshape(ROWS, WIDTH)


def make(folder, chunks=(16, WIDTH), **options):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=chunks, compression=1, shuffle=True)
        file.create_dataset("row", data=np.arange(ROWS), chunks=(100,), compression=1)
    return HDF5Dataset(folder / "a.h5", ["x", "row"], **options)


def ring_of(dataset, column=0):
    return dataset._hdf5.cache().places[0, column][0]


def rows_decoded(dataset, column=0):
    return int(ring_of(dataset, column).head[0])


def read_epoch(dataset, **options):
    seen = []
    for batch in SafeDataLoader(
        dataset, batch_size=32, shuffle="sampler" not in options, **options
    ):
        assert np.array_equal(batch["x"], VALUES[batch["row"]])
        seen += batch["row"].tolist()
    assert sorted(seen) == list(range(ROWS))


def memory_held(ring):
    return os.fstat(ring._arena._segment.fd).st_blocks * 512


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("chunks", "workers", "start_method"),
    [
        ((16, WIDTH), 0, "auto"),
        ((16, WIDTH), 3, "auto"),
        ((1, WIDTH), 2, "auto"),
        ((150, 100), 2, "auto"),
        ((16, WIDTH), 2, "fork"),
        ((16, WIDTH), 1, "spawn"),
    ],
)
def test_each_chunk_is_decoded_once(tmp_path, chunks, workers, start_method):
    dataset = make(tmp_path, chunks)
    for _ in range(1 if start_method == "spawn" else 2):
        read_epoch(dataset, num_workers=workers, start_method=start_method)
        assert rows_decoded(dataset) == ROWS


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("chunks", [(1, WIDTH), (16, WIDTH), (24, 300)])
def test_a_small_cache_evicts_and_stays_in_bounds(tmp_path, chunks, workers):
    gc.collect()
    dataset = make(tmp_path, chunks, cache_bytes=400_000)
    ring = ring_of(dataset)
    before = memory_held(ring)
    for _ in range(2):
        read_epoch(dataset, num_workers=workers)
    assert rows_decoded(dataset) > ROWS
    assert rows_decoded(dataset, column=1) == ROWS  # The small field is not pushed out.
    assert 350_000 < memory_held(ring) - before <= 400_000 + 2 * 4096
    dataset.close()
    assert memory_held(ring) <= before


def test_block_shuffling_decodes_once_with_a_small_cache(tmp_path):
    dataset = make(tmp_path, cache_bytes=200 * ROW_BYTES)
    read_epoch(dataset, sampler=BlockShuffleSampler(dataset, window=4))
    assert rows_decoded(dataset) == ROWS


@pytest.mark.parametrize("cache_bytes", [0, "0", "512", 6e4])
def test_bands_too_large_for_the_cache_are_read_without(tmp_path, cache_bytes):
    dataset = make(tmp_path, cache_bytes=cache_bytes)
    read_epoch(dataset)
    assert (0, 0) not in dataset._hdf5.cache().places


def test_automatic_caches_share_a_quarter_of_this_ranks_memory(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", (1 << 24, 1 << 16), "u1", chunks=(64, 1 << 16), compression=1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    allowed = machine.available_memory() / 4 / 8
    datasets = [HDF5Dataset(tmp_path / "huge.h5", "x") for _ in range(3)]
    sizes = [dataset._hdf5.cache().size for dataset in datasets]
    assert allowed / 2 < sum(sizes) < allowed * 1.1 and sizes[0] > 2 * sizes[1] > 0
    for dataset in datasets:
        dataset.close()
    assert datasets[2]._hdf5.cache().size > 2 * sizes[1]


@pytest.mark.parametrize("size", ["4e5", np.array(400_000), torch.tensor(4e5)], ids=repr)
def test_the_size_may_be_anything_that_converts_to_a_number(tmp_path, size):
    assert make(tmp_path, cache_bytes=size)._hdf5.cache().size == 400_000


def test_a_copy_by_plain_pickle_has_a_cache_of_its_own(tmp_path):
    dataset = make(tmp_path)
    read_epoch(dataset)
    assert rows_decoded(pickle.loads(pickle.dumps(dataset))) == 0


def test_a_private_cache_where_memory_cannot_be_shared(tmp_path, monkeypatch):
    dataset = make(tmp_path, cache_bytes=400_000)
    with monkeypatch.context() as other_system:
        other_system.setattr(shared_memory, "in_memory", lambda: False)
        read_epoch(dataset)
    assert (
        type(ring_of(dataset)._arena) is cache_memory.PrivateArena and rows_decoded(dataset) > ROWS
    )


@pytest.mark.filterwarnings("ignore:.*was modified")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_changed_in_place_serves_no_stale_rows(tmp_path, workers):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        stored = file.create_dataset("x", data=np.ones((8, 8), "u1"), chunks=(8, 4))
        offset = stored.id.get_chunk_info(0).byte_offset
    dataset = HDF5Dataset(path, "x")
    loader = SafeDataLoader(dataset, batch_size=1, num_workers=workers, persistent_workers=True)
    assert [batch["x"][0, 0] for batch in loader] == [1] * 8 and rows_decoded(dataset) == 8
    before = path.stat()
    with open(path, "r+b") as raw:
        raw.seek(offset)
        raw.write(b"\x02" * 32)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `rsync --inplace -t` may.
    assert [batch["x"][0, 0] for batch in loader] == [2] * 8


def test_a_change_is_warned_of(tmp_path):
    dataset = make(tmp_path)
    dataset[0]
    os.utime(tmp_path / "a.h5", (1, 1))
    with pytest.warns(SafeLoaderWarning, match="modified"):
        dataset[0]


def hold_locks(ring, locked, whole_table):
    ring._arena.lock(ring._offset + table_bytes(0))
    if whole_table:
        ring._arena.lock(ring._offset)
        ring.head[0] += 16  # As far as an insertion gets before it writes its rows.
    locked.send(True)
    signal.pause()


@pytest.mark.parametrize("whole_table", [False, True])
def test_a_killed_process_leaves_no_lock(tmp_path, whole_table):
    dataset, fork = make(tmp_path), multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    holder = fork.Process(target=hold_locks, args=(ring_of(dataset), theirs, whole_table))
    holder.start()
    with ThreadPoolExecutor(1) as pool:
        try:
            assert ours.poll(60)
            reading = pool.submit(dataset._read_batch, np.array([0, 16, 32]))
            while not (whole_table or reading.done() or rows_decoded(dataset) == 32):
                threading.Event().wait(0.01)  # The free bands come before the wait.
            threading.Event().wait(0.1)
            assert not reading.done()
        finally:
            holder.kill()
            holder.join()
        assert np.array_equal(reading.result(60)["x"], VALUES[[0, 16, 32]])
    read_epoch(dataset, num_workers=2)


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
