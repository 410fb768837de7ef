"""The files of one dataset, seen as one table: rows run through the files, fields are columns."""

import json
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import astuple
from time import perf_counter
from typing import Any

import numpy as np
import torch

from tango_safeloader.datasets.lookup import find_dataset, opened, release
from tango_safeloader.datasets.open_file import OpenFile, open_lazily, path_shown
from tango_safeloader.errors import InputError
from tango_safeloader.handles.recipe import read_stored
from tango_safeloader.patches import at_fork
from tango_safeloader.storage import shared_memory
from tango_safeloader.storage.cache_budget import Cache
from tango_safeloader.storage.chunks import ChunkReader
from tango_safeloader.storage.layout import Layout
from tango_safeloader.storage.readers import groups

FORMAT = 1

_STALL_SECONDS = 1e-3
_SLOWEST_COPY = 1e9  # Bytes a second.
_BACK_OFF = 20

Allocate = Callable[[int, Layout], tuple[Any, np.ndarray]]
"""Room for some rows: the column to return, and the same memory as an array."""


class Store:
    def __init__(
        self,
        files: Sequence[Any],
        fields: dict[str, str],
        lengths: list[int],
        layouts: list[tuple[Layout, ...]],
        cache_bytes: int | str,
    ) -> None:
        self.files, self.fields, self.cache_bytes = files, fields, cache_bytes
        self.lengths, self.layouts = lengths, layouts
        self.length = sum(lengths)
        self.starts = np.cumsum([0, *lengths[:-1]], dtype=np.int64)
        self._names = tuple(fields.values())
        self._common = _common_layouts(set(layouts))
        self._contiguous = len(files) == 1 and not any(layout.chunks for layout in layouts[0])
        self._row_bytes = sum(layout.row_bytes for layout in layouts[0])
        self._cpus_busy_until = 0.0
        self._open: list[Any] = [None] * len(files)
        self._cache: Cache | None = None
        _stores.add(self)

    @classmethod
    def survey(cls, files: list[Any], fields: dict[str, str], cache_bytes: int | str) -> "Store":
        """Look into every file, and leave none open."""
        known: dict[tuple[Layout, ...], tuple[Layout, ...]] = {}
        lengths, layouts = [], []
        for file in files:
            length, layout = _survey(file, list(fields.values()))
            lengths.append(length)
            layouts.append(known.setdefault(layout, layout))
        return cls(files, fields, lengths, layouts, cache_bytes)

    def encode(self) -> tuple[Any, ...]:
        """The plain data is one new string, so that pickle's memo cannot change a step id."""
        numbers = {layout: number for number, layout in enumerate(dict.fromkeys(self.layouts))}
        data = {
            "format": FORMAT,
            "fields": list(self.fields.items()),
            "lengths": self.lengths,
            "layouts": [[astuple(layout) for layout in layouts] for layouts in numbers],
            "layout_of_file": [numbers[layouts] for layouts in self.layouts],
            "cache_bytes": self.cache_bytes,
        }
        return (json.dumps(data), *self.files)

    @classmethod
    def decode(cls, encoded: tuple[Any, ...], cache: Cache | None) -> "Store":
        data = read_stored(encoded[0], "HDF5Dataset", FORMAT)
        known = [tuple(map(Layout.from_json, layouts)) for layouts in data["layouts"]]
        layouts = [known[number] for number in data["layout_of_file"]]
        store = cls(
            encoded[1:], dict(data["fields"]), data["lengths"], layouts, data["cache_bytes"]
        )
        store._cache = cache
        return store

    def cache(self) -> Cache:
        """Made when first needed, so that copies which are never read reserve nothing."""
        with _making_cache:
            if self._cache is None:
                self._cache = Cache(self.layouts, self.lengths, self.cache_bytes)
            return self._cache

    def close(self) -> None:
        for file in self.files:
            release(file)
        self._open = [None] * len(self.files)
        self._cache = None

    def select(self, rows: np.ndarray) -> dict[str, Any] | None:
        """A short cut to the tensors of one contiguous file. ``None`` where ``read`` is needed."""
        if not self._contiguous or not (selectors := self._opened(0).selectors):
            return None
        if (start := perf_counter()) < self._cpus_busy_until:
            return None
        index = torch.from_numpy(rows.copy())  # It may be read-only or reversed.
        try:
            batch = {key: selectors[number](index) for number, key in enumerate(self.fields)}
        except (IndexError, RuntimeError):  # A row is negative or out of range.
            return None
        # torch waits for all its threads, and on busy CPUs that takes many times as long as one
        # thread's copy. After such a wait, do without them for long enough to make up for it.
        took = perf_counter() - start
        if took > _STALL_SECONDS and took > len(rows) * self._row_bytes / _SLOWEST_COPY:
            self._cpus_busy_until = start + min(_BACK_OFF * took, 1.0)
        return batch

    def read(self, rows: np.ndarray, allocate: Allocate) -> list[Any]:
        """A column for each field: what ``allocate`` made, or else a list of h5py's values."""
        rows = self._in_range(rows)
        if len(self.files) == 1:
            return self._read_file(0, rows, allocate)
        parts = groups(self.starts.searchsorted(rows, "right") - 1)
        if len(parts) == 1:
            return self._read_file(parts[0][0], rows - self.starts[parts[0][0]], allocate)
        common = self._common
        if None in common:
            common = _common_layouts({self.layouts[file] for file, _ in parts})
        room: list[Any] = [
            allocate(len(rows), layout) if layout else ([None] * len(rows), None)
            for layout in common
        ]
        for file, places in parts:  # Files outermost, as opening one may evict another.
            pieces = self._read_file(file, rows[places] - self.starts[file], as_array)
            for (column, array), piece in zip(room, pieces, strict=True):
                if array is not None:
                    array[places] = piece
                    continue
                for place, value in zip(places.tolist(), piece, strict=True):
                    column[place] = value
        return [column for column, _ in room]

    def _in_range(self, rows: np.ndarray) -> np.ndarray:
        unsigned = rows.view(np.uint64)  # Finds negative and large ones in a single pass.
        if unsigned[unsigned.argmax()] < self.length:
            return rows
        if len(wrong := rows[(rows < -self.length) | (rows >= self.length)]):
            raise IndexError(f"Index {wrong[0]} is out of range for {self.length:,} rows.")
        return rows % self.length

    def _read_file(self, file: int, rows: np.ndarray, allocate: Allocate) -> list[Any]:
        source, cache = self._opened(file), self._cache or self.cache()
        columns = []
        for number, reader in enumerate(source.readers):
            layout = reader.layout
            if layout.typestr is None:
                columns.append(reader.values(rows))
                continue
            column, array = allocate(len(rows), layout)
            out = np.ndarray((len(rows), layout.row_bytes), np.uint8, array)
            if type(reader) is ChunkReader and (place := cache.places.get((file, number))):
                place[0].read(reader, place[1], source.version, rows, out)
            else:
                reader.read(rows, out)
            if array.dtype != layout.dtype:
                array.byteswap(inplace=True)
            columns.append(column)
        return columns

    def _opened(self, file: int) -> OpenFile:
        proxy = self._open[file]
        if proxy is None:
            proxy = open_lazily(
                self.files[file], self._names, self.layouts[file], self.lengths[file]
            )
            self._open[file] = proxy
        if not (source := proxy.__wrapped__).changed():
            return source
        # Opening it again raises if it is gone, replaced or shorter, and otherwise warns.
        del source
        release(proxy)
        release(self.files[file])
        return proxy.__wrapped__


def as_array(count: int, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    array = np.empty((count, *layout.row_shape), layout.dtype)
    return array, array


def _survey(file: Any, names: list[str]) -> tuple[int, tuple[Layout, ...]]:
    path = path_shown(file)
    with opened(file) as real:
        datasets = {name: find_dataset(real, name, path) for name in names}
        if len(set(map(len, datasets.values()))) > 1:
            counts = ", ".join(f"{name!r} has {len(found):,}" for name, found in datasets.items())
            raise InputError(f"The fields of {path} differ in their number of rows: {counts}.")
        return len(datasets[names[0]]), tuple(Layout.of(datasets[name]) for name in names)


def _common_layouts(files: set[tuple[Layout, ...]]) -> list[Layout | None]:
    """For each field, a layout if the rows of all these files fit in one array of numbers."""
    return [
        column[0]
        if column[0].typestr and len({(each.row_shape, each.typestr) for each in column}) == 1
        else None
        for column in zip(*files, strict=True)
    ]


def _before_fork() -> None:
    """Forked workers can share only a cache that exists already."""
    if shared_memory.in_memory():
        for store in list(_stores):
            store.cache()


def _after_fork() -> None:
    global _making_cache
    _making_cache = threading.RLock()
    for store in list(_stores):
        if store._cache and not store._cache.shared:
            store._cache = None


_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()
_making_cache = threading.RLock()

at_fork(before=_before_fork, after_in_child=_after_fork)
