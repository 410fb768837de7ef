"""The parent's side of a loader's queues.

Each worker has its own socket and buffer. With no lock between processes, a worker that dies
at any moment blocks nobody, and its wire tells the parent at once.
"""

import collections
import copy
import os
import pickle
import queue
import selectors
import signal
import socket
import time
from multiprocessing.process import BaseProcess
from typing import Any

from tango_safeloader.errors import WorkerError
from tango_safeloader.workers import relay
from tango_safeloader.workers.batch_buffer import TRACE_SIGNAL, BatchBuffer
from tango_safeloader.workers.shared_pickle import SharedPickle
from tango_safeloader.workers.transfer import Codec
from tango_safeloader.workers.wire import MessageSocket, Selector, Topic

_SIGNAL_CAUSES = {
    "SIGKILL": " The usual cause is a lack of memory: try fewer workers or smaller batches.",
    "SIGBUS": " The usual cause is a mapped file that was truncated, or full shared memory.",
}


class WorkerChannel:
    """One worker. To torch, it is that worker's index queue."""

    def __init__(self, worker_id: int, process: BaseProcess, codec: Codec) -> None:
        self.worker_id, self.process, self.codec = worker_id, process, codec
        ours, self.far_end = socket.socketpair()
        self.wire, self.batch_buffer = MessageSocket(ours), BatchBuffer()
        self.dismissed = False

    def put(self, task: Any) -> None:
        self.dismissed = self.dismissed or task is None
        self.wire.send(Topic.DATA, self.codec.encode(task))

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        try:
            while messages := self.wire.receive():  # Its last words.
                for topic, body in messages:
                    if topic == Topic.REPORT:
                        relay.replay(body, self.worker_id)
        finally:
            self.wire.close()
            self.batch_buffer.close()

    def worker_traceback(self) -> str:
        """Where a worker that is late has got to."""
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
    """All of one loader's workers. To torch, it is the result queue."""

    def __init__(self) -> None:
        self.pickles: tuple[SharedPickle, ...] = ()
        self.links: list[WorkerChannel] = []
        self.failure: BaseException | None = None
        self._ready: collections.deque[tuple[WorkerChannel | None, Any]] = collections.deque()
        self._selector = Selector()
        self._bell, self._ringer = map(MessageSocket, socket.socketpair())
        self._selector.register(self._bell.socket, selectors.EVENT_READ)

    def add(self, link: WorkerChannel) -> None:
        self.links.append(link)
        self._selector.register(link.wire.socket, selectors.EVENT_READ, link)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not self._ready:
            self._wait(timeout if block else 0)
        link, message = self._ready.popleft()
        if link is None:
            return message
        try:
            return link.codec.decode(message, link.batch_buffer)
        except Exception as error:
            self.failure = WorkerError(
                f"A batch from DataLoader worker {link.worker_id} cannot be unpickled: {error!r}"
            )
            raise copy.copy(self.failure) from error

    def put(self, message: Any) -> None:
        """torch wakes its pinning thread this way."""
        self._ready.append((None, message))
        self._ringer.send(Topic.DATA, b"")

    def cancel_join_thread(self) -> None:
        pass

    def dismiss(self, seconds: float) -> None:
        """Ask all the workers to end, and kill those that have not in time."""
        deadline = time.monotonic() + seconds
        for link in self.links:
            link.put(None)
        for link in self.links:
            link.process.join(max(0, deadline - time.monotonic()))
            link.process.kill()

    def close(self) -> None:
        self._bell.close()
        self._ringer.close()

    def _wait(self, timeout: float | None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._ready:
            if self.failure is not None:
                # A batch is lost, so every later call fails too. A copy, because a stored
                # traceback would keep the loader and its workers alive.
                raise copy.copy(self.failure)
            events = self._selector.select(
                None if deadline is None else deadline - time.monotonic()
            )
            if not events:
                raise queue.Empty
            for key, _ in events:
                self._read(key.data) if key.data else self._bell.receive()

    def _read(self, link: WorkerChannel) -> None:
        messages = link.wire.receive()
        if messages is None:
            self._selector.unregister(link.wire.socket)
            if not link.dismissed:
                self.failure = self.failure or link.exit_error()
        for topic, body in messages or ():
            if topic == Topic.DATA:
                self._ready.append((link, body))
            elif topic == Topic.FAILURE:
                self.failure = self.failure or pickle.loads(body)
            else:
                try:
                    relay.replay(body, link.worker_id)
                except Warning as error:  # A filter made it an error.
                    self.failure = self.failure or error.with_traceback(None)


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
