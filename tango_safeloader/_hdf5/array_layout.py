"""How an HDF5 dataset is stored in its file."""

import math
import sys
from copy import deepcopy
from typing import Any, NamedTuple, Protocol

import numpy as np
from h5py import h5d, h5t

Filter = tuple[int, tuple[int, ...]]
"""A filter's code, and its settings."""

GIANT_CHUNK_BYTES = 1 << 30
"""Chunks of this size are left to h5py."""
_MAX_KNOWN = 256

_known: "dict[Any, ArrayLayout]" = {}
"""Recent layouts. Working one out is slow, and so is adding a new object to the catalog."""


class ArrayLayout(NamedTuple):
    """How and where a dataset's values are stored."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None = None
    filters: tuple[Filter, ...] = ()
    plain: bool = False
    """Whether the stored bytes are those of ``dtype``, so that h5py is not needed to read them."""
    widens: bool = False
    """Whether an axis other than the first can grow."""
    offset: int | None = None
    """Where the values start in the file, if they are plain and contiguous."""

    @property
    def filtered(self) -> bool:
        return bool(self.filters)

    @property
    def whole_rows(self) -> bool:
        """Whether each chunk is a run of rows, laid out as they are in the array."""
        return self.chunks is not None and self.chunks[1:] == self.shape[1:]


class FileFacts(Protocol):
    """What a layout depends on, of the file that it is in."""

    size: int
    superblock: int
    type_names: tuple[Any, ...]


def describe(dataset: h5d.DatasetID, file: FileFacts) -> tuple[ArrayLayout, int] | None:
    """A layout without its offset, so that many datasets have the same, and that offset or 0.

    ``None`` if the values are in other files, or if there is not even a shape. It goes by h5py's
    low-level calls, which together cost less than one read of a ``Dataset``.
    """
    offset, properties = dataset.get_offset() or 0, None
    # After a user block, HDF5 gives an offset just below the superblock's where it has none.
    if offset <= file.superblock:
        properties = dataset.get_create_plist()
        # First, as asking for a virtual dataset's shape may open its sources.
        if properties.get_layout() == h5d.VIRTUAL or properties.get_external_count():
            return None
    space = dataset.get_space()
    if (shape := space.shape) is None:
        return None
    stored = dataset.get_type()
    if (contiguous := _known.get(key := (file.type_names, stored.encode(), shape))) is None:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        like = _known.get(key[:2]) or ArrayLayout(
            shape, _unmarked(stored.dtype), plain=_is_plain(stored)
        )
        contiguous = _known[key] = _known[key[:2]] = like._replace(shape=shape)
    dtype, plain = contiguous.dtype, contiguous.plain
    size = math.prod(shape) * dtype.itemsize
    if properties is None:
        whole = dataset.get_storage_size() >= size > 0 and offset + size <= file.size
        return (contiguous, offset) if plain and whole else (ArrayLayout(shape, dtype), 0)
    if properties.get_layout() != h5d.CHUNKED:
        return ArrayLayout(shape, dtype), 0
    widens = space.get_simple_extent_dims(True)[1:] != shape[1:]
    chunks, filters = properties.get_chunk(), filters_of(properties)
    plain = plain and size > 0 and math.prod(chunks) * dtype.itemsize < GIANT_CHUNK_BYTES
    chunked = ArrayLayout(shape, dtype, chunks, filters, plain, widens)
    if len(_known) < _MAX_KNOWN:
        chunked = _known.setdefault((key, chunks, filters, widens), chunked)
    return chunked, 0


def own_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A compound's names and an enum's members can be changed, which must reach no later result."""
    if dtype.names:
        return dtype.newbyteorder("|")
    return np.dtype(dtype.str, metadata=deepcopy(dict(dtype.metadata))) if dtype.metadata else dtype


def as_h5py_names_it(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """``Dataset.dtype`` spells out a native float's byte order, though the rows' types do not."""
    is_marked = dtype.kind == "f" and dtype.isnative
    return dtype.newbyteorder(sys.byteorder) if is_marked else own_dtype(dtype)


def _unmarked(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype.newbyteorder("=") if dtype.kind == "f" and dtype.isnative else dtype


def filters_of(properties: Any) -> tuple[Filter, ...]:
    found = map(properties.get_filter, range(properties.get_nfilters()))
    return tuple((code, settings) for code, _, settings, _ in found)


def _is_plain(stored: h5t.TypeID) -> bool:
    dtype = stored.dtype
    if dtype.hasobject or dtype.subdtype or dtype.kind not in "biufcSV":
        return False
    # HDF5 converts some types on the way, such as 12 bits in 16, or text padded with spaces.
    return bool(stored == h5t.py_create(dtype, logical=True))
