"""What small batches cost on their way from workers, and what many records cost ``check()``."""

import pickle
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.measure import Effort, Trial, batches_per_second, compare, interleave
from benchmarks.results import Row, Score
from tango_safeloader import SafeDataLoader, check

_BATCHES, _ROWS = 300, 64
_RECORDS = 200_000


@dataclass
class Ready:
    """Gives new copies of one finished batch, so that nearly all the time is the transfer's."""

    batch: dict[str, torch.Tensor]

    def __len__(self) -> int:
        return _BATCHES * _ROWS

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError

    def __getitems__(self, indices: list[int]) -> dict[str, torch.Tensor]:
        return {key: values + indices[0] for key, values in self.batch.items()}


@dataclass
class Record:
    path: str
    label: int


def unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def _epochs(cls: Callable[..., Any], dataset: Ready, effort: Effort) -> Iterator[Trial]:
    loader = cls(dataset, _ROWS, collate_fn=unchanged, num_workers=2, persistent_workers=True)
    for number, batch in enumerate(loader):
        if not all((values == number * _ROWS).all() for values in batch.values()):
            raise AssertionError(f"Batch {number} arrived with other values.")

    yield partial(batches_per_second, loader, effort)


def small_batches(folder: Path, effort: Effort) -> Iterator[Row]:
    loaders = {"ours": SafeDataLoader, "torch": partial(DataLoader, multiprocessing_context="fork")}
    for count, width in ((2, 64), (5, 160)):
        dataset = Ready({str(key): torch.zeros(_ROWS, width) for key in range(count)})
        setups = {
            name: {"": partial(_epochs, cls, dataset, effort)} for name, cls in loaders.items()
        }
        scores = compare(setups, effort)
        work = f"Moving dicts of {count} tensors of {width * _ROWS * 4 >> 10} KB from 2 workers"
        yield Row(work, "batches/s", scores["ours"], scores["torch"])


def checking_records(folder: Path, effort: Effort) -> Iterator[Row]:
    records = [Record(f"images/{number}.png", number % 10) for number in range(_RECORDS)]

    def seconds(work: Callable[[], Any]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    trials = {
        "ours": partial(seconds, lambda: check(records).raise_if_failed()),
        "a pickle round trip": partial(seconds, lambda: pickle.loads(pickle.dumps(records))),
    }
    times = interleave(trials, effort.repeats)
    ours, limit = (Score(name, statistics.median(times[name])) for name in trials)
    yield Row(f"`check()` of {_RECORDS:,} dataclass records", "s", ours, limit, contest=False)
