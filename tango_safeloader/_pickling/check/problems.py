"""The failures of a dry run in the user's terms: their own attribute, the cause and the cures."""

import enum
import os
import re
import socket
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from multiprocessing.pool import Pool
from multiprocessing.synchronize import SemLock
from typing import Any

import torch
from tango.common.dataset_dict import DatasetDictBase

from tango_safeloader._handles.proxy import is_proxy
from tango_safeloader._pickling.check.dry_load import LoadFailure
from tango_safeloader._pickling.libraries import is_library
from tango_safeloader._util import object_graph
from tango_safeloader._util.errors import OpenForWriting, Problem, Refusal
from tango_safeloader._util.library_errors import is_ctypes_pointer_refusal
from tango_safeloader._util.object_graph import Place

_FORK = 'Or set start_method: "fork", under which workers inherit it.'
_POINTERS = ("SwigPyObject", "PyCapsule")
_ADVICE: dict[type, tuple[str, str]] = {
    types.GeneratorType: ("A running generator", "Store a list, or the function that makes it."),
    types.CoroutineType: ("A coroutine", "Store the function that makes it."),
    types.TracebackType: ("A traceback", "Store its text."),
    threading.Thread: ("A thread", "Start it in the worker, on first use."),
}
# A forked worker would share the socket, and has none of the threads.
_LOST_IN_A_FORK = (socket.socket, threading.Thread, Executor, Future, Pool)
# The classes of these modules only hold what the user gives them.
_CONTAINER_MODULES = {"builtins", "collections", "functools", "itertools", "types", "argparse"}
_WRAPPERS = (torch.utils.data.Dataset, torch.utils.data.DataLoader, DatasetDictBase)


class Cures(enum.IntEnum):
    """Which general cures can help, which depends on where the object was going."""

    NONE = 0  # Back from a worker, or into the cache.
    LAZY = 1  # To a rank, to a stock loader's worker, or into portable().
    LAZY_OR_FORK = 2  # To one of our workers.


def problems_at(
    failed: Iterable[tuple[Place, BaseException]], name: str, cures: Cures
) -> Iterator[Problem]:
    """One problem for each of the user's objects, however many failures are inside it."""
    groups: dict[int, tuple[Place, list[tuple[Place, BaseException]]]] = {}
    for place, error in failed:
        shown = visible(place)
        groups.setdefault(id(shown.obj), (shown, []))[1].append((place, error))
    for shown, failures in groups.values():
        place, error = failures[0]
        reason, fix = _reason_and_fix(place.obj, error)
        if place.obj is not shown.obj and not _is_pointer(place.obj, error):
            reason = f"The cause is the {_what_is_inside(place, shown)}. {reason}"
            fix = fix if isinstance(error, Refusal) or _is_ours(shown.obj) or not cures else ""
        if cures and not _is_ours(shown.obj) and _lazy_would_help(place.obj, error):
            fix = _with_lazy(fix, _assignment_target(shown, name))
        if all(_fork_would_help(place.obj, error) for place, error in failures):
            fix = with_fork(fix, cures)
        variable = shown.variable()
        note = f", in closure variable {variable!r}" if variable else ""
        yield Problem(path_of(shown, name), type_name(shown.obj) + note, reason, fix)


def with_fork(fix: str, cures: Cures) -> str:
    if cures is not Cures.LAZY_OR_FORK or not hasattr(os, "fork"):
        return fix
    return f"{fix.removesuffix('.')}. {_FORK}" if fix else _FORK.replace("Or set", "Set")


def visible(place: Place) -> Place:
    """``place``, or else the object in whose private inside it is: a library's, or ours."""
    lineage = place.lineage()
    last_of_users = max((n for n, at in enumerate(lineage) if _is_users(at.obj)), default=0)
    shown = lineage[0]
    for depth, child in enumerate(lineage[1:]):
        parent = shown.obj
        if is_proxy(parent) and parent._proxy_slot.recipe.kind == "portable":
            steps: tuple[object_graph.Link, ...] = ()  # It has the attributes of what it wraps.
        elif _is_inside(parent, child, passes_through=depth == 0 or depth < last_of_users):
            break
        else:
            steps = child.steps
        shown = Place(child.obj, shown, steps, depth + 1)
    return shown


def path_of(place: Place, name: str) -> str:
    """The path, with each part of a ``torch.nn.Module`` as users write it."""

    def submodule(match: re.Match[str]) -> str:
        return f"[{match[1]}]" if match[1].isdigit() else f".{match[1]}"

    return re.sub(r"\._modules\['(\w+)'\]", submodule, place.path(name))


def class_of(obj: Any) -> type:
    """The class that ``obj`` has or stands for, found without opening anything."""
    return (obj._proxy_class or type(obj)) if is_proxy(obj) else type(obj)


def type_name(obj: Any) -> str:
    cls = class_of(obj)
    if issubclass(type(obj), cls) and is_proxy(obj):
        return "lazy(...)"
    module = str(cls.__module__)
    # Prefer the public name: h5py.File, not h5py._hl.files.File.
    package = module.partition(".")[0].lstrip("_")
    if vars(sys.modules.get(package, types)).get(cls.__name__) is cls:
        module = package
    prefix = "" if module in ("builtins", "__main__") else f"{module}."
    return prefix + cls.__qualname__


def _is_inside(parent: Any, child: Place, passes_through: bool) -> bool:
    """Whether the step from ``parent`` to ``child`` is one that the user did not write."""
    cls = type(parent)
    if is_proxy(parent) or type(child.obj).__name__ in _POINTERS:
        return is_proxy(parent) or child.steps[-1][1] == "this"  # SWIG's name for its pointer.
    if cls is types.FunctionType or issubclass(cls, type):
        return not (passes_through or _is_users(parent))
    libraries = [base for base in cls.__mro__ if _has_an_inside(base)]
    template, key = child.steps[0]
    if "__getstate__" in template or "__reduce_ex__" in template:
        hooks = {"__getstate__", "__reduce__", "__reduce_ex__"}
        author = next(base for base in cls.__mro__ if hooks & vars(base).keys())
        return author in libraries or cls in libraries
    if template == object_graph.ATTRIBUTE and key.startswith("_") and not key.endswith("__"):
        if key == "_modules" and issubclass(cls, torch.nn.Module):
            return not issubclass(type(child.obj), dict)
        return cls in libraries or any(_uses_name(base, key) for base in libraries)
    is_wrapper = passes_through or issubclass(cls, _WRAPPERS) or template != object_graph.ATTRIBUTE
    return cls in libraries and not is_wrapper


def _has_an_inside(cls: type) -> bool:
    return is_library(cls.__module__) and cls.__module__ not in _CONTAINER_MODULES


def _uses_name(cls: type, name: str) -> bool:
    methods = (value for value in vars(cls).values() if type(value) is types.FunctionType)
    return any(name in method.__code__.co_names for method in methods)


def _is_users(obj: Any) -> bool:
    if type(obj) is types.FunctionType:  # A decorator's wrapper copies __module__, but not this.
        return not is_library(obj.__globals__.get("__name__", "__main__"))
    return not is_library((obj if issubclass(type(obj), type) else type(obj)).__module__)


def _is_ours(obj: Any) -> bool:
    modules = (str(base.__module__) for base in type(obj).__mro__)
    return any(module.startswith("tango_safeloader") for module in modules)


def _is_pointer(obj: Any, error: BaseException) -> bool:
    return type(obj).__name__ in _POINTERS or is_ctypes_pointer_refusal(error)


def _what_is_inside(place: Place, shown: Place) -> str:
    """The class of a hidden object, and the user's attribute that holds it, if there is one."""
    hidden = place.lineage()[shown.depth + 1 :]
    for child in reversed(hidden[1:]):
        holder = child.parent.obj  # type: ignore[union-attr]
        if _is_users(holder) and child.steps[0][0] == object_graph.ATTRIBUTE:
            return f"{type_name(place.obj)} in {type(holder).__name__}.{child.steps[0][1]}"
    return f"{type_name(place.obj)} inside it"


def _reason_and_fix(obj: Any, error: BaseException) -> tuple[str, str]:
    if isinstance(error, Refusal):
        return error.reason, error.fix
    if isinstance(error, LoadFailure):
        fix = "Mend its __setstate__ or __reduce__." if _is_users(obj) else ""
        if isinstance(error.args[0], RecursionError) and hasattr(type(obj), "__getattr__"):
            fix = "Its __setstate__ must not read an attribute that is not set yet."
        return f"It pickles, but fails to load: {_brief(error.args[0])}", fix
    for cls, (subject, fix) in _ADVICE.items():
        if issubclass(type(obj), cls):
            return f"{subject} cannot be copied.", fix
    if _is_pointer(obj, error):
        return "It wraps a C pointer.", ""
    return f"Pickling it fails: {_brief(error)}", ""


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200].rstrip('.!')}."


def _assignment_target(place: Place, name: str) -> str:
    """What the user would assign to, as in ``self.readers[...]``."""
    target = name if name.isidentifier() else "dataset"
    for at in place.lineage():
        for template, key in at.steps:
            if template == object_graph.ATTRIBUTE:
                target = f"self.{key}"
            elif template == object_graph.GLOBAL:
                target = key
            elif "__closure__" in template:
                target = key[1]
            elif "__getstate__" not in template and "__reduce_ex__" not in template:
                target += "[...]"
    return target


def _with_lazy(fix: str, target: str) -> str:
    if "lazy(" in fix:
        return re.sub(r"(self\.\w+ = )?lazy\(", lambda _: f"{target} = lazy(", fix, count=1)
    offer = f"each worker open it: {target} = lazy(opener, *arguments)"
    return f"{fix} Or let {offer}" if fix else f"Let {offer}"


def _lazy_would_help(obj: Any, error: BaseException) -> bool:
    """It refuses to write, and a lock that each worker made for itself would guard nothing."""
    return not (isinstance(error, OpenForWriting) or issubclass(type(obj), SemLock))


def _fork_would_help(obj: Any, error: BaseException) -> bool:
    if issubclass(type(obj), _LOST_IN_A_FORK):
        return False
    # A fork neither opens what is closed, nor finds a proxy's file, nor shares out a pipe's data.
    hopeless = r"is closed|was open|has ended|is a pipe"
    return not (isinstance(error, Refusal) and (is_proxy(obj) or re.search(hopeless, error.reason)))
