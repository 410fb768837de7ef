"""From what a file stores to what a sample holds: attributes, text, and the dtype asked for."""

from typing import Any, NamedTuple

import h5py
import numpy as np

from tango_safeloader._dataset.fields import Field
from tango_safeloader._util.errors import InputError


def attribute(stored: Any) -> Any:
    """An attribute in one form, whichever library wrote it.

    Text is ``str``, numbers are in native byte order, and an array of one element is that element.
    """
    if isinstance(stored, h5py.Empty):  # netCDF and PyTables write "" and [] so.
        return "" if h5py.check_string_dtype(stored.dtype) else np.empty(0, stored.dtype)
    if isinstance(stored, np.ndarray) and stored.size == 1:
        stored = stored.reshape(-1)[0]
    if isinstance(stored, (bytes, str)):
        return as_text(stored)
    if not isinstance(stored, np.ndarray):
        return stored
    if h5py.check_string_dtype(stored.dtype):
        return as_text(stored)
    return stored if stored.dtype.isnative else stored.astype(stored.dtype.newbyteorder("="))


def as_text(value: Any) -> Any:
    """A ``str``, or an array of them. Bytes that are not UTF-8 are escaped, as h5py does."""
    if isinstance(value, np.ndarray):
        return objects(map(as_text, value.reshape(-1))).reshape(value.shape)
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def objects(values: Any) -> np.ndarray:
    """One element for each value. ``np.array`` would stack arrays that happen to be alike."""
    return np.fromiter(values, object)


def stacked(column: Any) -> np.ndarray:
    """Values as one array: of numbers if they are alike, and else of objects."""
    if isinstance(column, np.ndarray):
        return column
    numbers = all(
        isinstance(v, (np.ndarray, np.generic)) and v.dtype.kind in "biufc" for v in column
    )
    return np.array(column) if numbers and len({v.shape for v in column}) == 1 else objects(column)


class Decoding(NamedTuple):
    """What a field needs to know of one dataset to give its values."""

    unpack: Any = None
    """A function from the stored values to those that they stand for."""
    characters: bool = False
    """The numbers are MATLAB's text: one UTF-16 code for each character."""
    encoding: Any = None
    """The ``Encoding`` of an array that AnnData keeps in several datasets."""


def convert(field: Field, decoding: Decoding | None, value: Any, window: bool = False) -> Any:
    """Apply ``column``, ``unpack`` and ``dtype``. With ``window``, the first axis counts rows."""
    if field.column:
        value = value[field.column]
        if isinstance(value, np.ndarray):
            value = value.copy()  # A view would be strided, and hold the other columns.
    if decoding and decoding.characters:
        if value.ndim < 2:
            return _from_codes(value)
        # Unless `axis` has put MATLAB's rows first, they are along the last axis.
        texts = objects(map(_from_codes, value if field.axis or window else value.T))
        return texts if window or len(texts) > 1 else texts[0]
    unpack = decoding and decoding.unpack
    if field.dtype == "str" or unpack is as_text:
        return (unpack or as_text)(value)
    if isinstance(value, np.ndarray) and value.dtype == object and (field.dtype or field.unpack):
        plain = Field(field.name, field.dtype, unpack=field.unpack)
        rows = (convert(plain, decoding, row) for row in value.reshape(-1))
        return objects(rows).reshape(value.shape)
    if unpack:
        value = unpack(value)
    return value.astype(field.dtype, copy=False) if field.dtype else value


def is_matlab_text(dataset: h5py.Dataset) -> bool:
    return dataset.dtype.kind == "u" and attribute(dataset.attrs.get("MATLAB_class")) == "char"


def _from_codes(codes: Any) -> str:
    # MATLAB pads the rows of a character matrix with spaces.
    return np.asarray(codes, "<u2").tobytes().decode("utf-16-le", "surrogatepass").rstrip(" ")


def check_conversion(field: Field, dtype: np.dtype[Any], characters: bool = False) -> None:
    """Refuse a field whose ``column``, ``unpack`` or ``dtype`` does not suit the stored type."""
    text = characters or dtype.kind == "U" or bool(h5py.check_string_dtype(dtype))
    element = None if text else np.dtype(h5py.check_vlen_dtype(dtype) or dtype).base
    holds = "text" if text else f"values of type {element}"
    if field.dtype == "str" and not text:
        raise InputError(f"dtype 'str' decodes text, but it holds {holds}.")
    if field.unpack or field.dtype not in (None, "str"):
        if element is not None and element.names:
            raise InputError(f"it holds records. Choose a column: {', '.join(element.names)}.")
        if element is None or element.kind not in "biufc":
            raise InputError(f"{field.dtype or 'unpack'} needs numbers, but it holds {holds}.")
        if element.kind == "c" and field.dtype and np.dtype(field.dtype).kind != "c":
            raise InputError(f"{field.dtype} would drop the imaginary part of its {element}.")
