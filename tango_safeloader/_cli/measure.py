"""Timing a loader: at one worker count, and part by part."""

import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tango_safeloader._hdf5.io.pace import Pace
from tango_safeloader._loader.collate import reads_columns
from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._pickling.portable import without_portable
from tango_safeloader._steps.model.whole_pass import WholePass
from tango_safeloader._steps.ranks.team import Team
from tango_safeloader._util.errors import InputError

_TRANSFORM_NAMES = ("transform", "transforms", "target_transform")  # Ours, and torchvision's.

_STORAGE_SHOWN_FROM = 0.05  # Of the time.


@dataclass
class Measurement:
    """How a loader did with one worker count."""

    num_workers: int
    samples_per_second: float
    first_batch_seconds: float
    memory_bytes: int | None
    """The proportional set size of this process and its workers. Only Linux reports it."""


def measure(options: dict[str, Any], num_workers: int, seconds: float) -> Measurement:
    """Reads whole epochs for as long as asked, so that the cost of starting workers counts."""
    batches = _epoch_after_epoch(SafeDataLoader(**{**options, "num_workers": num_workers}))
    started = time.perf_counter()
    next(batches)
    first_batch = time.perf_counter() - started
    memory = _memory()
    samples, elapsed = _read_for(batches, seconds)
    memory = memory and max(memory, _memory() or 0)
    return Measurement(num_workers, samples / elapsed, first_batch, memory)


def seconds_per_sample(options: dict[str, Any], seconds: float, transfer: bool) -> dict[str, float]:
    """The time of each stage. A stage is left out if it cannot be told apart from reading."""
    loader: Any = SafeDataLoader(**{**options, "num_workers": 0})
    stages = {"transform": list(_transforms(loader.dataset))}
    if not _reads_whole_batches(loader):
        stages["collation"] = [(loader, "collate_fn")]
    try:
        costs, batch, count = _time_stages(loader, stages, seconds)
    except Exception:  # The dataset may do more with a transform than call it, as to loop over it.
        costs, batch, count = _time_stages(loader, {**stages, "transform": []}, seconds)
    if transfer:
        costs["transfer"] = _transfer_seconds(batch, loader.start_method, seconds / 2) / count
    return costs


def _time_stages(
    loader: Any, stages: dict[str, list[tuple[Any, str]]], seconds: float
) -> tuple[dict[str, float], Any, int]:
    """Times the attributes that ``stages`` name. Also gives a batch, and its number of samples."""
    spent = {stage: 0.0 for stage, places in stages.items() if places}
    with ExitStack() as undo:
        for stage, places in stages.items():
            for holder, name in places:
                undo.callback(vars(holder).update, {name: vars(holder)[name]})
                vars(holder)[name] = _Timed(vars(holder)[name], spent, stage)
        batches = _epoch_after_epoch(loader)
        batch, count = next(batches)
        spent.update(dict.fromkeys(spent, 0.0))
        waited = Pace.waited_seconds
        samples, elapsed = _read_for(batches, seconds)
    if (waited := Pace.waited_seconds - waited) > elapsed * _STORAGE_SHOWN_FROM:
        spent = {"storage": waited, **spent}
    spent = {"reading": max(0, elapsed - sum(spent.values())), **spent}
    return {stage: total / samples for stage, total in spent.items()}, batch, count


def _epoch_after_epoch(loader: Any) -> Iterator[tuple[Any, int]]:
    whole = WholePass(loader, Team())
    while True:
        empty = True
        for part in whole.parts():
            empty = False
            yield part.batch, part.samples
        if empty:
            raise InputError("The loader gives no batches.")


def _read_for(batches: Iterator[tuple[Any, int]], seconds: float) -> tuple[int, float]:
    samples, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or not samples:
        samples += next(batches)[1]
    return samples, elapsed


@dataclass
class _Timed:
    """A function that adds its running time to ``spent[stage]``."""

    function: Callable[..., Any]
    spent: dict[str, float]
    stage: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The total is read first, so that a transform within another is not counted twice.
        before, started = self.spent[self.stage], time.perf_counter()
        try:
            return self.function(*args, **kwargs)
        finally:
            self.spent[self.stage] = before + time.perf_counter() - started


def _transforms(dataset: Any) -> Iterator[tuple[Any, str]]:
    """Each attribute that holds a transform, also in what ``Subset`` and its like wrap."""
    dataset = without_portable(dataset)
    attributes = getattr(dataset, "__dict__", {})
    yield from ((dataset, name) for name in _TRANSFORM_NAMES if callable(attributes.get(name)))
    if "dataset" in attributes:
        yield from _transforms(attributes["dataset"])
    if isinstance(parts := attributes.get("datasets"), (list, tuple)):
        for part in parts:
            yield from _transforms(part)


def _reads_whole_batches(loader: Any) -> bool:
    """Such a loader never calls its collator, and would if that were swapped for a timed one."""
    source = columnar_source(loader.dataset)
    if not (source and reads_columns(loader.collate_fn) and len(loader.dataset)):
        return False
    return source.dataset._read_batch(np.zeros(1, np.int64)) is not None


@dataclass
class _Repeated:
    """A dataset that gives one ready batch without end, so that only the transfer is timed."""

    batch: Any

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> Any:
        return self.batch


def _transfer_seconds(batch: Any, start_method: str | None, seconds: float) -> float:
    """How long one batch takes to arrive from a worker that has it ready."""
    options: Any = {"num_workers": 1, "start_method": start_method, "collate_fn": lambda same: same}
    dataset = _Repeated(batch)
    loader: Any = SafeDataLoader(dataset, None, sampler=range(sys.maxsize), **options)
    batches = ((batch, 1) for batch in loader)
    next(batches)
    count, elapsed = _read_for(batches, seconds)
    return elapsed / count


def _memory() -> int | None:
    total = 0
    for pid in (os.getpid(), *(child.pid for child in multiprocessing.active_children())):
        try:
            found = re.search(r"^Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)
        except OSError:
            continue
        total += int(found[1]) * 1024 if found else 0
    return total or None
