"""What runs in a new process, before and around its target."""

import collections
import inspect
import multiprocessing
import os
import pickle
import queue
import selectors
import socket
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from tango_safeloader.errors import UnpicklableError, WorkerError
from tango_safeloader.patches import Patch
from tango_safeloader.workers import environment, relay
from tango_safeloader.workers.batch_buffer import BatchBuffer
from tango_safeloader.workers.shared_pickle import SharedPickle, with_culprits_named
from tango_safeloader.workers.transfer import Codec
from tango_safeloader.workers.wire import MessageSocket, Selector, Topic

SHARED_ARGUMENTS = {"dataset": "dataset", "collate_fn": "collate_fn", "init_fn": "worker_init_fn"}
"""The loop's arguments that are the same for all workers, and what users call them."""


def run_target(state: SharedPickle, call: SharedPickle) -> None:
    """Any process but a loader's worker."""
    environment.apply(state.unpack()[0]["state"])
    parts, classes = call.unpack()
    _publish(classes)
    if parts["target"] is not None:
        parts["target"](*parts["args"], **parts["kwargs"])


@dataclass
class LoaderWorker:
    worker_id: int
    step: str | None
    end: socket.socket
    batch_buffer: BatchBuffer
    inherited: dict[str, Any] | None = None
    """Under fork, the loop and its arguments. Otherwise they are in ``pickles``."""
    pickles: tuple[SharedPickle, ...] = ()

    def run(self) -> None:
        line = _ParentChannel(self)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        relay.forward(lambda report: line.wire.send(Topic.REPORT, report))
        self.batch_buffer.record_crashes()
        doing = "start"
        try:
            arguments = self.inherited or self._unpack(line)
            loop = arguments.pop("loop")
            if "dataset_holder" in inspect.signature(loop).parameters:
                arguments["dataset_holder"] = [arguments.pop("dataset")]
            _adapt_torch(loop)
            doing = "go on"
            loop(**arguments, index_queue=line, data_queue=line, done_event=line)
        except KeyboardInterrupt:
            pass
        except BaseException:
            trace = traceback.format_exc().rstrip()
            line.fail(
                WorkerError(f"DataLoader worker {self.worker_id} could not {doing}:\n{trace}")
            )
            line.wait_for_dismissal()

    def _unpack(self, line: "_ParentChannel") -> dict[str, Any]:
        state, shared, own = self.pickles
        environment.apply(state.unpack()[0]["state"])
        objects, classes = shared.unpack()
        _publish(classes)
        line.codec = Codec(classes)
        return {**own.unpack()[0], **{key: objects[name] for key, name in SHARED_ARGUMENTS.items()}}


class _ParentChannel:
    """The way to the parent. To torch's loop, it is both queues and the done event."""

    def __init__(self, worker: LoaderWorker) -> None:
        self.wire, self.codec = (
            MessageSocket(worker.end),
            Codec([], by_name=worker.inherited is not None),
        )
        self._batch_buffer, self._step, self._worker_id = (
            worker.batch_buffer,
            worker.step,
            worker.worker_id,
        )
        self._tasks: collections.deque[bytes] = collections.deque()
        self._selector = Selector()
        self._selector.register(worker.end, selectors.EVENT_READ)
        self._started = False
        self.is_set = worker.batch_buffer.stopped

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not self._started:
            self._started = True
            self._batch_buffer.record_crashes()  # The loop has just set its own signal handlers.
        while not self._tasks:
            messages = self.wire.receive()
            if messages is None:
                os._exit(0)
            if not messages and not self._selector.select(timeout):
                raise queue.Empty
            self._tasks.extend(body for _, body in messages)
        return self.codec.decode(self._tasks.popleft())

    def put(self, result: tuple[Any, Any]) -> None:
        try:
            self.wire.send(Topic.DATA, self.codec.encode(result, self._batch_buffer))
        except Exception as error:
            action = f"get {{}} back from DataLoader worker {self._worker_id}"
            failure = with_culprits_named(error, {"batch": result[1]}, self._step, action=action)
            trace = traceback.format_exc().rstrip()
            if isinstance(failure, UnpicklableError):
                self.fail(failure)
            else:
                self.fail(WorkerError(f"Worker {self._worker_id} cannot pickle a batch:\n{trace}"))

    def fail(self, error: Exception) -> None:
        self.wire.send(Topic.FAILURE, pickle.dumps(error))

    def wait_for_dismissal(self) -> None:
        """Stay until dismissed: of a dead worker, torch reports only that it is dead."""
        with suppress(KeyboardInterrupt):
            while True:
                with suppress(Exception):
                    if self.get() is None:
                        return

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        pass


def _publish(classes: list[type]) -> None:
    """Let plain pickle find the main script's classes here, though the script is not run."""
    for cls in classes:
        if cls.__module__ == "__main__":
            vars(sys.modules["__main__"]).setdefault(cls.__name__, cls)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class _NoWatchdog:
    def is_alive(self) -> bool:
        return True


def _adapt_torch(loop: Any) -> None:
    """Two changes to torch, which last only as long as this worker."""
    # torch's watchdog takes the fork server for the parent, so misses one death and fears another.
    if "ManagerWatchdog" in loop.__globals__:
        Patch(loop.__globals__, "ManagerWatchdog", lambda _: _NoWatchdog).apply()
    # In a worker, default_collate stacks into a new file in /dev/shm, for a transfer we do not use.
    stock = default_collate_fn_map[torch.Tensor]

    def stack(batch: list[torch.Tensor], **options: Any) -> torch.Tensor:
        ordinary = batch[0].layout is torch.strided and not batch[0].is_nested
        return torch.stack(batch) if ordinary else stock(batch, **options)

    if stock.__module__.startswith("torch."):
        Patch(default_collate_fn_map, torch.Tensor, lambda _: stack).apply()
