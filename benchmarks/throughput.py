"""Timing a stream of shuffled batches, ours or a peer's, and checking what it gave."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.data import BATCH, Source
from benchmarks.datasets import Transform
from benchmarks.measure import Effort, Setup, Trial, isolated

Epoch = Callable[[], Iterable[Any]]

_FIRST_EPOCH_SECONDS = 3.0
_WARMING_BATCHES = 48  # Enough for each of two workers to meet every chunk.


@dataclass(frozen=True)
class Job:
    source: Source
    effort: Effort
    transform: Transform | None = None
    first_epoch: bool = False
    """Every trial starts with no workers and an empty cache."""
    warm_cache: bool = False


class Order:
    """A batch sampler whose epoch can be cut short, so a slow peer ends with nothing in flight."""

    def __init__(self, length: int, warms_cache: bool = False) -> None:
        self.length, self.warms_cache = length, warms_cache
        self.batches = _WARMING_BATCHES if warms_cache else length // BATCH
        self._random = np.random.default_rng(0)

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        rows = self._random.choice(self.length, (self.batches, BATCH), replace=False)
        return iter(rows.tolist())


Peer = Callable[[Order], AbstractContextManager[Epoch]]


def rate(job: Job, epoch: Epoch, at_least: float = 0, at_most: float = np.inf) -> float:
    """Samples a second over whole epochs. The first and last batch are checked, off the clock."""
    count, took, first, batch = 0, 0.0, None, None
    while not count or took < at_least:
        start = end = time.perf_counter()
        for batch in epoch():
            end = time.perf_counter()  # So that winding down after the last batch is not counted.
            first = first or batch
            count += 1
            if end - start > at_most:
                break
        took += end - start
    for kept in (first, batch):
        if kept is None or len(job.source.verify(kept, job.transform)) != BATCH:
            raise AssertionError("A batch has the wrong size.")
    return count * BATCH / took


def ours(job: Job, make_loader: Callable[[], Iterable[Any]]) -> Setup:
    @contextmanager
    def setup() -> Iterator[Trial]:
        loader = make_loader()
        numbers = np.concatenate([job.source.verify(batch, job.transform) for batch in loader])
        if not np.array_equal(np.sort(numbers), np.arange(job.source.length)):
            raise AssertionError("An epoch did not give every row once.")
        if job.first_epoch:
            del loader
            yield lambda: rate(job, partial(iter, make_loader()))
        else:
            yield partial(rate, job, partial(iter, loader), job.effort.seconds)

    return setup


def peer(job: Job, start: Peer) -> Setup:
    @contextmanager
    def warm() -> Iterator[Trial]:
        order = Order(job.source.length, job.warm_cache)
        whole = job.source.length // BATCH
        with start(order) as epoch:
            order.batches = order.batches if job.warm_cache else 2
            speed = rate(job, epoch)
            for _ in range(4):
                wanted = 2 * round(speed * job.effort.seconds / BATCH / 2)
                before, order.batches = order.batches, min(whole, max(2, wanted))
                if order.batches < 1.5 * before:
                    break
                speed = rate(job, epoch)
            yield partial(rate, job, epoch, job.effort.seconds / 2)

    @contextmanager
    def cold() -> Iterator[Trial]:
        with start(Order(job.source.length)) as epoch:
            yield partial(rate, job, epoch, at_most=_FIRST_EPOCH_SECONDS)

    @contextmanager
    def cold_each_time() -> Iterator[Trial]:
        def trial() -> float:
            with isolated(cold) as once:
                return once()

        yield trial

    return cold_each_time if job.first_epoch else partial(isolated, warm)
