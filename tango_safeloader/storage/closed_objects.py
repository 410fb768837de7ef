"""Real h5py objects of a closed file, which fail as h5py's would have in place of our own."""

import io
from functools import cache
from typing import Any

import h5py

from tango_safeloader.storage.array_layout import ArrayLayout


def file() -> h5py.File:
    return _objects()["file"]


def group() -> h5py.Group:
    return _objects()["group"]


def dataset(layout: Any, was_read: bool) -> h5py.Dataset:
    """The class of h5py's error depends on the way of reading that the dataset has remembered."""
    if not was_read or type(layout) is not ArrayLayout:
        return _objects()["numbers" if was_read else "unread"]
    is_numbers = layout.dtype.kind in "iuf" and not layout.dtype.metadata
    return _objects()["scalar" if not layout.shape else "numbers" if is_numbers else "text"]


@cache
def _objects() -> dict[str, Any]:
    image = io.BytesIO()
    with h5py.File(image, "w") as real:
        real.update(numbers=[0], text=["a"], scalar=0)
    with h5py.File(image, "r") as real:
        objects = {"file": real, "group": real["/"], "unread": real["numbers"], **real}
        objects["numbers"][0], objects["text"][0], objects["scalar"][()]
    for obj in objects.values():
        vars(obj).pop("_stored", None)
    return objects
