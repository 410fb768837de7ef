"""Samplers that work out a whole epoch's order at once, from a seed and the epoch's number."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tango.integrations.torch import Sampler
from torch.utils.data import DistributedSampler, RandomSampler

from tango_safeloader.errors import InputError
from tango_safeloader.inputs import Raw, integer
from tango_safeloader.loading.columnar import columnar_source
from tango_safeloader.loading.seeding import derive
from tango_safeloader.machine import rank_and_world_size

_AT_ONCE = 1 << 14  # Indices made into Python ints at a time, to bound memory.


class Ordered:
    """A sampler that moves to the next epoch at each pass, even without ``set_epoch``."""

    epoch = 0

    def order(self, epoch: int, loader_seed: int | None) -> np.ndarray:
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        self.epoch += 1
        order = self.order(self.epoch - 1, None)
        for start in range(0, len(order), _AT_ONCE):
            yield from order[start : start + _AT_ONCE].tolist()


def is_ordered(sampler: Any) -> bool:
    """Whether ``order`` may be used in place of iterating, which a subclass may have changed."""
    return getattr(type(sampler), "__iter__", None) is Ordered.__iter__


class Shuffle(Ordered, RandomSampler):
    """What ``shuffle=True`` uses. Without a seed, it has the order of torch's ``RandomSampler``."""

    def __init__(self, data_source: Any, seed: int | None) -> None:
        RandomSampler.__init__(self, data_source)
        self.seed = seed

    def order(self, epoch: int, loader_seed: int | None) -> np.ndarray:
        if self.seed is None and self.generator is not None:  # accelerate sets one for all ranks.
            return torch.randperm(len(self.data_source), generator=self.generator).numpy()
        seed = _draw_seed() if self.seed is None else derive(self.seed, "order", epoch)
        return _permutation(len(self.data_source), seed)


class Shard(Ordered, DistributedSampler[int]):
    """This rank's share, in the order of torch's ``DistributedSampler``."""

    def order(self, epoch: int, loader_seed: int | None) -> np.ndarray:
        size = len(self.dataset)  # type: ignore[arg-type]
        order = _permutation(size, self.seed + epoch) if self.shuffle else np.arange(size)
        return np.resize(order, self.total_size)[self.rank :: self.num_replicas]


@Sampler.register("safeloader::block_shuffle")
class BlockShuffleSampler(Ordered, DistributedSampler[int], Sampler):
    """Shuffles blocks of rows, then the rows within each ``window`` of blocks.

    A compressed chunk is then decoded once an epoch, provided that the cache holds two windows.
    Batches are less well mixed than with ``shuffle=True``. Each rank gets its own blocks.

    ``block_size`` defaults to an ``HDF5Dataset``'s chunks, and ``seed`` to the loader's.
    """

    def __init__(
        self,
        data_source: Any,
        window: Raw[int | str] = 32,
        block_size: Raw[int | str | None] = None,
        seed: Raw[int | str | None] = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        own_rank, world_size = rank_and_world_size()
        rank = own_rank if rank is None else rank
        DistributedSampler.__init__(self, data_source, num_replicas or world_size, rank)
        self.window = integer("window", window, 1)
        self.block_size = None if block_size is None else integer("block_size", block_size, 1)
        self._own_seed = None if seed is None else integer("seed", seed)
        if self.block_size is None and columnar_source(data_source) is None:
            raise InputError("BlockShuffleSampler needs a block_size, except over an HDF5Dataset.")

    def order(self, epoch: int, loader_seed: int | None) -> np.ndarray:
        seed = loader_seed if self._own_seed is None else self._own_seed
        if seed is None:
            seed = _draw_seed() if self.num_replicas == 1 else 0  # Ranks need the same order.
        generator = np.random.RandomState(derive(seed, "blocks", epoch) % 2**32)
        blocks = self._blocks()
        block_place = generator.permutation(int(blocks.max(initial=0)) + 1)[blocks]
        everyone = np.resize(np.argsort(block_place, kind="stable"), self.total_size)
        share = everyone[self.rank * self.num_samples : (self.rank + 1) * self.num_samples]
        block_starts = np.flatnonzero(np.diff(blocks[share], prepend=-1))
        for window in np.split(share, block_starts[self.window :: self.window]):
            generator.shuffle(window)
        return share

    def _blocks(self) -> np.ndarray:
        """The block of each index."""
        indices = np.arange(len(self.dataset))  # type: ignore[arg-type]
        source = columnar_source(self.dataset)
        if source is None or self.block_size is not None:
            return indices // (self.block_size or 1)
        dataset, rows = source
        rows = indices if rows is None else rows % max(1, len(dataset))  # type: ignore[arg-type]
        return np.searchsorted(dataset._block_starts(), rows, side="right")


def _draw_seed() -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_().item())


def _permutation(size: int, seed: int) -> np.ndarray:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu").numpy()
