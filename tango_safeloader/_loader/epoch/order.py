"""One epoch of a sampler: its batches of indices, from any position, and the same once more."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils import data

from tango_safeloader._loader.collate import reads_columns
from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._loader.epoch.sampler_state import OrderSources
from tango_safeloader._loader.plan import PassPlan
from tango_safeloader._loader.reading.stream_reader import is_stateful
from tango_safeloader._loader.samplers.ordered import Shuffle, in_pieces, is_ordered, row_sampler
from tango_safeloader._loader.seeds.seeding import PrivateStream, Streams, derive

_NEVER_SHARDED = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_END: Any = object()


class Order:
    """Our own samplers start anywhere. Any other is put back as it was, and run up to the place.

    ``snapshots`` say how it was: at ``iter()``, and without a seed also at the first ``next()``.
    torch draws the workers' seed between the two, and a sampler may draw at either.
    """

    def __init__(self, plan: PassPlan, epoch: int) -> None:
        self.index_sampler, self._seed, self._epoch = plan.index_sampler, plan.seed, epoch
        self._plan, self._dataset, self._generator = plan, plan.dataset, plan.generator
        self._rows = rows = row_sampler(self.index_sampler)
        self.is_split = plan.shard is not False and type(rows) is not data.SequentialSampler
        """Whether other ranks may be reading other rows, in step with this one."""
        self.is_ours = is_ordered(rows) or type(rows) is data.SequentialSampler
        stateful = (
            () if self.is_ours or plan.is_plain else filter(is_stateful, (self.index_sampler, rows))
        )
        self.stateful: Any = next(iter(stateful), None)
        """The sampler, if it saves its own place by torchdata's protocol."""
        self._is_seeded = self._seed is not None and not (
            type(rows) is Shuffle and rows.seed is None
        )
        self._is_fixed = type(rows) is data.SequentialSampler or (self.is_ours and self._is_seeded)
        self.snapshots: list[dict[str, Any]] = []
        self._repeats = False

    def batches(self, start: int) -> Iterator[Any]:
        if self._plan.is_plain:
            return self._iterated(start)
        if self._is_fixed:
            return self._slices(start)
        if self._is_seeded or self._repeats:
            return self._with_private_generators(start)
        self.snapshots = [self._snapshot(first=True)]
        return self._after_snapshot(self._from(start))

    def save(self, started: bool) -> list[dict[str, Any]]:
        if self._is_fixed:
            return []
        if not started:  # The next epoch draws from the global generators as they are by then.
            return [self._sources.save()]
        missing = range(len(self.snapshots), 1 if self._is_seeded else 2)
        return [*self.snapshots, *(self._snapshot(first=not number) for number in missing)]

    def load(self, snapshots: list[dict[str, Any]], started: bool) -> None:
        if started:
            self.snapshots, self._repeats = snapshots, bool(snapshots)
        elif snapshots:
            self._sources.restore(snapshots[0])

    @cached_property
    def _sources(self) -> OrderSources:
        if self.is_ours:  # accelerate gives our sampler a generator.
            return OrderSources(None, None, getattr(self._rows, "generator", None))
        owner = self.index_sampler if self.stateful is None else None
        return OrderSources(owner, self._dataset, self._generator)

    def _snapshot(self, first: bool) -> dict[str, Any]:
        snapshot = self._sources.save(attributes=first)
        return snapshot if self._is_seeded else {**snapshot, "global": Streams({}).export()}

    def _after_snapshot(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.snapshots.append(self._snapshot(first=False))
        yield from batches

    def _with_private_generators(self, start: int) -> Iterator[Any]:
        if not self._repeats:
            self.snapshots = [self._snapshot(first=True)]
        stream = self._go_back_to(self.snapshots[0])
        batches = stream.call(self._from, start)
        for snapshot in self.snapshots[1:]:
            stream = self._go_back_to(snapshot)
        while (batch := stream.call(next, batches, _END)) is not _END:
            yield batch
            if self.is_ours:  # It has drawn all that it will.
                yield from batches

    def _go_back_to(self, snapshot: dict[str, Any]) -> PrivateStream:
        if self._repeats:
            self._sources.restore(snapshot)
        # A sampler that splits the data among ranks may rely on their drawing alike.
        rank = self._plan.seeded_as.rank if type(self._rows) in _NEVER_SHARDED else 0
        return PrivateStream(
            snapshot.get("global") or derive(self._seed, "sampler", rank, self._epoch)
        )

    def _from(self, start: int) -> Iterator[Any]:
        return self._slices(start) if self.is_ours else self._iterated(start)

    def _iterated(self, start: int) -> Iterator[Any]:
        batches = itertools.islice(iter(self.index_sampler), start, None)
        # A sampler may refill one list, and we keep a batch's indices until it has been delivered.
        return (batch.copy() if type(batch) is list else batch for batch in batches)

    def _slices(self, start: int) -> Iterator[Any]:
        rows, batcher, plan = self._rows, self.index_sampler, self._plan
        is_listed = is_ordered(rows)
        order = rows.order(self._epoch, self._seed, plan.share) if is_listed else range(len(rows))
        if rows is batcher:
            yield from in_pieces(order, start)
            return
        # A dataset that reads whole batches, in this process, takes them quickest as arrays.
        reads_here = reads_columns(plan.collate_fn) and not plan.num_workers
        as_arrays, size = reads_here and bool(columnar_source(plan.dataset)), batcher.batch_size
        end = len(order) - len(order) % size if batcher.drop_last else len(order)
        for first in range(start * size, end, size):
            piece = order[first : first + size]
            if type(piece) is range:
                yield np.arange(piece.start, piece.stop) if as_arrays else list(piece)
            else:
                yield piece if as_arrays else piece.tolist()
