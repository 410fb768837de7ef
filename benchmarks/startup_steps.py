"""The Tango steps that time the start of workers. ``startup.py`` runs them with ``tango run``."""

import json
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from tango import Step
from torch.utils.data import DataLoader, Dataset

from benchmarks.data import BATCH, Source, numbers_of
from benchmarks.datasets import InMemory, Recipe, collate_with_process
from benchmarks.measure import interleave
from tango_safeloader import SafeDataLoader

_GIGABYTE = 1 << 30


def _trial(loader: Any, verify: Callable[[Any], Any]) -> dict[str, float]:
    """Time an epoch. Looking at memory is slow, so the clock stops for that."""
    held_before, start = _memory_held(), time.perf_counter()
    batches: list[Any] = []
    result: dict[str, float] = {}
    paused = 0.0
    for batch in loader:
        result.setdefault("first", time.perf_counter() - start)
        batches.append(batch)
        if len(batches) == len(loader):  # The workers are done, and still there.
            pause = time.perf_counter()
            processes = map(psutil.Process, {process for _, process in batches})
            result["memory"] = float(np.mean([each.memory_full_info().pss for each in processes]))
            result["added"] = (_memory_held() - held_before) / _GIGABYTE
            paused = time.perf_counter() - pause
    result["epoch"] = time.perf_counter() - start - paused
    for batch, _ in batches:
        verify(batch)
    return result


def _memory_held() -> int:
    """Of the whole machine, since shared memory that no process has touched belongs to none."""
    found = re.findall(r"^(?:AnonPages|Shmem):\s+(\d+)", Path("/proc/meminfo").read_text(), re.M)
    return 1024 * sum(map(int, found))


def _loader(cls: Any, dataset: Dataset[Any], workers: int, **options: Any) -> Any:
    return cls(
        dataset, BATCH, True, num_workers=workers, collate_fn=collate_with_process, **options
    )


@Step.register("benchmarks::epochs")
class Epochs(Step[None]):
    CACHEABLE = False

    def run(self, path: str, length: int, repeats: int, output: str) -> None:  # type: ignore[override]
        source, recipe = Source(path, length, images=False), partial(Recipe, path, length)
        # In a step, a plain loader is torch's own only if it names a context.
        spawned = partial(_loader, DataLoader, multiprocessing_context="spawn")
        loaders = {
            "ours": _loader(SafeDataLoader, recipe(), 2),
            "ours persistent": _loader(SafeDataLoader, recipe(), 2, persistent_workers=True),
            "plain": _loader(DataLoader, recipe(), 2),
            "ours clean": _loader(SafeDataLoader, recipe(), 2, start_method="forkserver"),
            "stock spawn": spawned(recipe(), 2),
            "stock fork": _loader(DataLoader, recipe(), 2, multiprocessing_context="fork"),
            "stock persistent": spawned(recipe(), 2, persistent_workers=True),
        }
        verify = partial(source.verify, transform=None)
        trials = {name: partial(_trial, loader, verify) for name, loader in loaders.items()}
        for name in ("ours persistent", "stock persistent", "ours clean"):
            trials[name]()
        Path(output).write_text(json.dumps(interleave(trials, repeats)))


@Step.register("benchmarks::large_array")
class LargeArray(Step[None]):
    CACHEABLE = False

    def run(self, repeats: int, output: str) -> None:  # type: ignore[override]
        array = np.empty((_GIGABYTE // 4096, 1024), np.int32)
        array[:] = np.arange(len(array))[:, None]

        def verify(batch: dict[str, Any]) -> None:
            values = batch["x"].numpy()
            if not np.array_equal(values, array[numbers_of(values)]):
                raise AssertionError("A worker read other values than the array has.")

        def trial(cls: Any, dataset: InMemory, **options: Any) -> Callable[[], dict[str, float]]:
            sampler = range(0, len(dataset), len(dataset) // (8 * BATCH))
            options.update(sampler=sampler, num_workers=4, collate_fn=collate_with_process)
            return lambda: _trial(cls(dataset, BATCH, **options), verify)  # A new loader each time.

        trials = {
            "ours": trial(SafeDataLoader, InMemory(array)),
            "stock fork": trial(DataLoader, InMemory(array), multiprocessing_context="fork"),
        }
        Path(output).write_text(json.dumps(interleave(trials, repeats)))
