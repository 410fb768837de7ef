"""Batches that own their values, though they were made with no worker to copy them.

A slice of a memory map is itself a map. It would change when the file does, keep the file open, and
be read from disk in the training step rather than in the loader.
"""

import collections
import copy
import dataclasses
import functools
import mmap
import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from tango_safeloader._pickling.libraries import is_library
from tango_safeloader._pickling.views import root_of
from tango_safeloader._util import object_graph

_MAX_DEPTH = 8  # A batch may refer to itself.
_MAX_RECORD_DEPTH = 2  # A sample may refer to its neighbours, and so to all of a dataset.
_LONG = 64  # A longer container in a sample is something that all share, such as a vocabulary.
_RECORDS = (types.SimpleNamespace, collections.UserDict, collections.UserList)


def owned(batch: Any, stacked: bool = False, depth: int = 0) -> Any:
    """``batch``, or a copy of it in which each slice of a map is replaced by its values.

    ``stacked`` says that the tensors in its dicts were made by a collator, so need no look.
    """
    cls = type(batch)
    if cls in object_graph.ATOMS or depth > _MAX_DEPTH:
        return batch
    if issubclass(cls, torch.Tensor):
        return batch if stacked or not _may_be_mapped(batch) else batch.clone()
    if issubclass(cls, np.ndarray):
        array = np.asarray(batch) if cls is np.memmap else batch
        return array.copy("K") if isinstance(root_of(array), mmap.mmap) else array
    if issubclass(cls, np.void):  # One record of a structured array is a view too.
        return batch.copy() if isinstance(root_of(batch), mmap.mmap) else batch
    if cls is memoryview:
        array = np.asarray(batch)
        return array.copy().data if isinstance(root_of(array), mmap.mmap) else batch
    if issubclass(cls, dict):
        changed = _changed(dict.items(batch), stacked, depth)
        return _copy_with(batch, changed, operator.setitem)
    if issubclass(cls, list | tuple | collections.deque):
        if set(map(type, batch)) <= object_graph.ATOMS:
            return batch
        if not (changed := _changed(enumerate(batch), False, depth)):
            return batch
        if not issubclass(cls, tuple):
            return _copy_with(batch, changed, operator.setitem)
        values = [changed.get(index, value) for index, value in enumerate(batch)]
        return tuple.__new__(cls, values)  # A named tuple's own constructor takes them one by one.
    if depth <= _MAX_RECORD_DEPTH and _is_record(cls):  # type: ignore[arg-type]
        return _copy_with(batch, _changed(_fields(batch, depth), False, depth), object.__setattr__)
    return batch


@functools.lru_cache(maxsize=1024)
def _is_record(cls: type) -> bool:
    """Whether instances are the user's own way to group values. A library's objects are left."""
    if issubclass(cls, _RECORDS) or dataclasses.is_dataclass(cls):
        return True
    holds_more = issubclass(cls, type | Dataset) or "__call__" in dir(cls)
    return not (holds_more or is_library(cls.__module__))


def _fields(record: Any, depth: int) -> Iterator[tuple[str, Any]]:
    for (template, name), value in object_graph.members(record):
        is_long = type(value) in object_graph.CONTAINERS and len(value) > _LONG
        if template == object_graph.ATTRIBUTE and name != "__class__" and not (is_long and depth):
            yield name, value


def _changed(members: Any, stacked: bool, depth: int) -> dict[Any, Any]:
    return {key: new for key, old in members if (new := owned(old, stacked, depth + 1)) is not old}


def _copy_with(container: Any, changed: dict[Any, Any], assign: Any) -> Any:
    """The container may be an item that the dataset keeps, so it is not changed in place."""
    if changed:
        container = copy.copy(container)
        for key, value in changed.items():
            assign(container, key, value)
    return container


def _may_be_mapped(tensor: torch.Tensor) -> bool:
    """torch tells only that memory is not its own, and finding out whose costs more than a copy."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # It has no storage.
        return False
    pinned = torch.cuda.is_initialized() and tensor.is_pinned()
    return not (tensor.untyped_storage().resizable() or tensor.requires_grad or pinned)
