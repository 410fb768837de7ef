"""One version of one HDF5 file: its memory map, and what this process knows of its contents.

Everything that reads the file shares this object, which holds no h5py object of theirs. It is let
go of when the file changes, or when the table of open files needs room.
"""

import mmap
import os
import stat
import sys
import threading
import time
from contextlib import suppress
from time import perf_counter
from typing import Any

import h5py
import xxhash

from tango_safeloader._hdf5.io import open_files
from tango_safeloader._util.file_errors import HandleError
from tango_safeloader._util.machine import has_stable_inodes
from tango_safeloader._util.patch import at_fork

if sys.platform != "win32":
    import fcntl

# A look at a file's status costs more than reading a row. So it vouches for the file for a few
# times as long as it took, which is less time than truncating or rewriting a file takes.
_TRUSTED_LOOKS = 10
_MAX_TRUSTED_SECONDS = 4e-5
_WRITER_OPENS_SECONDS = 2e-4  # Less than it takes to open a file and to write to it.

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CLOCK_TICK_NS = 11_000_000 if sys.platform == "linux" else 20_000_000
_SECOND_NS = 10**9
_SWEEP_SECONDS = 0.5
_MAX_KNOWN = 1 << 16
"""The most entries and answers for all files together, at about 300 bytes each."""

Status = tuple[int, int, int]


class MappedFile:
    """As made here, it stands for a file that is not open. ``find`` gives one that is."""

    def __init__(self) -> None:
        self.version = 0
        """Equal in all processes, and different after any change to the file. Never 0 if mapped."""
        self.trusted_until = self._trusted_for = 0.0
        self.entries: dict[str, Any] = {}
        """What is at each full name: see ``HDF5File.entry``."""
        self.answers: dict[Any, Any] = {}
        """Everything else that is known, such as lists of members and values of attributes."""
        self.memory: Any = None
        self.size = self.superblock = self.names_learnt = 0
        self.type_names: tuple[Any, ...] = ()
        """h5py's settings that decide which types are read as bool and as complex."""
        self.unshared: Any = None
        """Its ``UnsharedOpening``, if it has one."""
        self.was_closed_in_hdf5 = False
        self._descriptor = -1
        self._inode, self._status = (0, 0), (0, 0, 0)
        self._users: set[object] = set()
        self._locked = False
        self._no_writer_until = 0.0  # Compared with trusted_until, which spares reading the clock.
        self._table_entry: open_files.Entry | None = None

    def unchanged(self) -> bool:
        """Ask before each read: touching the map of a truncated file would kill the process."""
        now = perf_counter()
        try:
            found = os.fstat(self._descriptor)
        except OSError:  # Released; or deleted, on a network file system.
            return False
        if (found.st_size, found.st_mtime_ns, found.st_ctime_ns) != self._status:
            return False
        self._trusted_for = min((perf_counter() - now) * _TRUSTED_LOOKS, _MAX_TRUSTED_SECONDS)
        self.trusted_until = now + self._trusted_for
        return True

    def is_at(self, path: str | int) -> bool:
        try:
            found = os.stat(path)
        except OSError:
            return False
        return (found.st_dev, found.st_ino) == self._inode and _status(found) == self._status

    def path_now(self, path: str) -> str:
        """Where the file is, though a link or a folder on its path may lead elsewhere by now."""
        if not self.is_at(path):
            with suppress(OSError):
                return os.readlink(f"/proc/self/fd/{self._descriptor}")
        return path

    def require_at(self, path: str) -> None:
        """Call after opening the file once more, as it may have changed just before."""
        if self.is_at(path):
            return
        with suppress(OSError):
            if _status(os.stat(path)) == self._status and not has_stable_inodes(path):
                return
        self.release()
        raise HandleError(f"{path} was changed or replaced while it was being read.")

    def enter(self, user: object, lock: bool) -> bool:
        """Count a user, after ``find``. False if it wants HDF5's lock, and a writer has that.

        A file that is opened for each item is locked only now and then. It was free of writers a
        moment ago, and one that stays open is locked at its next check.
        """
        self._users.add(user)
        return self.trusted_until < self._no_writer_until or not lock or self.lock()

    def lock(self) -> bool:
        if self._locked or sys.platform == "win32":
            return True
        with _lock:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                self._locked = True
            except (BlockingIOError, ValueError):
                return False
            except OSError:  # The file system has no locks.
                pass
        self._no_writer_until = perf_counter() + _WRITER_OPENS_SECONDS + self._trusted_for
        return True

    def leave(self, user: object) -> None:
        self._users.discard(user)
        if self._users:
            return
        if self._locked:
            with _lock:
                self._unlock()
        if self.unshared is not None and not self.unshared.outlasts_users:
            self.unshared, self.was_closed_in_hdf5 = None, True
        if not keep_when_closed:
            self.release()

    def release(self) -> None:
        """Nothing is closed under a thread that is reading: the map goes with its last view."""
        with _lock:
            if self._descriptor < 0:
                return
            self._unlock()
            descriptor, self._descriptor, self.trusted_until = self._descriptor, -1, 0.0
            os.close(descriptor)
            if _by_inode.get(self._inode) is self:
                del _by_inode[self._inode]
        self.entries, self.answers = {}, {}
        self.unshared = self._table_entry = None
        self.memory = None

    def _unlock(self) -> None:
        if self._locked:  # Closing would not do it, as the map has a copy of the descriptor.
            self._locked = False
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _open(self, path: str, status: os.stat_result) -> bool:
        self._inode, self._status = (status.st_dev, status.st_ino), _status(status)
        self.size = status.st_size
        self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        if not (os.path.samestat(os.fstat(self._descriptor), status) and self.unchanged()):
            return False
        memory = self.memory = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        while (start := memory[self.superblock : self.superblock + 12])[:8] != _SIGNATURE:
            if not start:
                return False
            self.superblock = max(512, 2 * self.superblock)
        # From its third version, the superblock tells of a writer. A SWMR writer holds no lock.
        if len(start) < 12 or (start[8] >= 3 and start[11]):
            return False
        config = h5py.get_config()
        self.type_names = config.bool_names, config.complex_names
        identity = self._inode, self._status, self.type_names
        self.version = xxhash.xxh3_64_intdigest(repr(identity).encode()) | 1
        _by_inode[self._inode] = self
        self._table_entry = open_files.files.enter(self, path)
        return True


class _Unmapped(MappedFile):
    """Stands for a file that only h5py reads, such as one in memory or one that has a writer."""

    def __init__(self) -> None:
        super().__init__()
        self.trusted_until = float("inf")

    def unchanged(self) -> bool:
        return True


NOT_OPEN, UNMAPPED = MappedFile(), _Unmapped()


def find(path: str, wait: bool) -> MappedFile:
    """The file as it is now, or ``UNMAPPED``. For a file that was seen before, it costs a stat.

    File times advance in ticks, so a second change within one tick would go unseen. A file that
    has just changed is therefore waited for or, without ``wait``, left unmapped.
    """
    now = perf_counter()
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return UNMAPPED
    if (known := _by_inode.get((status.st_dev, status.st_ino))) is not None:
        if known._status == (status.st_size, status.st_mtime_ns, status.st_ctime_ns):
            known.trusted_until = now + known._trusted_for
            return known
        known.release()
    if not stat.S_ISREG(status.st_mode):
        return UNMAPPED
    if seconds := _left_of_tick(status):
        if not wait:
            return UNMAPPED
        time.sleep(seconds)
    _release_changed(now)
    file = MappedFile()
    with suppress(OSError, ValueError):  # Some file systems cannot map.
        if file._open(path, status):
            return file
    file.release()
    return UNMAPPED


def locks_files(option: Any) -> bool:
    """Whether HDF5 locks a file that is opened with ``locking=option``."""
    setting = os.environ.get("HDF5_USE_FILE_LOCKING")
    if setting in ("FALSE", "0", "TRUE", "1", "BEST_EFFORT"):
        return setting not in ("FALSE", "0")
    return option not in (False, "false")


def in_use(path: Any) -> bool:
    """Whether something in this process is reading the file, perhaps unknown to HDF5."""
    return bool(known_as(path)._users)


def known_as(path: Any) -> MappedFile:
    """The file as it was last seen, or ``NOT_OPEN``."""
    try:
        status = os.stat(path)
    except (OSError, TypeError, ValueError):
        return NOT_OPEN
    return _by_inode.get((status.st_dev, status.st_ino), NOT_OPEN)


def make_room(count: int = 1) -> None:
    """Call when adding to a file's ``entries`` or ``answers``. The catalog still has the rest."""
    global _known
    _known += min(count, _MAX_KNOWN // 8)
    if _known > _MAX_KNOWN:
        forget_all()


def forget_all() -> None:
    global _known
    _known = 0
    for file in list(_by_inode.values()):
        file.entries, file.answers = {}, {}


def _status(status: os.stat_result) -> Status:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _left_of_tick(status: os.stat_result) -> float:
    changed = status.st_mtime_ns if sys.platform == "win32" else status.st_ctime_ns
    # Some file systems, such as Lustre and FAT, count whole seconds.
    tick = _CLOCK_TICK_NS if changed % _SECOND_NS else 2 * _SECOND_NS
    age = time.time_ns() - changed
    return (tick - age) / _SECOND_NS if 0 <= age < tick else 0


def _release_changed(now: float) -> None:
    """A deleted file would keep its space on the disk for as long as it stayed in the table."""
    global _next_sweep
    if now > _next_sweep:
        _next_sweep = now + _SWEEP_SECONDS
        for file in list(_by_inode.values()):
            if not (file._users or file.unchanged()):
                file.release()


def _before_fork() -> None:
    """Parent and child would share the position in such a file, which a C library may move."""
    for file in list(_by_inode.values()):
        file.unshared = None


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for file in list(_by_inode.values()):
        file._locked = False  # The lock is the parent's too, so this process must not undo it.
        file.release()


keep_when_closed = False
"""Whether a file stays mapped, though unlocked, when its last user has gone. True in workers."""

_by_inode: dict[tuple[int, int], MappedFile] = {}
_known = 0
_next_sweep = 0.0
_lock = threading.RLock()

at_fork(before=_before_fork, after_in_child=_after_fork)
