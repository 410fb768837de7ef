"""The one table of handle kinds. Workers, caches, step ids and the checker all read it."""

import enum
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._util.errors import HandleError

_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__")


class Audience(enum.IntEnum):
    """Which picklers learn of a kind. Only one that refuses the type today may learn of it."""

    OURS = 0
    PROCESSES = 1
    """Also ``multiprocessing`` and ``copy.deepcopy``."""
    EVERYWHERE = 2
    """Also ``pickle`` and dill, and so Tango's cache and step ids."""


@dataclass(frozen=True)
class Kind:
    """How one class of handle is described, reopened and shared."""

    name: str
    """The name is stored in recipes, so it must never change."""
    cls: str | type | None = None
    """The handle's class, as ``"module:attribute"`` so that the library is not imported."""
    describe: Callable[[Any], Recipe | None] | None = None
    """Returns a recipe of any kind, or ``None`` to pickle as usual, or raises ``Refusal``."""
    open: Callable[[Recipe], Any] | None = None
    refresh: Callable[[Recipe], Recipe] | None = None
    """Brings a proxy's recipe up to date before it is pickled again."""
    audience: Audience = Audience.OURS
    proxy: type | None = None
    """A subclass of ``Proxy`` for handles of this class."""
    eager: bool = False
    """Rebuilt at once as the real object, for what C code must accept, such as arrays."""
    shared: bool = False
    """The handle has no position or other state, so equal recipes use one open object."""
    evictable: bool = False
    """The handle closes when its last reference goes, and may be reopened at any time."""
    unsafe_after_fork: Callable[[Any], bool] | None = None
    """Whether forked workers must not use this handle, though each has its own file position."""
    subclasses: bool = False
    """``describe`` accepts instances of subclasses."""
    is_data: bool = True
    """Whether a report lists it among the handles that will be reopened."""

    def real_class(self) -> type | None:
        return load_class(self.cls) if isinstance(self.cls, str) else self.cls


_BY_NAME: dict[str, Kind] = {}
_BY_CLASS: dict[type, Kind] = {}


def add(kind: Kind) -> None:
    _BY_NAME[kind.name] = kind


def bind(cls: type, kind: Kind) -> None:
    _BY_CLASS[cls] = kind


def kinds() -> list[Kind]:
    return list(_BY_NAME.values())


def named(name: str) -> Kind:
    if name not in _BY_NAME:
        raise HandleError(f"Unknown kind of handle {name!r}. Upgrade tango_safeloader.")
    return _BY_NAME[name]


def kind_of(cls: type) -> Kind | None:
    """The kind of the nearest class in the table that ``cls`` derives from."""
    return next((_BY_CLASS[base] for base in cls.__mro__ if base in _BY_CLASS), None)


def is_unsafe_after_fork(obj: Any) -> bool:
    kind = kind_of(type(obj))
    return bool(kind and kind.unsafe_after_fork and kind.unsafe_after_fork(obj))


def describer(cls: type) -> Kind | None:
    """The kind that pickles ``cls``, unless it is a subclass that sees to that itself."""
    for depth, base in enumerate(cls.__mro__):
        if kind := _BY_CLASS.get(base):
            nearer = cls.__mro__[:depth]
            own_way = any(hook in vars(sub) for sub in nearer for hook in _PICKLE_HOOKS)
            usable = kind.describe and not own_way and (kind.subclasses or not nearer)
            return kind if usable else None
    return None


@cache
def load_class(reference: str) -> type:
    module, _, attribute = reference.partition(":")
    return attrgetter(attribute)(importlib.import_module(module))
