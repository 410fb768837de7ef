"""The parent's side of the private fork server."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import connection, context, popen_fork, resource_tracker, spawn, util
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler, sendfds
from typing import Any

from tango_safeloader._util.errors import WorkerError
from tango_safeloader._util.patch import at_fork
from tango_safeloader._workers.start.clean import fork_server

# The collector is off in the server, since it would go through the imports again and again.
_PROGRAM = (
    "import gc, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); gc.disable(); "
    "sys.path[:] = sys.argv[2:]; "
    "from tango_safeloader._workers.start.clean.fork_server import serve; serve(int(sys.argv[1]))"
)


class _ServerClient:
    """Starts the server when it is needed, and again if it has died."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._libraries: set[str] | None = None
        """Those that this server has been asked to import."""

    def start(self) -> socket.socket:
        """Returns at once: the server imports in the background."""
        with self._lock:
            if self._process is None or self._control is None or self._process.poll() is not None:
                self.stop()
                self._control, theirs = socket.socketpair()
                flags = util._args_from_interpreter_flags()  # type: ignore[attr-defined]
                arguments = ["-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)]
                with theirs:
                    self._process = subprocess.Popen(
                        [spawn.get_executable(), *flags, *arguments],
                        stdin=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno()],
                        env=_environ(),
                    )
                # A negative priority: after multiprocessing has ended the workers.
                util.Finalize(None, self.stop, exitpriority=-1)
            return self._control

    def preload(self, libraries: Iterable[str]) -> None:
        """Have the server import libraries. This does not wait for it."""
        with self._lock:
            control = self.start()
            new = [name for name in libraries if name not in (self._libraries or ())]
            if new or self._libraries is None:
                with _request(control, fork_server.IMPORT) as request:
                    request.send((dict(os.environ), list(map(_absolute, sys.path)), new))
                self._libraries = {*new, *(self._libraries or ())}

    def fork(self, libraries: list[str], is_retry: bool) -> connection.Connection:
        """Ask for a child. Another thread's request must not come between these."""
        with self._lock:
            control = self.start()
            if is_retry:  # One of the libraries may be what ended the last server.
                self._libraries = {*libraries, *(self._libraries or ())}
            self.preload(libraries)
            return _request(control, fork_server.FORK)

    def stop(self, control: socket.socket | None = None) -> None:
        """Given a control socket, stops only the server that it leads to."""
        with self._lock:
            if control not in (None, self._control):
                return
            if self._process is not None:
                self._process.kill()
                self._process.wait()
            if self._control is not None:
                self._control.close()
            self._process = self._control = self._libraries = None

    def disown(self) -> None:
        """In a forked child, which must neither keep the server alive nor end it."""
        self._lock = threading.RLock()
        if self._process is not None:
            self._process.returncode = 0
        self.stop()


def _request(control: socket.socket, kind: bytes) -> connection.Connection:
    ours, theirs = connection.Pipe()
    with theirs:
        socket.send_fds(control, [kind], [theirs.fileno()])
    return ours


def _absolute(entry: Any) -> str:
    with suppress(FileNotFoundError):  # The working directory has been deleted.
        return os.path.abspath(entry)
    return str(entry)


def _environ() -> dict[str, str]:
    """Ours, with the hash seed that we started with. Scripts often set another, to no effect."""
    environ = dict(os.environ)
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        for entry in file.read().split(b"\0"):
            if entry.startswith(b"PYTHONHASHSEED="):
                environ["PYTHONHASHSEED"] = entry.partition(b"=")[2].decode()
    return environ


_server = _ServerClient()


def warm_up(libraries: Iterable[str]) -> None:
    with suppress(ConnectionError):  # A server that has died is replaced when a worker is needed.
        _server.preload(libraries)


at_fork(after_in_child=_server.disown)


class Popen(popen_fork.Popen):
    """A child of the fork server, as ``multiprocessing`` wants to see a process."""

    method = "forkserver"
    DupFd = fork_server.Inherited

    def __init__(self, process: BaseProcess, libraries: list[str]) -> None:
        self._libraries = libraries
        super().__init__(process)

    def duplicate_for_child(self, fd: int) -> int:
        self._descriptors.append(fd)
        return len(self._descriptors) - 1

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        with self._reading:  # Any thread that starts a process polls all the others.
            if self.returncode is None and connection.wait([self.sentinel], 0):
                try:
                    self.returncode = self._request.recv()
                except (OSError, EOFError):  # The server died before the worker did.
                    self.returncode = 255
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None:
            connection.wait([self.sentinel], timeout)
        return self.poll()

    def _launch(self, process_obj: BaseProcess) -> None:
        self._reading = threading.RLock()
        self._descriptors: list[int] = []
        data = self._pickle(process_obj)
        # A server that was killed a moment ago still looks alive.
        for is_retry in (False, False, True):
            control = _server.start()
            try:
                return self._send(_server.fork(self._libraries, is_retry), data)
            except (ConnectionError, EOFError):
                _server.stop(control)
        raise WorkerError(
            "The fork server exits as soon as it starts; its own error is above. "
            "Check TANGO_SAFELOADER_PRELOAD, or use start_method 'spawn'."
        )

    def _pickle(self, process: BaseProcess) -> bytes:
        streams = {}
        for number in (1, 2):  # The parent may have redirected them since the server started.
            with suppress(OSError):
                os.fstat(number)
                streams[number] = self.duplicate_for_child(number)
        tracker_fd = resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]
        tracker = None if tracker_fd is None else self.duplicate_for_child(tracker_fd)
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            return bytes(ForkingPickler.dumps((streams, tracker, process)))
        finally:
            context.set_spawning_popen(None)

    def _send(self, request: connection.Connection, data: bytes) -> None:
        try:
            self.pid = request.recv()
            request.send((len(self._descriptors), data))
            with socket.socket(fileno=os.dup(request.fileno())) as end:
                end.setblocking(True)  # Whatever socket.setdefaulttimeout() says.
                for first in range(0, len(self._descriptors), fork_server.DESCRIPTORS_AT_ONCE):
                    sendfds(end, self._descriptors[first:][: fork_server.DESCRIPTORS_AT_ONCE])
        except BaseException:
            request.close()
            raise
        self._request, self.sentinel = request, request.fileno()
        self.finalizer = util.Finalize(self, request.close)
