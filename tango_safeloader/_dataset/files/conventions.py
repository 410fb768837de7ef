"""What the attributes that netCDF, MATLAB and AnnData give a dataset say about its values."""

from typing import Any, NamedTuple

import h5py
import numpy as np

from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.reading import values
from tango_safeloader._dataset.reading.values import Decoding, as_text, attribute
from tango_safeloader._hdf5.hdf5_file import HDF5File
from tango_safeloader._util.errors import InputError

BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_NETCDF_MARKS = ("_Netcdf4Coordinates", "_Netcdf4Dimid", "DIMENSION_LIST")
_DEFAULT_FILLS = {
    # From netcdf.h. Its guide says that a reader should assume none for bytes.
    **{"i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295},
    **{"i8": -9223372036854775806, "u8": 18446744073709551614},
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
}
_AS_STORED = "To get the stored numbers, write unpack: false."


class Convention(NamedTuple):
    """How one field reads one dataset."""

    decoding: Decoding | None = None
    by_default: bool = False
    """Whether it needs that decoding though the field does not ask for one."""
    is_corrected: bool = False
    """Whether it needs one that format 2 did not apply, and that the attributes call for."""


class Packing(NamedTuple):
    """The CF attributes by which netCDF stores fractions as small integers, and marks gaps."""

    name: str
    scale: Any
    offset: Any
    missing: tuple[Any, ...]
    least: Any
    most: Any
    unsigned: bool
    dtype: np.dtype[Any] | None
    """The narrowest type that the values may have. ``None`` if they stay whole numbers."""
    must_be_exact: bool
    """Whether they are 64-bit integers that become floats only so as to show gaps."""

    def __call__(self, stored: Any) -> Any:
        stored = np.asarray(stored)
        if self.unsigned:
            stored = stored.view(stored.dtype.str.replace("i", "u"))
        gaps = np.zeros(stored.shape, bool)
        for marker in self.missing:
            gaps |= stored == marker
        if self.least is not None:
            gaps |= stored < self.least
        if self.most is not None:
            gaps |= stored > self.most
        if self.dtype is None:
            if gaps.any():
                raise InputError(
                    f"{self.name!r} has a missing value, stored as {stored[gaps].flat[0]}, which a "
                    f"whole number cannot show. For NaN, give the field a float dtype. {_AS_STORED}"
                )
            return stored[()]
        if self.must_be_exact and (inexact := (np.abs(stored) > 2**53) & ~gaps).any():
            raise InputError(
                f"{self.name!r} has {stored[inexact].flat[0]}, which a float would round. Give it "
                f"the dtype {stored.dtype.name!r}."
            )
        result = stored.astype(np.result_type(self.dtype, stored.dtype))
        if self.scale != 1:
            result *= self.scale
        if self.offset:
            result += self.offset
        np.copyto(result, np.nan, where=gaps)
        return result[()]


class Empty(NamedTuple):
    """Gives an empty MATLAB array, whose dimensions are stored in place of its values."""

    is_text: bool

    def __call__(self, dimensions: np.ndarray) -> Any:
        return "" if self.is_text else np.zeros(0)


def of_dataset(
    file: HDF5File, name: str, field: Field, dtype: np.dtype[Any], whole: bool, encoding: Any
) -> Convention:
    """``dtype`` is that of the field's column, and ``whole`` says that a sample takes all rows."""
    attrs: Any = {}
    if not encoding and h5py.h5a.get_num_attrs(h5py.h5o.open(file.real().id, name.encode())):
        attrs = file.real()[name].attrs
    if field.unpack is not False:
        _refuse_what_has_no_values(attrs, whole)
        if field.unpack is None and "DIMENSION_LIST" in attrs:
            _refuse_short_records(file.real()[name])
        if attribute(attrs.get("MATLAB_empty", 0)):
            is_text = attribute(attrs.get("MATLAB_class")) == "char"
            return Convention(Decoding(Empty(is_text)), True, True)
    if field.dtype == "str" and attrs and values.is_matlab_text(file.real()[name]):
        return Convention(Decoding(characters=True))
    if field.dtype or field.unpack:
        values.check_conversion(field, dtype)
    if encoding:
        is_dataset = file.layout(name) is not None
        return Convention(Decoding(encoding=encoding), is_dataset, is_dataset)
    if field.unpack is None and str(attribute(attrs.get("encoding-type"))) == "string-array":
        return Convention(Decoding(as_text), True, field.dtype != "str")
    if field.unpack or (
        field.unpack is None and attrs and dtype.kind in "iuf" and not field.column
    ):
        element = np.dtype(h5py.check_vlen_dtype(dtype) or dtype).base
        is_netcdf = any(mark in attrs for mark in _NETCDF_MARKS)
        return _of_numbers(name, attrs, field, element, is_netcdf)
    return Convention()


def _refuse_what_has_no_values(attrs: Any, whole: bool) -> None:
    if str(attribute(attrs.get("NAME", ""))).startswith(BARE_DIMENSION):
        raise InputError(
            "it is a netCDF dimension with no variable, so it holds no values. For the number of "
            "each row, write {origin: 'row'}."
        )
    if "MATLAB_object_decode" in attrs:
        raise InputError(
            f"it is a MATLAB {attribute(attrs.get('MATLAB_class', 'object'))}, of which the file "
            "holds only a handle here. Save it as numbers or as char, with double() or char()."
        )
    if attribute(attrs.get("MATLAB_empty", 0)) and not whole:
        raise InputError("it is an empty MATLAB array, so it has no rows.")


def _refuse_short_records(dataset: h5py.Dataset) -> None:
    """netCDF4 fills a variable up to the longest that shares its unlimited dimension."""
    for axis, scales in enumerate(dataset.dims):
        for scale in scales.values() if dataset.maxshape[axis] is None else ():
            sharing = scale.attrs.get("REFERENCE_LIST", ())
            length = max(len(scale), *(dataset.file[ref].shape[at] for ref, at in sharing), 0)
            if length > dataset.shape[axis]:
                raise InputError(
                    f"only {dataset.shape[axis]:,} of its {length:,} records were written. Write "
                    "the file again, as with nccopy, or say unpack: false to read only those."
                )


def _of_numbers(
    name: str, attrs: Any, field: Field, dtype: np.dtype[Any], is_netcdf: bool
) -> Convention:
    def number(key: str, default: int) -> Any:
        value = attribute(attrs[key]) if key in attrs else np.float32(default)
        if not isinstance(value, np.number):
            raise InputError(
                f"its attribute {key} must be one number; it is {value!r}. {_AS_STORED}"
            )
        return value

    unsigned = dtype.kind == "i" and str(attribute(attrs.get("_Unsigned", ""))).lower() == "true"
    viewed = np.dtype(f"u{dtype.itemsize}") if unsigned else dtype

    def in_stored_type(given: Any, exactly: bool = True) -> list[Any]:
        """Nothing for values that the type cannot hold, which netCDF4 ignores too."""
        given = np.ravel(() if isinstance(given, h5py.Empty) else given)
        if given.dtype.kind not in "iuf":
            return []
        with np.errstate(all="ignore"):
            signed, cast = given.astype(dtype), given.astype(dtype).astype(viewed)
        # A marker such as 1e20 may be written more precisely than the floats that it stands among.
        fits = (signed == given) | (cast == given) | (dtype.kind == "f" and not exactly)
        return list(cast[fits & (given == given)])

    scale, offset = number("scale_factor", 1), number("add_offset", 0)
    missing = [
        marker
        for key in ("_FillValue", "missing_value")
        for marker in in_stored_type(attrs.get(key, ()), exactly=False)
    ]
    least, most = (
        next(iter(in_stored_type(attrs.get(k, ()))), None) for k in ("valid_min", "valid_max")
    )
    if len(limits := in_stored_type(attrs.get("valid_range", ()))) == 2:
        least, most = limits
    is_scaled, is_bounded = bool(scale != 1 or offset), least is not None or most is not None
    has_gaps = bool(missing) or is_bounded
    if is_netcdf and "_FillValue" not in attrs:  # What was never written has the type's default.
        missing += in_stored_type(_DEFAULT_FILLS.get(dtype.str[1:], ()), exactly=False)
    if not (field.unpack or is_scaled or is_bounded or missing or unsigned):
        return Convention()
    asked = np.dtype(field.dtype).kind if field.dtype else None
    if is_scaled and asked and asked not in "fc":
        raise InputError(f"it is packed, and {field.dtype} cannot hold its values. {_AS_STORED}")
    is_float = asked in ("f", "c") or (has_gaps and not asked)
    is_float = is_float or field.unpack or is_scaled or (dtype.kind == "f" and not asked)
    result = np.result_type(np.float32, scale.dtype, offset.dtype) if is_float else None
    is_long = dtype.str[1:] in ("i8", "u8") and not (asked or is_scaled or field.unpack)
    packing = Packing(name, scale, offset, tuple(missing), least, most, unsigned, result, is_long)
    is_corrected = is_bounded or (not field.unpack and (is_scaled or has_gaps or unsigned))
    return Convention(Decoding(packing), not field.unpack, is_corrected)
