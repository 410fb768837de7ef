"""First passes over data that is on a simulated mount or server, and in no cache."""

import gc
import itertools
import os
import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from torch.utils.data import DataLoader

from benchmarks.kerchunk_peer import Kerchunk
from benchmarks.measure import Effort, interleave
from benchmarks.results import Row, Score
from benchmarks.simulated.mount import CannotMount, mounted
from benchmarks.simulated.object_store import served
from tango_safeloader import HDF5Dataset, SafeDataLoader

_STOCK = "torch's forked workers"
_STEPS, _WINDOW = 120, 8

Place = Callable[[Path], AbstractContextManager[str]]
"""Makes a folder available, and gives its path or URL."""


@dataclass
class Layout:
    """Some files, and how much of them a trial reads."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    length: int
    samples: int
    batch_size: int
    options: dict[str, Any] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        with h5py.File(folder / "0.h5", "w") as file:
            x = file.create_dataset("x", (self.length, *self.shape), self.dtype, **self.options)
            block = self.noise(self.length // 40)
            for start in range(0, self.length, len(block)):
                x[start : start + len(block)] = np.roll(block, start)
            file["y"] = np.arange(self.length)

    def noise(self, rows: int) -> np.ndarray:
        return (
            np.random.default_rng(0).integers(0, 16, (rows, *self.shape), "u1").astype(self.dtype)
        )

    def item(self, opened: Callable[[int], h5py.File], index: int) -> dict[str, Any]:
        return {key: opened(0)[key][index] for key in "xy"}

    def described(self, place: str) -> HDF5Dataset:
        return HDF5Dataset(f"{place}/0.h5", ["x", "y"])


class Episodes(Layout):
    keys = ("actions", "state", "camera")

    def write(self, folder: Path) -> None:
        frames = self.noise(_STEPS + _WINDOW - 1)
        with h5py.File(folder / "0.h5", "w") as file:
            for number in range(self.length // _STEPS):
                values = (frames[:, 0, 0, :6], frames[:, 0, 1], frames)
                for key, each in zip(self.keys, values, strict=True):
                    file[f"episode_{number}/{key}"] = each + number

    def item(self, opened: Callable[[int], h5py.File], index: int) -> dict[str, Any]:
        number, start = divmod(index, _STEPS)
        group = opened(0)[f"episode_{number}"]
        return {key: group[key][start : start + _WINDOW] for key in self.keys}

    def described(self, place: str) -> HDF5Dataset:
        return HDF5Dataset(f"{place}/0.h5", list(self.keys), groups="episode_*", window=_WINDOW)


class FileForEach(Layout):
    def write(self, folder: Path) -> None:
        for number, values in enumerate(self.noise(self.length)):
            with h5py.File(folder / f"{number}.h5", "w") as file:
                file["x"] = values

    def item(self, opened: Callable[[int], h5py.File], index: int) -> dict[str, Any]:
        return {"x": opened(index)["x"][()]}

    def described(self, place: str) -> HDF5Dataset:
        return HDF5Dataset([f"{place}/{n}.h5" for n in range(self.length)], "x", window="all")


class ByHand:
    """A class for h5py, which keeps the file that it used last open."""

    def __init__(self, layout: Layout, place: str) -> None:
        self.layout, self.place, self.files = layout, place, {}

    def __len__(self) -> int:
        return self.layout.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.layout.item(self.opened, index)

    def opened(self, number: int) -> h5py.File:
        if number not in self.files:
            source: Any = f"{self.place}/{number}.h5"
            if "://" in source:  # fsspec's own cache would read megabytes for each sample.
                import fsspec

                source = fsspec.open(source, cache_type="none").open()
            self.files = {number: h5py.File(source, "r")}
        return self.files[number]


_IMAGE = (3, 224, 224)
_ROWS = Layout("rows", (128,), "f4", 1_000_000, 1024, 32)
_IMAGES = Layout("150 KB images", _IMAGE, "u1", 4_000, 512, 16)
_GZIP = {"chunks": (1, *_IMAGE), "compression": "gzip", "compression_opts": 1}
_GZIP_IMAGES = Layout("gzip images", _IMAGE, "u1", 2_000, 512, 16, _GZIP)
_ON_MOUNT = (
    (_ROWS, 8, 12),
    (_IMAGES, 3, 4),
    (_GZIP_IMAGES, 3, 4),
    (Episodes("episode windows", (3, 16, 16), "f4", 800 * _STEPS, 256, 16), 1.5, 12),
    (Layout("4 MB slices", (1024, 1024), "f4", 120, 48, 2), 1, 1),
    (FileForEach("a file for each sample", _IMAGE, "u1", 130, 128, 4), 1, 1),
)


def on_a_mount(folder: Path, effort: Effort) -> Iterator[Row]:
    try:
        for layout, *goals in _ON_MOUNT:
            yield from _rows("2 ms mount", layout, goals, _mount, folder, effort)
        few = Layout("cached rows", (128,), "f4", 20_000, 4096, 32)
        place = partial(_mount, is_cached=True)
        yield from _rows("Each stat a round trip", few, (15, 15), place, folder, effort)
    except CannotMount as reason:
        print(f"The mount is skipped. {reason}")


def over_http(folder: Path, effort: Effort) -> Iterator[Row]:
    os.environ["TANGO_SAFELOADER_CACHE"] = str(folder / "remote")
    for layout, goal in ((_ROWS, 30), (_IMAGES, 20)):
        yield from _rows("HTTP with 20 ms", layout, (None, goal), _server, folder, effort)
    peer = "batched kerchunk with zarr", partial(Kerchunk, _written(_GZIP_IMAGES, folder))
    yield from _rows("HTTP with 20 ms", _GZIP_IMAGES, (None, 2), _server, folder, effort, peer)
    data = _written(few := Layout("rows", (128,), "f4", 200_000, 0, 64), folder)
    with _server(data) as url:
        loaders = {
            name: SafeDataLoader(few.described(place), 64, shuffle=True, num_workers=2)
            for name, place in (("From the cache", url), ("A local file", str(data)))
        }
        few.described(url).__getitems__(range(few.length))
        trials = {name: partial(_rate, loader, few.length) for name, loader in loaders.items()}
        rates = interleave(trials, effort.repeats).items()
    ours, local = (Score(name, statistics.median(r for r, _ in each)) for name, each in rates)
    yield Row("A second run over a URL: rows", "samples/s", ours, local, goal=0.9, contest=False)


@contextmanager
def _mount(data: Path, is_cached: bool = False) -> Iterator[str]:
    with mounted(data, 0.002, caches_stats=not is_cached) as mount:
        if is_cached:
            (mount.path / "0.h5").read_bytes()
        yield str(mount.path)


@contextmanager
def _server(data: Path) -> Iterator[str]:
    with served(data, 0.02) as (url, _):
        yield url


def _written(layout: Layout, folder: Path) -> Path:
    if not (data := folder / f"cold {layout.name} {layout.length}").exists():
        data.mkdir()
        layout.write(data)
    return data


def _rows(
    setting: str,
    layout: Layout,
    goals: Any,
    place: Place,
    folder: Path,
    effort: Effort,
    peer: tuple[str, Callable[[str], Any]] | None = None,
) -> Iterator[Row]:
    """``peer`` names and makes the dataset to compare with, if that is not the unchanged class."""
    data, sums = _written(layout, folder), set()
    order = np.random.default_rng(0).choice(layout.length, layout.samples + 2, False).tolist()

    def trial(make: Callable[..., Any], dataset_in: Callable[[str], Any]) -> float:
        for path in data.iterdir():
            os.utime(path)  # So that nothing which was learnt of it holds any longer.
        time.sleep(0.02)
        with place(data) as where:
            batches = [[index] for index in order[-2:]]
            options = {"batch_sampler": batches, "num_workers": 2, "persistent_workers": True}
            loader = make(dataset_in(where), **options)
            if "cached" not in layout.name and "://" not in where:
                _evict(Path(where))
            list(loader)  # This starts the workers, which is not timed.
            starts = range(0, layout.samples, layout.batch_size)
            batches[:] = [order[start : start + layout.batch_size] for start in starts]
            rate, checksum = _rate(loader, layout.samples)
            del loader
            gc.collect()
        sums.add(checksum)
        return rate

    by_hand, stock = partial(ByHand, layout), partial(DataLoader, multiprocessing_context="fork")
    contenders = {"unchanged class": by_hand, "HDF5Dataset": layout.described}
    wanted = dict(itertools.compress(zip(contenders, goals, strict=True), goals))
    trials = {name: partial(trial, SafeDataLoader, contenders[name]) for name in wanted}
    rival, its_dataset = peer or (_STOCK, by_hand)
    rates = interleave(trials | {rival: partial(trial, stock, its_dataset)}, effort.repeats)
    assert len(sums) == 1, f"The contenders read different values of {layout.name}."
    scores = {name: Score(name, statistics.median(each)) for name, each in rates.items()}
    for name, goal in wanted.items():
        yield Row(
            f"{setting}: {layout.name}, {name}", "samples/s", scores[name], scores[rival], goal
        )


def _rate(loader: Any, samples: int) -> tuple[float, int]:
    started, checksum = time.perf_counter(), 0
    for batch in loader:
        for values in batch.values():
            checksum = zlib.crc32(values.numpy().reshape(len(values), -1)[:, :16].copy(), checksum)
    return samples / (time.perf_counter() - started), checksum


def _evict(folder: Path) -> None:
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
