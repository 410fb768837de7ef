"""What a safe loader installs in each worker, in place of torch's fetcher."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import _DatasetKind, get_worker_info

from tango_safeloader._loader.collate import for_worker, reads_columns
from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._loader.reading.comparison import summarize
from tango_safeloader._loader.reading.failures import PackedError
from tango_safeloader._loader.reading.fetcher import (
    Fetcher,
    Outcome,
    Reading,
    StreamFetcher,
    Task,
    holders,
)
from tango_safeloader._loader.seeds.contents import find_generators
from tango_safeloader._loader.seeds.streams import Streams, derive, name_twins
from tango_safeloader._util.patch import Patch


@dataclass
class WorkerFetcher:
    """Called in each worker just before the user's ``worker_init_fn``. Then it makes batches."""

    set_up_storage: Callable[[], None]
    collate_fn: Any
    twins: dict[str, str]
    streamed: bool
    seeded: bool
    skips: bool
    verifies: bool
    any_class: bool
    """Whether a result may name a class that plain pickle cannot."""

    def __call__(self) -> None:
        self.set_up_storage()
        worker = get_worker_info()
        assert worker is not None
        self._worker = worker
        if not (self.seeded or self.streamed):
            # Each worker has a copy of the same generators, and would repeat the same draws.
            self._streams(include_global=False).seed(derive(self._worker.seed))
        Patch(_DatasetKind, "create_fetcher", lambda stock: partial(self._create, stock)).apply()

    def fetch(self, task: Any) -> Any:
        result = self._fetch_and_summarize(task) if self._is_first else self._fetch(task)
        if type(result) is Outcome:
            for failure in filter(None, (*result.skipped, result.fatal)):
                assert isinstance(failure.error, Exception)
                failure.error = PackedError(failure.error, self._worker.id, self.any_class)
        return result

    def _create(self, create: Any, kind: int, dataset: Any, batched: bool, *args: Any) -> Any:
        stock = create(kind, dataset, batched, *args)
        if dataset is not self._worker.dataset:  # A loader that the dataset itself uses.
            return stock
        self._is_first = self.verifies and not self.streamed
        if self.streamed:
            self._fetch: Any = StreamFetcher(stock).fetch
        else:
            source = columnar_source(dataset) if reads_columns(stock.collate_fn) else None
            streams = self._streams() if self.seeded else None
            collate_fn = for_worker(stock.collate_fn)
            fetcher = Fetcher(dataset, collate_fn, batched, source, streams, self.skips)
            self._fetch = fetcher.make_batch
        return self

    def _streams(self, include_global: bool = True) -> Streams:
        stored = find_generators(holders(self._worker.dataset, self.collate_fn))
        self.twins = name_twins(stored, self.twins)
        return Streams(stored, self.twins, include_global)

    def _fetch_and_summarize(self, task: Task) -> Outcome:
        self._is_first = False
        reading: Reading = {}
        states = None if self.seeded else self._streams().export()
        result = self._fetch(task, reading)
        outcome = result if type(result) is Outcome else Outcome(result)
        outcome.reading = {**reading, None: summarize(outcome.batch)}
        outcome.generator_states = states
        return outcome
