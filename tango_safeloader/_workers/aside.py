"""Running a function in a process of its own, so that whatever it changes is thrown away."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from tango_safeloader._workers.loop import Job
from tango_safeloader._workers.pool import WorkerPool
from tango_safeloader._workers.start.choice import ForkTrouble, Start

T = TypeVar("T")


class _Caller:
    """A job's program and its service. A task is the arguments of a call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def start(self, worker_id: int, start: Start, objects: dict[str, Any]) -> "_Caller":
        self._objects = objects
        return self

    def begin(self, opening: None) -> None:
        pass

    def answer(self, arguments: tuple[Any, ...], coming: Any) -> Any:
        return self._function(*arguments, **self._objects)


class Aside:
    """One worker that calls ``function`` with each call's arguments and the user's ``objects``.

    An error in the function is raised as a ``WorkerError``. The worker ends when this is dropped.
    """

    def __init__(self, function: Callable[..., Any], objects: dict[str, Any], start: Start) -> None:
        self._pool = WorkerPool(Job(_Caller(function), objects), 1, start)
        self._pool.begin([None])

    def call(self, *arguments: Any) -> Any:
        self._pool.submit(0, arguments)
        self._pool.wait(0)
        return self._pool.take(0)


def in_a_fork(function: Callable[[], T], start: Start) -> T:
    """Raises ``ForkTrouble`` if a fork cannot run it, which ``start`` then remembers."""
    forked = copy.copy(start)
    forked.method, forked.is_automatic, forked.is_aside = "fork", True, True
    try:
        return Aside(function, {}, forked).call()
    except ForkTrouble:
        start.note_failed_fork()
        raise
