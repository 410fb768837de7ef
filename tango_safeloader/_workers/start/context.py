"""The multiprocessing context, which is torch's own way to let others start its workers."""

import functools
import multiprocessing
import sys
from multiprocessing.context import BaseContext
from typing import Any

from tango_safeloader._pickling.project import reach
from tango_safeloader._util.errors import InputError, did_you_mean
from tango_safeloader._workers.deferred_queue import DeferredQueue
from tango_safeloader._workers.start.process import Process

START_METHODS = ("auto", "forkserver", "spawn", "fork")


class SafeContext(BaseContext):
    def __init__(self, start_method: str = "auto", step: str | None = None) -> None:
        self._name = resolve_start_method(start_method)
        self._step = step

    def Process(self, *args: Any, **kwargs: Any) -> Process:
        return Process(self, self._step, *args, **kwargs)

    def Queue(self, maxsize: int = 0) -> Any:
        return DeferredQueue(functools.partial(super().Queue, maxsize))

    def Event(self) -> Any:
        return DeferredQueue(super().Event)

    def warm_up(self, *objects: Any) -> None:
        """Start the fork server, so that the imports for these objects overlap the user's set-up.

        The project's files are also read now, before they can be edited.
        """
        if self._name == "fork":
            return
        imports = reach.imports_for(objects)
        if self._name == "forkserver":
            from tango_safeloader._workers.start import server_client

            server_client.warm_up(imports.libraries)

    def __repr__(self) -> str:
        return f"tango_safeloader.get_context({self._name!r})"


def get_context(start_method: str = "auto") -> BaseContext:
    """A context for any loader's ``multiprocessing_context=``.

    ``"auto"`` is a private, preloaded fork server on Linux, and spawn elsewhere. Neither runs the
    main script again. Do not make it the program's default context.
    """
    return SafeContext(start_method)


def resolve_start_method(name: Any) -> str:
    method = name.strip().lower() if isinstance(name, str) else name
    if method not in START_METHODS:
        raise InputError(
            f"start_method must be one of {', '.join(START_METHODS)}; got {name!r}."
            + did_you_mean(name, START_METHODS)
        )
    available = multiprocessing.get_all_start_methods()
    if method == "auto":
        return "forkserver" if sys.platform == "linux" and "forkserver" in available else "spawn"
    if method not in available:
        raise InputError(f"start_method {name!r} does not exist on this system. Use 'spawn'.")
    return method
