"""A ring of decoded rows of one size, which any number of processes fill and read.

    head | (version, position) of each band | rows

``head`` counts the rows ever written. A band's ``position`` is what it was when the band went in,
so the band is still there while ``position >= head - capacity``. All zeros is an empty ring.

A lock on the first byte guards all of it. A lock on a band's entry claims the job of decoding it.
"""

import threading
from typing import Any

import numpy as np

from tango_safeloader.patches import at_fork
from tango_safeloader.storage.cache_memory import PrivateArena
from tango_safeloader.storage.chunks import ChunkReader
from tango_safeloader.storage.readers import groups
from tango_safeloader.storage.threads import for_each

_HEAD_BYTES = 64
_ENTRY_BYTES = 16


def table_bytes(bands: int) -> int:
    return _HEAD_BYTES + bands * _ENTRY_BYTES


class Ring:
    def __init__(
        self, arena: PrivateArena, offset: int, bands: int, capacity: int, row_bytes: int
    ) -> None:
        self._arguments = (arena, offset, bands, capacity, row_bytes)
        self._arena, self._offset, self.capacity = arena, offset, capacity
        self._rows_offset = offset + table_bytes(bands)
        memory = arena.memory
        self.head = np.ndarray(1, np.int64, memory, offset)
        entries = np.ndarray((bands, 2), np.int64, memory, offset + _HEAD_BYTES)
        self._versions, self._positions = entries.T
        self._rows = np.ndarray((capacity, row_bytes), np.uint8, memory, self._rows_offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ring, self._arguments

    def read(
        self, reader: ChunkReader, first_band: int, version: int, rows: np.ndarray, out: np.ndarray
    ) -> None:
        """Read rows of the file whose bands are numbered from ``first_band``."""
        bands, within = np.divmod(rows, reader.layout.band_rows)
        bands += first_band
        with _reading:
            missing = self._copy_hits(bands, within, version, out)
            if missing is None:
                return
            if reader.layout.band_rows == 1:
                # No claims: they would cost as much as the row, which no other worker wants now.
                distinct, places = np.unique(rows[missing], return_inverse=True)
                block = np.empty((len(distinct), out.shape[1]), np.uint8)
                reader.read(distinct, block)
                out[missing] = block[places]
                kept = slice(self.capacity)
                self._insert(distinct[kept] + first_band, version, block[kept])
                return
            contended = []

            def fetch(task: tuple[int, np.ndarray], wait: bool = False) -> None:
                band, places = task[0], missing[task[1]]
                claim = self._offset + table_bytes(band)
                if not self._arena.lock(claim, wait=wait):
                    contended.append(task)
                    return
                try:
                    if self._versions[band] == version:  # Another may have decoded it meanwhile.
                        part = np.empty((len(places), out.shape[1]), np.uint8)
                        if self._copy_hits(bands[places], within[places], version, part) is None:
                            out[places] = part
                            return
                    block = reader.band(band - first_band)
                    self._insert(np.array([band]), version, block)
                    out[places] = block[within[places]]
                finally:
                    self._arena.unlock(claim)

            for_each(fetch, groups(bands[missing]), reader.layout.band_rows * out.shape[1])
            for task in contended:  # Last, and with no other lock held, so none can deadlock.
                fetch(task, wait=True)

    def clear(self) -> None:
        """Give the memory back. Processes that still use the ring find it empty."""
        size = self._rows_offset - self._offset + self._rows.size
        # No thread lock: a finalizer may run anywhere, and no thread here can reach this ring.
        self._arena.lock(self._offset)
        try:
            self._arena.clear(self._offset, size)
        finally:
            self._arena.unlock(self._offset)

    def _copy_hits(
        self, bands: np.ndarray, within: np.ndarray, version: int, out: np.ndarray
    ) -> np.ndarray | None:
        """Copy the rows that are here. Return the places of the others, if there are any."""
        with _table:
            try:
                self._arena.lock(self._offset, exclusive=False)
                positions = self._positions[bands]
                hits = self._versions[bands] == version
                if (oldest := int(self.head[0]) - self.capacity) > 0:
                    hits &= positions >= oldest
                slots = (positions + within) % self.capacity
                if np.count_nonzero(hits) == len(hits):
                    self._rows.take(slots, 0, out, "clip")
                    return None
                out[hits] = self._rows[slots[hits]]
            finally:
                self._arena.unlock(self._offset)
        return np.flatnonzero(~hits)

    def _insert(self, bands: np.ndarray, version: int, block: np.ndarray) -> None:
        """Add bands of equal length, in an order that is safe to be killed at any point of."""
        with _table:
            try:
                self._arena.lock(self._offset)
                head = int(self.head[0])
                self.head[0] = head + len(block)
                self._versions[bands] = 0
                slot = head % self.capacity
                room = self.capacity - slot
                self._arena.write(self._rows_offset + slot * block.shape[1], block[:room])
                self._arena.write(self._rows_offset, block[room:])
                self._positions[bands] = np.arange(
                    head, head + len(block), len(block) // len(bands)
                )
                self._versions[bands] = version
            finally:
                self._arena.unlock(self._offset)


def _after_fork() -> None:
    global _reading, _table
    _reading, _table = threading.Lock(), threading.Lock()


# Locks on a file belong to the process, so its threads need their own.
_reading = threading.Lock()
_table = threading.Lock()

at_fork(after_in_child=_after_fork)
