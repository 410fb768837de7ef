"""Lazy-reopen proxies, and the two conversions: handle to recipe, and recipe to proxy.

wrapt's proxies do not fit here. They claim every protocol (``len``, indexing) whatever they wrap,
open on any ``isinstance``, and cannot let go of an evicted file.
"""

import copy
import io
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from types import ModuleType
from typing import Any, NoReturn

from tango_safeloader._handles import kind_table
from tango_safeloader._handles.recipe import Recipe, bound_for_process
from tango_safeloader._handles.slots import Slot, slot_for
from tango_safeloader._util.errors import HandleError, ReadOnlyError, Refusal
from tango_safeloader._util.object_graph import Opaque

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_PROTOCOLS = [
    f"__{name}__"
    for names in (
        "len length_hint getitem setitem delitem contains iter next reversed call enter exit",
        "bool int float complex index bytes fspath buffer array eq ne lt le gt ge hash",
        "neg pos abs invert",
        _ARITHMETIC,
        _ARITHMETIC.replace(" ", " r") + " radd",
    )
    for name in names.split()
]
# What Python does for an object that lacks the method, when its class was not known in time.
_FALLBACKS: dict[str, Callable[..., Any]] = {
    "__bool__": bool,
    "__iter__": iter,
    "__contains__": operator.contains,
}


class Proxy(Opaque):
    """Stands for an object that is opened on first use, once in each process."""

    __slots__ = ("__weakref__", "_proxy_kept", "_proxy_slot", "_stored")
    _proxy_slot: Slot
    _proxy_kept: dict[Any, Any]
    """The members that a group's proxy has handed out."""
    _stored: Any
    """For HDF5 objects, a ``methods.StoredObject``. It is here as a proxy may change its class."""
    _proxy_class: type | None = None
    _proxy_writers: frozenset[str] = frozenset()
    """The methods of the real class that write."""

    def __init__(self, slot: Slot) -> None:
        object.__setattr__(self, "_proxy_slot", slot)
        object.__setattr__(self, "_proxy_kept", {})

    @property
    def __wrapped__(self) -> Any:
        """The real object, for code that accepts nothing else."""
        return _real(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._proxy_class or type(_real(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and self._proxy_class and not hasattr(self._proxy_class, name):
            raise AttributeError(name)  # Probing for a protocol must not open the file.
        real = _real(self)
        if name in self._proxy_writers:
            return lambda *args, **kwargs: refuse_write(self, f"{name}()")
        if name == "close" and hasattr(real, name):
            return self._proxy_close
        return getattr(real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_real(self), name, value)
        slot = self._proxy_slot
        if slot.recipe.kind == "call":  # So that each process's object gets it too.
            parts = slot.recipe.parts
            slot.recipe = replace(
                slot.recipe, parts=(*parts[:3], dict(*parts[3:], **{name: value}))
            )

    def __delattr__(self, name: str) -> None:
        delattr(_real(self), name)

    def __dir__(self) -> list[str]:
        return dir(self.__class__)

    def __repr__(self) -> str:
        name = self._proxy_class.__name__ if self._proxy_class else "object"
        return " ".join(filter(None, (f"<lazy {name}", location(self._proxy_slot.recipe)))) + ">"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return reduce_handle(self)

    def __copy__(self) -> Any:
        return type(self)(self._proxy_slot)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy_handle(self, memo)

    def _proxy_close(self) -> None:
        slot = self._proxy_slot
        if slot.real is not None and not (slot.kind.shared and slot.recipe.files):
            slot.real.close()  # Other proxies may be using a shared file.
        if slot.kind.shared:
            slot.release()


def refusing(*writers: str) -> type[Proxy]:
    """A proxy class for handles that write through these methods."""
    return type("ReadOnlyProxy", (Proxy,), {"__slots__": (), "_proxy_writers": frozenset(writers)})


def refuse_write(proxy: Any, what: str) -> NoReturn:
    raise ReadOnlyError(
        f"Cannot use {what} on {proxy!r}: workers are read-only, as is every reopened handle. "
        "Return the value in the item, and write it in the main process."
    )


def location(recipe: Recipe) -> str:
    """Where a recipe's data is, for people."""
    places = (location(parent) for parent in map(_parent_recipe, recipe.parts) if parent)
    where = recipe.files[0].path if recipe.files else next(filter(None, places), None)
    name = recipe.options.get("name")
    return ":".join(str(piece) for piece in (where, name) if piece)


def _parent_recipe(part: Any) -> Recipe | None:
    if is_proxy(part):
        return part._proxy_slot.recipe
    try:
        return recipe_of(part)
    except Refusal:
        return None


def is_proxy(obj: Any) -> bool:
    return issubclass(type(obj), Proxy)


def unwrap(obj: Any) -> Any:
    return _real(obj) if is_proxy(obj) else obj


def proxy_for(recipe: Recipe) -> Any:
    """An unopened proxy for a recipe."""
    slot = slot_for(recipe, tuple(part._proxy_slot for part in recipe.parts if is_proxy(part)))
    return proxy_type(recipe.cls or slot.kind.real_class())(slot)


def recipe_of(obj: Any) -> Recipe | None:
    """How to reopen a handle or proxy as it is now; ``None`` for any other object."""
    if not is_proxy(obj):
        kind = kind_table.describer(type(obj))
        return kind.describe(obj) if kind and kind.describe else None
    slot = obj._proxy_slot
    if slot.real is not None and not slot.kind.shared and (moved := recipe_of(slot.real)):
        return moved
    if issubclass(type(slot.real), io.IOBase):  # From lazy(), and perhaps read from since.
        with suppress(Refusal):
            if moved := recipe_of(slot.real):
                return moved
    try:
        if slot.kind.refresh:
            slot.recipe = slot.kind.refresh(slot.recipe)
        return slot.pin()
    except HandleError as error:
        raise Refusal(str(error)) from None


def reduce_handle(obj: Any) -> tuple[Any, ...]:
    recipe = recipe_of(obj)
    return reduction(recipe) if recipe else obj.__reduce_ex__(4)


def reduction(recipe: Recipe) -> tuple[Any, ...]:
    return rebuild, recipe.encode(live=bound_for_process())


def copy_handle(obj: Any, memo: dict[int, Any]) -> Any:
    recipe = recipe_of(obj)
    if recipe is None:  # Do what deepcopy would have done without us.
        if isinstance(obj, ModuleType):
            return obj
        return copy._reconstruct(obj, memo, *obj.__reduce_ex__(4))  # type: ignore[attr-defined]
    return _realize(replace(recipe, parts=copy.deepcopy(recipe.parts, memo)))


def rebuild(text: str, cls: type | None = None, *parts: Any) -> Any:
    """Turn a pickled recipe into a proxy."""
    return _realize(Recipe.decode(text, cls, *parts))


def _realize(recipe: Recipe) -> Any:
    return Slot(recipe).get() if kind_table.named(recipe.kind).eager else proxy_for(recipe)


def _real(proxy: Proxy) -> Any:
    real = proxy._proxy_slot.get()
    if proxy._proxy_class is None:  # Only now is it known which protocols it should have.
        cls: type = type(real)
        vars(object)["__class__"].__set__(proxy, proxy_type(cls))
    return real


@lru_cache(maxsize=512)
def proxy_type(cls: type | None) -> type[Proxy]:
    kind = kind_table.kind_of(cls) if cls else None
    base: Any = kind.proxy if kind and kind.proxy else Proxy
    namespace: dict[str, Any] = {"__slots__": (), "_proxy_class": cls}
    for name in _PROTOCOLS:
        if cls is None:
            if name not in ("__eq__", "__ne__", "__hash__", "__buffer__"):
                namespace[name] = _open_then_forward(name)
        elif _defines(cls, name) and not _defines(base, name):
            namespace[name] = _forward(name, base) if getattr(cls, name) is not None else None
    if "__eq__" in namespace:
        namespace.setdefault("__hash__", object.__hash__)
    return type(f"Lazy{cls.__name__ if cls else 'Object'}", (base,), namespace)


def _defines(cls: type, name: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__[:-1])


def _forward(name: str, base: type[Proxy]) -> Callable[..., Any]:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._proxy_slot.get(), name)(*args, **kwargs)

    def write(self: Proxy, /, *args: Any) -> NoReturn:
        refuse_write(self, "item assignment" if name == "__setitem__" else "del")

    def compare(self: Proxy, other: Any) -> Any:
        return method(self, unwrap(other))

    def enter(self: Proxy) -> Any:
        entered = method(self)
        return self if entered is self._proxy_slot.real else entered

    def leave(self: Proxy, /, *args: Any) -> Any:
        if self._proxy_slot.kind.shared and hasattr(self._proxy_class, "close"):
            return self._proxy_close()
        return method(self, *args)

    special = {"__eq__": compare, "__ne__": compare, "__enter__": enter, "__exit__": leave}
    return write if name in base._proxy_writers else special.get(name, method)  # type: ignore[return-value]


def _open_then_forward(name: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        real = _real(self)
        if _defines(type(self), name):
            return getattr(self, name)(*args, **kwargs)
        if name in _FALLBACKS:
            return _FALLBACKS[name](real, *args)
        raise TypeError(f"A {type(real).__name__!r} object has no {name}().")

    return method
