"""Reading one track for the samples of a batch, in the quickest way that its storage allows."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tango_safeloader._dataset.files.anndata_arrays import EncodedArray
from tango_safeloader._dataset.files.lookup import full_name
from tango_safeloader._dataset.files.sources import Sources
from tango_safeloader._hdf5.arrays import Array
from tango_safeloader._hdf5.hdf5_file import HDF5File
from tango_safeloader._hdf5.io.byte_source import Range

_GATHER_UP_TO = 16 << 10
"""Bytes. For a larger sample, a call of its own costs less than a gather's second copy."""

_SHORT_SPAN = 256
"""Rows. Listing the rows of a shorter span costs less than a call of its own."""

_EVERY = slice(None)


class Batch(NamedTuple):
    """Some samples. Each array has an entry for each."""

    sources: np.ndarray
    rows: np.ndarray
    corners: np.ndarray | None
    """Where each one's crop starts."""
    places: np.ndarray | None = None
    """Where each goes in the result, if these are only a part of a batch."""

    def part(self, chosen: np.ndarray) -> "Batch":
        corners = None if self.corners is None else self.corners[chosen]
        places = chosen if self.places is None else self.places[chosen]
        return Batch(self.sources[chosen], self.rows[chosen], corners, places)

    def split(self, keys: np.ndarray) -> Iterator[tuple[int, "Batch"]]:
        """Each distinct key, in increasing order, with the samples that have it."""
        if len(keys) == 1 or not np.count_nonzero(keys != keys[0]):
            yield int(keys[0]), self
            return
        order = keys.argsort(kind="stable")
        ordered = keys[order]
        breaks = (np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()
        for start, stop in zip([0, *breaks], [*breaks, len(keys)], strict=True):
            yield int(ordered[start]), self.part(order[start:stop])

    def each_place(self) -> Any:
        return range(len(self.rows)) if self.places is None else self.places.tolist()


class TrackReader:
    """Writes samples into ``out``: an array if they all have one form, and otherwise a list.

    :param number: The track's place in ``sources.tracks``.
    :param window: The number of rows in a sample. ``None`` is one row, with no axis for it.
    :param crop: The shape to cut out of a sample's last axes.
    """

    def __init__(
        self, sources: Sources, number: int, window: int | None, crop: tuple[int, ...] = ()
    ) -> None:
        self._sources, self._number, self._window, self._crop = sources, number, window, crop
        self.track = sources.tracks[number]
        self._layouts = [layouts[number] for layouts in sources.layouts]
        self._row_bytes = np.array([layout.row_bytes for layout in self._layouts], np.int64)
        row_axis = () if window is None else (window,)
        uncropped = [(*row_axis, *layout.row_shape) for layout in self._layouts]
        self.shapes = [(*shape[: len(shape) - len(crop)], *crop) for shape in uncropped]
        """A sample's shape, for each entry of ``sources.layouts``."""
        forms = [
            (shape, layout.dtype) if layout.typestr else None
            for shape, layout in zip(self.shapes, self._layouts, strict=True)
        ]
        numbers = {form: number for number, form in enumerate(dict.fromkeys(forms))}
        self._forms, self._form_of = list(numbers), np.array([numbers[form] for form in forms])
        self._rows_of_files = window is None and not (self.track.whole or sources.has_groups)
        self._names: dict[int, str] = {}
        keys = (key for key, first in sources.track_of.items() if first == number)
        self._encoded_key = next(keys, None) if sources.is_encoded else None

    def form(self, sources: np.ndarray) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
        """The shape and type of these sources' samples, if they are numbers and all agree."""
        if len(self._forms) == 1:
            return self._forms[0]
        forms = self._form_of[self._sources.layout_of[sources]]
        return None if np.count_nonzero(forms != forms[0]) else self._forms[forms[0]]

    def array(self, file: HDF5File, source: int) -> Any:
        """An ``Array``, or what reads as one."""
        if (name := self._names.get(source)) is None:
            name = self._names[source] = full_name(self._sources.groups[source], self.track.name)
        decoding = self._encoded_key and self._sources.details[self._encoded_key][source]
        if decoding and decoding.encoding:
            return EncodedArray(decoding.encoding, file, self._sources.cache())
        return Array(file, name, self._sources.cache())

    def read(self, file: HDF5File, batch: Batch, out: Any) -> None:
        """Read samples that are all in ``file``."""
        is_one_run = not (self._crop or self.track.axis)  # Of the file's bytes, if contiguous.
        if is_one_run and self._rows_of_files:
            self._read_rows(self.array(file, batch.sources[0]), batch, out)
            return
        if is_one_run and type(out) is np.ndarray and self._gather(file, batch, out):
            return
        if self.track.whole or not is_one_run:
            self._read_each(file, batch, out)
            return
        for source, part in batch.split(batch.sources):
            self._read_rows(self.array(file, source), part, out)

    def ranges(self, file: HDF5File, batch: Batch) -> list[Range]:
        """The bytes that ``read`` will ask for, as far as that is known."""
        if self.track.axis or self._encoded_key or (self._crop and batch.corners is None):
            return []
        starts = self._sources.offsets[self._number][batch.sources]
        if not self._crop and starts.all():  # They are contiguous.
            row_bytes = self._row_bytes[self._sources.layout_of[batch.sources]]
            starts += batch.rows * row_bytes
            return list(
                zip(starts.tolist(), (row_bytes * (self._window or 1)).tolist(), strict=True)
            )
        found = []
        for source, part in batch.split(batch.sources):
            corners = part.corners.tolist() if self._crop else [()] * len(part.rows)  # type: ignore[union-attr]
            pairs = zip(part.rows.tolist(), corners, strict=True)
            if self._window is None and not (self._crop or self.track.whole):
                wanted: Any = part.rows.tolist()
            else:
                wanted = [tuple(self._selection(source, *pair)) for pair in pairs]
            found += self.array(file, source).ranges(wanted)
        return found

    def _gather(self, file: HDF5File, batch: Batch, out: np.ndarray) -> bool:
        """Copy small samples straight from the file, from any number of groups at once."""
        layout = self._layouts[self._sources.layout_of[batch.sources[0]]]
        size = layout.row_bytes * (self._window or 1)
        if layout.chunks or size > _GATHER_UP_TO:
            return False
        starts = self._sources.offsets[self._number][batch.sources]
        if np.count_nonzero(starts) < len(starts) or (source := file.source()) is None:
            return False
        starts += batch.rows * layout.row_bytes
        if (memory := source.memory) is None:
            source.gather(starts, stored := np.empty((len(starts), size), np.uint8))
            samples = stored.view(layout.dtype)
        else:
            at_each_byte = np.ndarray(len(memory) - size + 1, f"V{size}", memory, strides=(1,))
            samples = at_each_byte[starts].view(layout.dtype)
        out[_EVERY if batch.places is None else batch.places] = samples.reshape(-1, *out.shape[1:])
        return True

    def _read_rows(self, array: Array, batch: Batch, out: Any) -> None:
        rows, places = batch.rows, batch.places
        if self._window is not None:
            rows = rows[:, None] + np.arange(self._window)
        if type(out) is list:
            for place, sample in zip(batch.each_place(), array.read_rows(rows), strict=True):
                out[place] = sample
        elif places is None:
            array.read_rows(rows, out)
        elif len(places) == 1:
            array.read_rows(rows, out[places[0] : places[0] + 1])
        else:
            out[places] = array.read_rows(rows)

    def _read_each(self, file: HDF5File, batch: Batch, out: Any) -> None:
        corners = batch.corners.tolist() if self._crop else [()] * len(batch.rows)  # type: ignore[union-attr]
        samples = zip(batch.sources.tolist(), batch.rows.tolist(), corners, strict=True)
        for place, (source, row, corner) in zip(batch.each_place(), samples, strict=True):
            selection = self._selection(source, row, corner)
            array = self.array(file, source)
            if type(out) is list or self.track.axis:
                out[place] = self.read_selection(array, selection)
            else:
                array.read_into(out[place, ...], tuple(selection))

    def _selection(self, source: int, row: int, corner: Any) -> list[Any]:
        """What a sample takes from each axis, with the axis of the rows first."""
        ndim = len(self._layouts[self._sources.layout_of[source]].row_shape)
        selection: list[Any] = [_EVERY] * ndim
        if not self.track.whole:
            selection.insert(0, row if self._window is None else slice(row, row + self._window))
        for axis, (start, length) in enumerate(zip(corner, self._crop, strict=True), -len(corner)):
            first = start + (selection[axis].start or 0)
            selection[axis] = slice(first, first + length)
        return selection

    def read_selection(self, array: Array, selection: list[Any]) -> Any:
        """In both the selection and the result, the axis of the rows is first."""
        if not self.track.axis:
            return array.read(tuple(selection))
        axis = self.track.axis % len(array.layout.shape)
        rows, *others = selection + [_EVERY] * (axis + 1 - len(selection))
        value = array.read((*others[:axis], rows, *others[axis:]))
        return np.ascontiguousarray(np.moveaxis(value, axis, 0)) if type(rows) is slice else value

    def read_spans(self, array: Array, starts: np.ndarray, stops: np.ndarray) -> list[Any]:
        """The rows from each start to its stop."""
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        if not self.track.axis and (mapped := array.mapped()) is not None:
            return [mapped[start:stop].copy() for start, stop in spans]
        lengths = stops - starts
        ends = lengths.cumsum()
        if self.track.axis or ends[-1] > _SHORT_SPAN * len(ends):
            return [self.read_selection(array, [slice(*span)]) for span in spans]
        rows = np.arange(ends[-1]) + (stops - ends).repeat(lengths)
        joined = array.read_rows(rows)
        return [joined[start:stop] for start, stop in pairwise([0, *ends.tolist()])]
