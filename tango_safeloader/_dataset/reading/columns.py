"""One reader for each kind of field. It gives a column: that field of every sample in a batch."""

import os
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from tango_safeloader._dataset.choosing.joins import Join
from tango_safeloader._dataset.files.conventions import Packing
from tango_safeloader._dataset.files.paths import file_path
from tango_safeloader._dataset.files.sources import Sources
from tango_safeloader._dataset.reading.tracks import Batch, TrackReader
from tango_safeloader._dataset.reading.values import convert, objects
from tango_safeloader._hdf5.hdf5_file import HDF5File
from tango_safeloader._hdf5.io.byte_source import Range

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], tuple[Any, np.ndarray]]
"""Makes room for numbers: the column to return, and the same memory as an array."""


def as_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[np.ndarray, np.ndarray]:
    array = np.empty(shape, dtype)
    return array, array


class Column:
    """A batch is read in three stages, so that each of its files is opened once for all fields."""

    needs_file = True

    def __init__(self, sources: Sources, key: str) -> None:
        self.sources, self.key, self.field = sources, key, sources.fields[key].as_read
        self._decodes = bool(self.field.column) or self.field.unpack is not False
        self._converts = self._decodes or bool(self.field.dtype)

    def start(self, batch: Batch, allocate: Allocate) -> tuple[Any, Any]:
        """The empty column, and the ``out`` through which to fill it."""
        return None, None

    def fill(self, file: HDF5File, part: Batch, out: Any) -> None:
        """Read the samples that are in one file."""

    def ranges(self, file: HDF5File, part: Batch) -> list[Range]:
        """The bytes that ``fill`` will ask for first, as far as that is known."""
        return []

    def finish(self, batch: Batch, column: Any) -> Any:
        """The column: what ``allocate`` made, an array, or a list of values."""
        return column

    def lengths(self, batch: Batch) -> np.ndarray | None:
        """The ``len`` of each sample's value, if that is known without reading it."""
        return None

    def _details(self, batch: Batch) -> list[Any]:
        details = self.sources.details[self.key]
        return [details[source] for source in batch.sources.tolist()]


class OriginColumn(Column):
    """Where each sample came from: its file, group, row or crop."""

    def finish(self, batch: Batch, column: Any) -> Any:
        if self.field.origin == "row":
            return batch.rows.copy()
        if self.field.origin == "crop":
            assert batch.corners is not None
            return batch.corners.copy()
        if self.field.origin == "group":
            return [self.sources.groups[source] for source in batch.sources.tolist()]
        files = self.sources.file_of[batch.sources].tolist()
        names = {file: os.path.basename(file_path(self.sources.files[file])) for file in set(files)}
        return [names[file] for file in files]


class AttributeColumn(Column):
    """An HDF5 attribute of each sample's source."""

    def finish(self, batch: Batch, column: Any) -> Any:
        values = self._details(batch)
        kinds = set(map(type, values))
        if len(kinds) == 1 and issubclass(kind := kinds.pop(), (np.number, np.bool_)):
            return np.array(values, kind)
        # A transform may change its item in place.
        return [
            value.copy() if isinstance(value, (np.ndarray, np.void)) else value for value in values
        ]


class DatasetColumn(Column):
    """The values that each sample has in an HDF5 dataset."""

    def __init__(
        self, sources: Sources, key: str, window: int | None, crop: tuple[int, ...]
    ) -> None:
        super().__init__(sources, key)
        self.reader = TrackReader(sources, sources.track_of[key], window, crop)
        self._has_window = window is not None
        dtype = self.field.dtype
        self._cast_suffices = not (self._decodes or dtype == "str")
        self._dtype = np.dtype(dtype) if dtype and self._cast_suffices else None

    def start(self, batch: Batch, allocate: Allocate) -> tuple[Any, Any]:
        if (form := self.reader.form(batch.sources)) is None:
            return (values := [None] * len(batch.rows)), values
        shape, dtype = form
        allocate = allocate if self._cast_suffices else as_array
        return allocate((len(batch.rows), *shape), dtype if self._dtype is None else self._dtype)

    def fill(self, file: HDF5File, part: Batch, out: Any) -> None:
        self.reader.read(file, part, out)

    def ranges(self, file: HDF5File, part: Batch) -> list[Range]:
        return self.reader.ranges(file, part)

    def finish(self, batch: Batch, column: Any) -> Any:
        if not self._converts or (self._cast_suffices and type(column) is not list):
            return column
        decodings = self._details(batch)
        if type(column) is not list and len(set(decodings)) == 1:
            unpack = decodings[0] and decodings[0].unpack
            if isinstance(unpack, Packing):
                return convert(self.field, decodings[0], column)
        pairs = zip(decodings, column, strict=True)
        return [convert(self.field, *pair, self._has_window) for pair in pairs]

    def lengths(self, batch: Batch) -> np.ndarray | None:
        if not all(self.reader.shapes) or self.field.dtype == "str":
            return None
        lengths = np.array([shape[0] for shape in self.reader.shapes])
        return lengths[self.sources.layout_of[batch.sources]]


class RaggedColumn(Column):
    """A row is an array. Several rows are an array of arrays, as h5py gives them."""

    def __init__(self, sources: Sources, key: str, window: int | None) -> None:
        super().__init__(sources, key)
        track = sources.track_of[key]
        self._values = TrackReader(sources, track, None)
        self._one_row = window is None and not sources.whole
        self._offsets = TrackReader(
            sources, track + 1, None if sources.whole else (window or 1) + 1
        )

    def start(self, batch: Batch, allocate: Allocate) -> tuple[Any, Any]:
        return (values := [None] * len(batch.rows)), values

    def fill(self, file: HDF5File, part: Batch, out: Any) -> None:
        for source, samples in part.split(part.sources):
            array, bounds = self._values.array(file, source), self._bounds(file, samples)
            spans = self._values.read_spans(array, bounds[:, 0], bounds[:, -1])
            decoding = self.sources.details[self.key][source]
            if not self._one_row:
                spans = [
                    objects(convert(self.field, decoding, span[a:b]) for a, b in pairwise(edges))
                    for span, edges in zip(spans, (bounds - bounds[:, :1]).tolist(), strict=True)
                ]
            elif self._converts:
                spans = [convert(self.field, decoding, span) for span in spans]
            for place, span in zip(samples.each_place(), spans, strict=True):
                out[place] = span

    def ranges(self, file: HDF5File, part: Batch) -> list[Range]:
        return self._offsets.ranges(file, part)

    def lengths(self, batch: Batch) -> np.ndarray | None:
        lengths = np.empty(len(batch.rows), np.int64)
        for source, samples in batch.split(batch.sources):
            bounds = self._bounds(self.sources.open(self.sources.file_of[source]), samples)
            found = bounds[:, 1] - bounds[:, 0] if self._one_row else bounds.shape[1] - 1
            lengths[slice(None) if samples.places is None else samples.places] = found
        return lengths

    def _bounds(self, file: HDF5File, samples: Batch) -> np.ndarray:
        """For samples of one source, where each one's rows start, and where the last ends."""
        shape = self._offsets.shapes[self.sources.layout_of[samples.sources[0]]]
        bounds = np.empty((len(samples.rows), *shape), np.int64)
        self._offsets.read(file, Batch(samples.sources, samples.rows, None), bounds)
        return bounds.reshape(len(bounds), -1)


class JoinedColumn(Column):
    """A column of the table that the samples are joined to."""

    needs_file = False

    def __init__(self, sources: Sources, key: str, window: int | None, join: Join) -> None:
        super().__init__(sources, key)
        self._rows, self._values = join.rows, join.values_of(self.field)
        self._steps = None if window is None or join.rows.by_source else np.arange(window)

    def start(self, batch: Batch, allocate: Allocate) -> tuple[Any, Any]:
        places = batch.sources
        if not self._rows.by_source:
            starts = self.sources.starts
            places = starts.take(places) + batch.rows if len(starts) > 2 else batch.rows
        rows = self._rows.values.take(
            places if self._steps is None else places[:, None] + self._steps
        )
        if self._values.dtype == object:
            return list(self._values[rows]), None
        column, out = allocate(rows.shape, self._values.dtype)
        return column, self._values.take(rows, out=out, mode="wrap")


def make_column(
    sources: Sources, key: str, window: int | None, crop: tuple[int, ...], join: Join | None
) -> Column:
    field = sources.fields[key]
    if field.table and join:
        return JoinedColumn(sources, key, window, join)
    if not field.reads_dataset:
        return (AttributeColumn if field.attr else OriginColumn)(sources, key)
    if field.offsets:
        return RaggedColumn(sources, key, window)
    return DatasetColumn(sources, key, window, crop)
