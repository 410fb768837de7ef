"""One worker as its parent sees it: a process, a socket and a buffer.

With no lock between processes, a worker that dies at any moment blocks nobody, and its socket
closes, which tells the parent at once.
"""

import multiprocessing
import os
import signal
import socket
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess

from tango_safeloader._util.errors import WorkerError
from tango_safeloader._util.patch import Patch, at_fork
from tango_safeloader._workers import relay
from tango_safeloader._workers.batch_buffer import TRACE_SIGNAL, BatchBuffer
from tango_safeloader._workers.loop import Forked, Pickled, WorkerLoop
from tango_safeloader._workers.message_socket import MessageSocket, Topic
from tango_safeloader._workers.start import lifetime
from tango_safeloader._workers.start.choice import ForkTrouble, Start
from tango_safeloader._workers.start.clean.process import CleanProcess
from tango_safeloader._workers.start.fork.hangs import HangWatch

_SIGNAL_CAUSES = {
    "SIGKILL": " The usual cause is a lack of memory: try fewer workers or smaller batches.",
    "SIGBUS": " The usual cause is a mapped file that was truncated, or full shared memory.",
}
# tensorstore aborts in a fork, numba terminates it, and a runtime that lost its threads may crash.
_SIGNALS_OF_FORKS = ("SIGABRT", "SIGTERM", "SIGSEGV")

_start_lock = threading.RLock()

# A forked worker starts with the lock held, by a thread that it may not have.
at_fork(after_in_child=lambda: globals().update(_start_lock=threading.RLock()))


class Worker:
    """Starts the process. ``libraries`` are those that a fork server should import for it."""

    def __init__(
        self, worker_id: int, start: Start, parcel: Forked | Pickled, libraries: list[str]
    ) -> None:
        self.id, self._start = worker_id, start
        self.results: deque[bytes] = deque()
        """Those that have arrived, and are not decoded yet."""
        ours, theirs = socket.socketpair()
        self.messages, self.batch_buffer = MessageSocket(ours), BatchBuffer()
        handled = lifetime.handled_signals(start.is_forked)
        loop = WorkerLoop(worker_id, start, parcel, theirs, self.batch_buffer, handled)
        self._process: BaseProcess
        with theirs, _children_allowed():
            if start.is_forked:
                context = multiprocessing.get_context("fork")
                self._process = context.Process(target=loop.run, daemon=True)
                with warnings.catch_warnings():  # Python warns of the hangs that the pool mends.
                    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
                    self._process.start()
            else:
                self._process = CleanProcess(start.method, None, target=loop.run, daemon=True)
                self._process.start_as_it_is(libraries)
        self.pid: int = self._process.pid  # type: ignore[assignment]
        self.hang_watch = HangWatch(self.pid, timeouts=start.may_fall_back)

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def stack(self) -> str:
        """The calls that the worker is in, innermost first, each on a line that it begins."""
        if TRACE_SIGNAL is not None and self.is_alive():
            os.kill(self.pid, TRACE_SIGNAL)
            for _ in range(10):  # On a busy machine, it may have to wait for a CPU.
                time.sleep(0.2)
                if self.batch_buffer.crash_trace():
                    break
        return self.batch_buffer.crash_trace().rpartition("Stack (most recent call first):")[2]

    def hang_error(self) -> ForkTrouble:
        calls = (line.strip() for line in self.stack().splitlines())
        where = next((f" ({call})" for call in calls if call and "threading.py" not in call), "")
        return ForkTrouble(
            f"A forked DataLoader worker hangs{where}: it waits for a thread or a lock that only "
            "the main process has."
        )

    def exit_error(self) -> WorkerError:
        self._process.join(timeout=2)
        code = self._process.exitcode
        if code is not None and -code in signal.valid_signals():
            name = getattr(signal.Signals._value2member_map_.get(-code), "name", f"signal {-code}")
            if name in _SIGNALS_OF_FORKS and self._start.may_fall_back:
                return ForkTrouble(f"A forked DataLoader worker was killed by {name}.")
            how = f"was killed by {name}.{_SIGNAL_CAUSES.get(name, '')}"
        else:
            how = f"exited unexpectedly with code {code}."
        message = f"DataLoader worker {self.id} (pid {self.pid}) {how}"
        return WorkerError(f"{message}\n{self.batch_buffer.crash_trace()}".rstrip())

    def dismiss(self) -> None:
        """Ask it to end after its present task."""
        self.batch_buffer.stop()
        with suppress(OSError):
            self.messages.socket.shutdown(socket.SHUT_WR)

    def close(self, deadline: float) -> None:
        """Wait for it until ``deadline``, kill it if it is still there, and free what it held."""
        try:
            self._process.join(max(0, deadline - time.monotonic()))
        finally:
            self._process.kill()
            self._process.join()
        try:
            while messages := self.messages.receive():  # What it logged as it ended.
                for topic, body in messages:
                    if topic == Topic.REPORT:
                        relay.replay(body, self.id)
        finally:
            self.messages.close()
            self.batch_buffer.close()
            self._process._popen.close()  # type: ignore[attr-defined]


@contextmanager
def _children_allowed() -> Iterator[None]:
    """A daemon, as in a ``Pool``, may not have children, lest they outlive it. Ours do not."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    with _start_lock, Patch(config, "daemon", lambda _: False):
        yield
