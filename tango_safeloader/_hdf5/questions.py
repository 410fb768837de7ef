"""What is asked of HDF5 about an object only once. Each takes the file and the object's name."""

from typing import Any

import h5py
import numpy as np
from h5py import h5f, h5o

ABSENT = ...
"""The answer about an attribute that does not exist. It is itself again when unpickled."""

_MAX_VALUE_BYTES = 64 << 10


def members(file: h5f.FileID, name: str) -> tuple[Any, ...]:
    return tuple(h5py.Group(_open(file, name) if name else file))


def member_count(file: h5f.FileID, name: str) -> int:
    return len(h5py.Group(_open(file, name)))


def has_member(file: h5f.FileID, name: str, member: str) -> bool:
    return bool(file.links.exists(f"{name}/{member}".encode()))


def other_name(file: h5f.FileID, name: str) -> Any:
    """What h5py calls the object, or "" if that is ``name``, which spares storing every name."""
    found = h5py.HLObject(_open(file, name)).name
    return "" if found == name else found


def attribute_names(file: h5f.FileID, name: str) -> tuple[Any, ...]:
    return tuple(_attributes(file, name))


def has_attribute(file: h5f.FileID, name: str, key: str) -> bool:
    return key in _attributes(file, name)


def attribute(file: h5f.FileID, name: str, key: str) -> Any:
    """Its value, ``ABSENT``, or ``None`` for a value that h5py must read each time."""
    attributes = _attributes(file, name)
    try:
        return if_simple(attributes[key])
    except KeyError:
        return None if key in attributes else ABSENT


def own_copy(value: Any) -> Any:
    return value.copy() if type(value) is np.ndarray else value


def size_of(answer: Any) -> int:
    """Roughly, the bytes that an answer takes."""
    if isinstance(answer, np.ndarray):
        return answer.nbytes + 64 * answer.size * answer.dtype.hasobject
    if isinstance(answer, tuple):
        return 64 * len(answer)
    return len(answer) if isinstance(answer, (str, bytes)) else 0


def if_simple(value: Any) -> Any:
    """The value, if it is small and ``own_copy`` gives a copy that shares nothing changeable."""
    simple = type(value) in (str, bytes)
    if isinstance(value, (np.ndarray, np.generic)):
        simple = value.dtype.kind in "biufcS" or bool(h5py.check_string_dtype(value.dtype))
    return value if simple and size_of(value) <= _MAX_VALUE_BYTES else None


def _open(file: h5f.FileID, name: str) -> Any:
    return h5o.open(file, name.encode() or b"/")


def _attributes(file: h5f.FileID, name: str) -> h5py.AttributeManager:
    return h5py.AttributeManager(h5py.HLObject(_open(file, name)))
