"""The fork server's own process: it imports torch once, then forks a worker for each request.

The standard fork server is not used, because it listens on a named socket that outlives a SIGKILL,
passes at most 256 descriptors, and outlives the parent for as long as any worker does.

A request is one end of a new socket pair, sent over the control socket. On it the server writes
the child's pid and later its exit code, and the child reads its descriptors and its process.
"""

import gc
import importlib
import os
import pickle
import selectors
import signal
import socket
import sys
import traceback
import warnings
from contextlib import suppress
from multiprocessing import reduction, resource_tracker, util
from multiprocessing.connection import Connection
from typing import NoReturn

import numpy as np
import torch

from tango_safeloader.workers.wire import Selector

DESCRIPTORS_AT_ONCE = 200

inherited: list[int] = []
"""In a child: the descriptors that came with its request."""


def serve(control_fd: int) -> None:
    _preload()
    control = socket.socket(fileno=control_fd)
    wakeup, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
    selector = Selector()
    for end in (control, wakeup):
        selector.register(end, selectors.EVENT_READ)
    children: dict[int, Connection] = {}
    while True:
        if wakeup in [key.fileobj for key, _ in selector.select()]:
            wakeup.recv(4096)
            _reap(children)
            continue
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:  # The parent has gone.
            for pid in children:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            os._exit(0)
        request = Connection(descriptors[0])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # BLAS's idle threads are harmless.
            pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            for end in (control, wakeup, wakeup_writer, *children.values()):
                end.close()
            _become_child(request)
        children[pid] = request
        with suppress(OSError):
            request.send(pid)


def _preload() -> None:
    for name in os.environ.get("TANGO_SAFELOADER_PRELOAD", "").replace(",", " ").split():
        try:
            importlib.import_module(name)
        except Exception as error:
            print(f"TANGO_SAFELOADER_PRELOAD: cannot import {name}: {error!r}", file=sys.stderr)
    # Every worker seeds these first, which imports more modules. Import those once, here.
    np.random.seed()
    torch.manual_seed(0)
    gc.collect()
    gc.freeze()  # Collections in a worker then leave the shared pages alone.
    gc.enable()
    util._flush_std_streams()  # type: ignore[attr-defined]


def _reap(children: dict[int, Connection]) -> None:
    for pid in list(children):
        done, status = os.waitpid(pid, os.WNOHANG)
        if done:
            with children.pop(pid) as request, suppress(OSError):
                request.send(os.waitstatus_to_exitcode(status))


def _become_child(request: Connection) -> NoReturn:
    code = 1
    try:
        os.set_inheritable(request.fileno(), False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        np.random.seed()
        torch.default_generator.seed()
        count, data = request.recv()
        with socket.socket(fileno=os.dup(request.fileno())) as end:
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
