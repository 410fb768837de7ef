"""The loader's own costs: resuming an epoch, and collating small values."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from benchmarks.measure import Effort, interleave
from benchmarks.results import Row, Score
from tango_safeloader import SafeCollator, SafeDataLoader

_BATCH, _EARLY, _LATE = 32, 10, 10_000


class _Vectors:
    def __len__(self) -> int:
        return 400_000

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": np.full(128, index, "float32"), "y": index}


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _medians(trials: dict[str, Callable[[], float]], repeats: int) -> list[Score]:
    return [Score(name, statistics.median(v)) for name, v in interleave(trials, repeats).items()]


def resuming(folder: Path, effort: Effort) -> Iterator[Row]:
    """From making a shuffled loader to its first batch, after batch 10,000 and after batch 10."""
    make = partial(SafeDataLoader, batch_size=_BATCH, shuffle=True, seed=0)
    loader = make(_Vectors())
    batches, saved = iter(loader), {}
    for position in range(_LATE + 1):
        state = loader.state_dict() if position in (_EARLY, _LATE) else None
        batch = next(batches)
        if state:
            saved[position] = state, batch["y"].tolist()

    def resume(position: int, workers: int) -> float:
        state, expected = saved[position]
        start = time.perf_counter()
        resumed = make(_Vectors(), num_workers=workers)
        resumed.load_state_dict(state)
        batches = iter(resumed)
        rows = next(batches)["y"].tolist()
        seconds = time.perf_counter() - start
        assert rows == expected
        return seconds

    for workers in (0, 2):
        resume(_EARLY, workers)  # The fork server's own start is not the subject.
        trials = {f"batch {at:,}": partial(resume, at, workers) for at in (_LATE, _EARLY)}
        late, early = _medians(trials, 3 * effort.repeats)
        work = f"Resuming at batch 10,000, with {workers} workers"
        yield Row(work, "s", late, early, 1 / 1.5, contest=False)


def collating(folder: Path, effort: Effort) -> Iterator[Row]:
    """Batches of 64 items, beside torch's ``default_collate``."""
    rows, labels = np.ones((64, 128), "float32"), np.arange(64)
    cases: dict[str, list[Any]] = {
        "dicts of 128 float32 and a label": [
            {"x": x, "y": y} for x, y in zip(rows, labels, strict=True)
        ],
        "pairs of 128 float32 and an int": list(zip(rows, labels.tolist(), strict=True)),
    }

    def rate(collate: Callable[[Any], Any], items: list[Any]) -> float:
        return 500 * len(items) / _seconds(lambda: list(map(collate, itertools.repeat(items, 500))))

    for name, items in cases.items():
        collators = {"ours": SafeCollator(), "default_collate": default_collate}
        trials = {key: partial(rate, collate, items) for key, collate in collators.items()}
        ours, torchs = _medians(trials, 3 * effort.repeats)
        yield Row(f"Collating {name}", "samples/s", ours, torchs)
