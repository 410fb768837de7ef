"""Zeroed memory for caches, which processes share where the system allows.

Readers take no lock. Writers lock a byte, and such a lock dies with its process. They never wait
long for one, since its holder may have been stopped, and a cache can always do without an entry.
"""

import errno
import mmap
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import cached_property
from typing import Any

from tango_safeloader._hdf5.chunks.threads import loader_workers
from tango_safeloader._util import machine, shared_memory
from tango_safeloader._util.patch import at_fork

if sys.platform != "win32":
    import fcntl
    import resource

_AUTO_SHARE = 0.25
_ADDRESS_SPACE_SHARE = 1 / 16
_SMALLEST_SHARED_ARENA = 64 << 20
_PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 2e-5


class Arena:
    """Memory of this process alone. It is taken from the system only where it is written to."""

    shared = False

    def __init__(self, size: int) -> None:
        self.size = size

    @cached_property
    def memory(self) -> Any:
        """The ``mmap``, made on first use. ``None`` if there is no room for it."""
        with suppress(OSError, MemoryError):
            return self._map()
        return None

    def _map(self) -> mmap.mmap:
        return mmap.mmap(-1, self.size, access=mmap.ACCESS_COPY)

    def write(self, offset: int, data: memoryview) -> None:
        self.memory[offset : offset + len(data)] = data

    def lock(self, offset: int, *, wait: bool = True) -> bool:
        """Try to lock one byte against other processes. It does not keep other threads out."""
        return True

    def unlock(self, offset: int) -> None:
        pass

    def discard(self, offset: int, size: int) -> None:
        """Give whole pages back to the system, or leave that to the garbage collector."""


class SharedArena(Arena):
    """Memory that processes share. It can be pickled only while one is being started."""

    shared = True

    def __init__(self, size: int, segment: shared_memory.Segment) -> None:
        super().__init__(size)
        self.segment = segment
        self.used = 0
        self._waited_in_vain: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedArena, (self.size, self.segment)

    def _map(self) -> mmap.mmap:
        return self.segment.map()

    def write(self, offset: int, data: memoryview) -> None:
        # Not through the map, where each new page would be faulted in and zeroed first.
        while data:
            written = os.pwrite(self.segment.fd, data, offset)
            data, offset = data[written:], offset + written

    def lock(self, offset: int, *, wait: bool = True) -> bool:
        waited = 0.0
        while True:
            try:
                fcntl.lockf(self.segment.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
            except OSError as error:
                busy = error.errno in (errno.EACCES, errno.EAGAIN)
                if not (busy and wait) or offset in self._waited_in_vain:
                    return False
            else:
                self._waited_in_vain.discard(offset)
                return True
            if waited > _PATIENCE_SECONDS:
                self._waited_in_vain.add(offset)
            time.sleep(pause := _POLL_SECONDS + waited / 4)
            waited += pause

    def unlock(self, offset: int) -> None:
        fcntl.lockf(self.segment.fd, fcntl.LOCK_UN, 1, offset)

    def discard(self, offset: int, size: int) -> None:
        with suppress(OSError, AttributeError, ValueError):
            self.memory.madvise(mmap.MADV_REMOVE, offset, size)


def create(size: int) -> Arena:
    if shared_memory.in_memory():
        with suppress(OSError):  # A limit on descriptors or on the size of files.
            return SharedArena(size, shared_memory.Segment(size))
    return Arena(size)


def allocate(size: int) -> tuple[Arena, int]:
    """An arena, and the offset in it of ``size`` bytes that were never used.

    Each arena costs descriptors, and a program may hold thousands of caches, so they share a few.
    """
    global _newest
    size += -size % mmap.PAGESIZE
    with writing:
        arena: Arena | None = _newest() if _newest else None
        if not shared_memory.in_memory():
            return Arena(size), 0
        if not isinstance(arena, SharedArena) or arena.used + size > arena.size:
            grown = min(2 * arena.size, 1024 * size) if arena else 0
            arena = create(max(size, mappable(max(grown, _SMALLEST_SHARED_ARENA))))
            if not isinstance(arena, SharedArena):
                return Arena(size), 0
            _newest = weakref.ref(arena)
        arena.used += size
        return arena, arena.used - size


def automatic_budget() -> int:
    """The bytes that this process may spend on caches, when the user gives no figure."""
    share = int(machine.memory_share() * _AUTO_SHARE)
    return mappable(share // max(1, loader_workers()))  # Each worker that asks makes its own.


def mappable(size: int) -> int:
    """As much of ``size`` as leaves the program its address space, under ``ulimit -v``."""
    limit = -1 if sys.platform == "win32" else resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(size, int(limit * _ADDRESS_SPACE_SHARE) if limit > 0 else 1 << 40)


def _after_fork() -> None:
    global _newest, writing
    _newest = None  # The parent goes on handing out the rest of it.
    writing = threading.RLock()


_newest: "weakref.ref[SharedArena] | None" = None
writing = threading.RLock()
"""Held by the thread that changes an arena, as the lock on a byte belongs to the whole process."""

at_fork(after_in_child=_after_fork)
