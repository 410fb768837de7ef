"""What the machinery itself costs: moving a batch, seeding it, and checking a dataset."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from benchmarks.datasets import Blank, InMemory, only_item
from benchmarks.measure import Contender, Effort, Trial, batches_per_second, compare, interleave
from benchmarks.peers import workers
from benchmarks.results import Row, Score
from tango_safeloader import SafeDataLoader, check

_BATCHES = 500


def _blank(cls: Callable[..., Any], size: int, effort: Effort, count: int, **options: Any) -> Any:
    @contextmanager
    def setup() -> Iterator[Trial]:
        options.update(collate_fn=only_item, num_workers=count, persistent_workers=count > 0)
        loader = cls(Blank(_BATCHES, size), **options)
        for number, batch in enumerate(loader):
            if not batch[0] == batch[-1] == number or batch.nbytes != size:
                raise AssertionError(f"Batch {number} arrived with other values.")

        yield partial(batches_per_second, loader, effort)

    return setup


def transfer(folder: Path, effort: Effort) -> Iterator[Row]:
    stock = partial(DataLoader, multiprocessing_context="fork")
    for kilobytes in (32, 768):
        contenders: dict[str, Contender] = {
            name: {workers(count): _blank(cls, kilobytes << 10, effort, count) for count in (1, 2)}
            for name, cls in (("ours", SafeDataLoader), ("torch", stock))
        }
        scores = compare(contenders, effort)
        work = f"Moving {kilobytes} KB batches from workers"
        yield Row(work, "batches/s", scores["ours"], scores["torch"], 5)


def seeding(folder: Path, effort: Effort) -> Iterator[Row]:
    for count in (0, 1):
        contenders: dict[str, Contender] = {
            name: {"": _blank(SafeDataLoader, 64, effort, count, seed=seed)}
            for name, seed in (("seeded", 1), ("unseeded", None))
        }
        scores = compare(contenders, effort)
        added = 1e6 / scores["seeded"].value - 1e6 / scores["unseeded"].value
        yield Row(
            f"What `seed=` adds to a batch, {workers(count)}", "µs", Score("ours", added), goal=100
        )


def checking(folder: Path, effort: Effort) -> Iterator[Row]:
    names = [f"scans/{number:07}.png" for number in range(1_000_000)]
    dataset = InMemory(np.ones((1_000_000, 256), np.float32), names)

    def trial() -> float:
        start = time.perf_counter()
        check(dataset).raise_if_failed()
        return time.perf_counter() - start

    seconds = statistics.median(interleave({"": trial}, effort.repeats)[""])
    yield Row(
        "`check()` of a 1 GB array and a million strings", "s", Score("ours", seconds), goal=2
    )
