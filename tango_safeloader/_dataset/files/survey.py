"""Looking into one file: which sources it has, and whether each suits the fields."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import h5py
import numpy as np

from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.files.lookup import (
    find_dataset,
    find_object,
    full_name,
    listing,
    place,
)
from tango_safeloader._dataset.reading import values
from tango_safeloader._dataset.reading.values import Decoding, Packing
from tango_safeloader._hdf5.arrays import Array
from tango_safeloader._hdf5.hdf5_file import FOREIGN, HDF5File
from tango_safeloader._util.errors import InputError, SafeLoaderWarning, did_you_mean
from tango_safeloader._util.inputs import located

_OFFSETS_AT_ONCE = 1 << 22


class Track(NamedTuple):
    """A dataset that every source has. A ragged field has two tracks, and an attribute none."""

    name: str
    axis: int
    whole: bool
    """A sample takes all of it, so it counts as a single row."""


def tracks_of(field: Field, whole: bool) -> list[Track]:
    if not (field.reads_dataset and field.name):
        return []
    if field.offsets:
        # MATLAB's vectors have two axes, and the offsets are taken to lie as the values do.
        along = -1 if field.axis else 0
        return [Track(field.name, field.axis, False), Track(field.offsets, along, whole)]
    return [Track(field.name, field.axis, whole)]


@dataclass(frozen=True)
class RowLayout:
    """How one source stores one track, whatever the number of rows. Pickles hold these values."""

    row_shape: tuple[int, ...]
    typestr: str | None
    """The numpy type of rows of plain numbers. ``None`` for text, records and the like."""
    chunks: tuple[int, ...] | None
    filtered: bool

    @classmethod
    def of(cls, stored: Any, track: Track) -> "RowLayout":
        """From the ``ArrayLayout`` of a dataset. The axis of the rows goes first."""
        shape, chunks = stored.shape, stored.chunks
        if track.axis:
            shape, chunks = _to_front(shape, track.axis), chunks and _to_front(chunks, track.axis)
        row_shape = shape if track.whole else shape[1:]
        numeric = stored.dtype.kind in "biufc" and math.prod(row_shape) > 0
        return cls(row_shape, stored.dtype.str if numeric else None, chunks, stored.filtered)

    @classmethod
    def from_json(cls, values: list[Any]) -> "RowLayout":
        row_shape, typestr, chunks, filtered = values
        return cls(tuple(row_shape), typestr, chunks and tuple(chunks), filtered)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.typestr or object)

    @cached_property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.row_shape)


class FileSurvey:
    """What one version of a file holds. Each list has one entry for each source, in order."""

    def __init__(
        self,
        file: HDF5File,
        path: str,
        groups: Sequence[str],
        fields: Mapping[str, Field],
        whole: bool,
    ) -> None:
        self.version, self.groups = file.version(), list(groups)
        self.lengths: list[int] = []
        self.layouts: list[tuple[RowLayout, ...]] = []
        self.offsets: list[int] = []
        """Where each track of each source starts in the file, or 0 if it is not contiguous."""
        self.details: dict[str, list[Any]] = {key: [] for key in fields}
        """By a field's key: its attribute's value, or its dataset's ``Decoding``, if it has one."""
        self.packed: dict[str, str] = {}
        """By a field's key, a packed dataset that it reads without saying whether to unpack."""
        self.linked_names: list[str] = []
        """The datasets, groups and owners of attributes that may be in other files."""
        known: dict[tuple[RowLayout, ...], tuple[RowLayout, ...]] = {}
        for group in groups:
            if file.entry(group) is FOREIGN:
                self.linked_names.append(group)
            source = _Source(self, file, path, group, whole)
            for key, field in fields.items():
                with located(None if key == field.name else f"field {key!r}"):
                    self.details[key].append(source.add(key, field))
            self.lengths.append(source.length())
            self.layouts.append(known.setdefault(layouts := tuple(source.layouts), layouts))

    def __deepcopy__(self, memo: dict[int, Any]) -> "FileSurvey":
        """Tango copies a step, which holds its surveys, for each reference to it in a config."""
        return self


class _Source:
    """Checks the fields of one source, and notes what it finds in the file's survey."""

    def __init__(
        self, survey: FileSurvey, file: HDF5File, path: str, group: str, whole: bool
    ) -> None:
        self._survey, self._file, self._group, self._whole = survey, file, group, whole
        self._where = place(path, group)
        self._rows: dict[str, int] = {}
        self.layouts: list[RowLayout] = []

    def add(self, key: str, field: Field) -> Any:
        if not field.reads_dataset:
            return self._attribute(field) if field.attr else None
        track, *offsets = tracks_of(field, self._whole)
        stored = self._add_track(track)
        rows = stored.shape[track.axis] if stored.shape else 1
        if offsets:
            label = f"{track.name!r} (one row fewer than {offsets[0].name!r})"
            self._rows[label] = self._ragged_rows(offsets[0], track, rows)
        else:
            self._rows[repr(track.name) + f" along axis {track.axis}" * bool(track.axis)] = rows
        with located(f"{track.name!r} in {self._where}"):
            return self._decoding(key, field, full_name(self._group, track.name), stored.dtype)

    def length(self) -> int:
        if self._whole:
            return 1
        if len(set(self._rows.values())) > 1:
            counts = ", ".join(f"{label} has {rows:,}" for label, rows in self._rows.items())
            raise InputError(
                f"The fields of {self._where} differ in their number of rows: {counts}."
            )
        return next(iter(self._rows.values()))

    def _add_track(self, track: Track) -> Any:
        name = full_name(self._group, track.name)
        if (stored := self._file.layout(name)) is None:
            find_dataset(self._file.real()[self._group], track.name, self._where)
            raise InputError(f"{track.name!r} in {self._where} cannot be opened.")
        if stored.shape is None or not (stored.shape or track.whole):
            raise InputError(
                f"{track.name!r} in {self._where} is a scalar or empty dataset, so it has no rows."
                + " With window 'all', scalars can be read." * (stored.shape is not None)
            )
        if track.axis and not -len(stored.shape) <= track.axis < len(stored.shape):
            raise InputError(
                f"{track.name!r} in {self._where} has no axis {track.axis}: "
                f"its shape is {stored.shape}."
            )
        self.layouts.append(RowLayout.of(stored, track))
        self._survey.offsets.append(stored.offset or 0)
        if self._file.entry(name) is FOREIGN:
            self._survey.linked_names.append(name)
        return stored

    def _ragged_rows(self, offsets: Track, track: Track, extent: int) -> int:
        stored, subject = self._add_track(offsets), f"the offsets {offsets.name!r} in {self._where}"
        count = math.prod(stored.shape)
        is_vector = len(stored.shape) in (1, 2) and 0 < count == stored.shape[offsets.axis]
        if stored.dtype.kind not in "iuf" or not is_vector:
            raise InputError(
                f"{subject} must be a list of whole numbers: each row's start, then the last "
                f"row's end. They have the shape {stored.shape} and the type {stored.dtype}."
            )
        array = Array(self._file, full_name(self._group, offsets.name), None)
        for first in range(0, count, _OFFSETS_AT_ONCE):
            entries = slice(first, first + _OFFSETS_AT_ONCE + 1)
            block = array.read((..., entries) if offsets.axis else entries).ravel()
            faults = {
                "is not a whole number": block != np.floor(block),  # MATLAB's are doubles.
                "is negative": block < 0,
                "is less than the one before": np.append(False, block[1:] < block[:-1]),
                f"is past the end of {track.name!r}, which has {extent:,}": block > extent,
            }
            for fault, wrong in faults.items():
                if wrong.any():
                    at = int(wrong.argmax())
                    near = block[max(0, at - 2) : at + 3].tolist()
                    raise InputError(
                        f"{subject} are wrong: entry {first + at:,} ({block[at]}) {fault}. "
                        f"The entries around it are {near}."
                    )
        return count - 1

    def _decoding(self, key: str, field: Field, name: str, dtype: np.dtype[Any]) -> Decoding | None:
        if field.column:
            if field.column not in (columns := dtype.names or ()):
                hint = did_you_mean(field.column, columns)
                raise InputError(f"no column {field.column!r}.{hint} {listing(columns, 'columns')}")
            dtype = dtype[field.column]
        if not getattr(h5py.check_vlen_dtype(dtype), "isnative", True):
            warnings.warn(
                f"The field {key!r} has variable-length rows in another byte order than this "
                "machine's, which h5py may read as wrong numbers. Write them in native order.",
                SafeLoaderWarning,
                stacklevel=1,
            )
        if field.dtype == "str" and values.is_matlab_text(self._file.real()[name]):
            return Decoding(characters=True)
        if field.dtype or field.unpack:
            values.check_conversion(field, dtype)
        if field.unpack:
            return Decoding(Packing.of(self._file.real()[name].attrs))
        undecided = field.unpack is None and key not in self._survey.packed
        if undecided and dtype.kind in "iuf" and self._is_packed(name):
            self._survey.packed[key] = f"{field.name!r} in {self._where}"
        return None

    def _is_packed(self, name: str) -> bool:
        file = self._file.real()
        return any(
            h5py.h5a.exists(file.id, key.encode(), obj_name=name.encode())
            and not np.all(file[name].attrs[key] == neutral)
            for key, neutral in (("scale_factor", 1), ("add_offset", 0))
        )

    def _attribute(self, field: Field) -> Any:
        assert field.attr is not None
        file = self._file.real()
        owner, where = file[self._group], self._where
        if field.name:
            owner, where = find_object(owner, field.name, where), f"{field.name!r} in {where}"
        if field.attr not in owner.attrs:
            names = list(map(str, owner.attrs))
            raise InputError(
                f"{where} has no attribute {field.attr!r}.{did_you_mean(field.attr, names)} "
                + listing(names, "attributes")
            )
        if owner.id.fileno != file.id.fileno:
            self._survey.linked_names.append(full_name(self._group, field.name or ""))
        value = values.attribute(owner.attrs[field.attr])
        with located(f"the attribute {field.attr!r} of {where}"):
            if isinstance(value, h5py.Reference):
                raise InputError("it is a reference to an object, which a batch cannot hold.")
            if field.dtype:
                stored = np.asarray(value)
                is_text = stored.dtype == object and all(type(v) is str for v in stored.flat)
                values.check_conversion(field, stored.dtype, is_text)
        return values.convert(field, None, value)


def _to_front(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    rest = list(shape)
    return (rest.pop(axis), *rest)
