"""The arrays that AnnData keeps in several datasets, read as if each were one."""

from typing import Any

import h5py
import numpy as np
import xxhash

from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.reading.values import as_text, attribute, objects
from tango_safeloader._hdf5.array_layout import ArrayLayout
from tango_safeloader._hdf5.arrays import Array
from tango_safeloader._hdf5.chunks.cache import ChunkCache
from tango_safeloader._hdf5.hdf5_file import HDF5File
from tango_safeloader._util.errors import InputError

_NULLABLE = ("nullable-integer", "nullable-boolean", "nullable-string-array")
_TEXT = np.dtype(h5py.string_dtype())


class Encoding:
    """How one array is put together from the datasets named in ``parts``."""

    layout: ArrayLayout
    parts: tuple[str, ...]

    def rows(self, parts: list[Array], rows: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        """The values of these rows. ``out`` may be used for them."""
        raise NotImplementedError


class CompressedRows(Encoding):
    """A CSR matrix, whose rows are made dense."""

    def __init__(self, group: h5py.Group, name: str) -> None:
        shape = group.attrs.get("shape", group.attrs.get("h5sparse_shape"))
        rows, columns = map(int, shape)
        data = group["data"]
        if len(group["indptr"]) != rows + 1:
            raise InputError(f"it has {rows:,} rows, but {len(group['indptr']):,} in its indptr.")
        self.parts = tuple(f"{name}/{part}" for part in ("indptr", "indices", "data"))
        self.layout = ArrayLayout((rows, columns), data.dtype, data.chunks and (1, columns))

    def rows(self, parts: list[Array], rows: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        pointers, indices, data = parts
        if out is None:
            out = np.empty((len(rows), self.layout.shape[1]), self.layout.dtype)
        out.fill(0)
        bounds = pointers.read_rows(np.add.outer(rows, (0, 1))).tolist()
        for row, (start, stop) in zip(out, bounds, strict=True):
            columns, values = indices.read(slice(start, stop)), data.read(slice(start, stop))
            if np.count_nonzero(columns[1:] <= columns[:-1]):  # Entries for one place add up.
                np.add.at(row, columns, values.astype(row.dtype))
            else:
                row[columns] = values
        return out


class Categories(Encoding):
    """A categorical: a code for each row, of which -1 is a missing value."""

    def __init__(self, codes: h5py.Dataset, name: str, categories: Any) -> None:
        self.parts, values = (name,), _all_values(categories)
        if values.dtype == object:
            self._values = np.append(values, objects([""]))
        else:
            self._values = np.append(values, np.nan) if (codes[()] < 0).any() else values
        self.layout = ArrayLayout(
            codes.shape, _TEXT if values.dtype == object else self._values.dtype
        )

    def rows(self, parts: list[Array], rows: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        return self._values[parts[0].read_rows(rows)]


class Nullable(Encoding):
    """Values beside a mask of those that are missing."""

    def __init__(self, group: h5py.Group, name: str) -> None:
        self.parts, values = (f"{name}/values", f"{name}/mask"), group["values"]
        dtype = np.dtype(float) if group["mask"][()].any() else values.dtype
        is_text = h5py.check_string_dtype(values.dtype)
        self.layout = ArrayLayout(values.shape, _TEXT if is_text else dtype)

    def rows(self, parts: list[Array], rows: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        values, gaps = (part.read_rows(rows) for part in parts)
        is_text = self.layout.dtype == object
        values = as_text(values) if is_text else values.astype(self.layout.dtype)
        if gaps.any():
            values[gaps] = "" if is_text else np.nan
        return values


class EncodedArray:
    """Reads an ``Encoding`` with the methods of an ``Array``."""

    def __init__(self, encoding: Encoding, file: HDF5File, cache: ChunkCache | None) -> None:
        self.layout, self._encoding = encoding.layout, encoding
        self._parts = [Array(file, name, cache) for name in encoding.parts]

    def read(self, selection: Any) -> Any:
        first, *others = selection if type(selection) is tuple else (selection,)
        rows = np.asarray(range(self.layout.shape[0])[first], np.int64)
        values = self.read_rows(rows.reshape(-1))
        return values[(slice(None) if rows.ndim else 0, *others)]

    def read_into(self, out: np.ndarray, selection: Any) -> None:
        out[...] = self.read(selection)

    def read_rows(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        room = None if out is None else out.reshape(rows.size, *self.layout.shape[1:])
        values = self._encoding.rows(self._parts, rows.reshape(-1), room)
        if room is not None and values is not room:
            room[...] = values
        return values.reshape(rows.shape + values.shape[1:])


def encoding_of(file: HDF5File, name: str, field: Field) -> Encoding | None:
    """``None`` for an ordinary dataset, and for what is no array at all."""
    encoding = None
    if file.is_group(name):
        encoding = _of_group(file.real()[name], name)
    elif field.unpack is not False and file.is_group(f"{name.rpartition('/')[0]}/__categories"):
        codes = file.real().get(name)  # Before version 0.8, these referred to their categories.
        if codes is not None and isinstance(where := codes.attrs.get("categories"), h5py.Reference):
            encoding = Categories(codes, name, codes.file[where])
    if encoding and (field.axis or field.offsets or field.column or field.unpack):
        raise InputError("it is one of AnnData's, so it takes no axis, offsets, column or unpack.")
    return encoding


def _of_group(group: h5py.Group, name: str) -> Encoding | None:
    kind = str(attribute(group.attrs.get("encoding-type", group.attrs.get("h5sparse_format"))))
    if kind.startswith("csc"):
        raise InputError(
            "it is a CSC matrix, in which each row is spread over the whole file. Write it "
            "again after adata.X = adata.X.tocsr()."
        )
    if kind.startswith("csr"):
        return CompressedRows(group, name)
    if kind == "categorical":
        return Categories(group["codes"], f"{name}/codes", group["categories"])
    return Nullable(group, name) if kind in _NULLABLE else None


def variables_digest(file: HDF5File, name: str) -> int | None:
    """A number for the names of a matrix's columns, if it is a matrix of an AnnData file."""
    is_matrix = name in ("/X", "/raw/X") or name.startswith("/layers/")
    if not (is_matrix and file.is_group(frame := "/raw/var" if name == "/raw/X" else "/var")):
        return None
    variables = file.real()[frame]
    if (index := variables.get(str(attribute(variables.attrs.get("_index"))))) is None:
        return None
    return xxhash.xxh3_64_intdigest(ascii(_all_values(index).tolist()).encode())


def _all_values(array: h5py.Dataset | h5py.Group) -> np.ndarray:
    if isinstance(array, h5py.Group) and "codes" in array:
        return _all_values(array["categories"])[array["codes"][()]]
    dataset = array["values"] if isinstance(array, h5py.Group) else array
    return as_text(dataset[()]) if h5py.check_string_dtype(dataset.dtype) else dataset[()]
