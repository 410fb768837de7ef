"""Items of any shapes as flat arrays that HDF5 can store, and back with the types that they had."""

import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from tango_safeloader._util.errors import InputError

_NUMBER_TYPES = {bool: "bool", int: "int64", float: "float64"}
_UNICODE = ("utf-8", "surrogatepass")  # A file's name may hold lone surrogates.


class ValueForm(NamedTuple):
    """What a key's values have in common."""

    kind: str
    """array, tensor, number (Python's), scalar (numpy's), list, text, bytes or pickle."""
    dtype: str | None
    """``None`` for lists that are all empty."""
    axes: int


PICKLED = ValueForm("pickle", "uint8", 1)
"""For values that are no arrays, or whose types differ from item to item."""


class PackedValues(NamedTuple):
    """One key's values in some items."""

    form: ValueForm
    flat: np.ndarray
    shapes: np.ndarray
    """A row for each item."""

    def unpacked(self) -> list[Any]:
        ends = np.cumsum(self.shapes.prod(1))[:-1]
        pieces = zip(np.split(self.flat, ends), self.shapes, strict=True)
        return [restored(self.form.kind, flat.reshape(shape)) for flat, shape in pieces]


def pack_items(items: Sequence[Any]) -> dict[str, PackedValues]:
    for item in items:
        if not (isinstance(item, Mapping) and item and all(type(key) is str for key in item)):
            raise InputError(
                f"transform must give a dict whose keys are text, or None; got {item!r:.80}."
            )
        require_same_keys(items[0], item)
    return {key: pack([item[key] for item in items]) for key in (items[0] if items else ())}


def require_same_keys(first: Mapping[str, Any], other: Mapping[str, Any]) -> None:
    if first.keys() != other.keys():
        raise InputError(
            f"transform gave the keys {list(first)} for one sample, and {list(other)} for another. "
            "All items must have the same."
        )


def pack(values: list[Any], pickled: bool = False) -> PackedValues:
    form, arrays = PICKLED, None
    if not pickled and len(set(map(type, values))) == 1:
        with suppress(TypeError, OverflowError):
            kind, arrays = _as_arrays(values)
            (dtype, axes), *others = {(array.dtype, array.ndim) for array in arrays}
            is_empty = kind == "list" and not any(values)
            form = ValueForm(kind, None if is_empty else dtype.name, axes)
            arrays = None if others or dtype.kind not in "biufc" else arrays
    if arrays is None:
        form, arrays = PICKLED, [np.frombuffer(cloudpickle.dumps(each), "uint8") for each in values]
    shapes = np.array([array.shape for array in arrays], "int64").reshape(len(arrays), form.axes)
    return PackedValues(form, np.concatenate(arrays, axis=None, dtype=form.dtype), shapes)


def _as_arrays(values: list[Any]) -> tuple[str, list[Any]]:
    """The values are of one class. It raises ``TypeError`` if no array would give them back."""
    cls = type(values[0])
    if cls in (np.ndarray, np.memmap) or issubclass(cls, np.generic):
        return "scalar" if issubclass(cls, np.generic) else "array", values
    if cls is torch.Tensor and not any(each.is_nested for each in values):
        return "tensor", [each.numpy(force=True) for each in values]
    if cls in _NUMBER_TYPES:
        return "number", list(np.array(values, _NUMBER_TYPES[cls]))
    if cls is str:
        return "text", [np.frombuffer(each.encode(*_UNICODE), "uint8") for each in values]
    if cls is bytes:
        return "bytes", [np.frombuffer(each, "uint8") for each in values]
    if cls is list:
        inner = set().union(*(map(type, each) for each in values)) or {float}
        if len(inner) == 1 and (dtype := _NUMBER_TYPES.get(inner.pop())):
            return "list", [np.array(each, dtype) for each in values]
    raise TypeError


def restored(kind: str, array: Any) -> Any:
    if kind in ("number", "list"):
        return array.tolist()
    if kind in ("array", "tensor"):
        array = np.asarray(array)
        return array if kind == "array" else torch.from_numpy(array)
    if kind == "scalar":
        return array[()]
    if kind == "text":
        return array.tobytes().decode(*_UNICODE)
    return array.tobytes() if kind == "bytes" else pickle.loads(array.tobytes())


def size_of(packed: Mapping[str, PackedValues]) -> int:
    return sum(each.flat.nbytes for each in packed.values())
