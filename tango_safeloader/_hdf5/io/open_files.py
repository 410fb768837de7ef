"""The one table of open files, which bounds how many this process holds.

Whatever holds a file open enters the table, and is told to let go when it is the oldest of too
many. A file in constant use is thus reopened now and then, and reading pays for no bookkeeping.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from tango_safeloader._util.machine import descriptor_limit
from tango_safeloader._util.patch import at_fork

_MAX_FILES = 128
_MAX_CLOSED_FILES = 32  # HDF5 takes from 0.6 to 15 MB for each.
_MAX_MEMBERS = 256  # Each open HDF5 dataset holds a chunk cache.


class Holder(Protocol):
    """Anything that keeps a file open."""

    def release(self) -> None:
        """Let go of the file, which may be opened again later."""


Entry = weakref.WeakSet[Holder]
"""The holders of one file. Each keeps the entry, which leaves the table with the last of them."""


class BoundedHolders:
    """Keeps a bounded number of files open, by releasing the holders of the others."""

    def __init__(self, bound: Callable[[], int]) -> None:
        self._bound = bound
        self._entries: weakref.WeakValueDictionary[Hashable, Entry] = weakref.WeakValueDictionary()

    def enter(self, holder: Holder, path: str | None = None) -> Entry:
        """Holders that give the same ``path`` count as one, and are released together."""
        evicted: list[Holder] = []
        with _lock:
            entry = self._entries.setdefault(path or object(), Entry())
            entry.add(holder)
            for _ in range(len(self._entries) - self._bound()):
                evicted += self._entries.pop(next(iter(self._entries)), ())
        for oldest in evicted:
            oldest.release()
        return entry


def file_bound() -> int:
    # A file may take three descriptors (HDF5's, ours and the map's), and the program needs its own.
    return max(4, min(_MAX_FILES, (descriptor_limit() - inherited - len(descriptors)) // 8))


inherited = 0
"""How many files a forked worker's h5py had open from the start. They are never let go of."""
descriptors: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""Ours. A file that the user has open keeps its own, as in h5py, even once it is let go of."""
files = BoundedHolders(file_bound)
members = BoundedHolders(lambda: _MAX_MEMBERS)
"""What is open inside those files, such as the real objects of proxies for HDF5 datasets."""
closed_files = BoundedHolders(lambda: _MAX_CLOSED_FILES)
"""Those of the files that stay open in HDF5, for code that opens them again for each item."""

_lock = threading.RLock()

at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))
