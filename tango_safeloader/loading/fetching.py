"""An epoch's tasks, and the fetcher that makes a batch of each, in a worker or in the parent."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch.utils import data

from tango_safeloader.loading.collate import SafeCollator
from tango_safeloader.loading.columnar import Source, columnar_source
from tango_safeloader.loading.samplers import is_ordered
from tango_safeloader.loading.seeding import PrivateStream, Streams, derive
from tango_safeloader.machine import rank_and_world_size
from tango_safeloader.patches import Patch

_NEVER_SHARDED = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def row_sampler(index_sampler: Any) -> Any:
    """The sampler of single indices, through torch's plain batching."""
    plain = getattr(type(index_sampler), "__iter__", None) is data.BatchSampler.__iter__
    return index_sampler.sampler if plain else index_sampler


@dataclass
class Tasks:
    """Stands in for the sampler. A task is the seed of a batch's draws, and its indices."""

    index_sampler: Any
    seed: int | None
    epoch: int
    as_arrays: bool

    def __len__(self) -> int:
        return len(self.index_sampler)

    def __iter__(self) -> Iterator[tuple[int | None, Any]]:
        if self.seed is None:
            return zip(itertools.repeat(None), self._indices())
        epoch_key = derive(self.seed, rank_and_world_size()[0], self.epoch)
        keys = (derive(epoch_key, position) for position in itertools.count())
        return zip(keys, self._indices(), strict=False)

    def _indices(self) -> Iterator[Any]:
        sampler = row_sampler(self.index_sampler)
        if is_ordered(sampler) or type(sampler) is data.SequentialSampler:
            return self._slices(sampler)
        return iter(self.index_sampler) if self.seed is None else self._seeded(sampler)

    def _slices(self, sampler: Any) -> Iterator[Any]:
        ordered = is_ordered(sampler)
        order = sampler.order(self.epoch, self.seed) if ordered else np.arange(len(sampler))
        if sampler is self.index_sampler:
            yield from map(int, order)
            return
        size = self.index_sampler.batch_size
        end = len(order) - len(order) % size if self.index_sampler.drop_last else len(order)
        for start in range(0, end, size):
            rows = order[start : start + size]
            yield rows if self.as_arrays else rows.tolist()

    def _seeded(self, sampler: Any) -> Iterator[Any]:
        # A sampler that splits the data among ranks may rely on their drawing alike.
        rank = rank_and_world_size()[0] if type(sampler) in _NEVER_SHARDED else 0
        stream = PrivateStream(derive(self.seed, "sampler", rank, self.epoch))
        indices = stream.call(iter, self.index_sampler)
        end = object()
        while (batch := stream.call(next, indices, end)) is not end:
            yield batch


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
        if self._source:  # Reading whole columns draws nothing, so it needs no seeding.
            dataset, rows = self._source
            wanted = np.asarray(indices)
            if wanted.dtype == np.int64 and wanted.ndim == 1:
                batch = dataset._read_batch(wanted if rows is None else rows[wanted])
                if batch is not None:
                    return batch
                indices = wanted.tolist()
        if self._streams is None or self._in_worker:
            return self._fetch_items(key, indices)
        return self._streams.call_and_restore(self._fetch_items, key, indices)

    def _fetch_items(self, key: int | None, indices: Any) -> Any:
        if self._streams is not None and key is not None:
            self._streams.seed(key)
        try:
            return self._stock.fetch(indices)
        except StopIteration as error:  # torch would take it for the end of the epoch.
            raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error


@dataclass
class WorkerSetup:
    """Runs in each worker, just before the user's ``worker_init_fn``."""

    seeded: bool
    collate_fn: Any

    def __call__(self) -> None:
        worker = data.get_worker_info()
        assert worker is not None
        if not self.seeded:
            # Each worker has a copy of the same generators, and would repeat the same draws.
            stored = Streams(_holders(worker.dataset, self.collate_fn), include_global=False)
            stored.seed(derive(worker.seed))

        def create(create_stock: Any, kind: int, dataset: Any, *args: Any) -> Any:
            stock = create_stock(kind, dataset, *args)
            if dataset is not worker.dataset:  # A loader that the dataset itself uses.
                return stock
            source = columnar_source(dataset) if reads_batches(stock.collate_fn) else None
            return Fetcher(stock, source, self.seeded, in_worker=True)

        Patch(data._DatasetKind, "create_fetcher", lambda stock: partial(create, stock)).apply()


def _holders(dataset: Any, collate_fn: Any) -> dict[str, Any]:
    return {"dataset": dataset, "collate_fn": collate_fn}
