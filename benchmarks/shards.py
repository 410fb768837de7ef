"""Cached files that are read in less usual ways: joined shards, conversions and lists."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from torch.utils.data import DataLoader

from benchmarks.measure import Effort, interleave
from benchmarks.results import Row, Score
from tango_safeloader import SafeDataLoader

_SHARDS, _ROWS, _GROUPS = 4, 4_000, 400


class Reads:
    """Opens its file on first use."""

    def __init__(self, path: Path, read: Callable[[h5py.File, int], Any], length: int) -> None:
        self.path, self.read, self.length, self.file = path, read, length, None

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        if self.file is None:
            self.file = h5py.File(self.path, "r")
        return self.read(self.file, index)


def less_usual(folder: Path, effort: Effort) -> Iterator[Row]:
    path, rows = _write(folder), _SHARDS * _ROWS
    patterns = {
        "Shards in a virtual dataset": (lambda f, i: f["joined"][i], rows, 8),
        "Shards behind external links": (lambda f, i: f[str(i // _ROWS)]["x"][i % _ROWS], rows, 8),
        "`np.array(dataset, dtype=other)`": (
            lambda f, i: np.array(f[f"d{i % _GROUPS}"], "f4"),
            8_000,
            4,
        ),
    }
    for work, (read, length, goal) in patterns.items():
        dataset = Reads(path, read, length)
        theirs = DataLoader(dataset, 64, True, num_workers=2, multiprocessing_context="fork")
        ours = SafeDataLoader(dataset, 64, True, num_workers=2)
        yield _row(work, {"SafeDataLoader": ours, "torch's forked workers": theirs}, goal, effort)
    selections = {"A list": np.arange(12), "A slice": slice(0, 12)}
    loaders = {
        name: SafeDataLoader(Reads(path, partial(_channels, each), 96), num_workers=2)
        for name, each in selections.items()
    }
    yield _row("A list of channels, against a slice of that size", loaders, 0.9, effort, False)


def _channels(selection: Any, file: h5py.File, index: int) -> Any:
    return file["weather"][index % 3, selection]


def _row(
    work: str, loaders: dict[str, Any], goal: float, effort: Effort, contest: bool = True
) -> Row:
    def rate(loader: Any) -> float:
        started = time.perf_counter()
        deque(loader, 0)
        return len(loader.dataset) / (time.perf_counter() - started)

    deque(next(iter(loaders.values())), 0)
    rates = interleave(
        {name: partial(rate, each) for name, each in loaders.items()}, effort.repeats
    )
    ours, against = (Score(name, statistics.median(each)) for name, each in rates.items())
    return Row(work, "samples/s", ours, against, goal, contest=contest)


def _write(folder: Path) -> Path:
    random, joined = np.random.default_rng(0), h5py.VirtualLayout((_SHARDS * _ROWS, 128), "f4")
    with h5py.File(path := folder / "joined.h5", "w") as file:
        for number in range(_SHARDS):
            with h5py.File(folder / f"shard{number}.h5", "w") as shard:
                shard["x"] = random.random((_ROWS, 128), "f4")
                joined[number * _ROWS : (number + 1) * _ROWS] = h5py.VirtualSource(shard["x"])
            file[str(number)] = h5py.ExternalLink(f"shard{number}.h5", "/")
        file.create_virtual_dataset("joined", joined)
        file.update({f"d{number}": random.random((32, 32)) for number in range(_GROUPS)})
        file["weather"] = random.random((3, 13, 360, 720), "f4")
    return path
