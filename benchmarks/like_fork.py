"""What a short epoch costs in an ordinary project, beside torch's forked workers."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from torch.utils.data import DataLoader

from benchmarks.measure import Effort, interleave
from benchmarks.results import Row, Score
from tango_safeloader import SafeDataLoader


def slow_imports(folder: Path, effort: Effort) -> Iterator[Row]:
    scores = _short_epochs(640, 3 * effort.repeats)
    work = "A later 20-batch epoch, with slow imports and slow code at a module's top level"
    yield Row(work, "ms", scores["ours"], scores["stock fork"], goal=1)


def million_records(folder: Path, effort: Effort) -> Iterator[Row]:
    scores = _short_epochs(1_000_000, 3 * effort.repeats)
    work = "That epoch with a million small records"
    yield Row(work, "ms", scores["ours"], scores["stock fork"], goal=1 / 1.2)


def hung_fork(folder: Path, effort: Effort) -> Iterator[Row]:
    """Each trial is a new process, as one remembers a hang and keeps its fork server."""

    def first_batch(method: str) -> float:
        command = [sys.executable, "-m", "benchmarks.hung_fork", method]
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, check=True
        )
        return float(done.stdout)

    methods = ("auto", "forkserver")
    times = interleave({method: partial(first_batch, method) for method in methods}, effort.repeats)
    more = statistics.median(times["auto"]) - statistics.median(times["forkserver"])
    yield Row("What a hung fork adds to one clean start", "s", Score("ours", more), goal=3)


def _short_epochs(records: int, repeats: int) -> dict[str, Score]:
    from benchmarks.ordinary_project import Annotations  # Its imports are slow.

    dataset = Annotations(records)
    ours = SafeDataLoader(dataset, 32, num_workers=2)
    stock = DataLoader(dataset, 32, num_workers=2, multiprocessing_context="fork")
    if [batch.tolist() for batch in ours] != [batch.tolist() for batch in stock]:
        raise RuntimeError("The two loaders give different batches.")
    trials = {
        "ours": _timed(lambda: list(ours)),
        "stock fork": _timed(lambda: list(stock)),
    }
    times = interleave(trials, repeats)
    return {name: Score(name, 1e3 * statistics.median(times[name])) for name in times}


def _timed(work: Callable[[], object]) -> Callable[[], float]:
    def trial() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return trial
