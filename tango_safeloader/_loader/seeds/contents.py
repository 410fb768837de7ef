"""Finding the random generators that a dataset holds, or that its code uses."""

import collections
import random
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from tango_safeloader._handles.proxy import Proxy
from tango_safeloader._pickling import bulk
from tango_safeloader._pickling.payload import GLOBAL_GENERATORS
from tango_safeloader._pickling.portable import without_portable
from tango_safeloader._pickling.project.definitions import cached_result
from tango_safeloader._util import object_graph

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NUMPY_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState)
_GENERATORS = (*_NUMPY_GENERATORS, random.Random, torch.Generator)
_LONG = 256  # A shorter container is quicker to walk than to scan first.
_LEAVES = (*_GENERATORS, type, types.FunctionType, types.ModuleType, np.ndarray, Proxy)


def find_generators(holders: Mapping[str, Any]) -> dict[str, Any]:
    """The generators that ``holders`` can reach, by path, but for the libraries' global ones."""
    return {place.path(""): place.obj for place in _Search().places(dict(holders))}


class _Search:
    def __init__(self) -> None:
        self._scanning: set[int] = set()

    def places(self, root: Any) -> Iterator[object_graph.Place]:
        for place in object_graph.walk(root, self._worth_following):
            if issubclass(type(place.obj), _GENERATORS) and id(place.obj) not in GLOBAL_GENERATORS:
                yield place

    def _worth_following(self, obj: Any) -> Iterator[tuple[tuple[object_graph.Link, ...], Any]]:
        """The members of ``obj``, but for the classes and module globals of installed libraries."""
        cls = type(obj)
        if issubclass(cls, _GENERATORS) or (issubclass(cls, type) and _is_library(obj.__module__)):
            return
        if self._is_long_and_has_none(obj):
            return
        is_function = cls is types.FunctionType
        members = list(object_graph.members(obj, is_function and not _is_library(obj.__module__)))
        if is_function:
            members += _in_own_modules(obj.__code__, members)
        elif cls not in object_graph.CONTAINERS:
            members += [(("{0}()", None), result) for result in cached_result(obj)]
            # Sorted, because a worker's copy may have its attributes in another order.
            members.sort(key=lambda member: repr(member[0]))
        yield from (((step,), without_portable(child)) for step, child in members)

    def _is_long_and_has_none(self, obj: Any) -> bool:
        """Whether a long container leads to no generator, found out at C speed."""
        cls = type(obj)
        is_objects = cls is np.ndarray and obj.dtype == object
        if (
            not (cls in object_graph.CONTAINERS or is_objects)
            or (obj.size if is_objects else len(obj)) < _LONG
        ):
            return False
        if id(obj) in self._scanning or bulk.is_kept(obj):
            return True
        container = obj.ravel().tolist() if is_objects else obj
        if object_graph.is_flat(container):
            return True
        inner, leaves = object_graph.scan(container, lambda cls: issubclass(cls, _LEAVES))
        rest = [
            leaf for leaf in leaves.values() if type(leaf) is not np.ndarray or leaf.dtype == object
        ]
        rest += set(map(type, inner.values()))
        self._scanning.add(id(obj))
        try:  # What is left is mostly a few classes. A deque is walked, and not scanned again.
            return not any(self.places(collections.deque(rest)))
        finally:
            self._scanning.remove(id(obj))


def _in_own_modules(
    code: types.CodeType, members: list[tuple[object_graph.Link, Any]]
) -> list[Any]:
    """What a function reaches as ``module.name``, in the user's own modules."""
    modules = [m for _, m in members if type(m) is types.ModuleType and not _is_library(m.__name__)]
    return [
        ((object_graph.ATTRIBUTE, f"{module.__name__}.{name}"), vars(module)[name])
        for module in modules
        for name in code.co_names
        if name in vars(module)
    ]


@cache
def _is_library(module: Any) -> bool:
    if module == "__main__" or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return (
        file is None or file.startswith(_LIBRARY_FOLDERS) or module.startswith("tango_safeloader")
    )
