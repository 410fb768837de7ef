"""What a child calls as it loads the pickle that ``state`` makes.

An *owner* is a module's name, a class or a function. Some functions take assignments that they do
not use: being among the arguments, those have been loaded, and so made, before the call.
"""

import functools
import importlib
import types
from contextlib import suppress
from typing import Any

from tango_safeloader._pickling.project import sendable
from tango_safeloader._pickling.project.definitions import cached_result

_replaced: list[Any] = []
"""The import-time values that were replaced. Their ``__del__`` must not run."""


def ignore(obj: Any, assignments: Any) -> None:
    """Loading the assignments has made them."""


def new_instance(assignments: Any, cls: Any, *args: Any) -> Any:
    return cls.__new__(cls, *args)


def fill(obj: Any, parts: tuple[Any, Any, Any]) -> None:
    _, set_state, state = parts
    if set_state is not None:
        set_state(obj, state)


def named(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def marker(module: str, name: str, cls: Any) -> Any:
    own = globals_of(module).get(name)
    return own if type(own) is cls else cls.__new__(cls)


def _present(owner: Any, name: str) -> Any:
    if type(owner) is types.FunctionType:
        return getattr(owner, name, None)
    return (globals_of(owner) if type(owner) is str else vars(owner)).get(name)


def assign(owner: Any, name: str, value: Any) -> None:
    _replaced.append(present := _present(owner, name))
    if type(owner) is str:
        globals_of(owner)[name] = value
    elif type(owner) is types.FunctionType:
        setattr(owner, name, value)
    elif present is not value or value is None:
        type.__setattr__(owner, name, value)  # A metaclass may forbid what it has allowed itself.


def assign_if_lacking(owner: Any, name: str, value: Any) -> None:
    if type(_present(owner, name)) is not type(value):
        assign(owner, name, value)


def assign_from_library(owner: Any, name: str, library: str) -> None:
    with suppress(ImportError, KeyError):
        assign(owner, name, globals_of(library)[name])


def fill_cache(function: Any, result: Any) -> None:
    """``functools.cache`` is filled only by a call, so for one call the function returns this."""
    cached = function.__globals__[function.__name__]
    own = function.__code__, function.__defaults__
    if hasattr(cached, "cache_clear"):
        _replaced.extend(cached_result(cached))
        cached.cache_clear()
        function.__code__, function.__defaults__ = (lambda result: result).__code__, (result,)
        try:
            cached()
        finally:
            function.__code__, function.__defaults__ = own


def update(owner: Any, name: str, parts: sendable.Parts) -> None:
    path = f"{owner if type(owner) is str else owner.__qualname__}.{name}"
    parts.put_into(_present(owner, name), path, _replaced)


def keep_only(cls: type, names: list[str]) -> None:
    """Delete the attributes that the parent has deleted."""
    for name in vars(cls).keys() - names:
        if not name.startswith("_") or type(vars(cls)[name]) is types.FunctionType:
            type.__delattr__(cls, name)
