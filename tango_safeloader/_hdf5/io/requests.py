"""Reads that are made ahead of their use, many at once, in bounded memory."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter

from tango_safeloader._util.patch import at_fork

_MAX_THREADS = 96
_MAX_BYTES = 64 << 20
_LEAST_BYTES = 8 << 10  # What a request counts for, so that their number is bounded too.
_STALE_SECONDS = 5  # A request that nobody has used by then may make room for another.


class Request:
    """Some bytes of a file, which a thread reads."""

    def __init__(self, start: int, size: int, wanted: int) -> None:
        self.start, self.end = start, start + size
        self.wanted = wanted
        """How many of its bytes are yet to be used. At 0 or less it is forgotten."""
        self.made_at = perf_counter()
        self._data: bytearray | Exception | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def run(self, fetch_into: Callable[[int, memoryview], None]) -> None:
        try:
            if self.wanted > 0:
                fetch_into(self.start, memoryview(data := bytearray(self.end - self.start)))
                self._data = data if self.wanted > 0 else None
        except Exception as error:
            self._data = error
        finally:
            self._running.release()

    def result(self) -> bytearray | Exception | None:
        with self._running:
            return self._data

    def forget(self) -> None:
        with _lock:
            if _live.pop(self, None) is not None:
                _held[0] -= max(self.end - self.start, _LEAST_BYTES)
        self.wanted, self._data = 0, None


def submit(request: Request, fetch_into: Callable[[int, memoryview], None]) -> bool:
    """False if there is no room for it now."""
    size = max(request.end - request.start, _LEAST_BYTES)
    while _held[0] + size > _MAX_BYTES:
        with _lock:
            oldest = next(iter(_live), None)
        if oldest is None or request.made_at - oldest.made_at < _STALE_SECONDS:
            return False
        oldest.forget()
    try:
        _idle.pop()
    except IndexError:
        if not _start_thread() and not _threads:
            return False
    with _lock:
        _live[request] = True
        _held[0] += size
    _queue.put((request, fetch_into))
    return True


def _start_thread() -> bool:
    if len(_threads) >= _MAX_THREADS:
        return False
    thread = threading.Thread(target=_serve, name="tango_safeloader-read", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # At exit, or at a limit on threads.
        return False
    _threads.append(thread)
    return True


def _serve() -> None:
    while True:
        request, fetch_into = _queue.get()
        request.run(fetch_into)
        del request, fetch_into  # Or an idle thread would keep the file open.
        _idle.append(None)


def _reset() -> None:
    global _queue, _lock
    _queue, _lock, _held[0] = queue.SimpleQueue(), threading.Lock(), 0
    for request in _live:  # In a fork, no thread will finish these.
        request.wanted = 0
    for each in (_threads, _idle, _live):
        each.clear()


_queue: "queue.SimpleQueue[tuple[Request, Callable[[int, memoryview], None]]]" = queue.SimpleQueue()
_lock = threading.Lock()
_threads: list[threading.Thread] = []
_idle: deque[None] = deque(maxlen=_MAX_THREADS)
_live: dict[Request, bool] = {}
_held = [0]

at_fork(after_in_child=_reset)
