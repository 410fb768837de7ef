"""What any process has learnt about files, shared with workers and kept from epoch to epoch.

    header | hash tables, each larger than the last | pickled values

A table's entry holds the digest of a file's version and a key, the position of a value, and a
number. It lies in the first free one of a few places in each table that its digest picks. Equal
values are stored once. Nothing is ever overwritten, and an entry's digest is written last, so
readers need no lock. A catalog that is full takes no more.
"""

import pickle
import struct
from functools import cached_property
from typing import Any
from zlib import crc32

from xxhash import xxh3_128_digest

from tango_safeloader._hdf5.io import arenas

_MAX_BYTES = 256 << 20
_MIN_BYTES = 4 << 20
_BUDGET_SHARE = 0.25
_HEADER = struct.Struct("qq")  # The bytes of values in use, and whether the catalog is full.
_PAYLOAD = struct.Struct("qq")
_DIGEST_BYTES = 16
_ENTRY = struct.Struct(f"{_DIGEST_BYTES}sqq")
_ENTRY_BYTES = _ENTRY.size
_PLACES = 4
_LAST_PLACES = 32  # In the last table, since the catalog is full once they are all taken.
_FIRST_ENTRIES = 48_000  # Few, so that a small catalog touches few pages.
_TABLES_START = 64
_TABLE_GROWTH = 7
_LARGEST_VALUE_SHARE = 0.25
_MAX_KEPT = 4096
_MAX_KEPT_BYTES = 1024
_VALUES = 0
"""The version under which each value is listed by its own bytes. No file has it."""


class Catalog:
    """A hash table in shared memory of what processes have learnt about files."""

    def __init__(self, arena: arenas.Arena) -> None:
        self.arena = arena
        self._tables: list[tuple[int, int, int]] = []
        """The offset of each table, its number of first places, and the places that are tried."""
        start, count = _TABLES_START, _FIRST_ENTRIES
        while (end := start + (count + _LAST_PLACES) * _ENTRY_BYTES) <= arena.size // 2:
            is_last = end + (count * _TABLE_GROWTH + _LAST_PLACES) * _ENTRY_BYTES > arena.size // 2
            self._tables.append((start, count, _LAST_PLACES if is_last else _PLACES))
            start, count = end, count * _TABLE_GROWTH
        self._values_start = start
        self._loaded: dict[int, Any] = {}
        """Small values by position, so that one which many keys have is unpickled once."""
        self._added: dict[int, tuple[Any, int]] = {}
        """Small values and their positions by id, so that such a value is pickled once."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, (self.arena,)

    @cached_property
    def _memory(self) -> Any:
        return self.arena.memory

    @property
    def full(self) -> bool:
        return self._memory is not None and bool(_HEADER.unpack_from(self._memory)[1])

    def find(self, version: int, key: str) -> tuple[Any, int] | None:
        """The value and the number that were added. The value must not be changed."""
        if (memory := self._memory) is None:
            return None
        digest = xxh3_128_digest(key.encode(), version)
        at = _TABLES_START + crc32(digest) % _FIRST_ENTRIES * _ENTRY_BYTES
        found, position, number = _ENTRY.unpack_from(memory, at)
        if found != digest:  # Most are in their very first place.
            _, position, number = self._search(digest)
        if (value := self._loaded.get(position)) is None:
            if not position:
                return None
            size = int.from_bytes(memory[position - 8 : position], "little")
            value = pickle.loads(memory[position : position + size])
            _keep(self._loaded, position, value, size)
        return value, number

    def add(self, version: int, key: str, value: Any, number: int = 0) -> None:
        arena = self.arena
        if self._memory is None or self.full:
            return
        position = self._added.get(id(value), (None, 0))[1]
        # Older protocols do not keep an array's byte order.
        data = b"" if position else pickle.dumps(value, 5)
        if len(data) > arena.size * _LARGEST_VALUE_SHARE:
            return
        with arenas.writing:
            if not arena.lock(0):
                return
            try:
                if not position and (position := self._store(data)):
                    _keep(self._added, id(value), (value, position), len(data))
                digest = xxh3_128_digest(key.encode(), version)
                if not (position and self._enter(digest, position, number)):
                    _HEADER.pack_into(self._memory, 0, arena.size, True)
            finally:
                arena.unlock(0)

    def _search(self, digest: bytes) -> tuple[int, int, int]:
        """The offset and payload of the digest's entry. Else zeros, but for a free place if any."""
        memory, code = self._memory, crc32(digest)
        for start, count, places in self._tables:
            start += code % count * _ENTRY_BYTES
            for at in range(start, start + places * _ENTRY_BYTES, _ENTRY_BYTES):
                found, position, number = _ENTRY.unpack_from(memory, at)
                if found == digest or not position:
                    return at, position, number
        return 0, 0, 0

    def _enter(self, digest: bytes, position: int, number: int) -> bool:
        at, present, _ = self._search(digest)
        if at and not present:
            _PAYLOAD.pack_into(self._memory, at + _DIGEST_BYTES, position, number)
            self._memory[at : at + _DIGEST_BYTES] = digest
        return bool(at)

    def _store(self, data: bytes) -> int:
        """The position of a pickled value, or 0 if there is no room for it."""
        memory, digest = self._memory, xxh3_128_digest(data, _VALUES)
        if position := self._search(digest)[1]:
            return position
        used = _HEADER.unpack_from(memory)[0]
        position = self._values_start + used + 8
        if position + len(data) > self.arena.size:
            return 0
        _HEADER.pack_into(memory, 0, used + 8 + len(data), False)
        self.arena.write(position - 8, memoryview(len(data).to_bytes(8, "little") + data))
        return position if self._enter(digest, position, 0) else 0


def _keep(values: dict[int, Any], key: int, value: Any, size: int) -> None:
    if len(values) >= _MAX_KEPT:
        values.clear()
    if size <= _MAX_KEPT_BYTES:
        values[key] = value


def size_within(budget: int) -> int:
    return max(_MIN_BYTES, min(_MAX_BYTES, int(budget * _BUDGET_SHARE)))


def current() -> Catalog:
    """The catalog of this process, which is its parent's in a worker."""
    return _current or renew()


def renew() -> Catalog:
    return use(Catalog(arenas.create(size_within(arenas.automatic_budget()))))


def use(catalog: Catalog) -> Catalog:
    global _current
    _current = catalog
    return catalog


_current: Catalog | None = None
