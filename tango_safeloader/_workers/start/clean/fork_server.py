"""The fork server's own process: it imports libraries once, then forks a worker for each request.

The standard fork server is not used, because it listens on a named socket that outlives a SIGKILL,
passes at most 256 descriptors, and outlives the parent for as long as any worker does.

A request is a byte on the control socket, with one end of a new connection. The byte says what
follows on that connection:

- ``IMPORT``: the parent sends its environment, its ``sys.path`` and the names of libraries.
- ``FORK``: the server sends the child's pid and later its exit code. The child reads its process
  and its descriptors.
"""

import gc
import os
import pickle
import random
import selectors
import signal
import socket
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import reduction, resource_tracker, util
from multiprocessing.connection import Connection
from typing import NoReturn

import numpy as np
import torch

from tango_safeloader._util.shared_memory import Segment
from tango_safeloader._workers.message_socket import Selector
from tango_safeloader._workers.start.clean import preload

IMPORT, FORK = b"i", b"f"
DESCRIPTORS_AT_ONCE = 200

_HANDOVER = "TANGO_SAFELOADER_HANDOVER"

inherited: list[int] = []
"""In a child: the descriptors that came with its request."""


@dataclass
class Inherited:
    """Stands in a child's pickle for a descriptor, as ``multiprocessing.reduction.DupFd`` asks."""

    index: int

    def detach(self) -> int:
        return inherited[self.index]


def serve(control_fd: int) -> None:
    _Server(socket.socket(fileno=control_fd)).run()


class _Server:
    """Answers requests until its parent has gone, and then kills its children."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._wakeup, self._wakeup_writer = socket.socketpair()
        self._children: dict[int, Connection] = {}
        self._preloader = preload.Preloader()
        if handover := os.environ.pop(_HANDOVER, None):
            with open(int(handover), "rb") as file:
                self._preloader, children = pickle.load(file)
            self._children = {pid: Connection(fd) for pid, fd in children.items()}
        self._first_environ = dict(os.environ)

    def run(self) -> NoReturn:
        self._wakeup_writer.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        gc.collect()
        self._import()
        selector = Selector()
        for end in (self._control, self._wakeup):
            selector.register(end, selectors.EVENT_READ)
        while True:
            self._reap()
            if self._wakeup in [key.fileobj for key, _ in selector.select()]:
                self._wakeup.recv(4096)
                continue
            kind, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
            if not descriptors:  # The parent has gone.
                for pid in self._children:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
                os._exit(0)
            with suppress(EOFError, ConnectionError):  # The parent was interrupted.
                self._answer(kind, Connection(descriptors[0]))

    def _answer(self, kind: bytes, request: Connection) -> None:
        if kind == FORK:
            self._fork(request)
        else:
            with request:
                self._preloader.add(*request.recv())
            self._import()

    def _fork(self, request: Connection) -> None:
        if (pid := preload.fork()) == 0:
            signal.set_wakeup_fd(-1)
            for end in (self._control, self._wakeup, self._wakeup_writer):
                end.close()
            for other in self._children.values():
                other.close()
            _become_child(request)
        self._children[pid] = request
        request.send(pid)

    def _import(self) -> None:
        is_fit = self._preloader.run()
        util._flush_std_streams()  # type: ignore[attr-defined]
        if not is_fit:
            self._restart()
        gc.freeze()  # Collections in a worker then leave the shared pages alone.

    def _restart(self) -> NoReturn:
        """Start afresh in this very process, so that its children and its requests are kept."""
        children = {pid: request.fileno() for pid, request in self._children.items()}
        handover = Segment()
        with open(handover.fd, "r+b", closefd=False) as file:
            pickle.dump((self._preloader, children), file)
            file.seek(0)
        for descriptor in (handover.fd, self._control.fileno(), *children.values()):
            os.set_inheritable(descriptor, True)
        environ = {**self._first_environ, _HANDOVER: str(handover.fd)}
        os.execve(sys.executable, sys.orig_argv, environ)

    def _reap(self) -> None:
        for pid in list(self._children):
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                with self._children.pop(pid) as request, suppress(OSError):
                    request.send(os.waitstatus_to_exitcode(status))


def _become_child(request: Connection) -> NoReturn:
    code = 1
    try:
        os.set_inheritable(request.fileno(), False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gc.enable()
        np.random.seed(random.getrandbits(32))  # Python reseeds `random` itself after a fork.
        torch.default_generator.manual_seed(random.getrandbits(63))
        count, data = request.recv()
        with socket.socket(fileno=os.dup(request.fileno())) as end:
            end.setblocking(True)
            while len(inherited) < count:
                inherited.extend(reduction.recvfds(end, DESCRIPTORS_AT_ONCE))
        streams, tracker, process = pickle.loads(data)
        for number, index in streams.items():
            os.dup2(inherited[index], number)
            os.close(inherited[index])
        if tracker is not None:
            resource_tracker._resource_tracker._fd = inherited[tracker]  # type: ignore[attr-defined]
        code = process._bootstrap(parent_sentinel=request.fileno())
        util._exit_function()  # type: ignore[attr-defined]
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass  # The parent gave up.
    except BaseException:
        traceback.print_exc()
    finally:
        util._flush_std_streams()  # type: ignore[attr-defined]
        os._exit(code)
