"""Reading shards that a file joins by external links or by a virtual dataset, from their own files.

Only what is plainly the same as in HDF5 is read here. ``None`` leaves all else to h5py.
"""

import bisect
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from h5py import h5d, h5l, h5s

from tango_safeloader._hdf5 import arrays, selections
from tango_safeloader._hdf5.array_layout import ArrayLayout
from tango_safeloader._hdf5.external_files import LINK_PREFIX, VIRTUAL_PREFIX, find_file
from tango_safeloader._hdf5.hdf5_file import FOREIGN, GROUP, HDF5File, UnlessStorageFails
from tango_safeloader._hdf5.io.own_opening import OwnOpening

_MAX_NAMES = 4096


class ShardRows(NamedTuple):
    """Some whole rows of a virtual dataset."""

    start: int
    stop: int
    file: str
    name: str
    first: int | None
    """The source's row that ``start`` is. ``None`` if all of the source is mapped."""


class Shards:
    """The files that one opening has reached. ``open_file`` gives ``None`` for h5py's to open."""

    def __init__(self, open_file: Callable[[str], HDF5File | None]) -> None:
        self._open_file = open_file
        self._files: dict[tuple[str, str], HDF5File | None] = {}
        self._linked: dict[str, tuple[HDF5File, str] | None] = {}

    def linked(self, file: HDF5File, name: str) -> tuple[HDF5File, str] | None:
        """The file and name of an object that one external link leads to."""
        found = self._linked.get(name)
        if (found is None and name not in self._linked) or (found and found[0].closed):
            if len(self._linked) >= _MAX_NAMES:
                self._linked.clear()
            found = self._linked[name] = self._follow(file, name)
        return found

    def virtual(self, file: HDF5File, name: str) -> tuple[ArrayLayout, list[ShardRows]] | None:
        """The layout and the shards of a virtual dataset that only joins rows."""
        if (found := file.known.answers.get(key := ("shards", name))) is None:
            found = file.known.number and file.remember(key, lambda: _shards(file.opening(), name))
        return found or None

    def read(self, file: HDF5File, name: str, selection: Any) -> Any:
        """Rows of a virtual dataset, by one number or a slice, and any basic selection in each."""
        if (found := self.virtual(file, name)) is None or not selections.is_basic(selection):
            return None
        layout, shards = found
        rows, *rest = (selection or (slice(None),)) if type(selection) is tuple else (selection,)
        if type(rows) in selections.INTEGERS:
            shard = shards[bisect.bisect_right(shards, (rows, math.inf)) - 1]
            is_inside = shard.start <= rows < shard.stop
            return self._rows(file, layout, shard, int(rows), None, rest) if is_inside else None
        if rows is ... and rest:
            return None
        row, stop, _ = (slice(None) if rows is ... else rows).indices(layout.shape[0])
        pieces = []
        while row < stop:
            shard = shards[bisect.bisect_right(shards, (row, math.inf)) - 1]
            end = min(stop, shard.stop)
            is_inside = shard.start <= row < end
            if not is_inside or (piece := self._rows(file, layout, shard, row, end, rest)) is None:
                return None
            pieces.append(piece)
            row = end
        return (
            np.concatenate(pieces, dtype=pieces[0].dtype) if pieces[1:] else (pieces or [None])[0]
        )

    def _rows(
        self,
        file: HDF5File,
        layout: ArrayLayout,
        shard: ShardRows,
        row: int,
        end: Any,
        rest: list[Any],
    ) -> Any:
        source = file if shard.file == "." else self._file(file, shard.file, VIRTUAL_PREFIX)
        if source is None or type(entry := source.entry(shard.name)) is str or not entry.shape:
            return None
        count, length = shard.stop - shard.start, entry.shape[0]
        fits = length == count if shard.first is None else length >= shard.first + count
        if not (fits and entry.shape[1:] == layout.shape[1:] and entry.dtype == layout.dtype):
            return None
        shift = (shard.first or 0) - shard.start
        rows = row + shift if end is None else slice(row + shift, end + shift)
        try:
            return arrays.read(source, shard.name, (rows, *rest) if rest else rows)
        except (IndexError, TypeError, ValueError):  # h5py words it for the virtual dataset.
            return None

    def _follow(self, file: HDF5File, name: str) -> tuple[HDF5File, str] | None:
        group, parts = "", name.split("/")[1:]
        while parts and file.entry(f"{group}/{parts[0]}") is GROUP:
            group = f"{group}/{parts.pop(0)}"
        if not (parts and file.known.number and all(parts)):
            return None
        link = file.remember(("link", group, parts[0]), lambda: _link(file, group, parts[0]))
        if not link or (target := self._file(file, link[0], LINK_PREFIX)) is None:
            return None
        there = "".join(f"/{part}" for part in (*link[1].split("/"), *parts[1:]) if part)
        return None if target.entry(there) is FOREIGN else (target, there)

    def _file(self, file: HDF5File, named: str, prefix: str) -> HDF5File | None:
        found = self._files.get(key := (named, prefix))
        if key not in self._files or (found and found.closed):
            path = file.derived(key, lambda: find_file(named, file.path, prefix))
            found = self._files[key] = self._open_file(path) if path else None
        return found


def _link(file: HDF5File, group: str, leaf: str) -> tuple[str, ...]:
    """An external link's file and path, or nothing."""
    links, name = file.current().links, f"{group}/{leaf}".encode()
    with UnlessStorageFails():
        if links.get_info(name).type == h5l.TYPE_EXTERNAL:
            return tuple(part.decode() for part in links.get_val(name))
    return ()


def _shards(opening: OwnOpening | None, name: str) -> Any:
    with UnlessStorageFails():
        if opening is None or type(dataset := opening.visit(name)) is not h5d.DatasetID:
            return ()
        mappings = dataset.get_create_plist()
        if mappings.get_layout() != h5d.VIRTUAL or dataset.dtype.kind not in "iuf":
            return ()
        shards = sorted(_shard(mappings, number) for number in range(mappings.get_virtual_count()))
        overlap = any(a.stop > b.start for a, b in pairwise(shards))
        if shards and not overlap and not dataset.dtype.metadata:
            return ArrayLayout(dataset.shape, dataset.dtype), shards
    return ()


def _shard(mappings: Any, number: int) -> ShardRows:
    """Raises ``ValueError`` unless it maps whole rows to whole rows, and a fixed number of them."""
    file, name = mappings.get_virtual_filename(number), mappings.get_virtual_dsetname(number)
    space, source = mappings.get_virtual_vspace(number), mappings.get_virtual_srcspace(number)
    if "%" in file + name:
        raise ValueError
    start, stop = _whole_rows(space, space.shape[1:])
    is_all = source.get_select_type() == h5s.SEL_ALL
    first = None if is_all else _whole_rows(source, space.shape[1:])[0]
    return ShardRows(start, stop, file, "/" + name.lstrip("/"), first)


def _whole_rows(space: Any, row_shape: tuple[int, ...]) -> tuple[int, int]:
    (start, *firsts), (last, *lasts) = space.get_select_bounds()
    is_full = not any(firsts) and tuple(each + 1 for each in lasts) == row_shape
    if not is_full or space.get_select_npoints() != (last + 1 - start) * math.prod(row_shape):
        raise ValueError
    return start, last + 1
