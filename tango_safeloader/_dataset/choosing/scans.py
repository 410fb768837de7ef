"""Going through one field of every row, to choose or divide the samples by it."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tango_safeloader._dataset.choosing.matching import label, shown
from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.files.paths import file_path
from tango_safeloader._dataset.files.sources import Sources
from tango_safeloader._dataset.reading.tracks import TrackReader
from tango_safeloader._dataset.reading.values import convert, objects, stacked
from tango_safeloader._dataset.samples import BLOCK
from tango_safeloader._util.errors import InputError

Convert = Callable[[np.ndarray, int], np.ndarray]
"""From some values, and the number of the file that they are in, to one result for each."""


class RowMap(NamedTuple):
    """One number for each source, or one for each position among the rows of all."""

    values: np.ndarray
    by_source: bool

    def at(self, sources: Sources, positions: np.ndarray) -> np.ndarray:
        return self.values[sources.locate(positions)[0] if self.by_source else positions]

    def of_rows(self, sources: Sources) -> np.ndarray:
        return self.values.repeat(sources.lengths) if self.by_source else self.values


class Block(NamedTuple):
    """Values of a field: of a source's rows from ``row`` on, or else of sources from this on."""

    source: int
    row: int | None
    values: np.ndarray
    is_one_sample: bool = False
    """Whether these are all rows of a source that is a single sample."""


def parse_key_field(spec: Any) -> Field:
    """A field that samples are chosen or divided by."""
    field = Field.parse(spec)
    for key in ("offsets", "row", "rows", "whole", "decode", "normalize"):
        if key in field.spec_keys:
            what = "a ragged field" if field.offsets else key
            raise InputError(f"{what} cannot be used here; got {spec!r}.")
    if field.origin == "crop":
        raise InputError("a crop's corner cannot be used here.")
    return field.as_read


def map_rows(
    sources: Sources, field: Field, result_of: Convert, dtype: Any, takes_all: bool = False
) -> RowMap:
    """A result for each value. With ``takes_all``, a sample is true if all its rows are."""
    by_source, by_row = np.zeros(len(sources.lengths), dtype), None
    has_rows = np.zeros(len(by_source), bool)
    for source, row, values, is_one_sample in blocks(sources, field):
        results = result_of(values, sources.file_of[source])
        if is_one_sample:
            if not takes_all and len(set(results.tolist())) != 1:
                labels = sorted(set(map(label, values)))
                raise InputError(
                    f"with window 'all', {field.name!r} in {sources.where(source)} needs one "
                    f"value, and has {len(labels):,}: {shown(labels)}."
                )
            by_source[source] = results.all() if takes_all else results[0]
        elif row is None:
            by_source[source : source + len(results)] = results
        else:
            by_row = np.zeros(sources.starts[-1], dtype) if by_row is None else by_row
            by_row[sources.starts[source] + row :][: len(results)] = results
            has_rows[source] = True
    if by_row is None:
        return RowMap(by_source, True)
    for source in np.flatnonzero(~has_rows).tolist():
        by_row[sources.starts[source] : sources.starts[source + 1]] = by_source[source]
    return RowMap(by_row, False)


def labels_at(sources: Sources, field: Field, positions: np.ndarray) -> list[str]:
    """The field's values at a few positions, for a message."""
    wanted, rows = sources.locate(positions)
    found: list[Any] = []
    for source, row, values, _ in blocks(sources, field):
        places = wanted - source if row is None else rows[wanted == source] - row
        found += list(values[places[(places >= 0) & (places < len(values))]])
    return list(map(label, found))


def blocks(sources: Sources, field: Field) -> Iterator[Block]:
    if field.origin == "row":
        for source, length in enumerate(sources.lengths.tolist()):
            for row in range(0, length, BLOCK):
                yield Block(source, row, np.arange(row, min(row + BLOCK, length)))
        return
    probe = None if field.origin else sources.with_field(field)
    try:
        for number, file in enumerate(sources.files):
            of_file = sources.in_file(number)
            if probe and probe.tracks:
                yield from _of_dataset(probe, sources, number)
            elif probe:
                (details,) = probe.details.values()
                yield Block(of_file.start, None, _one_each(details[of_file]))
            else:
                groups, name = sources.groups[of_file], os.path.basename(file_path(file))
                names = groups if field.origin == "group" else [name] * len(groups)
                yield Block(of_file.start, None, objects(names))
    finally:
        if probe:
            probe.close()


def _of_dataset(probe: Sources, sources: Sources, number: int) -> Iterator[Block]:
    ((key, field),) = probe.fields.items()
    reader, file = TrackReader(probe, 0, None), probe.open(number)
    for source in range(len(sources.groups))[sources.in_file(number)]:
        array, decoding = reader.array(file, source), probe.details[key][source]
        shape, length = reader.shapes[probe.layout_of[source]], sources.lengths[source]
        has_rows = shape[:1] == (length,) and not (
            sources.whole or (decoding and decoding.characters)
        )
        for row in range(0, length, BLOCK) if has_rows else [0]:
            rows = slice(row, row + BLOCK) if has_rows else slice(None)
            value = convert(field, decoding, reader.read_selection(array, [rows] if shape else []))
            if not has_rows and (np.size(value) == 1 or not np.ndim(value)):
                yield Block(
                    source, None, _one_each([np.ravel(value)[0] if np.ndim(value) else value])
                )
            elif sources.whole:
                yield Block(source, None, _one_each(value), is_one_sample=True)
            elif has_rows or len(value) == length:
                yield Block(source, row, _one_each(value))
            else:
                raise InputError(
                    f"{field.name!r} in {sources.where(source)} has {len(value):,} rows, and the "
                    f"fields have {length:,}. It needs one value, or one for each."
                )


def _one_each(rows: Any) -> np.ndarray:
    """An array of one axis. A row of several values is one object."""
    rows = stacked(rows)
    return rows.reshape(-1) if math.prod(rows.shape[1:]) == 1 else objects(rows)
