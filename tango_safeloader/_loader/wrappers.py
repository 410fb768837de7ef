"""Datasets that hold other datasets: torch's ``Subset`` and ``ConcatDataset``, and users' own."""

import bisect
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from tango_safeloader._handles.proxy import is_proxy
from tango_safeloader._loader.columnar import SUBSETS, ColumnarDataset
from tango_safeloader._pickling.check.problems import class_of
from tango_safeloader._pickling.portable import without_portable
from tango_safeloader._util import object_graph
from tango_safeloader._util.errors import printable

_SHORT = 1024  # A longer list is taken for the samples, unless it begins with a torch Dataset.
_NESTED = 16  # Lists are looked for only inside a list or dict as short as this.

_SHOWN = reprlib.Repr()
_SHOWN.maxlist = _SHOWN.maxtuple = 128
_SHOWN.maxstring = _SHOWN.maxother = 200


def has_set_epoch(obj: Any) -> bool:
    """Asked of the class, so that a wrapper's ``__getattr__`` is not run."""
    return hasattr(class_of(obj), "set_epoch")


def with_set_epoch(dataset: Any) -> list[Any]:
    """The outermost datasets that have ``set_epoch``. Each answers for those inside it."""
    return list(filter(has_set_epoch, datasets_in(dataset, stop_at_set_epoch=True)))


@contextmanager
def attributes_restored(dataset: Any) -> Iterator[None]:
    """Undo what reading a sample adds to a dataset, such as a file that it opens on first use.

    The main process reads a sample now and then. What that opened could not be sent to workers.
    """
    parts = [part for part in datasets_in(dataset) if not is_proxy(part)]
    holders: list[Any] = [vars(part) for part in parts if type(part).__dictoffset__]
    holders += [
        value
        for attributes in holders
        for value in attributes.values()
        if type(value) in (dict, list) and len(value) <= _SHORT
    ]
    saved = [(holder, holder.copy()) for holder in holders]
    try:
        yield
    finally:
        for holder, before in saved:
            if isinstance(holder, list):
                holder[:] = before
            else:
                for key in holder.keys() - before.keys():
                    del holder[key]
                holder.update(before)


def innermost(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The dataset that has a sample, inside any ``Subset`` or ``ConcatDataset``, and its index."""
    inner, row = without_portable(dataset), index
    with suppress(Exception):  # The index itself may be what is wrong.
        while type(inner) in (*SUBSETS, ConcatDataset):
            if type(inner) in SUBSETS:
                inner, row = without_portable(inner.dataset), inner.indices[row]
            else:
                row = range(len(inner))[row]
                part = bisect.bisect_right(inner.cumulative_sizes, row)
                row -= inner.cumulative_sizes[part - 1] if part else 0
                inner = without_portable(inner.datasets[part])
        return inner, row
    return without_portable(dataset), index


def describe_sample(dataset: Any, index: Any) -> str:
    """The loader's index of a sample, and where that sample is kept if that can be told."""
    text, (inner, row) = f"index {show_indices(index)}", innermost(dataset, index)
    with suppress(Exception):
        if issubclass(type(inner), ColumnarDataset):
            text += f" ({inner._describe_sample(int(row))})"
        elif inner is not without_portable(dataset):
            text += f" (index {show_indices(row)} of the {class_of(inner).__name__} inside it)"
    return printable(text, one_line=True)


def show_indices(indices: Any) -> str:
    def plain(value: Any) -> Any:
        is_array = isinstance(value, (np.ndarray, np.generic, torch.Tensor))
        return value.tolist() if is_array else value

    return _SHOWN.repr(list(map(plain, indices)) if type(indices) is list else plain(indices))


def datasets_in(dataset: Any, stop_at_set_epoch: bool = False) -> Iterator[Any]:
    """The dataset, and those inside it."""

    def inner(obj: Any) -> Iterator[Any]:
        if is_proxy(obj) or (stop_at_set_epoch and has_set_epoch(obj)):
            return
        is_container = issubclass(type(obj), (dict, list, tuple))
        for value in [obj] if is_container else (value for _, value in object_graph.members(obj)):
            yield from (((), without_portable(part)) for part in _datasets_among(value))

    return (place.obj for place in object_graph.walk(without_portable(dataset), inner))


def _datasets_among(value: Any, depth: int = 2) -> Iterator[Any]:
    """The value if it is a dataset, or the datasets in it if it is a list, tuple or dict."""
    if not issubclass(type(value), (dict, list, tuple)):
        if _may_be_dataset(class_of(value)):
            yield value
        return
    values = value.values() if isinstance(value, dict) else value
    first = class_of(next(iter(values), None))
    if len(values) <= _NESTED and depth:
        for element in values:
            if issubclass(type(element), Dataset):
                yield element
            else:
                yield from _datasets_among(element, depth - 1)
    elif len(values) <= _SHORT or issubclass(first, Dataset) or hasattr(first, "set_epoch"):
        classes = set(filter(_may_be_dataset, set(map(type, values))))
        yield from (element for element in (values if classes else ()) if type(element) in classes)


def _may_be_dataset(cls: type) -> bool:
    if issubclass(cls, Dataset) or (hasattr(cls, "__iter__") and hasattr(cls, "set_epoch")):
        return True
    is_other = issubclass(cls, (Mapping, tuple, type)) or hasattr(cls, "__array__")
    return hasattr(cls, "__getitem__") and not is_other and cls.__module__ != "builtins"
