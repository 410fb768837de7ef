"""Reading a dataset: ``array.read(selection)`` gives what h5py gives, by the fastest way there is.

The result is always the caller's own, never a view of a map or of the cache.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from tango_safeloader._hdf5 import selections
from tango_safeloader._hdf5.array_layout import ArrayLayout, own_dtype
from tango_safeloader._hdf5.chunks.cache import ChunkCache
from tango_safeloader._hdf5.chunks.chunked import ChunkedArray
from tango_safeloader._hdf5.contiguous import ContiguousArray
from tango_safeloader._hdf5.hdf5_file import HDF5File
from tango_safeloader._hdf5.io.byte_source import Range
from tango_safeloader._util.file_errors import HandleError, printable

_OF_FILE: Any = object()
_LARGE_PIECE = 16 << 10
NUMPY_ERRORS = (IndexError, TypeError, OverflowError)


class Array:
    """A dataset's name in a file. It holds nothing open, so it may be kept or made on the fly."""

    __slots__ = ("cache", "file", "name")

    def __init__(self, file: HDF5File, name: str, cache: ChunkCache | None) -> None:
        self.file, self.name, self.cache = file, name, cache

    @property
    def layout(self) -> ArrayLayout:
        if (layout := self.file.layout(self.name)) is None:
            self.file.dataset(self.name)  # Raises, with the names.
        assert layout is not None
        return layout

    def mapped(self) -> ndarray | None:
        """A read-only view of contiguous values, to be copied from at once."""
        entry = self.file.entry(self.name)
        return entry if type(entry) is ndarray else None

    def read(self, selection: Any, room: ndarray | None = None) -> Any:
        """``room`` may be used for the result, if it has the right shape and type."""
        try:
            return read(self.file, self.name, selection, self.cache, room)
        except (OSError, RuntimeError) as error:
            raise self._named(error) from None

    def read_into(self, out: ndarray, selection: Any) -> None:
        view = self.mapped() if selections.is_basic(selection) else None
        values = self.read(selection, out) if view is None else view[selection]
        if values is not out:
            out[...] = values

    def read_rows(self, rows: ndarray, out: ndarray | None = None) -> ndarray:
        """The rows at an array of valid indices, of any shape. ``out`` must be contiguous."""
        try:
            return self._read_rows(rows, out)
        except (OSError, RuntimeError) as error:
            raise self._named(error) from None

    def ranges(self, wanted: Iterable[Any]) -> list[Range]:
        """The bytes that reading these selections will ask the file's source for, if known."""
        entry = self.file.entry(self.name)
        if isinstance(entry, ChunkedArray):
            entry.decoder.index_if_worthwhile(self.file, 0)
        elif not isinstance(entry, ContiguousArray):
            return []
        return [each for selection in wanted for each in entry.ranges(selection, self.cache)]

    def _named(self, error: Exception) -> HandleError:
        text, path = str(error), printable(self.file.path)
        return HandleError(text if path in text else f"Cannot read {self.name!r} in {path}: {text}")

    def _read_rows(self, rows: ndarray, out: ndarray | None) -> ndarray:
        entry, flat = self.file.entry(self.name), rows.reshape(-1)
        if not isinstance(entry, (ndarray, ContiguousArray, ChunkedArray)) or not len(flat):
            values = self.file.select_rows(self.name, flat)
            values = values.reshape(rows.shape + values.shape[1:])
        else:
            if out is not None and out.dtype == entry.dtype:
                values = out
            else:
                values = np.empty(rows.shape + entry.shape[1:], own_dtype(entry.dtype))
            if isinstance(entry, ndarray):
                # As bytes, since `take` would first copy all of an array that is not aligned.
                source = ndarray((len(entry), entry.nbytes // len(entry)), np.uint8, entry)
                target = ndarray((len(flat), source.shape[1]), np.uint8, values)
                source.take(flat, 0, target, "clip")  # The default mode goes through a buffer.
            elif isinstance(entry, ContiguousArray):
                entry.read_rows(flat, values)
            else:
                entry.read_rows(self.file, flat, values, self.cache)
        if out is not None and out is not values:
            out[...] = values
        return values if out is None else out


def read(
    file: HDF5File,
    name: str,
    selection: Any,
    cache: ChunkCache | None = _OF_FILE,
    room: ndarray | None = None,
) -> Any:
    """``Array.read``, with errors of the classes that h5py raises."""
    entry = file.entry(name)
    if isinstance(entry, ndarray):
        value = _read_mapped(entry, selection)
    elif type(entry) is ContiguousArray:
        value = entry.read(file, selection)
    elif type(entry) is ChunkedArray:
        value = entry.read(file, selection, file.cache() if cache is _OF_FILE else cache, room)
        if (entry.dtype.names or entry.dtype.metadata) and isinstance(value, (ndarray, np.void)):
            value = value.view(own_dtype(entry.dtype)).copy()
    elif type(entry) is ArrayLayout and type(selection) is tuple and not (selection or entry.shape):
        value = file.scalar(name, entry)
    else:
        value = None
    return file.select(name, selection) if value is None else value


def _read_mapped(view: ndarray, selection: Any) -> Any:
    """``None`` for a selection that is h5py's to read or to refuse."""
    if type(view) is ndarray and selections.is_basic(selection):
        try:
            value = view[selection]
        except NUMPY_ERRORS:
            return None
        if type(value) is not ndarray:
            return value
        # For `x[0, ...]`, numpy gives an array without axes, and h5py a scalar.
        return value.copy() if value.ndim or selection is ... else value[()] if view.ndim else None
    if not view.ndim or (parsed := selections.parse(selection, view.shape)) is None:
        return None
    axes, shape = parsed
    out = np.empty(shape, own_dtype(view.dtype))
    target, index = out.reshape(tuple(map(len, axes))), selections.as_index(axes)
    at = next((at for at, axis in enumerate(axes) if type(axis) is ndarray), None)
    if at is None or out.nbytes < _LARGE_PIECE * len(axes[at]):
        target[...] = view[index]
    else:  # One piece at a time, since numpy would first gather them all in an array of its own.
        for place, number in enumerate(axes[at]):
            target[(slice(None),) * at + (place,)] = view[(*index[:at], number, *index[at + 1 :])]
    return out if shape else out[()]
