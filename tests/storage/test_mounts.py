"""Files on a mount whose every request takes a while, and is counted."""

import logging
import os
import random
import time
from contextlib import ExitStack

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from benchmarks.simulated.mount import CannotMount, mounted
from tango_safeloader import HDF5Dataset, SafeDataLoader
from tango_safeloader._cli.measure import seconds_per_sample
from tango_safeloader._hdf5.io import pace, read_pool
from tango_safeloader._hdf5.io.byte_source import ByteSource
from tango_safeloader._hdf5.io.pace import Pace
from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._steps.mixin import running
from tango_safeloader._steps.waiting import log_waiting

X = np.arange(2000 * 2048, dtype="f4").reshape(2000, 2048)
ORDER = random.Random(0).sample(range(1000), 128)
SHUFFLED = random.Random(1).sample(range(2000), 2000)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    with h5py.File(folder / "a.h5", "w") as file:
        file["x"], file["y"] = X, X[:, :1024] + 1
        file.create_dataset(
            "packed", data=X, chunks=(1, 2048), compression="gzip", compression_opts=0
        )
    time.sleep(0.03)
    return folder


@pytest.fixture
def mount(folder):
    with ExitStack() as stack:
        try:
            yield stack.enter_context(mounted(folder, 0.002, caches_stats=False))
        except CannotMount as reason:
            pytest.skip(str(reason))


class Reads:
    """Each item also says how many reads it made directly, and how many it asked threads for."""

    def __init__(self, path, read):
        self.path, self.read, self.file = path, read, None

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.file = self.file or h5py.File(self.path, "r")
        reads, requested = Direct.reads, Direct.requests
        item = {"x": self.read(self.file, index), "draw": random.random()}
        return item | {"direct": Direct.reads - reads, "late": Direct.requests - requested}


class Direct:
    reads = requests = 0


@pytest.fixture(autouse=True)
def _counting_direct_reads(monkeypatch):
    stock = Pace.note

    def note(self, seconds, size):
        Direct.reads += size > 4096
        stock(self, seconds, size)

    def submit(*arguments, stock=read_pool.ReadPool.submit):
        Direct.requests += 1
        return stock(*arguments)

    monkeypatch.setattr(Pace, "note", note)
    monkeypatch.setattr(read_pool.ReadPool, "submit", submit)


def epoch(loader):
    batches = list(loader)
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


READS = {
    "row": lambda file, index: file["x"][index],
    "shifted": lambda file, index: file["x"][index + 7],
    "strided window": lambda file, index: file["x"][2 * index : 2 * index + 2],
    "part": lambda file, index: file["x"][index, 5:2000],
    "chunk": lambda file, index: file["packed"][index],
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.slow
def test_rows_that_follow_from_the_index_are_read_ahead(folder, as_on_a_mount, name):
    def read(**options):
        dataset = Subset(Reads(folder / "a.h5", READS[name]), ORDER)
        return epoch(SafeDataLoader(dataset, 16, seed=0, num_workers=1, **options))

    ours, plain = read(), read(fast_hdf5=False)
    assert ours["x"].equal(plain["x"]) and ours["draw"].equal(plain["draw"])
    assert 0 < (ours["direct"] + ours["late"]).count_nonzero() <= 6


def test_other_rows_are_read_ahead_from_the_second_epoch(folder, as_on_a_mount):
    dataset = Reads(folder / "a.h5", lambda file, index: file["x"][SHUFFLED[index]])
    loader = SafeDataLoader(dataset, 16, sampler=ORDER, num_workers=1, persistent_workers=True)
    first, second = epoch(loader), epoch(loader)
    assert first["x"].equal(second["x"]) and (first["x"].numpy() == X[SHUFFLED][ORDER]).all()
    assert first["direct"].sum() > 120 and second["direct"].sum() == 0


def test_the_same_rows_of_neighbouring_datasets_are_read_together(folder, as_on_a_mount):
    def read(file, index):
        return np.append(file["x"][row := random.randrange(2000)], file["packed"][row])

    found = epoch(SafeDataLoader(Reads(folder / "a.h5", read), 16, sampler=ORDER, num_workers=1))
    assert found["x"][:, :2048].equal(found["x"][:, 2048:]) and found["direct"].sum() <= 12


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_dataset_reads_its_rows_once_and_asks_for_no_stat(mount, workers):
    dataset = HDF5Dataset(mount.path / "a.h5", ["x", "y"])
    loader = SafeDataLoader(dataset, 16, sampler=ORDER, num_workers=workers)
    before = mount.counts()
    assert (epoch(loader)["x"].numpy() == X[ORDER]).all()
    used = {key: count - before[key] for key, count in mount.counts().items()}
    assert used["bytes"] <= len(ORDER) * (8 + 4 + 4 + 4) * 1024 + (1 << 20)
    assert used["stats"] < 40


@pytest.mark.parametrize("name", ["x", "packed"])
@pytest.mark.parametrize("how", ["batch", "item", "own code"])
@pytest.mark.slow
def test_a_failed_read_names_the_file_and_is_not_remembered(mount, how, name):
    path = mount.path / "a.h5"
    dataset = (
        HDF5Dataset(path, {"x": name})
        if how != "own code"
        else Reads(path, lambda f, i: f[name][i])
    )
    rows = [0]
    loader = SafeDataLoader(
        dataset,
        batch_sampler=[rows],
        num_workers=(how == "own code" and 1) or 0,
        persistent_workers=True,
    )
    read = (lambda: dataset[rows[0]]["x"]) if how == "item" else (lambda: epoch(loader)["x"][0])
    read()
    rows[:] = [700, 800, 900]
    mount.fail_reads()
    with pytest.raises(OSError, match=r"a\.h5"):
        read()
    mount.fail_reads(False)
    assert read().tolist() == X[700].tolist()


@pytest.mark.slow
def test_the_storage_is_named_as_the_bottleneck(mount, caplog):
    dataset = HDF5Dataset(mount.path / "a.h5", "x")
    with running(step := StepDefaults("a", 0)), caplog.at_level(logging.INFO, "tango_safeloader"):
        list(SafeDataLoader(dataset, sampler=ORDER))
        step.waited_seconds, step.storage_seconds = (
            100 * step.waited_seconds,
            100 * step.storage_seconds,
        )
        log_waiting(step, step.waited_seconds)
    assert "The storage is the bottleneck" in caplog.text
    assert "storage" in seconds_per_sample({"dataset": dataset, "shuffle": True}, 0.2, False)


class Zeros(ByteSource):
    def fetch_into(self, offset, out):
        self.fetched.append((offset, len(out)))


@pytest.fixture
def source(monkeypatch):
    monkeypatch.setattr(read_pool, "pool", read_pool.ReadPool())
    source = Zeros("zeros", 1 << 40, Pace(is_slow=True))
    source.fetched = []
    return source


def test_neighbours_are_joined(source):
    source.gather(np.array([5000, 0, 100, 10**6]), np.empty((4, 100), "u1"))
    assert sorted(source.fetched) == [(0, 200), (5000, 100), (10**6, 100)]


@pytest.mark.parametrize("gap", [0, 10**6], ids=["in a row", "apart"])
def test_nothing_is_read_twice_and_memory_is_bounded(source, gap):
    offsets = np.arange(600) * (150_000 + gap)
    source.expect((offset, 150_000) for offset in offsets.tolist())
    assert 32 << 20 < read_pool.pool.held_bytes <= 48 << 20
    for batch in offsets.reshape(-1, 20):
        source.gather(batch, np.empty((20, 150_000), "u1"))
    assert sum(size for _, size in source.fetched) == 600 * 150_000
    assert read_pool.pool.held_bytes == 0


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="needs Linux")
def test_a_local_file_is_mapped_only_once_it_is_cached(folder):
    with open(folder / "a.h5", "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        try:
            os.preadv(file.fileno(), [bytearray(1)], 10**7, os.RWF_NOWAIT)
            pytest.skip("this file system keeps everything in memory")
        except BlockingIOError:
            pass
        except OSError:
            pytest.skip("this file system does not tell what is cached")
    dataset = HDF5Dataset(folder / "a.h5", "x")
    file = dataset._hdf5.sources.open(0)
    assert type(file.entry("/x")) is not np.ndarray
    for _ in range(3):
        assert (epoch(SafeDataLoader(dataset, 500))["x"].numpy() == X).all()
    assert type(file.entry("/x")) is np.ndarray


def test_storage_that_is_no_longer_read_does_not_count_as_slow_for_good(monkeypatch):
    monkeypatch.setattr(pace, "slow", set())
    monkeypatch.setattr(pace, "_TRIAL_EVERY", float("inf"))
    Pace(is_slow=True)
    assert len(list(SafeDataLoader(range(2)))) == 2 and pace.slow
    monkeypatch.setattr(pace, "_TRIAL_EVERY", 0)
    assert len(list(SafeDataLoader(range(2)))) == 2 and not pace.slow
