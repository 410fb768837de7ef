"""Walking an object graph without running its code, and naming each place as an expression."""

import collections
import functools
import gc
import keyword
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from tango_safeloader._util import bytecode

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray})
CONTAINERS = frozenset({dict, list, tuple, set, frozenset})

_PLAIN = ATOMS | CONTAINERS
_SCALARS = ATOMS - {bytearray}
_SCANNED_AT_ONCE = 4096
_MAX_DEPTH = 50_000  # Beyond any pickler. A __reduce__ can make new objects without end.
_FLAT_FROM = 32  # A shorter container is quicker to walk than to test with is_flat().
_READ_FIELDS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    collections.defaultdict: ("default_factory",),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}

Link = tuple[str, Any]
"""A template, in which ``{0}`` is the path so far, and the value of its ``{1}``."""

ATTRIBUTE, ITEM, GLOBAL = "{0}.{1}", "{0}[{1!r}]", "{0}.__globals__[{1!r}]"
_CELL = "{0}.__closure__[{1[0]}].cell_contents"


class Opaque:
    """The base of classes whose insides are not the user's, so that no walk looks into them."""

    __slots__ = ()


class Place(NamedTuple):
    """An object, and the way by which a walk came to it."""

    obj: Any
    parent: "Place | None"
    steps: tuple[Link, ...]
    depth: int

    def lineage(self) -> list["Place"]:
        places = [self]
        while (parent := places[-1].parent) is not None:
            places.append(parent)
        return places[::-1]

    def path(self, root: str) -> str:
        for place in self.lineage():
            for template, key in place.steps:
                root = template.format(root, key)
        return root

    def variable(self) -> str | None:
        """The nearest closure variable on the way here, whose name the path cannot show."""
        steps = [step for place in self.lineage() for step in place.steps]
        return next((key[1] for template, key in reversed(steps) if template is _CELL), None)


Children = Callable[[Any], Iterable[tuple[tuple[Link, ...], Any]]]


def walk(root: Any, children: Children) -> Iterator[Place]:
    """Visit each object once, breadth first, so that it is named by its shortest path."""
    start = Place(root, None, (), 0)
    seen, queue = {id(root): root}, collections.deque([start])
    while queue:
        place = queue.popleft()
        yield place
        if place.depth < _MAX_DEPTH:
            for steps, child in children(place.obj):
                if type(child) not in ATOMS and id(child) not in seen:
                    seen[id(child)] = child
                    queue.append(Place(child, place, steps, place.depth + 1))


def members(obj: Any, with_globals: bool = True) -> Iterator[tuple[Link, Any]]:
    """What ``obj`` holds directly. No property, ``__getattr__`` or ``__iter__`` is run."""
    cls = type(obj)
    if cls in CONTAINERS:
        if not is_flat(obj):
            yield from _elements(obj)
    elif issubclass(cls, type):
        yield from _class_members(obj)
    elif not issubclass(cls, (Opaque, types.ModuleType)):
        yield from _attributes(obj)
        yield from _elements(obj)
        if cls is types.FunctionType:
            yield from _cells(obj)
            yield from _globals(obj) if with_globals else ()
        yield (ATTRIBUTE, "__class__"), cls


def is_flat(container: Any) -> bool:
    """Whether a long container holds nothing but numbers and text, found out at C speed."""
    if len(container) < _FLAT_FROM:
        return False
    level = [container]
    for _ in range(4):
        level = gc.get_referents(*level)
        classes = set(map(type, level))
        if not classes <= _PLAIN or len(level) > 64 * len(container):
            return False
        if classes <= ATOMS:
            return True
    return False


def scan(root: Any, is_leaf: Callable[[type], bool]) -> tuple[dict[int, Any], dict[int, Any]]:
    """All that ``root`` holds but numbers and text, by id, found at C speed and with no paths.

    Returns the objects that were looked into, and the leaves, which were not.
    """
    inner: dict[int, Any] = {}
    leaves: dict[int, Any] = {}
    level = [root]
    while level:
        found: dict[int, Any] = {}
        for start in range(0, len(level), _SCANNED_AT_ONCE):
            parts = gc.get_referents(*level[start : start + _SCANNED_AT_ONCE])
            classes = set(map(type, parts)) - _SCALARS
            of_leaves = set(filter(is_leaf, classes))
            for wanted, into in ((of_leaves, leaves), (classes - of_leaves, found)):
                if wanted:
                    chosen = list(compress(parts, map(wanted.__contains__, map(type, parts))))
                    into.update(zip(map(id, chosen), chosen, strict=True))
        for key in inner.keys() & found.keys():
            del found[key]
        inner.update(found)
        level = list(found.values())
    return inner, leaves


def instance_dict(obj: Any) -> dict[str, Any]:
    """The ``__dict__`` of an instance or module, or nothing. No ``__getattr__`` is run."""
    descriptor = None if issubclass(type(obj), type) else _layout(type(obj))[0]  # type: ignore[arg-type]
    return descriptor.__get__(obj) if descriptor else {}


def _elements(obj: Any) -> Iterator[tuple[Link, Any]]:
    cls = type(obj)
    if issubclass(cls, dict):
        pairs = collections.OrderedDict.items if issubclass(cls, collections.OrderedDict) else None
        for index, (key, value) in enumerate(list((pairs or dict.items)(obj))):
            if _is_literal(key):
                yield (ITEM, key), value
            else:
                yield ("list({0})[{1}]", index), key
                yield ("list({0}.values())[{1}]", index), value
    elif issubclass(cls, np.ndarray):
        if obj.dtype == object and not is_flat(values := np.ndarray.ravel(obj).tolist()):
            yield from ((("{0}.flat[{1}]", index), value) for index, value in enumerate(values))
    else:
        for base in (list, tuple, collections.deque, set, frozenset):
            if issubclass(cls, base):
                template = "list({0})[{1}]" if base in (set, frozenset) else ITEM
                for index, value in enumerate(list(base.__iter__(obj))):  # type: ignore[attr-defined]
                    yield (template, index), value


def _is_literal(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_literal, key))
    return type(key) in (str, int, bytes, bool, type(None))


def _attributes(obj: Any) -> Iterator[tuple[Link, Any]]:
    for name, value in list(instance_dict(obj).items()):
        yield _attribute(name), value
    for name, descriptor in _layout(type(obj))[1]:  # type: ignore[arg-type]
        with suppress(AttributeError):  # An empty slot.
            yield (ATTRIBUTE, name), descriptor.__get__(obj)


@functools.lru_cache(maxsize=1024)
def _layout(cls: type) -> tuple[Any, list[tuple[str, Any]]]:
    """The descriptors that C provides for the ``__dict__`` and the slots of a class."""
    native = (types.GetSetDescriptorType, types.MemberDescriptorType)
    dicts = (vars(base).get("__dict__") for base in cls.__mro__)
    fields = []
    for base in cls.__mro__:
        fields += [(name, vars(base)[name]) for name in _READ_FIELDS.get(base, ())]
        if "__slots__" in vars(base):
            fields += [item for item in vars(base).items() if type(item[1]) is native[1]]
    return next((found for found in dicts if type(found) in native), None), fields


def _attribute(name: Any) -> Link:
    plain = type(name) is str and name.isidentifier() and not keyword.iskeyword(name)
    return (ATTRIBUTE, name) if plain else ("vars({0})[{1!r}]", name)


def _class_members(cls: type) -> Iterator[tuple[Link, Any]]:
    for name, value in list(vars(cls).items()):
        binds = type(value) is not types.FunctionType and hasattr(type(value), "__get__")
        yield ("vars({0})[{1!r}]", name) if binds else _attribute(name), value
    for index, base in enumerate(cls.__bases__):
        yield ("{0}.__bases__[{1}]", index), base


def _cells(function: types.FunctionType) -> Iterator[tuple[Link, Any]]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    for index, (name, cell) in enumerate(cells):
        with suppress(ValueError):  # Not assigned yet.
            yield (_CELL, (index, name)), cell.cell_contents


def _globals(function: types.FunctionType) -> Iterator[tuple[Link, Any]]:
    names = (name for block in bytecode.blocks(function.__code__) for name in block.co_names)
    if function.__globals__.keys().isdisjoint(names):  # Reading the bytecode takes far longer.
        return
    for name in bytecode.uses(function.__code__).global_names:
        if name in function.__globals__:
            yield (GLOBAL, name), function.__globals__[name]
