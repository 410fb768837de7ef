"""What runs in a new process, before and around its target."""

import collections
import multiprocessing
import os
import pickle
import queue
import selectors
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from tango_safeloader._pickling.check.checker import Cures
from tango_safeloader._util.errors import UnpicklableError, WorkerError
from tango_safeloader._util.patch import Patch
from tango_safeloader._workers import relay
from tango_safeloader._workers.batch_buffer import BatchBuffer
from tango_safeloader._workers.message_socket import MessageSocket, Selector, Topic
from tango_safeloader._workers.start import descriptors
from tango_safeloader._workers.start.shared_pickle import SharedPickle, with_culprits_named
from tango_safeloader._workers.transfer import Codec

if sys.platform == "linux":
    import fcntl

SHARED_ARGUMENTS = {"dataset": "dataset", "collate_fn": "collate_fn", "init_fn": "worker_init_fn"}
"""The loop's arguments that are the same for all workers, and what users call them."""


def run_target(call: SharedPickle) -> None:
    """Run the target of a process that is not a loader's worker."""
    parts, _ = _load(call)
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
    positions: Sequence[descriptors.Position] = ()
    """Under fork, where the parent was in each of its read-only files."""
    pickles: tuple[SharedPickle, ...] = ()

    def run(self) -> None:
        channel = _ParentChannel(self)
        _exit_with_parent()
        _give_way_to_parent()
        relay.forward(lambda report: channel.wire.send(Topic.REPORT, report))
        self.batch_buffer.record_crashes()
        doing = "start"
        try:
            descriptors.separate(self.positions)
            arguments = self.inherited or self._unpack(channel)
            loop = arguments.pop("loop")
            if "dataset_holder" in loop.__code__.co_varnames[: loop.__code__.co_argcount]:
                arguments["dataset_holder"] = [arguments.pop("dataset")]
            _adapt_torch(loop)
            doing = "go on"
            loop(**arguments, index_queue=channel, data_queue=channel, done_event=channel)
        except KeyboardInterrupt:
            pass
        except BaseException:
            trace = traceback.format_exc().rstrip()
            message = f"DataLoader worker {self.worker_id} could not {doing}:\n{trace}"
            channel.fail(WorkerError(message))
            channel.wait_until_dismissed()

    def _unpack(self, channel: "_ParentChannel") -> dict[str, Any]:
        shared, own = self.pickles
        objects, classes = _load(shared)
        channel.codec = Codec(classes)
        return {**own.unpack()[0], **{key: objects[name] for key, name in SHARED_ARGUMENTS.items()}}


class _ParentChannel:
    """A worker's connection to its parent. torch's loop uses it as both queues and the event."""

    def __init__(self, worker: LoaderWorker) -> None:
        self.wire = MessageSocket(worker.end)
        self.codec = Codec([], by_name=worker.inherited is not None)
        self._worker = worker
        self._tasks: collections.deque[bytes] = collections.deque()
        self._selector = Selector()
        self._selector.register(worker.end, selectors.EVENT_READ)
        self._started = False
        self.is_set = worker.batch_buffer.stopped

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not self._started:
            self._started = True
            self._worker.batch_buffer.record_crashes()  # torch has just set its signal handlers.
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
            self.wire.send(Topic.DATA, self.codec.encode(result, self._worker.batch_buffer))
        except Exception as error:
            worker_id, step = self._worker.worker_id, self._worker.step
            action = f"get {{}} back from DataLoader worker {worker_id}"
            failure = with_culprits_named(
                error, {"batch": result[1]}, step, Cures.NONE, action=action
            )
            if not isinstance(failure, UnpicklableError):
                trace = traceback.format_exc().rstrip()
                failure = WorkerError(f"Worker {worker_id} cannot pickle a batch:\n{trace}")
            self.fail(failure)

    def fail(self, error: Exception) -> None:
        self.wire.send(Topic.FAILURE, pickle.dumps(error))

    def wait_until_dismissed(self) -> None:
        """Stay alive after a failure, or torch would report our death and not the error."""
        with suppress(KeyboardInterrupt):
            while True:
                with suppress(Exception):
                    if self.get() is None:
                        return

    def cancel_join_thread(self) -> None:
        pass

    close = cancel_join_thread


def _load(shared: SharedPickle) -> tuple[dict[str, Any], list[type]]:
    objects, classes = shared.unpack()
    for cls in classes:  # The main script is not run, so plain pickle would not find its classes.
        if cls.__module__ == "__main__":
            vars(sys.modules["__main__"]).setdefault(cls.__name__, cls)
    return objects, classes


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os._exit(1)

    with suppress(OSError):
        if sys.platform == "linux":
            # The kernel kills us once the sentinel is readable. Unlike a thread, this does not
            # slow every page fault, and it ends a worker that is stuck while holding the GIL.
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
            if parent.is_alive():
                return
    threading.Thread(target=wait, daemon=True).start()


def _give_way_to_parent() -> None:
    """Or a worker that a task wakes would take the CPU from the parent, which has more to send."""
    with suppress(AttributeError, OSError):  # Only Linux has this. The CPU share stays the same.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _adapt_torch(loop: Any) -> None:
    """Three changes to torch, which last only as long as this worker."""
    # torch's watchdog would watch the fork server. _exit_with_parent watches the real parent.
    if "ManagerWatchdog" in loop.__globals__:
        watchdog = SimpleNamespace(is_alive=lambda: True)
        Patch(loop.__globals__, "ManagerWatchdog", lambda _: lambda: watchdog).apply()

    # For each kind of GPU, manual_seed formats the whole stack, in case seeding fails later on.
    def seed_without_stack(stock: Any, seed: int) -> Any:
        first_seeding.undo()
        with Patch(sys, "tracebacklimit", lambda _: 0):
            return stock(seed)

    first_seeding = Patch(torch, "manual_seed", lambda stock: partial(seed_without_stack, stock))
    first_seeding.apply()

    # In a worker, default_collate stacks into a new file in /dev/shm, for a transfer we do not use.
    stock = default_collate_fn_map[torch.Tensor]

    def stack(batch: list[torch.Tensor], **options: Any) -> torch.Tensor:
        ordinary = batch[0].layout is torch.strided and not batch[0].is_nested
        return torch.stack(batch) if ordinary else stock(batch, **options)

    if stock.__module__.startswith("torch."):
        Patch(default_collate_fn_map, torch.Tensor, lambda _: stack).apply()
