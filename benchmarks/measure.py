"""Trials in turns, so that a busy moment of the machine falls on every contender alike."""

import gc
import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

from benchmarks.results import Score

T = TypeVar("T")

Trial = Callable[[], float]
Setup = Callable[[], AbstractContextManager[Trial]]
Contender = Mapping[str, Setup]
"""Each setting that is worth trying, by its label."""

# A contender whose trial takes longer than the seconds gets no more than the repeats.
_SLOW_TRIALS = ((20.0, 1), (1.5, 3))


@dataclass(frozen=True)
class Effort:
    repeats: int
    seconds: float
    """How long one trial of throughput lasts."""


def interleave(trials: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    results: dict[str, list[T]] = {name: [] for name in trials}
    wanted = dict.fromkeys(trials, repeats)
    for turn in range(repeats):
        for name, trial in trials.items():
            if turn < wanted[name]:
                start = time.perf_counter()
                results[name].append(trial())
                took = time.perf_counter() - start
                wanted[name] = min([repeats, *(most for slow, most in _SLOW_TRIALS if took > slow)])
    return results


def compare(contenders: Mapping[str, Contender], effort: Effort) -> dict[str, Score]:
    """The median rate of each contender, at the setting that did best in a trial beforehand."""
    with ExitStack() as stack:
        chosen = {name: _best_setting(settings, stack) for name, settings in contenders.items()}
        rates = interleave({name: trial for name, (_, trial) in chosen.items()}, effort.repeats)
    return {name: Score(name, statistics.median(rates[name]), chosen[name][0]) for name in chosen}


def _best_setting(settings: Contender, stack: ExitStack) -> tuple[str, Trial]:
    tried = []
    for label, setup in settings.items():
        own = stack.enter_context(ExitStack())
        trial = own.enter_context(setup())
        tried.append((trial() if len(settings) > 1 else 0.0, label, trial, own))
    *others, (_, label, trial, _) = sorted(tried, key=lambda entry: entry[0])
    for *_, own in others:
        own.close()
    return label, trial


@contextmanager
def isolated(setup: Setup) -> Iterator[Trial]:
    """Run the trials in a process of their own.

    Within a process, and in those forked from it, HDF5 shares one chunk cache among everything
    that opens a dataset. Contenders would inherit each other's cache size and warm chunks.
    """
    gc.collect()  # Or the child would finalize loaders whose workers are not its own.
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(setup, theirs))
    process.start()
    theirs.close()

    def receive() -> float:
        answer = ours.recv()
        if isinstance(answer, str):
            raise RuntimeError(f"A contender failed:\n{answer}")
        return answer

    def trial() -> float:
        ours.send(True)
        return receive()

    try:
        receive()
        yield trial
        ours.send(False)
        process.join(30)
    finally:
        process.kill()
        process.join()


def _serve(setup: Setup, connection: Connection) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    try:
        with setup() as trial:
            connection.send(0.0)
            while connection.recv():
                connection.send(trial())
    except Exception:
        connection.send(traceback.format_exc())


def batches_per_second(loader: Iterable[object], effort: Effort) -> float:
    """Over as many whole epochs as a trial has time for."""
    done, start = 0, time.perf_counter()
    while time.perf_counter() - start < effort.seconds:
        done += sum(1 for _ in loader)
    return done / (time.perf_counter() - start)
