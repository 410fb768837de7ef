"""Real h5py objects of a closed file, which behave as h5py's would have in place of our own."""

import io
from contextlib import suppress
from functools import cache
from typing import Any

import h5py

from tango_safeloader._hdf5.array_layout import ArrayLayout


def file() -> h5py.File:
    return _file_and_group()[0]


def group() -> h5py.Group:
    return _file_and_group()[1]


def dataset(layout: Any, read_with: tuple[Any, ...] | None) -> h5py.Dataset:
    """Its errors and answers depend on what it remembers of being read, so it is read likewise.

    ``read_with`` are the arguments after the selection, or ``None`` if it was never read.
    """
    is_known = type(layout) is ArrayLayout
    image = io.BytesIO()
    with h5py.File(image, "w") as real:
        real.create_dataset("x", *((layout.shape, layout.dtype) if is_known else ((1,), "i1")))
    with h5py.File(image, "r") as real:
        twin = real["x"]
        if is_known and read_with is not None:
            with suppress(Exception):  # As the read that it repeats may have failed.
                twin.__getitem__((0,) * len(layout.shape), *read_with)
    vars(twin).pop("_stored", None)
    return twin


@cache
def _file_and_group() -> tuple[h5py.File, h5py.Group]:
    with h5py.File(io.BytesIO(), "w") as real:
        return real, real["/"]
