"""What a short epoch costs in an ordinary project, beside torch's forked workers."""

import pickle
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torch.utils.data import DataLoader

from benchmarks.measure import Effort, interleave
from benchmarks.results import Row, Score
from tango_safeloader import SafeDataLoader


def slow_imports(folder: Path, effort: Effort) -> Iterator[Row]:
    scores = _short_epochs(640, 3 * effort.repeats)
    work = "A later 20-batch epoch, with pandas, scipy and scikit-learn imported"
    yield Row(work, "ms", scores["ours"], scores["stock fork"], goal=1)


def million_records(folder: Path, effort: Effort) -> Iterator[Row]:
    scores = _short_epochs(1_000_000, effort.repeats)
    yield Row(
        "That epoch with a million small records",
        "ms",
        scores["ours"],
        scores["a pickle round trip"],
        goal=2.5,
        peers=[scores["stock fork"]],
        contest=False,
    )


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
        "a pickle round trip": _timed(lambda: pickle.loads(pickle.dumps(dataset))),
    }
    times = interleave(trials, repeats)
    return {name: Score(name, 1e3 * statistics.median(times[name])) for name in times}


def _timed(work: Callable[[], object]) -> Callable[[], float]:
    def trial() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return trial
