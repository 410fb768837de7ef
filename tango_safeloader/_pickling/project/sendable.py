"""Whether a variable of the project can be sent to a worker, and in which form.

A worker has a value of its own from importing the module, which may do in place of one that cannot
be sent. So each variable is tried by itself, before it joins the dataset's pickle.
"""

import argparse
import functools
import queue
import sys
import threading
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import queues, sharedctypes, synchronize
from typing import Any

from tango_safeloader._pickling import payload
from tango_safeloader._pickling.check.dry_run import DryRun
from tango_safeloader._pickling.libraries import is_library, namespace
from tango_safeloader._pickling.project.definitions import (
    has_address,
    home,
    is_definition,
    undecorated,
)
from tango_safeloader._util import object_graph
from tango_safeloader._util.errors import UnpicklableError

_LOADED_UP_TO = 1 << 18  # Bytes. The trial load goes object by object, which takes long.
_MAX_PARTS, _MAX_DEPTH = 1000, 3

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, ThreadPoolExecutor)
_QUEUES = (queue.Queue, queue.SimpleQueue)
_BETWEEN_PROCESSES = (sharedctypes.SynchronizedBase, queues.Queue, synchronize.Event)


def modules_needed(value: Any) -> set[str] | None:
    """The project modules whose globals the value's code uses; ``None`` if it cannot be sent."""
    cls = type(value)
    is_flat = cls in object_graph.CONTAINERS and object_graph.is_flat(value)
    return set() if is_flat or cls in object_graph.ATOMS or cls is types.CodeType else _try(value)


class _Trial(payload.PayloadPickler):
    """Tries a project function without its globals, which are variables in their own right."""

    @functools.cached_property
    def needed(self) -> set[str]:
        return set()

    def reduce_definition(self, obj: Any) -> Any:
        if type(obj) is types.FunctionType and (module := home(obj)):
            self.needed.add(module)
            held = [value for _, value in object_graph.members(obj, with_globals=False)]
            return list, (), None, iter([] if has_address(obj) else [*held, obj.__annotations__])
        return super().reduce_definition(obj)


class _TrialLoad(_Trial, DryRun):
    """Also loads the value, in this process."""


def _try(value: Any) -> set[str] | None:
    with suppress(Exception):
        trial = payload.pickled(value, _Trial)
        if trial.file.tell() > _LOADED_UP_TO:
            return trial.needed
        dry_run = _TrialLoad(value)
        dry_run.pickle_and_load()
        return None if dry_run.failures else trial.needed
    return None


def is_idle(value: Any) -> bool:
    """Whether this is a lock or the like, with nothing in it to send.

    The worker's own is better than a copy, since a thread that its import started may hold it.
    """
    return type(value) in _LOCKS or (type(value) in _QUEUES and value.empty())


def is_for_forks_only(value: Any) -> bool:
    """Whether a value that cannot be sent exists to be shared, so that the worker's will not do."""
    return issubclass(type(value), _BETWEEN_PROCESSES)


def library_with(name: str, value: Any) -> str | None:
    """The library that ``from library import name`` took the value from, as with ``os.environ``.

    The library's own code would not see a copy, so the worker uses the library's object too.
    """
    if type(value) in object_graph.ATOMS or type(value) is types.CodeType or name.startswith("__"):
        return None
    inner = undecorated(value)
    if is_definition(inner) and not is_library(inner.__module__):
        return None
    holders = (m for m in list(sys.modules) if namespace(m).get(name) is value)
    return next((m for m in holders if m != "builtins" and is_library(m)), None)


def markers_of(cls: type) -> dict[int, tuple[str, str]]:
    """By id, the instances with no state that the module of ``cls`` names, such as ``MISSING``.

    Code compares such markers with ``is``, so a worker must use its own, not copies.
    """
    if cls is object or cls.__reduce_ex__ is not object.__reduce_ex__:
        return {}
    found = {}
    for name, value in reversed(list(namespace(cls.__module__).items())):
        if type(value) is cls and cls.__reduce__ is object.__reduce__:
            with suppress(Exception):
                if not object_graph.instance_dict(value) and _has_no_state(value):
                    found[id(value)] = cls.__module__, name
    return found


def _has_no_state(obj: Any) -> bool:
    _, args, *rest = obj.__reduce_ex__(2)
    return len(args) == 1 and all(part is None for part in rest)


@functools.lru_cache(maxsize=1024)
def home_of_object(marker: object) -> tuple[str, str] | None:
    """The module and the name under which a plain ``object()`` was first defined."""
    for module in list(sys.modules):
        values = namespace(module).copy()
        if id(marker) in map(id, values.values()) and module not in ("__main__", "builtins"):
            return module, next(name for name, value in values.items() if value is marker)
    return None


@dataclass
class Parts:
    """What can be sent of a dict or a record that also holds something such as a lock."""

    type_name: str
    sent: dict[Any, Any] | None = None
    kept: dict[Any, "Parts"] = field(default_factory=dict)
    unused: bool = False
    """Whether the worker's code has no use for this entry, so that it may be missing."""
    made_on_use: bool = False
    """Whether the worker's code sets it by itself, so that the import need not."""

    def mark_unused(self, words: set[str], assigned: set[str]) -> None:
        """Code that names some entries is taken not to use others, such as a config's log file."""
        by_name = any(type(key) is str and key in words for key in self.sent or ())
        for key, part in self.kept.items():
            part.unused = by_name and type(key) is str and key not in words
            part.made_on_use = key in assigned
            part.mark_unused(words, assigned)

    def put_into(self, own: Any, path: str, replaced: list[Any]) -> None:
        """Update the worker's own object. Raises if its import gave it another kind of thing."""
        if not self._is_like(own):
            if self.unused or self.made_on_use:
                return
            raise UnpicklableError(
                f"{path} is a {self.type_name} that cannot be sent to a worker or rank that starts "
                f"clean, and importing its module gives a {type(own).__name__} instead. Make it at "
                "the top of its module, or on first use, or with lazy(opener, *arguments)."
            )
        if self.sent is None or (entries := _entries(own)) is None:
            return
        for key, part in self.kept.items():
            is_to_come = part.made_on_use or key not in entries
            if is_to_come and not part.unused and not part._is_like(entries.get(key)):
                return  # The parent set it up later, and half of that would mislead the worker.
        for key, part in self.kept.items():
            part.put_into(entries.get(key), f"{path}[{key!r}]", replaced)
        replaced.append(dict(entries))
        for key in entries.keys() - self.sent.keys() - self.kept.keys():
            del entries[key]
        entries.update(self.sent)

    def _is_like(self, own: Any) -> bool:
        return type(own).__name__ == self.type_name


def parts_of(value: Any, can_send: Callable[[Any], bool], depth: int = 0) -> Parts:
    parts, entries = Parts(type(value).__name__), _entries(value)
    if entries is None or len(entries) > _MAX_PARTS or depth == _MAX_DEPTH:
        return parts
    if not can_send(list(entries)):
        return parts
    parts.sent = {}
    for name, entry in list(entries.items()):
        if can_send(entry):
            parts.sent[name] = entry
        else:
            parts.kept[name] = parts_of(entry, can_send, depth + 1)
    return parts


def _entries(obj: Any) -> dict[Any, Any] | None:
    cls = type(obj)
    if issubclass(cls, dict):
        return obj
    if issubclass(cls, threading.local):
        return vars(obj)  # This thread's entries.
    is_record = cls in (types.SimpleNamespace, argparse.Namespace)
    if is_record or not (is_library(cls.__module__) or issubclass(cls, type)):
        return object_graph.instance_dict(obj) or None
    return None
