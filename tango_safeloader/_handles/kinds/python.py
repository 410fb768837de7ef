"""Everyday objects that pickle refuses for no deep reason, and a few that it must refuse.

Events, semaphores, queues and log handlers need no entry: they pickle once their locks do.
"""

import contextvars
import functools
import importlib
import queue
import random
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter
from types import ModuleType
from typing import Any, NoReturn

import cloudpickle

from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._util.errors import Refusal


def _kind(
    name: str,
    cls: Any,
    arguments: Callable[[Any], tuple[Any, ...] | None],
    build: Callable[..., Any] | None = None,
    **traits: Any,
) -> Kind:
    """A kind that is rebuilt as ``build(*arguments(obj))``."""
    name = f"python.{name}"

    def describe(obj: Any) -> Recipe | None:
        parts = arguments(obj)
        return None if parts is None else Recipe(name, parts=parts)

    def make(recipe: Recipe) -> Any:
        return (build or cls)(*recipe.parts)

    return Kind(name, cls, describe, make, eager=True, is_data=False, **traits)


def _nothing(obj: Any) -> tuple[()]:
    return ()


def _by_value(module_name: str) -> bool:
    """Whether a worker cannot, or must not, import this module for itself."""
    packages = cloudpickle.list_registry_pickle_by_value()
    chosen = any(f"{module_name}.".startswith(f"{package}.") for package in packages)
    return chosen or module_name in ("__main__", "__mp_main__")


def _module_name(module: ModuleType) -> tuple[str] | None:
    name = getattr(module, "__name__", "")
    return (name,) if sys.modules.get(name) is module and not _by_value(name) else None


def _local(values: dict[str, Any]) -> threading.local:
    local = threading.local()
    vars(local).update(values)
    return local


def _simple_queue_state(waiting: queue.SimpleQueue[Any]) -> tuple[()]:
    if not waiting.empty():
        raise Refusal("A SimpleQueue's items cannot be seen in place.", "Use a queue.Queue.")
    return ()


def _cache_state(cached: Any) -> tuple[Any, ...] | None:
    with suppress(AttributeError, KeyError):
        found = attrgetter(cached.__qualname__)(sys.modules[cached.__module__])
        if found is cached and not _by_value(cached.__module__):
            return None
    return cached.__wrapped__, cached.cache_parameters()


def _cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _variable_state(variable: contextvars.ContextVar[Any]) -> tuple[Any, ...]:
    state = {}
    with suppress(LookupError):
        state["default"] = contextvars.Context().run(variable.get)
    if variable in contextvars.copy_context():
        state["value"] = variable.get()
    return variable.name, state


def _variable(name: str, state: dict[str, Any]) -> contextvars.ContextVar[Any]:
    default = {key: value for key, value in state.items() if key == "default"}
    variable: contextvars.ContextVar[Any] = contextvars.ContextVar(name, **default)
    if "value" in state:
        variable.set(state["value"])
    return variable


def _pool_state(pool: Any) -> tuple[Any, ...]:
    if not pool._shutdown and not pool._work_queue.empty():
        raise Refusal("The thread pool has work waiting.", "Wait for its results first.")
    initializer = getattr(pool, "_initializer", None), getattr(pool, "_initargs", ())
    return pool._max_workers, pool._thread_name_prefix, *initializer


# What keeps a weak reference's target alive here may not travel, so each copy holds its target.
class _HeldReference(weakref.ref):  # type: ignore[type-arg]
    """A weak reference that keeps its target alive, as nothing else in a worker would."""

    target: Any


class _HeldMethod(weakref.WeakMethod):  # type: ignore[type-arg]
    """A weak reference to a method that keeps its object alive."""

    target: Any


def _reference(cls: Any, target: Any) -> Any:
    if target is None:
        return weakref.ref(set())  # Dead at once.
    reference = cls(target)
    reference.target = target
    return reference


def _weak_dict(cls: Any, items: list[tuple[Any, Any]]) -> Any:
    mapping = cls(dict(items))
    mapping._held = items
    return mapping


def _refuse_if_running(thread: threading.Thread) -> None:
    if thread.is_alive():
        raise Refusal(
            "A running thread cannot be copied.", "Start it on first use, in each worker."
        )


def _refuse_if_pending(future: Future[Any]) -> None:
    if not future.done():
        raise Refusal("A copy of a pending future would never finish.", "Store its result().")


def _refuse_socket(connection: Any) -> NoReturn:
    raise Refusal(
        "Workers that share a socket would get each other's replies.",
        "Let each worker connect: self.client = lazy(connect, address)",
    )


def _references(name: str, cls: type, held: type) -> list[Kind]:
    build = functools.partial(_reference, held)
    return [
        _kind(name, cls, lambda reference: (reference(),), build),
        _kind(f"held_{name}", held, lambda reference: (reference(),), build),
    ]


def _weak_dict_kind(name: str, cls: type) -> Kind:
    build = functools.partial(_weak_dict, cls)
    return _kind(name, cls, lambda mapping: (list(mapping.items()),), build)


KINDS = [
    _kind(
        "module",
        ModuleType,
        _module_name,
        importlib.import_module,
        audience=Audience.PROCESSES,
        subclasses=True,
    ),
    _kind("lock", type(threading.Lock()), _nothing, threading.Lock),
    _kind("rlock", type(threading.RLock()), _nothing, threading.RLock),
    _kind("condition", threading.Condition, lambda condition: (condition._lock,)),
    _kind("local", threading.local, lambda local: (dict(vars(local)),), _local),
    _kind("simple_queue", queue.SimpleQueue, _simple_queue_state),
    _kind("thread_pool", ThreadPoolExecutor, _pool_state),
    _kind("struct", struct.Struct, lambda layout: (layout.format,)),
    _kind("system_random", random.SystemRandom, _nothing),
    _kind("lru_cache", type(functools.lru_cache(len)), _cache_state, _cache),
    _kind("context_variable", contextvars.ContextVar, _variable_state, _variable),
    *_references("weakref", weakref.ref, _HeldReference),
    *_references("weak_method", weakref.WeakMethod, _HeldMethod),
    _weak_dict_kind("weak_values", weakref.WeakValueDictionary),
    _weak_dict_kind("weak_keys", weakref.WeakKeyDictionary),
    _kind("thread", threading.Thread, _refuse_if_running, subclasses=True),
    _kind("future", Future, _refuse_if_pending, subclasses=True),
    Kind("python.socket", "socket:socket", _refuse_socket, subclasses=True),
]
