"""Finding a dataset in its file, and how its rows are stored there."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from tango_safeloader.errors import HandleError, InputError, did_you_mean
from tango_safeloader.handles.proxy import unwrap

_NAMES_SHOWN = 20
_NAMES_SEARCHED = 5_000


@dataclass(frozen=True)
class Layout:
    """How one file stores one field, whatever the number of rows."""

    row_shape: tuple[int, ...]
    typestr: str | None
    """The numpy type of rows of plain numbers. ``None`` for any others, which only h5py reads."""
    chunks: tuple[int, ...] | None
    filtered: bool

    @classmethod
    def of(cls, dataset: h5py.Dataset) -> "Layout":
        row_shape, dtype = dataset.shape[1:], dataset.dtype
        numeric = dtype.kind in "biufc" and math.prod(row_shape) > 0
        filtered = dataset.id.get_create_plist().get_nfilters() > 0
        return cls(row_shape, dtype.str if numeric else None, dataset.chunks, filtered)

    @classmethod
    def from_json(cls, values: list[Any]) -> "Layout":
        row_shape, typestr, chunks, filtered = values
        return cls(tuple(row_shape), typestr, chunks and tuple(chunks), filtered)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.typestr or object)

    @cached_property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.row_shape)

    @cached_property
    def band_rows(self) -> int:
        """The length of a band: the rows that share chunks, and so are decoded together."""
        return self.chunks[0] if self.chunks else 1

    @property
    def whole_rows(self) -> bool:
        """Whether a band is a single chunk, laid out as its rows are."""
        return self.chunks is not None and self.chunks[1:] == self.row_shape

    @property
    def cacheable(self) -> bool:
        """Whether a row costs more to read than to copy."""
        tiled = self.band_rows > 1 and not self.whole_rows
        return self.typestr is not None and (self.filtered or tiled)


@contextmanager
def opened(file: Any) -> Iterator[h5py.File]:
    """The real file behind a proxy, let go of afterwards so that the user may write to it."""
    try:
        try:
            real = unwrap(file)
        except HandleError as error:
            raise InputError(str(error)) from None
        yield real
    finally:
        release(file)


def release(proxy: Any) -> None:
    """Unlike ``close()``, this does not open the file first."""
    proxy._proxy_slot.release()


def find_dataset(file: h5py.File, name: str, path: str) -> h5py.Dataset:
    """The dataset ``name``, which must have rows."""
    found = file.get(name)
    if found is None:
        link = file.get(name, getlink=True) if name in file else None
        if isinstance(link, (h5py.SoftLink, h5py.ExternalLink)):
            raise InputError(f"{name!r} in {path} is a link that leads nowhere: {link!r}.")
        names = _dataset_names(file)
        hint = did_you_mean(name.lstrip("/"), names)
        raise InputError(f"{path} has no dataset {name!r}.{hint} {_listing(names)}")
    if isinstance(found, h5py.Group):
        names = [f"{name.rstrip('/')}/{inner}" for inner in _dataset_names(found)]
        raise InputError(f"{name!r} in {path} is a group, not a dataset. {_listing(names)}")
    if not isinstance(found, h5py.Dataset):
        raise InputError(f"{name!r} in {path} is a named type, not a dataset.")
    if not found.shape:
        raise InputError(f"{name!r} in {path} is a scalar or empty dataset, so it has no rows.")
    return found


def _dataset_names(group: h5py.Group) -> list[str]:
    names: list[str] = []

    def collect(name: str, member: Any) -> bool | None:
        if isinstance(member, h5py.Dataset):
            names.append(str(name))
        return len(names) >= _NAMES_SEARCHED or None

    group.visititems(collect)
    return names


def _listing(names: list[str]) -> str:
    if not names:
        return "It holds no datasets."
    more = " and more" if len(names) > _NAMES_SHOWN else ""
    return f"It holds {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}."
