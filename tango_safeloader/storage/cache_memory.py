"""Zeroed memory for caches, with locks on its bytes that die with their process.

Many caches share a few segments, since each segment costs descriptors and a program may hold
thousands of datasets. A segment takes memory only where it is written to.
"""

import errno
import mmap
import os
import sys
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from tango_safeloader.patches import at_fork
from tango_safeloader.storage.shared_memory import Segment

if sys.platform != "win32":
    import fcntl

_FIRST_SIZE = 64 << 20


class PrivateArena:
    """Memory of this process alone, for systems without anonymous shared files."""

    shared = False

    def __init__(self, size: int) -> None:
        self.memory = np.zeros(size, np.uint8)

    def write(self, offset: int, data: np.ndarray) -> None:
        self.memory[offset : offset + data.size] = data.reshape(-1)

    def lock(self, offset: int, *, wait: bool = True, exclusive: bool = True) -> bool:
        return True

    def unlock(self, offset: int) -> None:
        pass

    def clear(self, offset: int, size: int) -> None:
        """Give the memory back, or leave that to the garbage collector."""


class SharedArena(PrivateArena):
    """It can be pickled only while a process is being started."""

    shared = True

    def __init__(self, source: Segment) -> None:
        self._segment = source
        self._map = source.map()
        self.memory = np.frombuffer(self._map, np.uint8)
        self.used = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedArena, (self._segment,)

    def write(self, offset: int, data: np.ndarray) -> None:
        # Not through the map, where each new page would be faulted in and zeroed first.
        rest = data.reshape(-1)
        while len(rest):
            written = os.pwrite(self._segment.fd, rest.data, offset)
            rest, offset = rest[written:], offset + written

    def lock(self, offset: int, *, wait: bool = True, exclusive: bool = True) -> bool:
        """Lock one byte against other processes, though not against other threads."""
        kind = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        try:
            fcntl.lockf(self._segment.fd, kind if wait else kind | fcntl.LOCK_NB, 1, offset)
        except OSError as error:
            if wait or error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    def unlock(self, offset: int) -> None:
        fcntl.lockf(self._segment.fd, fcntl.LOCK_UN, 1, offset)

    def clear(self, offset: int, size: int) -> None:
        with suppress(OSError, AttributeError):
            self._map.madvise(mmap.MADV_REMOVE, offset, size)


def allocate(size: int, shared: bool) -> tuple[PrivateArena, int]:
    """An arena, and the offset in it of ``size`` bytes that were never used. Not thread-safe."""
    global _newest
    if not shared:
        return PrivateArena(size), 0
    size += -size % mmap.PAGESIZE
    arena = _newest() if _newest else None
    if arena is None or arena.used + size > len(arena.memory):
        grown = min(2 * len(arena.memory), 1024 * size) if arena else 0
        arena = SharedArena(Segment(max(size, grown, _FIRST_SIZE)))
        _newest = weakref.ref(arena)
    arena.used += size
    return arena, arena.used - size


def _after_fork() -> None:
    global _newest
    _newest = None  # The parent goes on handing out the rest of it.


_newest: "weakref.ref[SharedArena] | None" = None

at_fork(after_in_child=_after_fork)
