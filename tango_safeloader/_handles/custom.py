"""Recipes that users write: ``lazy`` and ``register_handle``."""

import inspect
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import h5py

from tango_safeloader._handles import kind_table
from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.kinds import hdf5_files, lmdb_stores
from tango_safeloader._handles.proxy import is_proxy, proxy_for, recipe_of
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._handles.registration import install
from tango_safeloader._hdf5.io.identity import Stamp
from tango_safeloader._util.errors import InputError, Refusal
from tango_safeloader._util.inputs import refuse_url

T = TypeVar("T")

_WRITE_MODE = re.compile(r"(?:[wxa]|[bt][wxa]|r[bt]?\+)[bts+-]*(?:[:|]\w*)?|append|update|ostream")


def lazy(opener: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """A proxy for ``opener(*args, **kwargs)``, which each process calls on first use.

    A first argument that names a file is made absolute, and the file is checked before each open. A
    ``mode`` that writes is refused. Attributes that are set on the proxy carry over.

    >>> len(lazy(h5py.File, "scans.h5")["labels"])
    100
    """
    if not callable(opener):
        raise InputError(
            f"lazy() takes the function that opens something, and its arguments; got {opener!r}. "
            "Write lazy(open, path), not lazy(open(path))."
        )
    _refuse_write_mode(opener, args, kwargs)
    if opener is h5py.File and not kwargs.get("driver"):
        refuse_url(args[0] if args else kwargs.get("name"))
    for family in (hdf5_files, lmdb_stores):
        if recipe := family.recipe_for_call(opener, args, kwargs):
            return proxy_for(recipe)
    files: tuple[Stamp, ...] = ()
    if args and (path := _as_path(args[0])):
        files = (Stamp.of(path),)
        args = (path if isinstance(args[0], str) else type(args[0])(path), *args[1:])
    # An exact class only: a base class or a factory's annotation could hide protocols.
    known = isinstance(opener, type) and not inspect.isfunction(opener.__new__)
    cls: Any = opener if known else None
    return proxy_for(Recipe("call", files=files, parts=(opener, args, kwargs), cls=cls))


def register_handle(type: type[T], describe: Callable[[T], Any]) -> None:
    """Teach every pickler a third-party type. ``describe(obj)`` returns a ``lazy(...)`` for it.

    >>> class Raster:
    ...     def __init__(self, path):
    ...         self.path, self.file = path, open(path, "rb")
    >>> register_handle(Raster, lambda raster: lazy(Raster, raster.path))
    """
    if not inspect.isclass(type) or not callable(describe):
        raise InputError(f"register_handle() takes a class and a function; got {type!r}.")

    def to_recipe(obj: T) -> Recipe:
        proxy = describe(obj)
        recipe = recipe_of(proxy) if is_proxy(proxy) else None
        if recipe is None:
            raise Refusal(
                f"The function given to register_handle() for {type.__name__} returned {proxy!r}.",
                "It must return lazy(opener, ...).",
            )
        return recipe if recipe.cls else replace(recipe, cls=_nameable(obj))

    name = f"{type.__module__}.{type.__qualname__}"
    kind = Kind(name, type, to_recipe, audience=Audience.EVERYWHERE, subclasses=True)
    # Its user has said that each worker should open its own.
    install([replace(kind, unsafe_after_fork=lambda _: True)])


def _nameable(obj: Any) -> type | None:
    """The object's class, if pickle can name it. Many C types cannot be found by their name."""
    cls = type(obj)
    with suppress(Exception):
        if kind_table.load_class(f"{cls.__module__}:{cls.__qualname__}") is cls:
            return cls
    return None


def _as_path(value: Any) -> str | None:
    if not isinstance(value, (str, os.PathLike)):
        return None
    path = os.path.expanduser(os.fsdecode(value))
    # A bare word that happens to name a folder is more likely a model's or a table's name.
    folder = os.path.isdir(path) and not (isinstance(value, str) and path.isidentifier())
    return os.path.abspath(path) if folder or os.path.isfile(path) else None


def _refuse_write_mode(opener: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    mode = kwargs.get("mode", args[1] if len(args) > 1 else None)  # Where open() has it.
    if opener is not h5py.File:  # h5py.File has it there too, and its signature is slow to find.
        with suppress(TypeError, ValueError):
            bound = inspect.signature(opener).bind_partial(*args, **kwargs)
            bound.apply_defaults()  # np.memmap's default is "r+".
            if next(iter(bound.arguments), "args") not in ("self", "args"):
                mode = kwargs.get("mode", bound.arguments.get("mode"))
    if isinstance(mode, str) and _WRITE_MODE.fullmatch(mode):
        target = f" {args[0]}" if args else ""
        raise InputError(
            f"lazy() cannot open{target} with mode {mode!r}: every process would open it that "
            "way, which can empty or corrupt the file. Write the file first, then use mode 'r'."
        )


def _call(recipe: Recipe) -> Any:
    opener, args, kwargs, *assigned = recipe.parts
    real = opener(*args, **kwargs)
    for name, value in dict(*assigned).items():
        setattr(real, name, value)
    return real


KINDS = [Kind("call", open=_call, shared=True)]
