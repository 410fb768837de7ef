"""Unchanged datasets over very many files or groups: their speed, and their workers' memory."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from torch.utils.data import DataLoader

from benchmarks.measure import Effort
from benchmarks.results import Row, Score
from benchmarks.unchanged import Layout, OpenedOnFirstUse, against_fork
from tango_safeloader import SafeDataLoader

_FILES, _GROUPS = 3_000, 100_000
_VALUES = np.arange(256, dtype="f4")


class FileForEachSample:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __len__(self) -> int:
        return _FILES

    def __getitem__(self, index: int) -> dict[str, Any]:
        with h5py.File(self.folder / f"{index}.h5", "r") as file:
            return _read_sample(file)


def _write_sample(group: h5py.Group, number: int) -> None:
    group.update(values=_VALUES, label=number)


def _read_sample(group: h5py.Group) -> dict[str, Any]:
    return {"values": group["values"][()], "label": group["label"][()]}


def _write_groups(file: h5py.File) -> None:
    for number in range(_GROUPS):
        _write_sample(file.create_group(str(number)), number)


def _read_group(file: h5py.File, index: int) -> dict[str, Any]:
    return _read_sample(file[str(index)])


def _megabytes() -> float:
    """With the shared caches, but without mapped files: the kernel can take those pages back."""
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path("/proc/self/status").read_text())
    return sum(map(int, sizes)) * 1024 / 1e6


class _MemoryGrowth:
    """A collator that gives what its worker has grown by since its first batch."""

    first: float | None = None

    def __call__(self, items: list[Any]) -> float:
        self.first = self.first or _megabytes()
        return _megabytes() - self.first


def _memory(work: str, dataset: Any) -> Row:
    options: dict[str, Any] = dict(shuffle=True, num_workers=2, collate_fn=_MemoryGrowth())
    ours = Score("ours", max(SafeDataLoader(dataset, 64, **options)))
    theirs = max(DataLoader(dataset, 64, multiprocessing_context="fork", **options))
    work = f"{work}: what a worker grows by in the first epoch"
    return Row(work, "MB", ours, Score("stock fork", theirs))


def files(folder: Path, effort: Effort) -> Iterator[Row]:
    (folder := folder / "own-files").mkdir()
    for number in range(_FILES):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            _write_sample(file, number)
    work = f"A file for each of {_FILES:,} samples"
    yield from against_fork(work, partial(FileForEachSample, folder), 64, effort, 1)
    for path in folder.iterdir():
        path.touch()  # So that nothing is known of it again.
    yield _memory(work, FileForEachSample(folder))


def groups(folder: Path, effort: Effort) -> Iterator[Row]:
    with h5py.File(path := folder / "own-groups.h5", "w") as file:
        _write_groups(file)
    dataset = OpenedOnFirstUse(path, Layout(_write_groups, _read_group, _GROUPS))
    yield _memory(f"A group for each of {_GROUPS:,} samples", dataset)
