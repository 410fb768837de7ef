"""A process whose target and arguments go through our pickler, and which runs no main script."""

import inspect
import multiprocessing
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from tango_safeloader._pickling.check.checker import fork_hazards
from tango_safeloader._pickling.check.dry_run import DryRun
from tango_safeloader._util.errors import SafeLoaderWarning, format_problems
from tango_safeloader._util.patch import Patch, at_fork
from tango_safeloader._workers.deferred_queue import DeferredQueue
from tango_safeloader._workers.loop import SHARED_ARGUMENTS, LoaderWorker, run_target
from tango_safeloader._workers.pool import DoneEvent, ResultQueue, WorkerChannel
from tango_safeloader._workers.start import descriptors
from tango_safeloader._workers.start.shared_pickle import ParentState, SharedPickle
from tango_safeloader._workers.transfer import Codec

_CHANNELS = ("index_queue", "data_queue", "done_event")
_LOOP_PARAMETERS = {*_CHANNELS, *SHARED_ARGUMENTS, "worker_id", "num_workers"}

_signature = lru_cache(maxsize=8)(inspect.signature)
_start_lock = threading.RLock()  # For the patches that hold while a process is started.

# A forked worker starts with the lock held, by a thread that it may not have.
at_fork(after_in_child=lambda: globals().update(_start_lock=threading.RLock()))


class Process(BaseProcess):
    _start_method = "spawn"  # The child's own default, as under `tango run`.
    _target: Any
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]
    _state: Any

    def __init__(self, context: Any, step: str | None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._method, self._step = context.get_start_method(), step
        self._owner = context  # The fork server keeps long containers for as long as this lives.

    def start(self) -> None:
        """A loader's worker gets our channels in place of torch's queues. Others keep theirs."""
        if (arguments := self._loader_arguments()) is not None:
            return self._start_loader_worker(arguments)
        if self._method == "fork":
            DeferredQueue.settle_all()
            return super().start()
        call = {"target": self._target, "args": self._args, "kwargs": self._kwargs}
        self._state = ParentState(call, self._step, self._method)
        self._start(run_target, self._state)

    @staticmethod
    def _Popen(process: "Process") -> Any:
        if process._method == "forkserver":
            from tango_safeloader._workers.start.server_client import Needs, Popen

            state, owner = process._state, vars(process).pop("_owner")
            return Popen(process, Needs(state.libraries, state.bulk, owner))
        del process._owner
        standard = multiprocessing.get_context(process._method).Process._Popen  # type: ignore[attr-defined]
        return standard(process) if process._method == "fork" else _spawn(standard, process)

    def _start(self, target: Any, *args: Any) -> None:
        self._target, self._args, self._kwargs = target, args, {}
        try:
            super().start()
        finally:
            vars(self).pop("_state", None)

    def _loader_arguments(self) -> dict[str, Any] | None:
        """The arguments by name, if the target is torch's worker loop or one modelled on it."""
        if not inspect.isfunction(self._target):
            return None
        signature = _signature(self._target)
        if not {name.removesuffix("_holder") for name in signature.parameters} >= _LOOP_PARAMETERS:
            if self._target.__module__ == "torch.utils.data._utils.worker":
                message = (
                    f"tango_safeloader does not know the worker loop of torch {torch.__version__}, "
                    "so batches take torch's slower queues. Upgrade tango-safeloader."
                )
                warnings.warn(message, SafeLoaderWarning, stacklevel=2)
            return None
        arguments = dict(signature.bind(*self._args, **self._kwargs).arguments)
        for name, cls in zip(_CHANNELS, (WorkerChannel, ResultQueue, DoneEvent), strict=True):
            queue = arguments[name]
            if not (isinstance(queue, DeferredQueue) and isinstance(queue.actual, cls | None)):
                return None
        if "dataset_holder" in arguments:  # From torch 2.14: a list of one, which the loop empties.
            (arguments["dataset"],) = arguments.pop("dataset_holder")
        return arguments

    def _start_loader_worker(self, arguments: dict[str, Any]) -> None:
        tasks = arguments.pop("index_queue")
        results = arguments.pop("data_queue").become(ResultQueue)
        done = arguments.pop("done_event").become(DoneEvent)
        worker_id, forked = arguments["worker_id"], self._method == "fork"
        shared = {name: arguments[key] for key, name in SHARED_ARGUMENTS.items()}
        arguments["loop"] = self._target
        if not results.channels:  # The first worker: what is pickled now serves the others too.
            if forked:
                _warn_of_shared_handles(shared)
            else:
                results.pickles = (ParentState(shared, self._step, self._method),)
        codec = Codec([], by_name=True) if forked else Codec(results.pickles[0].classes)
        channel = tasks.actual = WorkerChannel(worker_id, self, codec)
        worker = LoaderWorker(worker_id, self._step, channel.worker_socket, channel.batch_buffer)
        if forked:
            DeferredQueue.settle_all()
            worker.inherited, worker.positions = arguments, descriptors.capture()
        else:
            own = {key: value for key, value in arguments.items() if key not in SHARED_ARGUMENTS}
            self._state = results.pickles[0]
            worker.pickles = self._state, SharedPickle(own, self._step)
            if type(shared["dataset"]).__weakrefoffset__:
                self._owner = shared["dataset"]
        with channel.worker_socket, _children_allowed():
            self._start(worker.run)
        results.add(channel)
        done.batch_buffers.append(channel.batch_buffer)
        if worker_id == arguments["num_workers"] - 1:
            results.pickles = ()


@contextmanager
def _children_allowed() -> Iterator[None]:
    """A daemon, as in a ``Pool``, may not have children, lest they outlive it. Ours do not."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    with _start_lock, Patch(config, "daemon", lambda _: False):
        yield


def _warn_of_shared_handles(objects: dict[str, Any]) -> None:
    if hazards := [p for name, obj in objects.items() for p in fork_hazards(DryRun(obj), name)]:
        message = f"These handles are unsafe under start_method 'fork':\n{format_problems(hazards)}"
        warnings.warn(message, SafeLoaderWarning, stacklevel=2)


def _spawn(standard: Any, process: Process) -> Any:
    """The standard spawn, but it neither runs the main script nor fixes the start method."""
    thread = threading.get_ident()

    def preparation(stock: Any, name: str) -> dict[str, Any]:
        if threading.get_ident() != thread or not patch.active:
            return stock(name)
        # On Windows, the child needs the key to claim its socket.
        return {"name": name, "sys_path": list(sys.path), "authkey": process.authkey}

    patch = Patch(spawn, "get_preparation_data", lambda stock: partial(preparation, stock))
    with _start_lock, patch:
        return standard(process)
