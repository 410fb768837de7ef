"""Reading a contiguous dataset without a map."""

import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from tango_safeloader._hdf5 import forecast, selections
from tango_safeloader._hdf5.array_layout import ArrayLayout, own_dtype
from tango_safeloader._hdf5.io.byte_source import PAGE, Range
from tango_safeloader._hdf5.io.file_version import FileVersion

_MAX_SPARE_BYTES = 16 << 20  # That a selection may read beside its own. h5py reads in pieces.
_READS_PER_LOOK = 2048


class _Spans(NamedTuple):
    """Equal runs of a file's bytes, which hold a selection."""

    offsets: np.ndarray
    size: int
    strides: list[int]
    lengths: list[int]
    """With ``strides``, where the selected values lie in one span."""
    shape: tuple[int, ...]
    """That of the result."""


class ContiguousArray:
    """A dataset whose values begin at ``offset`` in its version's source."""

    def __init__(self, name: str, layout: ArrayLayout, offset: int, version: FileVersion) -> None:
        assert version.source is not None
        self.name, self.shape, self.dtype = name, layout.shape, layout.dtype
        self.layout, self.source = layout._replace(offset=offset), version.source
        self.version_number, self._version = version.number, weakref.ref(version)
        self._offset, self._row_shape = offset, layout.shape[1:]
        self._length = layout.shape[0] if layout.shape else 0
        self._row_bytes = math.prod(self._row_shape) * self.dtype.itemsize
        self._is_simple = own_dtype(self.dtype) is self.dtype
        self._reads = 0

    def read(self, file: Any, selection: Any) -> Any:
        """What h5py gives, or ``None`` if h5py had better read it."""
        source = self.source
        if source.pace.is_slow:
            forecast.note(file, self, selection, None)
        self._reads += 1
        if self._reads >= _READS_PER_LOOK:
            self._look_for_map()
        if type(selection) in selections.INTEGERS and 0 <= selection < self._length:
            offset, shape = self._offset + int(selection) * self._row_bytes, self._row_shape
            out = np.empty(shape, self.dtype if self._is_simple else own_dtype(self.dtype))
            source.read_into(offset, np.ndarray(self._row_bytes, np.uint8, out).data)
            return out if shape else out[()]
        if not self.shape:
            is_whole = selection is ... or (type(selection) is tuple and not selection)
            return self._read_scalar(selection) if is_whole else None
        if (pieces := self._pieces(selection)) is None:
            return None
        offsets, size, strides, lengths, shape = pieces
        out = np.empty(shape, own_dtype(self.dtype))
        if len(offsets) * size == out.nbytes:
            source.gather(offsets, np.ndarray((len(offsets), size), np.uint8, out))
        else:
            source.gather(offsets, spans := np.empty((len(offsets), size), np.uint8))
            values = np.ndarray((len(offsets), *lengths), out.dtype, spans, 0, (size, *strides))
            out.reshape(values.shape)[...] = values
        return out if shape else out[()]

    def read_rows(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Into a contiguous array whose items have the stored size."""
        self._reads += len(rows)
        if self._reads >= _READS_PER_LOOK:
            self._look_for_map()
        target = np.ndarray((len(rows), self._row_bytes), np.uint8, out)
        self.source.gather(self._offset + rows * self._row_bytes, target)

    def ranges(self, selection: Any, cache: Any = None) -> list[Range]:
        """The bytes that ``read`` will ask for."""
        if type(selection) in selections.INTEGERS and 0 <= selection < self._length:
            return [(self._offset + int(selection) * self._row_bytes, self._row_bytes)]
        if not self.shape:
            return [(self._offset, self.dtype.itemsize)]
        pieces = self._pieces(selection)
        return (
            [] if pieces is None else [(offset, pieces.size) for offset in pieces.offsets.tolist()]
        )

    def _read_scalar(self, selection: Any) -> Any:
        data = bytearray(self.source.read(self._offset, self.dtype.itemsize))
        out = np.ndarray((), own_dtype(self.dtype), data)
        return out if selection is ... and not self.dtype.names else out[()]

    def _pieces(self, selection: Any) -> _Spans | None:
        """A span takes in every gap that is under a page. ``None`` leaves the selection to h5py."""
        if (parsed := selections.parse(selection, self.shape)) is None:
            return None
        axes, shape = parsed
        stride = size = self.dtype.itemsize
        first = self._offset
        strides: list[int] = []
        lengths: list[int] = []
        while axes and type(axis := axes[-1]) is range:
            if len(axis) > 1 and axis.step * stride - size >= PAGE:
                break
            first, size = first + axis.start * stride, size + (axis[-1] - axis.start) * stride
            strides.insert(0, axis.step * stride)
            lengths.insert(0, len(axes.pop()))
            stride *= self.shape[len(axes)]
        count = math.prod(map(len, axes))
        own = math.prod(shape) * self.dtype.itemsize
        if count * size > own + _MAX_SPARE_BYTES or (count > 64 and stride < PAGE // 16):
            return None
        offsets = np.array([first])
        for number in reversed(range(len(axes))):
            offsets = np.add.outer(np.asarray(axes[number]) * stride, offsets).reshape(-1)
            stride *= self.shape[number]
        return _Spans(offsets, size, strides, lengths, shape)

    def _look_for_map(self) -> None:
        """Once its bytes are in a cache, have the file look it up again, and so map it."""
        self._reads = 0
        is_mapped = self.source.map_for(self._offset, max(1, self._length) * self._row_bytes)
        if is_mapped is not None and (version := self._version()):
            version.entries.pop(self.name, None)
