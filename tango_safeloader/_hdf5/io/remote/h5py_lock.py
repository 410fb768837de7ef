"""Waiting for a server from within HDF5, while h5py's lock is held.

The answer comes through fsspec's thread. If Python collects garbage on that thread, and frees an
h5py object, it waits for the lock, and neither thread would ever go on.
"""

import _thread
import gc
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from h5py._objects import phil

T = TypeVar("T")

_LOOK_EVERY = 0.2  # Seconds.


class _Collector:
    """A callback of ``gc``, which notes whether a collection is under way."""

    is_running = False

    def __call__(self, phase: str, _: Any) -> None:
        self.is_running = phase == "start"


def without_deadlock(function: Callable[..., T], *arguments: Any) -> T:
    """Call it, and lend the lock to a collection that is stuck meanwhile.

    HDF5 then sees what it would if the collection had come on this thread.
    """
    if not phil._is_owned():
        return function(*arguments)
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    try:
        _thread.start_new_thread(call, ())  # ``Thread.start`` would wait for it, lock in hand.
    except RuntimeError:  # Python is exiting.
        call()
    while not wait([future], _LOOK_EVERY).done:
        depth = 0
        try:
            while _collector.is_running and phil._is_owned():
                phil.release()
                depth += 1
            while depth and _collector.is_running and not future.done():
                time.sleep(_LOOK_EVERY / 20)
        finally:
            for _ in range(depth):
                phil.acquire()
    return future.result()


def watch_collections() -> None:
    """Call before any request, so that a collection is known of from its start."""
    if _collector not in gc.callbacks:
        gc.callbacks.append(_collector)


_collector = _Collector()
