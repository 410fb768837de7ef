"""A dataset as a table, where samples are rows and fields are columns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from tango_safeloader._dataset.choosing import scans
from tango_safeloader._dataset.choosing.joins import Join
from tango_safeloader._dataset.choosing.scans import Convert, RowMap
from tango_safeloader._dataset.cropping import Crop, Cropper
from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.files.sources import Sources, resolve_field
from tango_safeloader._dataset.provenance import MadeBy
from tango_safeloader._dataset.reading import finishing
from tango_safeloader._dataset.reading.batch_selector import Selector
from tango_safeloader._dataset.reading.columns import Allocate, Column, as_array, make_column
from tango_safeloader._dataset.reading.tracks import Batch
from tango_safeloader._dataset.reading.values import objects, stacked
from tango_safeloader._dataset.samples import ALL, BLOCK, Samples, in_range
from tango_safeloader._hdf5.io import open_files, pace
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located, refuse_unknown

_SCAN_BYTES = 4 << 20


@dataclass(eq=False)
class Table:
    """Some samples of some sources, and the reading of their fields. ``replace`` makes another."""

    sources: Sources
    samples: Samples
    crop: Crop | None = None
    join: Join | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    """By a field's key, its classes, or its mean and deviation. Any that lack are its own."""
    made_by: MadeBy | None = None

    def __post_init__(self) -> None:
        sources, samples, crop = self.sources, self.samples, self.crop
        self.cropper = Cropper(crop, sources, samples) if crop else None
        self.draws = crop is not None and crop.at == "random"
        self._columns: dict[str, Column] = {}
        self._moved: dict[str, tuple[int, int | None]] = {}
        """For each field that is read from other rows than the sample's, its ``part_of`` that."""
        for key, each in sources.fields.items():
            first, count = each.part_of(samples.window)
            has_rows = each.reads_dataset or bool(
                each.table and self.join and not self.join.rows.by_source
            )
            if has_rows and (first or each.whole or (count and sources.concatenate)):
                self._moved[key] = first, count
            region = crop.shape if crop and self.cropper and key in self.cropper.keys else ()
            window = None if sources.concatenate else count
            with located(f"field {key!r}"):
                self._columns[key] = make_column(sources, key, window, region, self.join)
        self._finishers: dict[str, finishing.Finish] = {}
        self._unfinished = {
            key
            for key, each in sources.fields.items()
            if each.decode or each.classes or each.normalize
        }
        self._is_plain = not (crop or sources.concatenate or sources.decoded) and all(
            type(each.spec()) is str for each in sources.fields.values()
        )
        """Whether each field of a sample is one selection from a dataset."""
        is_rows = samples.window is None and not (crop or sources.has_groups or sources.is_encoded)
        self.selector = Selector.of(sources) if is_rows else None

    @property
    def length(self) -> int:
        return self.cropper.length if self.cropper else self.samples.length

    @property
    def is_all_rows(self) -> bool:
        """Whether its samples are the sources' rows, all of them and in order."""
        samples = self.samples
        is_rows = samples.window is None and samples.stride == 1 and not samples.is_filtered
        return is_rows and samples.ranges is self.sources.ranges

    def keeping(self, is_kept: RowMap) -> "Table":
        """The samples all of whose rows are kept."""
        samples = self.samples
        if is_kept.by_source and not (self.sources.concatenate or samples.picked is not None):
            ranges = samples.ranges[is_kept.values[samples.sources]]
            return replace(self, samples=samples.within(ranges, samples.stride))
        return replace(self, samples=samples.keeping(is_kept.of_rows(self.sources)))

    def map_rows(
        self, of: Field, result_of: Convert, dtype: Any, takes_all: bool = False
    ) -> RowMap:
        """``scans.map_rows``, also for a column of the joined table."""
        sources = self.sources
        of = resolve_field(sources.files[0], sources.groups[0], of, sources.fields)
        if not of.table:
            return scans.map_rows(sources, of, result_of, dtype, takes_all)
        if self.join is None:
            raise InputError(f"{of.spec()} needs the key table, which says where that is.")
        return self.join.map_rows(of, result_of, dtype, no_row=takes_all)

    def batch(self, indices: np.ndarray, with_corners: bool) -> Batch:
        """Where these samples are. Indices may be negative, as in a list."""
        indices, cropper = in_range(indices, self.length), self.cropper
        sources, rows = self.samples.locate(cropper.samples_of(indices) if cropper else indices)
        if self.sources.concatenate:
            sources, rows = self.sources.locate(rows)
        corners = cropper.corners(indices, sources) if cropper and with_corners else None
        return Batch(sources, rows, corners)

    def read(
        self, indices: np.ndarray, allocate: Allocate, keys: Iterable[str] | None = None
    ) -> list[Any]:
        """A column for each key: what ``allocate`` made, an array, or a list of values."""
        keys = list(self._columns if keys is None else keys)
        batch = self.batch(indices, bool(self.cropper) and any(map(self._needs_corners, keys)))
        return self._all_finished(keys, self._read_stored(batch, keys, allocate))

    def read_as_tensors(self, indices: np.ndarray, allocate: Allocate) -> dict[str, Any]:
        """``read`` of all fields, by key. It lets torch select those that it can."""
        keys, selector = list(self._columns), self.selector
        if selector is None:
            return dict(zip(keys, self.read(indices, allocate), strict=True))
        if self._is_plain and self.is_all_rows and (selected := selector.select(indices)):
            return selected
        batch = self.batch(indices, False)
        found = selector.select(batch.rows) or {}
        others = [key for key in keys if key not in found]
        found.update(zip(others, self._read_stored(batch, others, allocate), strict=True))
        return dict(zip(keys, self._all_finished(keys, [found[key] for key in keys]), strict=True))

    def read_one(self, index: int) -> dict[str, Any]:
        """One sample. Where each field is one selection, that skips the cost of a batch."""
        window, length = self.samples.window, self.length
        if not -length <= index < length:
            raise IndexError(f"Index {index} is out of range for {length:,} samples.")
        if not self._is_plain or isinstance(window, str):
            columns = self.read(np.array([index], np.int64), as_array)
            return {key: column[0] for key, column in zip(self._columns, columns, strict=True)}
        source, row = self.samples.locate_one(index % length)
        file = self.sources.open(self.sources.file_of.item(source))
        rows = row if window is None else slice(row, row + window)
        named: Any = self._columns
        return {key: column.reader.array(file, source).read(rows) for key, column in named.items()}

    def values(self, key: str, indices: np.ndarray | None) -> np.ndarray:
        """One field of many samples: an array of numbers if they stack, or else of objects."""
        pieces = [self.read(block, as_array, [key])[0] for block in self._blocks(key, indices)]
        arrays = list(map(stacked, pieces))
        if len({(piece.shape[1:], piece.dtype == object) for piece in arrays}) == 1:
            return np.concatenate(arrays)
        return objects(value for piece in pieces for value in piece)

    def lengths(self, key: str, indices: np.ndarray | None) -> np.ndarray:
        found = [np.zeros(0, np.int64)]
        for block in self._blocks(key, indices):
            is_as_stored = key not in self._moved and not self.sources.fields[key].decode
            lengths = self._columns[key].lengths(self.batch(block, False)) if is_as_stored else None
            if lengths is None:
                pieces = np.array_split(block, -(-len(block) // 1024))  # Rows may be long.
                values = (v for piece in pieces for v in self.read(piece, as_array, [key])[0])
                lengths = np.fromiter((_length(key, value) for value in values), np.int64)
            found.append(lengths)
        return np.concatenate(found)

    def describe(self, index: int) -> str:
        if not -self.length <= index < self.length:
            return "out of range"
        batch, window = self.batch(np.array([index], np.int64), False), self.samples.window
        row, where = batch.rows.item(), self.sources.where(batch.sources.item())
        if isinstance(window, int):
            return f"rows {row} to {row + window - 1} of {where}"
        return where if window == ALL else f"row {row} of {where}"

    def scan(self, key: str, all_rows: bool = False) -> Iterator[Any]:
        """A field's columns before classes or normalizing, with each row of a sample once."""
        sources, is_whole = self.sources, self.sources.fields[key].whole
        rows = Samples(sources.starts, sources.ranges, None, 1)
        if not (all_rows or self.is_all_rows):
            rows = rows.keeping(self.samples.covered())
        if is_whole:  # One row stands for its source.
            used = (np.unique(sources.locate(firsts)[0]) for _, firsts in rows.blocks())
            firsts = np.zeros(sources.starts[-1], bool)
            firsts[sources.starts[np.concatenate(list(used))]] = True
            rows = Samples(sources.starts, sources.ranges, None, 1, firsts)
        return Table(sources, rows, None, self.join)._unfinished_columns(key)

    def figures_of(self, key: str) -> Any:
        """A field's classes, or its mean and deviation."""
        each = self.sources.fields[key]
        if key not in self.figures:
            with located(f"field {key!r}"):
                found = class_names([self], key) if each.classes else self._statistics(key)
            self.figures = {**self.figures, key: found}
        return self.figures[key]

    def _statistics(self, key: str) -> dict[str, Any]:
        normalize = self.sources.fields[key].normalize
        assert normalize is not None
        if normalize.mean is not None:
            return {name: np.array(getattr(normalize, name)).tolist() for name in ("mean", "std")}
        if normalize.axis is None or not self.length:
            return finishing.statistics(self.scan(key), None)
        uncropped = replace(self, crop=None)
        sample, row = (
            np.shape(next(each)[0]) for each in (uncropped._unfinished_columns(key), self.scan(key))
        )
        if not -len(sample) <= normalize.axis < len(sample):
            raise InputError(
                f"normalize: a sample has no axis {normalize.axis}, as it is {sample}."
            )
        axis = normalize.axis % len(sample) - len(sample)
        counts_rows = -axis > len(row)
        columns = uncropped._unfinished_columns(key) if counts_rows else self.scan(key)
        return finishing.statistics(columns, axis)

    def _unfinished_columns(self, key: str) -> Iterator[Any]:
        start, count = 0, 1
        while start < self.length:
            indices = np.arange(start, min(start + count, self.length))
            (column,) = self._read_stored(self.batch(indices, False), [key], as_array)
            yield (column := self._decoded(key, column))
            size = max(1, getattr(column[0], "nbytes", 64))
            start, count = start + count, min(8 * count, BLOCK, _SCAN_BYTES // size or 1)

    def _decoded(self, key: str, column: Any) -> Any:
        each = self.sources.fields[key]
        if not each.decode:
            return column
        with located(f"field {key!r}"):
            return finishing.decode_images(column, bool(each.part_of(self.samples.window)[1]))

    def _all_finished(self, keys: list[str], columns: list[Any]) -> list[Any]:
        pairs = zip(keys, columns, strict=True)
        return [
            self._finished(key, each) if key in self._unfinished else each for key, each in pairs
        ]

    def _finished(self, key: str, column: Any) -> Any:
        each = self.sources.fields[key]
        if key not in self._finishers and (each.classes or each.normalize):
            make = finishing.numbering if each.classes else finishing.normalizing
            self._finishers[key] = make(each, self.figures_of(key))
        finish = self._finishers.get(key) or (each.dtype and finishing.casting(each.dtype))
        values = column.numpy() if isinstance(column, torch.Tensor) else column
        decoded = self._decoded(key, values)
        try:
            finished = finish(decoded) if finish else decoded
        except InputError as error:
            raise InputError(f"field {key!r}: {error.message}") from None
        return column if finished is values else finished

    def _read_stored(self, batch: Batch, keys: list[str], allocate: Allocate) -> list[Any]:
        if not self._moved:
            return self._fill(batch, keys, allocate)
        others = iter(self._fill(batch, [key for key in keys if key not in self._moved], allocate))
        return [
            self._read_moved(k, batch, allocate) if k in self._moved else next(others) for k in keys
        ]

    def _read_moved(self, key: str, batch: Batch, allocate: Allocate) -> Any:
        (first, count), sources = self._moved[key], self.sources
        if sources.fields[key].whole:
            return self._fill(batch._replace(rows=0 * batch.rows), [key], allocate)[0]
        if not sources.concatenate:
            return self._fill(batch._replace(rows=batch.rows + first), [key], allocate)[0]
        # A window may cross from one source to the next, so each of its rows is read as a sample.
        steps = first + np.arange(count or 1)
        positions = np.add.outer(sources.starts[batch.sources] + batch.rows, steps).reshape(-1)
        corners = None if batch.corners is None else batch.corners.repeat(len(steps), 0)
        (rows,) = self._fill(Batch(*sources.locate(positions), corners), [key], allocate)
        if count is None:
            return rows
        if type(rows) is not list:
            return rows.reshape(-1, count, *rows.shape[1:])
        is_ragged = not sources.layouts[0][sources.track_of.get(key, 0)].typestr
        join = objects if sources.fields[key].offsets or is_ragged else stacked
        return [join(rows[at : at + count]) for at in range(0, len(rows), count)]

    def _fill(self, batch: Batch, keys: list[str], allocate: Allocate) -> list[Any]:
        columns = [self._columns[key] for key in keys]
        room = [column.start(batch, allocate) for column in columns]
        if pace.slow:
            self._expect(batch, columns)
        one_file = len(self.sources.files) == 1
        parts = [(0, batch)] if one_file else batch.split(self.sources.file_of[batch.sources])
        # Files outermost, as opening one may close another.
        for number, part in parts if any(column.needs_file for column in columns) else ():
            file = self.sources.open(number)
            for column, (_, out) in zip(columns, room, strict=True):
                column.fill(file, part, out)
        return [column.finish(batch, made) for column, (made, _) in zip(columns, room, strict=True)]

    def expect(self, indices: np.ndarray) -> None:
        """Begin to read these samples from slow storage. It draws nothing."""
        columns = [column for key, column in self._columns.items() if key not in self._moved]
        self._expect(self.batch(indices, not self.draws), columns)

    def _expect(self, batch: Batch, columns: list[Column]) -> None:
        parts = batch.split(self.sources.file_of[batch.sources])
        # Open only a few files ahead, since more would close each other.
        for number, part in islice(parts, open_files.file_bound() // 4):
            source = (file := self.sources.open(number)).source()
            if source and source.memory is None and source.pace.is_slow:
                source.expect(each for column in columns for each in column.ranges(file, part))

    def _needs_corners(self, key: str) -> bool:
        assert self.cropper is not None
        return key in self.cropper.keys or self.sources.fields[key].origin == "crop"

    def _blocks(self, key: str, indices: np.ndarray | None) -> Iterable[np.ndarray]:
        refuse_unknown([key], self._columns, "field")
        count = self.length if indices is None else len(indices)
        for start in range(0, count, BLOCK):
            stop = min(count, start + BLOCK)
            yield np.arange(start, stop) if indices is None else indices[start:stop]


def class_names(tables: list[Table], key: str) -> list[Any]:
    """A field's given classes, or else its values in all rows of these tables' sources."""
    each = tables[0].sources.fields[key]
    if isinstance(each.classes, tuple):
        return list(each.classes)
    distinct = {id(table.sources): table for table in tables}.values()
    if not each.table:
        return finishing.class_names(c for table in distinct for c in table.scan(key, True))
    columns: list[np.ndarray] = []

    def note(values: np.ndarray, _: int) -> np.ndarray:
        columns.append(values)
        return np.zeros(len(values), bool)

    for table in distinct:
        table.map_rows(each.as_read, note, bool)
    names = finishing.class_names(columns)
    return [int(name) if type(name) is float and name.is_integer() else name for name in names]


def _length(key: str, value: Any) -> int:
    try:
        return len(value)
    except TypeError:
        raise InputError(f"the field {key!r} has no length: a sample's is {value!r}.") from None
