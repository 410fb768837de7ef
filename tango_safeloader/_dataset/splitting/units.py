"""What is dealt out whole: the files, the groups, or the values of a field that rows belong to."""

from typing import Any, NamedTuple

import numpy as np

from tango_safeloader._dataset.choosing.matching import label
from tango_safeloader._dataset.choosing.scans import RowMap
from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.files.lookup import object_identity, opened
from tango_safeloader._dataset.files.paths import file_identity, natural_order, path_shown
from tango_safeloader._dataset.samples import BLOCK
from tango_safeloader._dataset.table import Table


class Units(NamedTuple):
    """The units that a table's rows belong to, numbered from 0."""

    of_row: RowMap
    """Each one's number. That of rows which the table does not use is one past the last."""
    names: dict[Any, str]
    """By what identifies each, in order, its name for a message."""


def units_of(table: Table, by: str | Field) -> Units:
    """``by`` is ``"file"``, ``"group"`` or a field, whose values are numbered in natural order."""
    numbers: dict[Any, int] = {}
    if isinstance(by, Field):
        codes = table.map_rows(by, lambda values, _: _numbered(values, numbers), np.int32)
        names = list(numbers)
    else:
        codes, names = _of_sources(table, by == "group" and table.sources.has_groups, numbers)
    samples, is_used = table.samples, np.zeros(len(numbers) + 1, bool)
    if codes.by_source and not (samples.is_filtered or table.sources.concatenate):
        is_used[codes.values[samples.sources]] = True
    else:
        for _, positions in samples.rows().blocks():
            is_used[codes.at(table.sources, positions)] = True
    used = np.flatnonzero(is_used[:-1]).tolist()
    if isinstance(by, Field):
        used.sort(key=lambda code: natural_order(names[code]))
    renumbered = np.full(len(is_used), len(used), np.min_scalar_type(len(used)))
    renumbered[used] = np.arange(len(used))
    values = np.empty(len(codes.values), renumbered.dtype)
    for start in range(0, len(values), BLOCK):
        values[start : start + BLOCK] = renumbered[codes.values[start : start + BLOCK]]
    identities = list(numbers)
    return Units(RowMap(values, codes.by_source), {identities[n]: names[n] for n in used})


def runs_of(table: Table, units: RowMap) -> tuple[np.ndarray, np.ndarray]:
    """The table's ranges, cut wherever the unit changes, and the unit of each."""
    sources, ranges = table.sources, table.samples.ranges
    if units.by_source and not sources.concatenate:
        return ranges, units.values[ranges[:, 0]]
    codes, ranges = units.of_rows(sources), ranges[ranges[:, 1] < ranges[:, 2]]
    offsets = sources.starts[ranges[:, 0]]
    begins, ends = offsets + ranges[:, 1], offsets + ranges[:, 2]
    cuts = np.union1d(begins, np.flatnonzero(codes[1:] != codes[:-1]) + 1)
    within = begins.searchsorted(cuts, "right") - 1
    stops = np.minimum(np.append(cuts[1:], sources.starts[-1]), ends[within])
    runs = np.column_stack([ranges[within, 0], cuts - offsets[within], stops - offsets[within]])
    is_inside = (within >= 0) & (cuts < stops)
    return runs[is_inside], codes[cuts[is_inside]]


def _numbered(values: np.ndarray, numbers: dict[Any, int]) -> np.ndarray:
    places: Any = slice(None)
    if not values.dtype.hasobject:
        values, places = np.unique(values, return_inverse=True)
    texts = map(str, values.tolist()) if values.dtype.kind in "iu" else map(label, values)
    return np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int32)[places]


def _of_sources(table: Table, by_group: bool, numbers: dict[Any, int]) -> tuple[RowMap, list[str]]:
    """A file or group that has two names, by a link, is one unit."""
    sources, codes = table.sources, []
    names: list[str] = []
    for number, file in enumerate(sources.files):
        own, groups = file_identity(file), sources.groups[sources.in_file(number)]
        identities = [own] * len(groups)
        if by_group:
            with opened(file) as real:
                identities = [object_identity(real, group, own) for group in groups]
        for group, identity in zip(groups, identities, strict=True):
            codes.append(numbers.setdefault(identity, len(numbers)))
            if len(names) < len(numbers):
                names.append(group if by_group else path_shown(file))
    return RowMap(np.array(codes), True), names
