"""Finding the random generators that a dataset holds, or that its code uses."""

import random
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from tango_safeloader.pickling import paths
from tango_safeloader.pickling.payload import GLOBAL_GENERATORS
from tango_safeloader.pickling.portable import without_portable

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NUMPY_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState)
_GENERATORS = (*_NUMPY_GENERATORS, random.Random, torch.Generator)


def find_generators(holders: Mapping[str, Any]) -> dict[str, Any]:
    """The generators that ``holders`` can reach, by path, but for the libraries' global ones."""
    return {
        place.path(""): place.obj
        for place in paths.walk(dict(holders), _worth_following)
        if issubclass(type(place.obj), _GENERATORS) and id(place.obj) not in GLOBAL_GENERATORS
    }


def _worth_following(obj: Any) -> Iterator[tuple[tuple[paths.Step, ...], Any]]:
    """The members of ``obj``, but for the classes and module globals of installed libraries."""
    cls = type(obj)
    if issubclass(cls, _GENERATORS) or (issubclass(cls, type) and _is_library(obj.__module__)):
        return
    members = list(paths.members(obj))
    if cls is types.FunctionType:
        members = [
            m for m in members if m[0][0] is not paths.GLOBAL or not _is_library(obj.__module__)
        ]
        members += _in_own_modules(obj.__code__, members)
    elif cls not in paths.CONTAINERS:
        # Sorted, so that paths are the same in a worker, whose attributes may be in another order.
        members.sort(key=lambda member: repr(member[0]))
    yield from (((step,), without_portable(child)) for step, child in members)


def _in_own_modules(code: types.CodeType, members: list[tuple[paths.Step, Any]]) -> list[Any]:
    """What a function reaches as ``module.name``, in the user's own modules."""
    modules = [m for _, m in members if type(m) is types.ModuleType and not _is_library(m.__name__)]
    return [
        ((paths.ATTRIBUTE, f"{module.__name__}.{name}"), vars(module)[name])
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
