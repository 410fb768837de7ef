"""The cache of decoded chunks: a ring of bytes that any number of processes fill and read.

    head | hash table | ring

``head`` counts the bytes ever written. A block's *position* is what it was when the block went in,
so the block is still there while ``position >= head - capacity``. A writer moves ``head`` before it
overwrites anything. A reader therefore takes no lock: it copies, and then asks ``oldest``.

A block is known by its *tag*, a number below 2**63. The table's entries hold ``tag ^ position`` and
``position``, so that an entry which is half written matches no tag.
"""

import mmap
import os
import struct
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tango_safeloader._hdf5 import catalog
from tango_safeloader._hdf5.chunks.threads import loader_workers
from tango_safeloader._hdf5.io import arenas

_HEAD = struct.Struct("q")
_ENTRY = struct.Struct("qq")
_WAYS = 4
_BUCKET = struct.Struct(f"{2 * _WAYS}q")
_TABLE_SHARE = 32
_MIN_BYTES = 4096


class ChunkCache:
    """Decoded chunks, kept within a fixed part of an arena."""

    def __init__(self, arena: arenas.Arena, offset: int, size: int) -> None:
        self.arena, self.size, self.shared = arena, size, arena.shared
        self._offset, self._table = offset, offset + _BUCKET.size
        self._buckets = max(16, size // _TABLE_SHARE // _BUCKET.size)
        self._ring_start = self._table + self._buckets * _BUCKET.size
        self.capacity = offset + size - self._ring_start

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, (self.arena, self._offset, self.size)

    @cached_property
    def memory(self) -> Any:
        return self.arena.memory

    @cached_property
    def ring(self) -> np.ndarray:
        """A block starts at ``position % capacity`` in these bytes."""
        return np.ndarray(self.capacity, np.uint8, self.memory, self._ring_start)

    def suits(self, block_bytes: int) -> bool:
        return block_bytes <= self.capacity and self.memory is not None

    @property
    def decoded_bytes(self) -> int:
        """How much of the ring has been filled, counting each lap."""
        return max(0, _HEAD.unpack_from(self.memory, self._offset)[0] - self.capacity)

    def find(self, tag: int) -> int:
        """The position that a block was given, or 0. It may have been overwritten since."""
        bucket = _BUCKET.unpack_from(self.memory, self._table + tag % self._buckets * _BUCKET.size)
        for way in (0, 2, 4, 6):
            position = bucket[way + 1]
            if bucket[way] ^ position == tag:
                return position
        return 0

    def find_all(self, tags: np.ndarray) -> np.ndarray:
        """``find`` for each tag."""
        buckets = self._entries.take(tags % self._buckets, 0)
        checks, positions = buckets.T[::2].copy(), buckets.T[1::2].copy()  # Long last axes.
        return np.maximum.reduce(positions * (checks ^ positions == tags))

    def oldest(self) -> int:
        """Blocks at lower positions than this have been overwritten, or are about to be."""
        return max(1, _HEAD.unpack_from(self.memory, self._offset)[0] - self.capacity)

    def insert(self, tags: Sequence[int], blocks: np.ndarray, alignment: int = 1) -> None:
        """Add equal blocks, one for each tag. A process may be killed at any point of this.

        The first starts in the ring at a multiple of ``alignment``.
        """
        data = blocks.reshape(-1).view(np.uint8).data
        size = len(data) // len(tags)
        with arenas.writing:
            if not self.arena.lock(self._offset):
                return
            try:
                while tags:
                    count = self._append(tags, data, size, alignment)
                    tags, data = tags[count:], data[count * size :]
            except OSError:  # The system has no memory to spare.
                pass
            finally:
                self.arena.unlock(self._offset)

    def claim(self, tag: int, *, wait: bool) -> bool:
        """Take on the job of decoding a block, so that other processes need not."""
        return self.arena.lock(self._table + tag % (self.size - _BUCKET.size), wait=wait)

    def unclaim(self, tag: int) -> None:
        self.arena.unlock(self._table + tag % (self.size - _BUCKET.size))

    @cached_property
    def _entries(self) -> np.ndarray:
        return np.ndarray((self._buckets, 2 * _WAYS), np.int64, self.memory, self._table)

    def _append(self, tags: Sequence[int], data: memoryview, size: int, alignment: int) -> int:
        """Write as many of the blocks as fit before the ring's end, and return their number."""
        memory, capacity = self.memory, self.capacity
        head = _HEAD.unpack_from(memory, self._offset)[0] or capacity  # No position is 0.
        gap = -(head % capacity) % alignment
        fits = head % capacity + gap + size <= capacity  # A block is never split.
        head += gap if fits else -head % capacity
        count = min(len(tags), (capacity - head % capacity) // size)
        _set_head(memory, self._offset, head + count * size)
        self.arena.write(self._ring_start + head % capacity, data[: count * size])
        for tag, position in zip(tags, range(head, head + count * size, size), strict=False):
            at = self._table + tag % self._buckets * _BUCKET.size
            bucket = _BUCKET.unpack_from(memory, at)
            # The entry that this tag has already, or else the oldest.
            ages = [-1 if bucket[i] ^ bucket[i + 1] == tag else bucket[i + 1] for i in (0, 2, 4, 6)]
            at += ages.index(min(ages)) * _ENTRY.size
            _ENTRY.pack_into(memory, at, tag ^ position, position)
        return count


def cache_for(cache_bytes: int | str) -> ChunkCache | None:
    """A cache of that size. ``"auto"`` gives the one that the whole process shares."""
    if isinstance(cache_bytes, str):
        return (_automatic and _automatic()) or use(automatic())
    # A worker that makes its own cache was sent none, and so was each of its siblings.
    size = arenas.mappable(cache_bytes // max(1, loader_workers()))
    if size < _MIN_BYTES:
        return None
    arena, offset = arenas.allocate(size)
    cache = ChunkCache(arena, offset, size)
    weakref.finalize(cache, _empty, arena, offset, size, os.getpid()).atexit = False
    return cache


def use(cache: ChunkCache) -> ChunkCache:
    """Make this the automatic cache, for as long as something else holds it."""
    global _automatic
    _automatic = weakref.ref(cache)
    return cache


def automatic() -> ChunkCache:
    """A new cache, as large as the budget allows beside the catalog."""
    budget = arenas.automatic_budget()
    size = max(_MIN_BYTES, budget - catalog.size_within(budget))
    return ChunkCache(arenas.create(size), 0, size)


def _empty(arena: arenas.Arena, offset: int, size: int, owner: int) -> None:
    """Give a cache's memory back. Processes that still use the cache find it empty."""
    if os.getpid() != owner or not arena.shared or arena.memory is None or not arena.lock(offset):
        return
    try:
        _set_head(arena.memory, offset, _HEAD.unpack_from(arena.memory, offset)[0] + 2 * size)
        pages = -(-size // mmap.PAGESIZE)
        arena.discard(offset + mmap.PAGESIZE, (pages - 1) * mmap.PAGESIZE)  # All but the head's.
    finally:
        arena.unlock(offset)


def _set_head(memory: Any, offset: int, head: int) -> None:
    # One store. `pack_into` would first write zeros, which a reader could see.
    memoryview(memory)[offset : offset + _HEAD.size].cast("q")[0] = head


_automatic: "weakref.ref[ChunkCache] | None" = None
