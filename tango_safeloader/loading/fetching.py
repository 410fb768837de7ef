"""From a task to a batch. The same code runs in a worker and, with no workers, in the parent."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import _DatasetKind, get_worker_info

from tango_safeloader.loading.collate import SafeCollator
from tango_safeloader.loading.columnar import Source, columnar_source
from tango_safeloader.loading.seeding import Streams, derive
from tango_safeloader.patches import Patch


def reads_batches(collate_fn: Any) -> bool:
    """Whether a columnar dataset may make finished batches, as nothing needs to see the items."""
    return type(collate_fn) is SafeCollator


class Fetcher:
    """Stands in front of torch's fetcher for a map-style dataset."""

    def __init__(self, stock: Any, source: Source | None, seeded: bool, in_worker: bool) -> None:
        self._stock, self._in_worker = stock, in_worker
        self._streams = Streams(_holders(stock.dataset, stock.collate_fn)) if seeded else None
        self._source = source if stock.auto_collation and reads_batches(stock.collate_fn) else None

    def fetch(self, task: tuple[int | None, Any]) -> Any:
        key, indices = task
        if self._source:  # It draws nothing, so needs no seeding.
            dataset, rows = self._source
            wanted = np.asarray(indices)
            if wanted.dtype == np.int64 and wanted.ndim == 1:
                batch = dataset._read_batch(wanted if rows is None else rows[wanted])
                if batch is not None:
                    return batch
                indices = wanted.tolist()
        if self._streams is None or self._in_worker:
            return self._fetch_items(key, indices)
        return self._streams.aside(self._fetch_items, key, indices)

    def _fetch_items(self, key: int | None, indices: Any) -> Any:
        if self._streams is not None and key is not None:
            self._streams.seed(key)
        try:
            return self._stock.fetch(indices)
        except StopIteration as error:  # It would end the epoch early, in silence.
            raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error


@dataclass
class WorkerSetup:
    """Runs in each worker, just before the user's ``worker_init_fn``."""

    seeded: bool
    collate_fn: Any

    def __call__(self) -> None:
        worker = get_worker_info()
        assert worker is not None
        if not self.seeded:
            # Each worker has a copy of the same generators, and would repeat the same draws.
            stored = Streams(_holders(worker.dataset, self.collate_fn), include_global=False)
            stored.seed(derive(worker.seed))

        def create_fetcher(create: Any, kind: int, dataset: Any, *args: Any) -> Any:
            stock = create(kind, dataset, *args)
            if dataset is not worker.dataset:  # A loader that the dataset itself uses.
                return stock
            source = columnar_source(dataset) if reads_batches(stock.collate_fn) else None
            return Fetcher(stock, source, self.seeded, in_worker=True)

        Patch(
            _DatasetKind, "create_fetcher", lambda create: partial(create_fetcher, create)
        ).apply()


def _holders(dataset: Any, collate_fn: Any) -> dict[str, Any]:
    return {"dataset": dataset, "collate_fn": collate_fn}
