"""The parent's side of a loader's queues.

Each worker has its own socket and buffer. With no lock between processes, a worker that dies
at any moment blocks nobody, and its socket closes, which tells the parent at once.
"""

import collections
import copy
import math
import os
import pickle
import queue
import selectors
import signal
import socket
import threading
import time
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data._utils.pin_memory import _pin_memory_loop

from tango_safeloader._util.errors import WorkerError
from tango_safeloader._workers import relay
from tango_safeloader._workers.batch_buffer import TRACE_SIGNAL, BatchBuffer
from tango_safeloader._workers.message_socket import MessageSocket, Selector, Topic
from tango_safeloader._workers.start.shared_pickle import SharedPickle
from tango_safeloader._workers.transfer import Codec

_LONGEST_POLL = 3600.0  # poll() cannot wait for more than 24 days at once.
_SIGNAL_CAUSES = {
    "SIGKILL": " The usual cause is a lack of memory: try fewer workers or smaller batches.",
    "SIGBUS": " The usual cause is a mapped file that was truncated, or full shared memory.",
}


class WorkerChannel:
    """The connection to one worker. To torch, it is that worker's index queue."""

    def __init__(self, worker_id: int, process: BaseProcess, codec: Codec) -> None:
        self.worker_id, self.process, self.codec = worker_id, process, codec
        ours, self.worker_socket = socket.socketpair()
        self.messages, self.batch_buffer = MessageSocket(ours), BatchBuffer()
        self.told_to_exit = False

    def put(self, task: Any) -> None:
        self.told_to_exit = self.told_to_exit or task is None
        self.messages.send(Topic.DATA, self.codec.encode(task))

    def close(self) -> None:
        try:
            while messages := self.messages.receive():  # What it logged as it ended.
                for topic, body in messages:
                    if topic == Topic.REPORT:
                        relay.replay(body, self.worker_id)
        finally:
            self.messages.close()
            self.batch_buffer.close()

    def worker_traceback(self) -> str:
        """A sentence that shows what code the worker is running, for a timeout's message."""
        if TRACE_SIGNAL is not None and self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, TRACE_SIGNAL)
            time.sleep(0.2)
        trace = self.batch_buffer.crash_trace().rpartition("Stack (most recent call first):")[2]
        where = f", innermost call first:{trace}" if trace else "."
        return f"Worker {self.worker_id} is still busy{where}"

    def exit_error(self) -> WorkerError:
        self.process.join(timeout=2)
        code = self.process.exitcode
        if code is not None and -code in signal.valid_signals():
            name = getattr(signal.Signals._value2member_map_.get(-code), "name", f"signal {-code}")
            how = f"was killed by {name}.{_SIGNAL_CAUSES.get(name, '')}"
        else:
            how = f"exited unexpectedly with code {code}."
        message = f"DataLoader worker {self.worker_id} (pid {self.process.pid}) {how}"
        return WorkerError(f"{message}\n{self.batch_buffer.crash_trace()}".rstrip())


class ResultQueue:
    """The batches from all of one loader's workers. To torch, it is the result queue."""

    def __init__(self) -> None:
        self.pickles: tuple[SharedPickle, ...] = ()  # Kept until the last worker has started.
        self.channels: list[WorkerChannel] = []
        self.failure: BaseException | None = None
        self._failure_passed_on = False
        self._ready: collections.deque[tuple[WorkerChannel | None, Any]] = collections.deque()
        self._selector = Selector()
        self._wake_reader, self._wake_writer = map(MessageSocket, socket.socketpair())
        self._selector.register(self._wake_reader.socket, selectors.EVENT_READ)

    def add(self, channel: WorkerChannel) -> None:
        self.channels.append(channel)
        self._selector.register(channel.messages.socket, selectors.EVENT_READ, channel)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        while self._ready or self._wait(timeout if block else 0):
            channel, message = self._ready.popleft()
            if channel is None:
                return message
            try:
                return channel.codec.decode(message, channel.batch_buffer)
            except Exception as error:
                batch = f"A batch from DataLoader worker {channel.worker_id}"
                self.failure = WorkerError(f"{batch} cannot be unpickled: {error!r}")
                if not _is_pinning_thread():
                    raise copy.copy(self.failure) from error
        # A batch is lost, so every later call fails too. Raising the stored error itself would
        # give it a traceback, which would keep the loader and its workers alive.
        assert self.failure is not None
        if not _is_pinning_thread():
            raise copy.copy(self.failure)
        if self._failure_passed_on:  # The thread asks again at once, so let it wait for put().
            self._read_for(timeout)
        self._failure_passed_on = True
        return _FailureForConsumer(self.failure)

    def put(self, message: Any) -> None:
        """Only torch's shutdown puts a message here, to wake its pinning thread."""
        self._ready.append((None, message))
        self._wake_writer.send(Topic.DATA, b"")

    def dismiss(self, seconds: float) -> None:
        """Ask all the workers to end, and kill those that have not in time."""
        deadline = time.monotonic() + seconds
        for channel in self.channels:
            channel.put(None)
        for channel in self.channels:
            channel.process.join(max(0, deadline - time.monotonic()))
            channel.process.kill()

    def close(self) -> None:
        self._wake_reader.close()
        self._wake_writer.close()

    def _wait(self, timeout: float | None) -> bool:
        """True once a message is ready, and False once there is a failure."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._ready and self.failure is None:
            if not self._read_for(deadline - time.monotonic()) and time.monotonic() >= deadline:
                raise queue.Empty
        return bool(self._ready)

    def _read_for(self, seconds: float | None) -> bool:
        """Wait for any socket, and read those that are ready. Whether there was one."""
        events = self._selector.select(
            _LONGEST_POLL if seconds is None else min(seconds, _LONGEST_POLL)
        )
        for key, _ in events:
            self._read(key.data) if key.data else self._wake_reader.receive()
        return bool(events)

    def _read(self, channel: WorkerChannel) -> None:
        messages = channel.messages.receive()
        if messages is None:
            self._selector.unregister(channel.messages.socket)
            if not channel.told_to_exit:
                self.failure = self.failure or channel.exit_error()
        for topic, body in messages or ():
            if topic == Topic.DATA:
                self._ready.append((channel, body))
            elif topic == Topic.FAILURE:
                self.failure = self.failure or pickle.loads(body)
            else:
                try:
                    relay.replay(body, channel.worker_id)
                except Warning as error:  # The user's warning filter made it an error.
                    self.failure = self.failure or error.with_traceback(None)


class _FailureForConsumer:
    """Takes an error through torch's pinning thread, which would die of it and print it.

    That thread passes on a result unchanged if it holds an ``ExceptionWrapper``. The thread that
    wants the batch then unpacks it, and gets the error.
    """

    def __init__(self, failure: BaseException) -> None:
        self._failure = failure

    def __iter__(self) -> Iterator[Any]:
        if not _is_pinning_thread():
            raise copy.copy(self._failure)
        return iter((None, ExceptionWrapper((type(self._failure), self._failure, None))))


def _is_pinning_thread() -> bool:
    return getattr(threading.current_thread(), "_target", None) is _pin_memory_loop


class DoneEvent:
    """To torch, the event that tells workers to skip what is left of their tasks."""

    def __init__(self) -> None:
        self.batch_buffers: list[BatchBuffer] = []
        self._is_set, self._owner = False, os.getpid()

    def set(self) -> None:
        self._is_set = True
        if os.getpid() == self._owner:  # A forked child may collect its copy of the iterator.
            for batch_buffer in self.batch_buffers:
                batch_buffer.stop()

    def is_set(self) -> bool:
        return self._is_set
