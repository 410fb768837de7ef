"""Looking into one file: which sources it has, and whether each suits the fields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import h5py
import numpy as np

from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.files import anndata_arrays, conventions
from tango_safeloader._dataset.files.lookup import (
    find_dataset,
    find_object,
    full_name,
    identity_of_places,
    listing,
    object_identity,
    place,
)
from tango_safeloader._dataset.files.paths import file_identity
from tango_safeloader._dataset.reading import values
from tango_safeloader._dataset.reading.values import Decoding
from tango_safeloader._hdf5.arrays import Array
from tango_safeloader._hdf5.hdf5_file import FOREIGN, HDF5File
from tango_safeloader._hdf5.io.remote.credentials import is_url
from tango_safeloader._util.errors import InputError, did_you_mean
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
    return [Track(field.name, field.axis, whole or field.whole)]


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
        self.decoded: set[str] = set()
        """The keys of the fields whose stored values, by the file's conventions, mean others."""
        self.is_encoded = False
        """Whether some field is an array that AnnData keeps in several datasets."""
        self.corrected: set[str] = set()
        """The keys of those whose values are not what format 2 gave, as a step's id must say."""
        self.doubts: list[str] = []
        """Why a new dataset should not be made of this file. A stored one still reads it."""
        self.identities: list[int] = []
        """Equal for sources that read the same rows, by whatever names or links."""
        self.may_be_virtual: dict[int, list[str]] = {}
        """By a source's number, its largest fields, if their values are kept elsewhere."""
        self.variables: dict[str, int] = {}
        """By a field's key, a digest of the names of an AnnData matrix's columns."""
        self.linked_names: list[str] = []
        """The datasets, groups and owners of attributes that may be in other files."""
        known: dict[tuple[RowLayout, ...], tuple[RowLayout, ...]] = {}
        own = file_identity(file.path)
        for group in groups:
            if file.entry(group) is FOREIGN:
                _refuse_in_url(file, group)
                self.linked_names.append(group)
            source = _Source(self, file, path, group, whole)
            for key, field in fields.items():
                with located(None if key == field.name else f"field {key!r}"):
                    self.details[key].append(source.add(key, field.as_read))
                    if field.normalize and field.reads_dataset and not field.decode:
                        source.require_numbers(field)
            self.lengths.append(source.length())
            self.identities.append(source.identity(own))
            self.layouts.append(known.setdefault(layouts := tuple(source.layouts), layouts))


class _Source:
    """Checks the fields of one source, and notes what it finds in the file's survey."""

    def __init__(
        self, survey: FileSurvey, file: HDF5File, path: str, group: str, whole: bool
    ) -> None:
        self._survey, self._file, self._group, self._whole = survey, file, group, whole
        self._where = place(path, group)
        self._rows: dict[str, int] = {}
        self._weights: dict[str, float] = {}
        """By the name of each dataset that has the samples' rows, the bytes in one."""
        self._doubts: dict[str, str] = {}
        self._dtype: np.dtype[Any] = np.dtype(object)
        self.layouts: list[RowLayout] = []

    def add(self, key: str, field: Field) -> Any:
        for name in filter(None, (field.name, field.offsets)):
            _refuse_in_url(self._file, full_name(self._group, name))
        if not field.reads_dataset:
            return self._attribute(field) if field.attr else None
        track, *offsets = tracks_of(field, self._whole)
        name = full_name(self._group, track.name)
        with located(subject := f"{track.name!r} in {self._where}"):
            encoding = anndata_arrays.encoding_of(self._file, name, field)
        stored = self._add_track(track, encoding and encoding.layout)
        rows = stored.shape[track.axis] if stored.shape else 1
        if offsets:
            label = f"{track.name!r} (one row fewer than {offsets[0].name!r})"
            self._rows[label] = self._ragged_rows(label, offsets[0], track, rows)
        elif not field.whole:
            self._rows[repr(track.name) + f" along axis {track.axis}" * bool(track.axis)] = rows
        if not field.whole:
            own = (offsets or [track])[0].name
            is_common = own.startswith("/") and self._group != "/"
            weight = math.inf if offsets else self.layouts[-1].row_bytes
            self._weights[full_name(self._group, own)] = -1 if is_common else weight
        if variables := anndata_arrays.variables_digest(self._file, name):
            self._survey.variables[key] = variables
        if encoding:
            self._survey.is_encoded, parts = True, encoding.parts
            self._survey.linked_names += [n for n in parts if self._file.entry(n) is FOREIGN]
        with located(subject):
            return self._decoding(key, field, name, stored.dtype, encoding)

    def require_numbers(self, field: Field) -> None:
        """For the field that was added last."""
        with located(f"{field.name!r} in {self._where}: normalize"):
            values.check_conversion(Field(dtype="float64"), self._dtype)

    def identity(self, own: Any) -> int:
        """It goes by the largest field, since a small one, such as an axis, is often shared."""
        file, most = self._file.real(), max(self._weights.values(), default=0)
        names = [name for name, weight in self._weights.items() if weight == most]
        places = [object_identity(file, name, own) for name in names or [self._group]]
        if any(self._file.entry(name) is FOREIGN for name in names):
            self._survey.may_be_virtual[len(self._survey.identities)] = names
        return identity_of_places(places)

    def length(self) -> int:
        confirmed = {rows for label, rows in self._rows.items() if label not in self._doubts}
        self._survey.doubts += (
            v for k, v in self._doubts.items() if self._rows[k] not in confirmed
        )
        if self._whole:
            return 1
        if len(set(self._rows.values())) > 1:
            counts = ", ".join(f"{label} has {rows:,}" for label, rows in self._rows.items())
            raise InputError(
                f"The fields of {self._where} differ in their number of rows: {counts}."
            )
        return next(iter(self._rows.values()))

    def _add_track(self, track: Track, encoded: Any = None) -> Any:
        name = full_name(self._group, track.name)
        if (stored := encoded or self._file.layout(name)) is None:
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

    def _ragged_rows(self, label: str, offsets: Track, track: Track, extent: int) -> int:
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
        first, last = (array.read((..., at) if offsets.axis else at).item() for at in (0, -1))
        if (first, last) != (0, extent):
            self._doubts[label] = (
                f"{subject} run from {first:g} to {last:g}, and {track.name!r} has {extent:,} "
                "values, so a row may be lost. They must be each row's start, counted from 0, then "
                "the last row's end. If the other values are spare, add a field with one entry for "
                "each row, which confirms their number."
            )
        return count - 1

    def _decoding(
        self, key: str, field: Field, name: str, dtype: np.dtype[Any], encoding: Any
    ) -> Decoding | None:
        if field.column:
            if field.column not in (columns := dtype.names or ()):
                hint = did_you_mean(field.column, columns)
                raise InputError(f"no column {field.column!r}.{hint} {listing(columns, 'columns')}")
            dtype = dtype[field.column]
        if not getattr(h5py.check_vlen_dtype(dtype), "isnative", True):
            raise InputError(
                f"{field.name!r} has variable-length rows in another byte order than this "
                "machine's, which h5py reads as wrong numbers. Write them in native order."
            )
        self._dtype, whole = dtype, self._whole or field.whole
        found = conventions.of_dataset(self._file, name, field, dtype, whole, encoding)
        if found.is_corrected:
            self._survey.corrected.add(key)
        if found.by_default:
            self._survey.decoded.add(key)
        return found.decoding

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


def _refuse_in_url(file: HDF5File, name: str) -> None:
    """There, HDF5 would take the object itself for each other file that it names."""
    if is_url(file.path) and file.entry(name) is FOREIGN:
        parts, links = name.split("/"), file.current().links
        first = next(
            n for n in range(len(parts)) if file.entry("/".join(parts[: n + 1])) is FOREIGN
        )
        if file.is_group("/".join(parts[:first])) and links.exists(
            "/".join(parts[: first + 1]).encode()
        ):
            raise InputError(
                f"{name!r} in {file.path} has its values in another file, by a link, as a virtual "
                "dataset or as raw storage. That is not followed from a URL: name the objects that "
                "hold the data, or download them."
            )


def _to_front(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    rest = list(shape)
    return (rest.pop(axis), *rest)
