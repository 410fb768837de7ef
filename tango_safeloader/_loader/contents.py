"""What a dataset holds, or its code uses, that a loader must know of: found in one walk.

That is its random generators, and anything that is unsafe after a fork. The walk runs none of the
user's code, and takes time in proportion to the objects that it meets.
"""

import functools
import os
import random
import re
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tango_safeloader._handles import held_files, kind_table
from tango_safeloader._handles.proxy import Proxy, is_proxy
from tango_safeloader._loader.columnar import ColumnarDataset
from tango_safeloader._pickling.check.problems import type_name
from tango_safeloader._pickling.libraries import is_library
from tango_safeloader._pickling.payload import GLOBAL_GENERATORS
from tango_safeloader._pickling.portable import without_portable
from tango_safeloader._pickling.project.definitions import cached_result
from tango_safeloader._util import bytecode, object_graph
from tango_safeloader._util.lru import LRU
from tango_safeloader._util.object_graph import ATTRIBUTE, Link, Place

_NUMPY_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState)
_GENERATORS = (*_NUMPY_GENERATORS, random.Random, torch.Generator)
_CODE = (type, types.FunctionType, types.ModuleType)
_LEAVES = (*_GENERATORS, *_CODE, types.GeneratorType, np.ndarray, Proxy, ColumnarDataset)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LONG = 256  # A shorter container is quicker to walk than to scan.
_REMEMBERED_FROM = 4096  # Elements. A shorter container is scanned again for every pass.
_SHORT_CUT: Link = ("{0}[...]", None)
_READS_DICTS = {"deepcopy", "vars", "__dict__"}

_classes_in: LRU[tuple[int, ...], list[type]] = LRU(1024)
"""For long containers that held only plain data and records, the records' classes."""


@dataclass
class Contents:
    """What ``search`` has found."""

    generators: dict[str, Any] = field(default_factory=dict)
    """By path, without the libraries' global ones. A generator's seeds follow from its path."""
    attributes: dict[int, set[tuple[type, str]]] = field(default_factory=dict)
    """For each generator that code can reach only as an attribute, by id: its classes and names."""
    columnar: list[ColumnarDataset] = field(default_factory=list)
    fork_hazard: str | None = None
    """A clause that names the first thing that forked workers must not share."""
    code: int = 0
    """A hash of the names of the user's classes and functions."""
    has_held_lock: bool = False
    """Whether some thread holds one of its locks now."""


def holders_of(dataset: Any, collate_fn: Any) -> dict[str, Any]:
    """What a loader searches. The keys begin the generators' paths, and so decide their seeds."""
    return {"dataset": dataset, "collate_fn": collate_fn}


def search(holders: Mapping[str, Any]) -> Contents:
    """The keys of ``holders`` begin the paths."""
    walk = _Walk(short_cuts=True)
    places = walk.places(holders)
    found = [place for place in places if _is_generator(place.obj)]
    if any(_SHORT_CUT in at.steps for place in found for at in place.lineage()):
        walk = _Walk(short_cuts=False)  # Only now is it worth finding the exact paths.
        found = [place for place in walk.places(holders) if _is_generator(place.obj)]
    functions = [place.obj for place in places if type(place.obj) is types.FunctionType]
    codes = [f.__code__ for f in functions if not is_library(f.__module__)]
    kinds = [type(holder) for holder in holders.values()] + walk.own_classes
    reads_dicts = any(_READS_DICTS & {*c.co_names} for c in codes if c.co_name != "__init__")
    return Contents(
        {place.path(""): place.obj for place in found},
        {} if reads_dicts else {n: at for n, at in walk.attributes.items() if n not in walk.loose},
        [place.obj for place in places if issubclass(type(place.obj), ColumnarDataset)],
        _first_fork_hazard(places),
        hash(frozenset((*codes, *((cls.__module__, cls.__qualname__) for cls in kinds)))),
        any(type(at.obj) in _LOCKS and repr(at.obj).startswith("<locked") for at in places),
    )


class _Walk:
    """With ``short_cuts``, it goes from a long container straight to what matters inside it."""

    def __init__(self, short_cuts: bool) -> None:
        self._short_cuts = short_cuts
        self.own_classes: list[type] = []
        self.attributes: dict[int, set[tuple[type, str]]] = defaultdict(set)
        self.loose: set[int] = set()
        """The generators that something holds in another way than as an instance's attribute."""

    def places(self, holders: Mapping[str, Any]) -> list[Place]:
        return list(object_graph.walk(dict(holders), self._children))

    def _children(self, obj: Any) -> Iterator[tuple[tuple[Link, ...], Any]]:
        for link, child in self._members(obj):
            if _is_generator(child):
                if link[0] == ATTRIBUTE and object_graph.instance_dict(obj).get(link[1]) is child:
                    self.attributes[id(child)].add((type(obj), link[1]))
                else:
                    self.loose.add(id(child))
            yield (link,), without_portable(child)

    def _members(self, obj: Any) -> list[tuple[Link, Any]]:
        """What ``obj`` holds, but for the code of libraries and the globals that it uses."""
        cls = type(obj)
        if issubclass(cls, _GENERATORS):
            return []
        if issubclass(cls, type):
            if is_library(obj.__module__):
                return _generators_of_class(obj)
            self.own_classes.append(obj)
        if (inside := _inside_long_container(obj)) is not None and (self._short_cuts or not inside):
            return [(_SHORT_CUT, each) for each in inside]
        is_function = cls is types.FunctionType
        members = list(object_graph.members(obj, is_function and not is_library(obj.__module__)))
        if is_function and not is_library(obj.__module__):
            members += _in_own_modules(obj, members)
        elif not is_function and cls not in object_graph.CONTAINERS:
            members += [(("{0}()", None), result) for result in cached_result(obj)]
            # Sorted, because a worker's copy may have its attributes in another order.
            members.sort(key=lambda member: repr(member[0]))
        return members


def _is_generator(obj: Any) -> bool:
    return issubclass(type(obj), _GENERATORS) and id(obj) not in GLOBAL_GENERATORS


@functools.lru_cache(maxsize=4096)
def _generator_names(cls: type) -> list[str]:
    attributes = (item for base in cls.__mro__ for item in vars(base).items())
    return sorted({name for name, value in attributes if _is_generator(value)})


def _generators_of_class(cls: type) -> list[tuple[Link, Any]]:
    """Those that a library keeps for all instances of a class, as MONAI's transforms do."""
    return [((ATTRIBUTE, name), getattr(cls, name, None)) for name in _generator_names(cls)]


def _in_own_modules(function: types.FunctionType, members: list[tuple[Link, Any]]) -> list[Any]:
    """What a function reaches in the user's own modules: as ``module.name``, or by an import."""
    code, package = function.__code__, function.__globals__.get("__package__")
    imported = (sys.modules.get(each.absolute(package)) for each in bytecode.uses(code).imports)
    names = dict.fromkeys(name for block in bytecode.blocks(code) for name in block.co_names)
    modules = [*(value for _, value in members), *imported]
    found, seen = [], set()
    for module in modules:  # It grows by the modules that these hold.
        if type(module) is types.ModuleType and not (module in seen or is_library(module.__name__)):
            seen.add(module)
            for name in filter(vars(module).__contains__, names):
                found.append(((ATTRIBUTE, f"{module.__name__}.{name}"), vars(module)[name]))
                modules.append(vars(module)[name])
    return found


def _inside_long_container(obj: Any) -> list[Any] | None:
    """What a walk must go on to, found at C speed. ``None`` if ``obj`` is no long container."""
    is_objects = type(obj) is np.ndarray and obj.dtype == object
    if not (is_objects or type(obj) in object_graph.CONTAINERS):
        return None
    if (length := obj.size if is_objects else len(obj)) < _LONG:
        return None
    key = id(obj), length, *map(id, _ends(obj.flat if is_objects else obj))
    if (classes := _classes_in.get(key)) is not None:
        return classes
    container = obj.ravel().tolist() if is_objects else obj
    inside: list[Any] = []
    if not object_graph.is_flat(container):
        inner, leaves = object_graph.scan(container, _is_leaf)
        inside = [x for x in leaves.values() if type(x) is not np.ndarray or x.dtype == object]
        inside += set(map(type, inner.values())) - object_graph.CONTAINERS
    if length >= _REMEMBERED_FROM and all(issubclass(type(each), type) for each in inside):
        _classes_in[key] = inside
    return inside


def _ends(container: Any) -> tuple[Any, ...]:
    """The first and last elements, and their classes, which tell a container from a later one."""
    if type(container) in (set, frozenset):
        first = last = next(iter(container))
    elif type(container) is dict:
        first, last = next(iter(container.values())), next(reversed(container.values()))
    else:
        first, last = container[0], container[len(container) - 1]
    return first, last, type(first), type(last)


def _is_leaf(cls: type) -> bool:
    kind = kind_table.kind_of(cls)
    return issubclass(cls, _LEAVES) or bool(kind and kind.unsafe_after_fork)


def _first_fork_hazard(places: list[Place]) -> str | None:
    being_written = functools.cache(held_files.open_for_writing)
    for place in places:
        obj, what = place.obj, None
        if is_proxy(obj):
            slot = obj._proxy_slot
            paths = slot.paths() if slot.kind.name != "call" else []
            if paths and being_written() and being_written() & set(map(os.path.realpath, paths)):
                what = "a file that this process is writing"
            elif not slot.kind.shared and kind_table.is_unsafe_after_fork(slot.real):
                what = f"an open {type_name(obj)}"
        elif type(obj) is types.GeneratorType:
            if obj.gi_frame is not None and _is_in_dataset(place):
                what = "a running generator"
        elif kind_table.is_unsafe_after_fork(obj):
            what = f"an open {type_name(obj)}"
        if what:
            path = re.sub(r"^\['(\w+)'\]", r"\1", place.path(""))
            return f"{path} is {what}, which forked workers must not share"
    return None


def _is_in_dataset(place: Place) -> bool:
    """Whether the dataset holds it, and not some code or a library's object that it leads to."""
    _, dataset, *holders = (at.obj for at in place.lineage())
    return place.lineage()[1].steps[0][1] == "dataset" and all(
        type(obj) in object_graph.CONTAINERS
        or issubclass(type(obj), torch.utils.data.Dataset)
        or not is_library(type(obj).__module__)
        for obj in (dataset, *holders[:-1])
    )
