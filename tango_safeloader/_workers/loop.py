"""What runs in a worker: it loads its job, then answers each task with one result."""

import gc
import os
import pickle
import selectors
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Protocol

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from tango_safeloader._handles import slots
from tango_safeloader._hdf5.io.pace import Pace
from tango_safeloader._pickling.check.problems import Cures
from tango_safeloader._util.errors import UnpicklableError, WorkerError
from tango_safeloader._util.patch import Patch
from tango_safeloader._workers import relay
from tango_safeloader._workers.batch_buffer import BatchBuffer
from tango_safeloader._workers.message_socket import MessageSocket, Selector, Topic
from tango_safeloader._workers.start import lifetime
from tango_safeloader._workers.start.choice import ForkTrouble, Start
from tango_safeloader._workers.start.clean.shared_pickle import SharedPickle, with_culprits_named
from tango_safeloader._workers.start.fork import executors
from tango_safeloader._workers.start.fork.descriptors import Inheritance
from tango_safeloader._workers.transfer import Codec


class Service(Protocol):
    """What a job does in one worker."""

    def begin(self, opening: Any) -> None:
        """Get ready for a new run of tasks."""

    def answer(self, task: Any, coming: Callable[[], list[Any]]) -> Any:
        """The result of one task. To raise is to fail the whole pool.

        ``coming`` gives the tasks that have arrived after this one.
        """


class Program(Protocol):
    """Our part of a job. It is pickled for each worker that is not a fork."""

    def start(self, worker_id: int, start: Start, objects: dict[str, Any]) -> Service: ...


@dataclass
class Job:
    """What a pool's workers do."""

    program: Program
    objects: dict[str, Any]
    """The user's part, by the names that errors should use. It is pickled once for all workers."""


@dataclass
class Forked:
    """A job for a worker that has it already."""

    job: Job
    inheritance: Inheritance

    def load(self) -> tuple[Job, Codec]:
        gc.freeze()  # A collection would copy the parent's pages, and could close its files.
        try:
            self.inheritance.separate()
        except OSError as error:
            raise ForkTrouble(f"A forked worker cannot open a file again: {error}.") from None
        slots.keep_inherited_files()
        return self.job, Codec(None)


@dataclass
class Pickled:
    """A job for a worker that starts clean."""

    program: SharedPickle
    objects: SharedPickle

    def load(self) -> tuple[Job, Codec]:
        objects, classes = self.objects.unpack()
        return Job(self.program.unpack()[0]["program"], objects), Codec(classes)


@dataclass
class WorkerLoop:
    """The target of one worker's process."""

    worker_id: int
    start: Start
    parcel: Forked | Pickled
    end: socket.socket
    batch_buffer: BatchBuffer
    handled_signals: list[int]

    def run(self) -> None:
        lifetime.leave_to_parent(self.handled_signals)
        lifetime.exit_with_parent()
        self._parent = MessageSocket(self.end)
        self._arrived: deque[tuple[int, bytes]] = deque()
        relay.forward(lambda report: self._parent.send(Topic.REPORT, report))
        self.batch_buffer.record_crashes()
        messages, doing = self._messages(), "start"
        try:
            job, self._codec = self.parcel.load()
            _adapt_process()
            if self.start.may_fall_back:
                executors.watch()
            service, doing = job.program.start(self.worker_id, self.start, job.objects), "go on"
            for topic, body in messages:
                if topic == Topic.OPENING:
                    service.begin(self._decode(body))
                else:
                    self._send(self._timed_answer(service, self._decode(body)))
        except (ForkTrouble, UnpicklableError) as error:
            self._fail(error, messages)
        except executors.LostThreads as error:
            self._fail(ForkTrouble(str(error)), messages)
        except BaseException:
            trace = traceback.format_exc().rstrip()
            message = f"DataLoader worker {self.worker_id} could not {doing}:\n{trace}"
            self._fail(WorkerError(message), messages)

    def _messages(self) -> Iterator[tuple[int, bytes]]:
        """What the parent sends, until it dismisses this worker."""
        selector = Selector()
        selector.register(self.end, selectors.EVENT_READ)
        while (messages := self._parent.receive()) is not None:
            if not messages:
                selector.select()
            self._arrived += messages
            while self._arrived:
                if self.batch_buffer.stopped():
                    return
                yield self._arrived.popleft()

    def _coming(self) -> list[Any]:
        self._arrived += self._parent.receive() or ()
        tasks = takewhile(lambda message: message[0] != Topic.OPENING, self._arrived)
        return [self._decode(body) for _, body in tasks]

    def _decode(self, body: bytes) -> Any:
        try:
            return self._codec.decode(body)
        except Exception as error:
            raise UnpicklableError(
                f"DataLoader worker {self.worker_id} cannot load an index from the sampler, or a "
                f"stream's saved state: {error!r}. Use numbers, text and tuples of them."
            ) from None

    def _timed_answer(self, service: Service, task: Any) -> Any:
        started, waited = time.perf_counter(), Pace.waited_seconds
        result = service.answer(task, self._coming)
        self.batch_buffer.add_work(time.perf_counter() - started, Pace.waited_seconds - waited)
        return result

    def _send(self, result: Any) -> None:
        try:
            body = self._codec.encode(result, self.batch_buffer)
        except Exception as error:
            action = f"get {{}} back from DataLoader worker {self.worker_id}"
            objects, step = {"batch": result}, self.start.step
            raise with_culprits_named(error, objects, step, Cures.NONE, action=action) from None
        self._parent.send(Topic.DATA, body)

    def _fail(self, error: Exception, messages: Iterator[Any]) -> None:
        self._parent.send(Topic.FAILURE, pickle.dumps(error))
        for _ in messages:  # Wait to be dismissed, since a long message is sent by a thread.
            pass


def _adapt_process() -> None:
    """Settings that last as long as this worker."""
    torch.set_num_threads(1)  # As in torch's workers. In a fork, more would hang on OpenMP's pool.

    # A worker that a task wakes must not take the CPU from the parent, which has more to send.
    with suppress(AttributeError, OSError):  # Only Linux has this. The CPU share stays the same.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    # In a worker, default_collate stacks into a new file in /dev/shm, for a transfer we do not use.
    stock = default_collate_fn_map[torch.Tensor]

    def stack(batch: list[torch.Tensor], **options: Any) -> torch.Tensor:
        ordinary = batch[0].layout is torch.strided and not batch[0].is_nested
        return torch.stack(batch) if ordinary else stock(batch, **options)

    if stock.__module__.startswith("torch."):
        Patch(default_collate_fn_map, torch.Tensor, lambda _: stack).apply()
