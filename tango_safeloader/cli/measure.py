"""Timing a loader at one worker count."""

import multiprocessing
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tango_safeloader.loading.loader import SafeDataLoader


@dataclass
class Measurement:
    num_workers: int
    samples_per_second: float
    first_batch_seconds: float
    memory_bytes: int | None
    """The proportional set size of this process and its workers. Only Linux reports it."""


def measure(options: dict[str, Any], num_workers: int, seconds: float) -> Measurement:
    """Reads whole epochs for as long as asked, so that the cost of starting workers counts."""
    loader = SafeDataLoader(**{**options, "num_workers": num_workers})
    started = time.perf_counter()
    batches = iter(loader)
    next(batches)
    first_batch = time.perf_counter() - started
    memory = _memory()
    samples, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or not samples:
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(loader)
        else:
            samples += _size(batch) or loader.batch_size or 1 if loader.batch_sampler else 1
    memory = memory and max(memory, _memory() or 0)
    return Measurement(num_workers, samples / elapsed, first_batch, memory)


def _size(batch: Any) -> int | None:
    if isinstance(batch, (Mapping, list, tuple)):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return next(filter(None, map(_size, parts)), None)
    shape: Any = getattr(batch, "shape", ())
    return shape[0] if len(shape) else None


def _memory() -> int | None:
    total = 0
    for pid in (os.getpid(), *(child.pid for child in multiprocessing.active_children())):
        try:
            found = re.search(r"^Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)
        except OSError:
            continue
        total += int(found[1]) * 1024 if found else 0
    return total or None
