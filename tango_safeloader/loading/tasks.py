"""One epoch's tasks. Each is a batch's indices, and the key that its randomness comes from."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from tango_safeloader.loading.samplers import is_ordered
from tango_safeloader.loading.seeding import Streams, derive
from tango_safeloader.machine import rank_and_world_size

_NEVER_SHARDED = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def row_sampler(index_sampler: Any) -> Any:
    """The sampler of single indices, through torch's plain batching."""
    plain = (
        isinstance(index_sampler, BatchSampler)
        and type(index_sampler).__iter__ is BatchSampler.__iter__
    )
    return index_sampler.sampler if plain else index_sampler


@dataclass
class Tasks:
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
        if is_ordered(sampler) or type(sampler) is SequentialSampler:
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


class PrivateStream:
    """Global generators of its own for a run of calls, each going on where the last one stopped."""

    def __init__(self, key: int) -> None:
        self._streams, self._key = Streams({}), key
        self._states: list[Any] | None = None

    def call(self, function: Any, *args: Any) -> Any:
        return self._streams.aside(self._resume, function, args)

    def _resume(self, function: Any, args: tuple[Any, ...]) -> Any:
        if self._states is None:
            self._streams.seed(self._key)
        else:
            self._streams.restore(self._states)
        try:
            return function(*args)
        finally:
            self._states = self._streams.save()
