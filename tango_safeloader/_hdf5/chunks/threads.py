"""Threads for work that releases the GIL, in a process that has its CPUs to itself."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TypeVar

from tango_safeloader._util.machine import usable_cpus
from tango_safeloader._util.patch import at_fork

T = TypeVar("T")

_MAX_THREADS = 8  # Beyond this they only queue for the GIL.
_MIN_TASK_BYTES = 4 << 10  # Passing the GIL around costs more than decoding less than this.
_MIN_THREAD_BYTES = 128 << 10


def for_each(work: Callable[[T], object], tasks: Sequence[T], task_bytes: int) -> None:
    """Call ``work`` on every task, on several threads if that pays. None is running on return."""
    count = min(len(tasks), len(tasks) * task_bytes // _MIN_THREAD_BYTES, _thread_count())
    serial = count < 2 or task_bytes < _MIN_TASK_BYTES or loader_workers()
    # Taken already by another reader, or by the call that this one is a task of.
    if serial or not _busy.acquire(blocking=False):
        for task in tasks:
            work(task)
        return
    # The pool may hold `drain` after we return, so that must not keep `work` and its cache alive.
    queue = deque((work, task) for task in tasks)

    def drain() -> None:
        while True:
            try:
                function, task = queue.popleft()
            except IndexError:
                return
            function(task)

    helpers = []
    try:
        with suppress(RuntimeError):  # At exit, or at a limit on threads, this one does it all.
            for _ in range(count - 1):
                helpers.append(_pool().submit(drain))
        drain()
    finally:
        queue.clear()
        _busy.release()
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    if error := next(filter(None, errors), None):
        raise error


def loader_workers() -> int:
    """In a DataLoader's worker, the number of its workers. Elsewhere 0."""
    data = sys.modules.get("torch.utils.data")  # Never imported here: _hdf5 needs no torch.
    worker = data.get_worker_info() if data else None
    return worker.num_workers if worker else 0


@cache
def _thread_count() -> int:
    return min(usable_cpus(), _MAX_THREADS)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS - 1, "tango_safeloader-decode")


def _after_fork() -> None:
    global _busy
    _busy = threading.Lock()
    _pool.cache_clear()  # Its threads stayed in the parent.


_busy = threading.Lock()

at_fork(after_in_child=_after_fork)
