"""How a dataset's rows are stored in its file."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import h5py
import numpy as np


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
