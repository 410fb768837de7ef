"""A process whose target and arguments go through our pickler, and which runs no main script."""

import inspect
import multiprocessing
import sys
import threading
import warnings
from functools import partial
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from tango_safeloader.errors import SafeLoaderWarning, format_problems
from tango_safeloader.patches import Patch
from tango_safeloader.pickling.checker import fork_hazards
from tango_safeloader.pickling.dry_run import DryRun
from tango_safeloader.workers import environment
from tango_safeloader.workers.channels import DoneEvent, ResultQueue, WorkerChannel
from tango_safeloader.workers.child import SHARED_ARGUMENTS, LoaderWorker, run_target
from tango_safeloader.workers.deferred_queue import DeferredQueue
from tango_safeloader.workers.shared_pickle import SharedPickle
from tango_safeloader.workers.transfer import Codec

_CHANNELS = ("index_queue", "data_queue", "done_event")
_LOOP_PARAMETERS = {*_CHANNELS, *SHARED_ARGUMENTS, "worker_id", "num_workers"}

_spawn_lock = threading.Lock()


class Process(BaseProcess):
    _start_method = "spawn"  # The child's own default, as under `tango run`.
    _target: Any
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    def __init__(self, method: str, step: str | None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._method, self._step = method, step

    def start(self) -> None:
        """A loader's worker gets our channels in place of torch's queues. Others keep theirs."""
        if (arguments := self._loader_arguments()) is not None:
            return self._start_loader_worker(arguments)
        if self._method == "fork":
            DeferredQueue.settle_all()
            return super().start()
        call = {"target": self._target, "args": self._args, "kwargs": self._kwargs}
        self._start(run_target, SharedPickle(environment.capture()), SharedPickle(call, self._step))

    @staticmethod
    def _Popen(process: "Process") -> Any:
        if process._method == "forkserver":
            from tango_safeloader.workers.forkserver import Popen

            return Popen(process)
        standard = multiprocessing.get_context(process._method).Process._Popen  # type: ignore[attr-defined]
        return standard(process) if process._method == "fork" else _spawn(standard, process)

    def _start(self, target: Any, *args: Any) -> None:
        self._target, self._args, self._kwargs = target, args, {}
        super().start()

    def _loader_arguments(self) -> dict[str, Any] | None:
        """The arguments by name, if the target is torch's worker loop or one modelled on it."""
        if not inspect.isfunction(self._target):
            return None
        signature = inspect.signature(self._target)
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
        if not results.links:  # The first worker: what is pickled now serves the others too.
            if forked:
                _warn_of_shared_handles(shared)
            else:
                settings = SharedPickle(environment.capture())
                results.pickles = settings, SharedPickle(shared, self._step)
        codec = Codec([], by_name=True) if forked else Codec(results.pickles[1].classes)
        link = tasks.actual = WorkerChannel(worker_id, self, codec)
        worker = LoaderWorker(worker_id, self._step, link.far_end, link.batch_buffer)
        if forked:
            DeferredQueue.settle_all()
            worker.inherited = arguments
        else:
            own = {key: value for key, value in arguments.items() if key not in SHARED_ARGUMENTS}
            worker.pickles = (*results.pickles, SharedPickle(own, self._step))
        with link.far_end:
            self._start(worker.run)
        results.add(link)
        done.batch_buffers.append(link.batch_buffer)
        if worker_id == arguments["num_workers"] - 1:
            results.pickles = ()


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
    with _spawn_lock, patch:
        return standard(process)
