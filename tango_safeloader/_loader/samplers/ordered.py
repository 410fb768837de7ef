"""Samplers that work out a whole epoch's order at once, from a seed and the epoch's number."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tango.integrations.torch import Sampler
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._loader.samplers.share import (
    ALONE,
    RankShare,
    accelerate_deals_batches,
    share_for_another_loader,
    share_of_this_rank,
)
from tango_safeloader._loader.seeds.seeding import derive, draw_seed
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import Raw, integer
from tango_safeloader._util.machine import available_memory

_AT_ONCE = 1 << 14  # Indices made into Python ints at a time, to bound memory.
_LISTED_UP_TO = 1 << 31  # Samples. A larger dataset's order is computed as it is needed.
_ALWAYS_FITS = 1 << 24  # Samples. For so few, the memory is not looked at.


class Ordered:
    """A sampler that moves to the next epoch at each pass, even without ``set_epoch``."""

    epoch = 0

    def order(self, epoch: int, loader_seed: int | None, share: RankShare) -> "Indices":
        """What a process with that share of the data reads in that epoch."""
        raise NotImplementedError

    def length(self, share: RankShare) -> int:
        """That of ``order``."""
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        self.epoch += 1
        yield from in_pieces(self.order(self.epoch - 1, None, self._share_by_itself()), 0)

    def __len__(self) -> int:
        return self.length(self._share_by_itself())

    def _share_by_itself(self) -> RankShare:
        """Its share when something other than a safe loader iterates it."""
        return share_for_another_loader()


def is_ordered(sampler: Any) -> bool:
    """Whether ``order`` may be used in place of iterating, which a subclass may have changed."""
    return getattr(type(sampler), "__iter__", None) is Ordered.__iter__


def row_sampler(index_sampler: Any) -> Any:
    """The sampler of single indices, through torch's plain batching."""
    plain = getattr(type(index_sampler), "__iter__", None) is BatchSampler.__iter__
    return index_sampler.sampler if plain else index_sampler


def in_pieces(order: Any, start: int) -> Iterator[Any]:
    """The elements of an order from ``start`` on, as Python's own values."""
    for first in range(start, len(order), _AT_ONCE):
        piece = order[first : first + _AT_ONCE]
        yield from piece if type(piece) is range else piece.tolist()


def require_memory(sampler: Any, samples: int, bytes_each: int = 48) -> None:
    """Refuse at once an order that would not fit, rather than be killed while making it."""
    if samples > _ALWAYS_FITS and samples * bytes_each > available_memory():
        raise _too_many(sampler, samples, bytes_each)


@dataclass(frozen=True)
class HugeOrder:
    """An order that takes no memory: the ``places`` in a permutation of ``range(size)``.

    A place beyond the end wraps round. With no seed, the permutation is the identity.
    """

    size: int
    seed: int | None
    places: range

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, piece: slice) -> np.ndarray:
        places = self.places[piece]
        values = np.fromiter(places, np.uint64, len(places)) % np.uint64(self.size or 1)
        outside = np.full(len(values), self.seed is not None)
        while outside.any():  # Going on from a value that is too large keeps it a permutation.
            values[outside] = self._scramble(values[outside])
            outside = values >= np.uint64(self.size)
        return values.astype(np.int64)

    def _scramble(self, values: np.ndarray) -> np.ndarray:
        """A Feistel network, which permutes the numbers that have an even count of bits."""
        half = np.uint64((self.size.bit_length() + 1) // 2)
        left, right = values >> half, values & np.uint64((1 << int(half)) - 1)
        for step in range(6):
            mixed = (right + np.uint64(derive(self.seed, step))) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        return (left << half) | right


Indices = np.ndarray | HugeOrder


class Shuffle(Ordered, RandomSampler):
    """What ``shuffle=True`` uses. Without a seed, it has the order of torch's ``RandomSampler``."""

    def __init__(self, data_source: Any, seed: int | None) -> None:
        RandomSampler.__init__(self, data_source)
        self.seed = seed

    def length(self, share: RankShare) -> int:
        return -(-len(self.data_source) // share.ranks)

    def _share_by_itself(self) -> RankShare:
        return ALONE  # Others take it for a RandomSampler, and split it themselves.

    def order(self, epoch: int, loader_seed: int | None, share: RankShare) -> Indices:
        if share.ranks > 1:  # The loader was made before the process group.
            return Shard(self.data_source, True, loader_seed).order(epoch, loader_seed, share)
        size, generator = len(self.data_source), self.generator  # accelerate sets a generator.
        if self.seed is None and generator is not None and size <= _LISTED_UP_TO:
            return _permutation(self, size, generator)
        seed = draw_seed(generator) if self.seed is None else derive(self.seed, "order", epoch)
        if size > _LISTED_UP_TO:
            return HugeOrder(size, seed, range(size))
        return _permutation(self, size, torch.Generator().manual_seed(seed))


def shuffle_by_generator(dataset: Any, generator: torch.Generator) -> Shuffle | None:
    """``None`` leaves the order to torch's sampler, which lists it, and so has to fit in memory."""
    sampler = Shuffle(dataset, None)
    sampler.generator = generator
    if len(dataset) > _LISTED_UP_TO:
        return sampler
    require_memory(sampler, len(dataset))
    return None


class ByRank(Ordered, DistributedSampler[int]):
    """Gives this rank's share. Unless it is told its rank, it learns that when a pass begins.

    Step ids follow an instance's attributes, so those of the class are set only where they differ.
    """

    _is_told_alone = False
    _total: int | None = None
    """The samples of all ranks together, once it has followed a process group."""

    def __init__(
        self, dataset: Any, num_replicas: int | None, rank: int | None, **options: Any
    ) -> None:
        group = ALONE if num_replicas is None and rank is None else share_of_this_rank()
        own_rank = group.rank if rank is None else rank
        DistributedSampler.__init__(self, dataset, num_replicas or group.ranks, own_rank, **options)
        self._set_total(len(dataset))  # torch divides as floats, which is inexact for a huge one.
        if num_replicas == 1:
            self._is_told_alone = True
        self._follow(share_for_another_loader())

    def length(self, share: RankShare) -> int:
        self._follow(share)
        return self.num_samples

    def _follow(self, share: RankShare) -> None:
        is_told = self._is_told_alone or (self._total is None and self.num_replicas > 1)
        if not is_told and share != (self.rank, self.num_replicas):
            self._total = self.total_size if self._total is None else self._total
            self.rank, self.num_replicas = share
            self._set_total(self._total)
        self._follow_length(len(self.dataset))  # type: ignore[arg-type]

    def _follow_length(self, samples: int) -> None:
        """The dataset may have grown or shrunk since the last pass."""
        if self.num_samples != -(-samples // self.num_replicas) or self._total is not None:
            self._set_total(samples)

    def _set_total(self, samples: int) -> None:
        if self._total is not None:
            self._total = samples
        self.num_samples = -(-samples // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas


class Shard(ByRank):
    """The loader's own split among ranks, in the order of torch's ``DistributedSampler``."""

    def __init__(self, dataset: Any, shuffle: bool, loader_seed: int | None) -> None:
        seed = 0 if loader_seed is None else derive(loader_seed, "order") >> 1
        super().__init__(dataset, None, None, shuffle=shuffle, seed=seed)

    def order(self, epoch: int, loader_seed: int | None, share: RankShare) -> Indices:
        self._follow(share)
        size, seed = len(self.dataset), self.seed + epoch  # type: ignore[arg-type]
        places = range(self.rank, self.total_size, self.num_replicas)
        if not self.shuffle or size > _LISTED_UP_TO:
            return HugeOrder(size, seed if self.shuffle else None, places)
        order = _permutation(self, size, torch.Generator().manual_seed(seed))
        return order.take(np.arange(places.start, places.stop, places.step), mode="wrap")


class SeededShare(ByRank, Sampler):
    """The base of the samplers that a config names: each follows the loader's seed and the rank."""

    _gives_batches = False

    def __init__(self, dataset: Any, seed: Any, num_replicas: int | None, rank: int | None) -> None:
        super().__init__(dataset, num_replicas, rank)
        require_memory(self, len(dataset))
        self._own_seed = None if seed is None else integer("seed", seed)

    def _generator(
        self, purpose: str, epoch: int, loader_seed: int | None
    ) -> np.random.RandomState:
        seed = loader_seed if self._own_seed is None else self._own_seed
        if seed is None:
            is_shared = self.num_replicas > 1 or accelerate_deals_batches()
            seed = 0 if is_shared else draw_seed()  # Ranks need the same order.
        return np.random.RandomState(derive(seed, purpose, epoch) % 2**32)


@Sampler.register("safeloader::block_shuffle")
class BlockShuffleSampler(SeededShare):
    """Shuffles blocks of rows, then the rows within each window of blocks.

    A compressed chunk is then decoded once an epoch, provided that the cache holds two windows.

    :param window: The blocks that are mixed together.
    :param block_size: The rows in a block. By default, an ``HDF5Dataset``'s chunks.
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
        super().__init__(data_source, seed, num_replicas, rank)
        self.window, self.block_size = self.check_arguments(window, block_size)
        self._own_seed = vars(self).pop("_own_seed")  # A step's id follows the attributes' order.
        if self.block_size is None and columnar_source(data_source) is None:
            raise InputError("BlockShuffleSampler needs a block_size, except over an HDF5Dataset.")

    @staticmethod
    def check_arguments(
        window: Any = 32, block_size: Any = None, **_: Any
    ) -> tuple[int, int | None]:
        size = None if block_size is None else integer("block_size", block_size, 1)
        return integer("window", window, 1), size

    def order(self, epoch: int, loader_seed: int | None, share: RankShare) -> np.ndarray:
        self._follow(share)
        generator = self._generator("blocks", epoch, loader_seed)
        blocks = self._blocks()
        block_place = generator.permutation(int(blocks.max(initial=0)) + 1)[blocks]
        everyone = np.resize(np.argsort(block_place, kind="stable"), self.total_size)
        own = everyone[self.rank * self.num_samples : (self.rank + 1) * self.num_samples]
        block_starts = np.flatnonzero(np.diff(blocks[own], prepend=-1))
        for window in np.split(own, block_starts[self.window :: self.window]):
            generator.shuffle(window)
        return own

    def _blocks(self) -> np.ndarray:
        """The block of each index."""
        indices = np.arange(len(self.dataset))  # type: ignore[arg-type]
        source = columnar_source(self.dataset)
        if source is None or self.block_size is not None:
            return indices // (self.block_size or 1)
        dataset, rows = source
        rows = indices if rows is None else rows % max(1, len(dataset))  # type: ignore[arg-type]
        return np.searchsorted(dataset._block_starts(), rows, side="right")


def _permutation(sampler: Any, size: int, generator: torch.Generator) -> np.ndarray:
    require_memory(sampler, size, 8)
    try:
        return torch.randperm(size, generator=generator, device=generator.device).cpu().numpy()
    except (MemoryError, RuntimeError) as error:  # torch's allocator raises the second.
        raise _too_many(sampler, size, 8) from error


def _too_many(sampler: Any, samples: int, bytes_each: int) -> InputError:
    name = "shuffle" if type(sampler) in (Shuffle, Shard) else type(sampler).__name__
    return InputError(
        f"{name} needs about {samples * bytes_each / 1e9:,.1f} GB to order {samples:,} samples "
        "(the dataset's __len__), and there is not that much memory. Draw a part of them in each "
        "epoch, as with RandomSampler(dataset, replacement=True, num_samples=...)."
    )
