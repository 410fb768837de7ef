"""Undoing HDF5's gzip, shuffle and checksum filters, faster than HDF5 and outside its lock."""

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import deflate
import numpy as np
from h5py import h5z

from tango_safeloader._hdf5.array_layout import Filter

_CHECKSUM_BYTES = 4
_MODULUS = 0xFFFF
_SUM_WIDTH = 512
_PLUGIN_PACKAGES = ("hdf5plugin", "bitshuffle.h5")


def imported_plugins() -> list[str]:
    """The packages that have given HDF5 further filters, by being imported in this process."""
    return [name for name in _PLUGIN_PACKAGES if name in sys.modules]


class Pipeline:
    """The filters of one dataset. A chunk that does not decode raises some ``Exception``."""

    def __init__(self, steps: list[tuple[int, Callable[[Any], Any]]], verifies: bool) -> None:
        self._steps = steps
        self.verifies = verifies
        """Whether bytes that never went through the filters would be noticed."""

    @staticmethod
    @lru_cache(maxsize=1024)
    def undoing(filters: tuple[Filter, ...], chunk_bytes: int) -> "Pipeline | None":
        """``None`` if one of the filters is not known here."""
        codes = [code for code, _ in filters]
        steps: list[tuple[int, Callable[[Any], Any]]] = []
        for position, (code, values) in enumerate(filters):
            undo: Callable[[Any], Any]
            if code == h5z.FILTER_DEFLATE:
                # netCDF puts the checksum inside the compressed bytes.
                inside = codes[:position].count(h5z.FILTER_FLETCHER32)
                undo = partial(_inflate, chunk_bytes + inside * _CHECKSUM_BYTES)
            elif code == h5z.FILTER_SHUFFLE and values:
                undo = partial(_unshuffle, values[0])
            elif code == h5z.FILTER_FLETCHER32:
                undo = _strip_checksum
            else:
                return None
            steps.insert(0, (1 << position, undo))
        return Pipeline(steps, verifies=set(codes) != {h5z.FILTER_SHUFFLE})

    def decode(self, skipped: int, data: Any) -> Any:
        """``skipped`` has a bit set for each filter that this chunk was stored without."""
        for bit, undo in self._steps:
            if not skipped & bit:
                data = undo(data)
        return data


def _inflate(size: int, data: Any) -> Any:
    return deflate.zlib_decompress(data, size)


def _unshuffle(width: int, data: Any) -> Any:
    if width == 1:
        return data
    source = np.frombuffer(data, np.uint8)
    whole = len(source) - len(source) % width
    result = np.empty_like(source)
    # A plane at a time: numpy's own transpose would loop over `width` bytes innermost.
    for byte, plane in enumerate(source[:whole].reshape(width, -1)):
        result[byte:whole:width] = plane
    result[whole:] = source[whole:]
    return result


def _strip_checksum(data: Any) -> Any:
    view = memoryview(data)
    body, stored = view[:-_CHECKSUM_BYTES], view[-_CHECKSUM_BYTES:]
    if _fletcher32(body) != int.from_bytes(stored, "little"):
        raise ValueError("The checksum does not match.")
    return body


def _fletcher32(data: memoryview) -> int:
    """HDF5's variant: big-endian words, and sums that are 0 only if every word is."""
    count = (len(data) + 1) // 2
    words = np.zeros((-(-count // _SUM_WIDTH), _SUM_WIDTH), ">u2")
    words.reshape(-1).view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
    # The second sum weighs word i by count - i. Row and column totals give it without overflow.
    rows, columns = words.sum(1, np.int64), words.sum(0, np.int64)
    first = int(rows.sum())
    if not first:
        return 0
    by_row = int(rows % _MODULUS @ np.arange(len(rows)))
    second = count * first - _SUM_WIDTH * by_row - int(columns @ np.arange(_SUM_WIDTH))
    return ((second - 1) % _MODULUS + 1) << 16 | ((first - 1) % _MODULUS + 1)
