"""Reads that are made ahead of their use, many at once, in bounded memory."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

from tango_safeloader._util.patch import at_fork

Fetch = Callable[[int, memoryview], None]

URGENT_BYTES = 16 << 20
"""The part of the memory that is kept for what is being waited for."""
_MAX_THREADS = 96
_MAX_BYTES = 64 << 20
_LEAST_BYTES = 8 << 10  # What a request counts for, so that their number is bounded too.
_STALE_SECONDS = 5  # A request that nobody has used by then may make room for another.


class Request:
    """Some bytes of a file, which a thread reads."""

    def __init__(self, start: int, size: int) -> None:
        self.start, self.end, self.unused_bytes = start, start + size, size
        self.is_live, self.made_at = True, perf_counter()
        self._data: bytearray | None = None
        self._running = threading.Lock()
        self._running.acquire()

    @property
    def cost(self) -> int:
        return max(self.end - self.start, _LEAST_BYTES)

    def run(self, fetch_into: Fetch) -> None:
        try:
            with suppress(Exception):  # Whoever wants these bytes then reads them, and meets it.
                if self.is_live:
                    fetch_into(self.start, memoryview(data := bytearray(self.end - self.start)))
                    self._data = data if self.is_live else None
        finally:
            self._running.release()

    def result(self) -> bytearray | None:
        """``None`` if it has failed, or was forgotten."""
        with self._running:
            return self._data

    def drop(self) -> None:
        self.is_live, self._data = False, None


class ReadPool:
    """A process's reading threads, which are started as they are needed."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Request, Fetch]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._idle: deque[None] = deque(maxlen=_MAX_THREADS)
        self._live: dict[Request, int] = {}
        self._threads = self.held_bytes = 0

    def submit(self, request: Request, fetch_into: Fetch, is_urgent: bool) -> bool:
        """False if there is no room for it now."""
        with self._lock:
            while self.held_bytes + request.cost > _MAX_BYTES - (0 if is_urgent else URGENT_BYTES):
                oldest = next(iter(self._live), None)
                if oldest is None or request.made_at - oldest.made_at < _STALE_SECONDS:
                    return False
                self.forget(oldest)
            if self._idle:
                self._idle.pop()
            elif self._threads < _MAX_THREADS:
                with suppress(RuntimeError):  # At exit, or at a limit on threads.
                    threading.Thread(target=self._serve, name="read ahead", daemon=True).start()
                    self._threads += 1
            if not self._threads:
                return False
            self._live[request] = request.cost
            self.held_bytes += request.cost
        self._queue.put((request, fetch_into))
        return True

    def forget(self, request: Request) -> None:
        with self._lock:
            self.held_bytes -= self._live.pop(request, 0)
        request.drop()

    def _serve(self) -> None:
        while True:
            request, fetch_into = self._queue.get()
            request.run(fetch_into)
            del request, fetch_into  # An idle thread must not keep the file open.
            self._idle.append(None)


def _after_fork() -> None:
    global pool
    for request in pool._live:  # No thread will finish these here.
        request.drop()
    pool = ReadPool()


pool = ReadPool()

at_fork(after_in_child=_after_fork)
