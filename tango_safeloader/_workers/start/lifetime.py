"""When a child process ends: with its parent, and not at a signal that the parent handles."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.process import BaseProcess

if sys.platform == "linux":
    import fcntl

_SENT_TO_JOBS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


def exit_with_parent() -> None:
    """In a process that ``multiprocessing`` has started, once its target runs."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    with suppress(OSError):
        if sys.platform == "linux":
            # The kernel kills us once the sentinel is readable. Unlike a thread, this does not
            # slow every page fault, and it ends a worker that is stuck while holding the GIL.
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
            if parent.is_alive():
                return
    threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()


def _exit_after(parent: BaseProcess) -> None:
    parent.join()
    os._exit(1)


def handled_signals(is_forked: bool) -> list[int]:
    """In the parent: the signals that it survives, of those that a whole job is sent."""
    numbers = [getattr(signal, name) for name in _SENT_TO_JOBS if hasattr(signal, name)]
    # In a fork, numba raises SIGTERM, and gives garbage if the process survives that.
    if is_forked and "numba" in sys.modules:
        numbers.remove(signal.SIGTERM)
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_DFL]


def leave_to_parent(handled: list[int]) -> None:
    """In a worker: do nothing at those signals. A handler that it inherited must not run twice."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in handled:
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to programs that it runs.
