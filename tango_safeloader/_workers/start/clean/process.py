"""A process whose target and arguments go through our pickler, and which runs no main script."""

import multiprocessing
import sys
import threading
from functools import partial
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import Any

from tango_safeloader._util.patch import Patch, at_fork
from tango_safeloader._workers.start.clean.shared_pickle import ParentState
from tango_safeloader._workers.start.lifetime import exit_with_parent

_spawn_lock = threading.RLock()

# Another thread may hold the lock at a fork, and would never release it in the child.
at_fork(after_in_child=lambda: globals().update(_spawn_lock=threading.RLock()))


class CleanProcess(BaseProcess):
    """Started by the fork server or by spawn, and sent the parent's state that its code reaches."""

    _start_method = "spawn"  # The child's own default, as under `tango run`.
    _target: Any
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    def __init__(self, method: str, step: str | None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._method, self._step = method, step

    def start(self) -> None:
        call = {"target": self._target, "args": self._args, "kwargs": self._kwargs}
        state = ParentState(call, self._step)
        self._target, self._args, self._kwargs = _run_target, (state,), {}
        self.start_as_it_is(state.libraries)

    def start_as_it_is(self, libraries: list[str]) -> None:
        """For a target that has its own ``ParentState``, which needs those libraries."""
        self._libraries = libraries
        super().start()

    @staticmethod
    def _Popen(process: "CleanProcess") -> Any:
        libraries = vars(process).pop("_libraries")
        if process._method == "spawn":
            return _spawn(process)
        from tango_safeloader._workers.start.clean.server_client import Popen

        return Popen(process, libraries)


def _run_target(call: ParentState) -> None:
    if multiprocessing.current_process().daemon:
        exit_with_parent()
    parts, _ = call.unpack()
    if parts["target"] is not None:
        parts["target"](*parts["args"], **parts["kwargs"])


def _spawn(process: CleanProcess) -> Any:
    """The standard spawn, but it neither runs the main script nor fixes the start method."""
    thread = threading.get_ident()

    def preparation(stock: Any, name: str) -> dict[str, Any]:
        if threading.get_ident() != thread or not patch.active:
            return stock(name)
        # On Windows, the child needs the key to claim its socket.
        return {"name": name, "sys_path": list(sys.path), "authkey": process.authkey}

    patch = Patch(spawn, "get_preparation_data", lambda stock: partial(preparation, stock))
    with _spawn_lock, patch:
        return multiprocessing.get_context("spawn").Process._Popen(process)  # type: ignore[attr-defined]
