"""The cache of one dataset: how much memory it gets, and how its fields divide that."""

import math
import os
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info

from tango_safeloader import machine
from tango_safeloader.errors import InputError
from tango_safeloader.storage import cache_memory, shared_memory
from tango_safeloader.storage.chunk_cache import Ring, table_bytes
from tango_safeloader.storage.layout import Layout

_AUTO_SHARE = 0.25
_OVERFLOW_SHARE = 0.75  # Data that cannot fit anyway leaves room for the next dataset.


def parse_cache_bytes(value: Any) -> int | str:
    """``"auto"`` or a whole number, from the forms in which a config may give it."""
    if isinstance(value, str) and value == "auto":
        return "auto"
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return int(float(value))
    raise InputError(
        f'cache_bytes must be "auto" or a number of bytes, such as 2e9, or 0 for no cache; '
        f"got {value!r}."
    )


@dataclass
class _Demand:
    """The files that would share a ring: those whose rows of one field have one size."""

    row_bytes: int = 0
    rows: int = 0
    bands: int = 0
    members: list[tuple[int, int, int]] = field(default_factory=list)
    """Each file's number, its first band, and the rows in one of its bands."""

    @property
    def size(self) -> int:
        return table_bytes(self.bands) + self.rows * self.row_bytes


class Cache:
    def __init__(
        self, layouts: Sequence[Sequence[Layout]], lengths: Sequence[int], cache_bytes: int | str
    ) -> None:
        self.places: dict[tuple[int, int], tuple[Ring, int]] = {}
        """For a file and a field that are cached, the ring and the file's first band in it."""
        self.shared = shared_memory.in_memory()
        self.size = 0
        demands = _demands(layouts, lengths)
        if not demands:
            return
        left = _budget(cache_bytes, sum(demand.size for demand in demands.values()))
        # Smallest first: labels should not be evicted for the sake of a few more images.
        ordered = sorted(demands.items(), key=lambda entry: entry[1].size)
        for done, ((column, _), demand) in enumerate(ordered):
            needed = sum(later.size for _, later in ordered[done:])
            share = left if needed <= left else left // (len(ordered) - done)
            left -= self._add_ring(column, demand, min(demand.size, share))
        if cache_bytes == "auto":
            _automatic.add(self)

    def _add_ring(self, column: int, demand: _Demand, size: int) -> int:
        capacity = (size - table_bytes(demand.bands)) // demand.row_bytes
        members = [member for member in demand.members if member[2] <= capacity]
        if not members:
            return 0
        try:
            memory, offset = cache_memory.allocate(size, self.shared)
        except (OSError, MemoryError):  # A limit on address space or file size: read without.
            return 0
        ring = Ring(memory, offset, demand.bands, capacity, demand.row_bytes)
        self.places.update({(file, column): (ring, first) for file, first, _ in members})
        self.size += size
        weakref.finalize(self, _clear, ring, os.getpid()).atexit = False
        return size


def _demands(
    layouts: Sequence[Sequence[Layout]], lengths: Sequence[int]
) -> dict[tuple[int, int], _Demand]:
    demands: dict[tuple[int, int], _Demand] = defaultdict(_Demand)
    for file, length in enumerate(lengths):
        for column, layout in enumerate(layouts[file]):
            if layout.cacheable and length:
                demand = demands[column, layout.row_bytes]
                demand.row_bytes = layout.row_bytes
                demand.members.append((file, demand.bands, min(layout.band_rows, length)))
                demand.rows += length
                demand.bands += -(-length // layout.band_rows)
    return demands


def _budget(cache_bytes: int | str, needed: int) -> int:
    # A worker that makes its own cache was sent none, and so was each of its siblings.
    worker = get_worker_info()
    sharers = worker.num_workers if worker else 1
    if isinstance(cache_bytes, int):
        return cache_bytes // sharers
    allowed = int(machine.available_memory() * _AUTO_SHARE) // machine.local_ranks() // sharers
    left = max(0, allowed - sum(cache.size for cache in _automatic))
    return left if needed <= left else int(left * _OVERFLOW_SHARE)


def _clear(ring: Ring, owner: int) -> None:
    if os.getpid() == owner:
        ring.clear()


_automatic: "weakref.WeakSet[Cache]" = weakref.WeakSet()
