"""Copying a batch of rows out of a map or the cache, in as few calls to numpy as can be."""

import weakref
from typing import Any

import numpy as np

from tango_safeloader._hdf5.chunks.cache import ChunkCache

ALIGNED_ROWS = 8
"""So many rows or more go into the cache at a multiple of a row's size, which ``take`` needs."""

_LONG_ROW_BYTES = 4 << 10
_MAX_LISTED = 1 << 20
_BANDS_PER_READ = 4  # Looking up all bands is paid for once a quarter as many rows have been read.
_NONE = np.zeros(0, np.int64)


class CachedRows:
    """The rows of one array in one cache, whose bands have consecutive tags."""

    def __init__(self, cache: ChunkCache, first_tag: int, bands: int, row_bytes: int) -> None:
        self.cache = weakref.ref(cache)
        self._first_tag, self._bands, self._row_bytes = first_tag, bands, row_bytes
        self._reads = 0
        self._listed: tuple[np.ndarray, int] | None = None
        """Once every band is cached: the row of the ring where each starts, and the lowest of
        their positions."""

    def read(
        self, cache: ChunkCache, bands: np.ndarray, within: np.ndarray, out: np.ndarray
    ) -> np.ndarray | None:
        """Copy the rows that are cached. Returns the places of the others, or ``None`` for all."""
        if listed := self._listed:
            starts, oldest = listed
            _as_rows(cache.ring, self._row_bytes).take(starts[bands] + within, 0, out, "clip")
            if oldest >= cache.oldest():
                return _NONE
            self._listed = None
        positions = cache.find_all(bands + self._first_tag)
        if positions[positions.argmax()] < cache.oldest():
            return None
        gather(cache.ring, positions % cache.capacity + within * self._row_bytes, out)
        missing = (positions < cache.oldest()).nonzero()[0]
        self._reads += 0 if len(missing) else len(bands)
        if self._bands <= min(self._reads * _BANDS_PER_READ, _MAX_LISTED):
            self._list(cache)
        return missing

    def _list(self, cache: ChunkCache) -> None:
        self._reads = -8 * self._bands  # If this fails, it is not soon tried again.
        positions = cache.find_all(np.arange(self._bands) + self._first_tag)
        starts, misaligned = np.divmod(positions % cache.capacity, self._row_bytes)
        if positions.min() >= cache.oldest() and not misaligned.any():
            self._listed = starts, int(positions.min())


def gather(memory: Any, offsets: np.ndarray, out: np.ndarray) -> None:
    """Fill each row of ``out`` with the bytes at its offset."""
    size = out.shape[1]
    if size < _LONG_ROW_BYTES:
        row_at_each_byte = np.ndarray((len(memory) - size + 1, size), np.uint8, memory, 0, (1, 1))
        out[...] = row_at_each_byte[offsets]
        return
    source, target, start = memoryview(memory), out.data.cast("B"), 0  # One copy, not numpy's two.
    for offset in offsets.tolist():
        target[start : (start := start + size)] = source[offset : offset + size]


def _as_rows(memory: np.ndarray, size: int) -> np.ndarray:
    return np.ndarray((len(memory) // size, size), np.uint8, memory)
