"""One version of one HDF5 file: its bytes, and what this process knows of its contents.

Everything that reads the file shares this object, which holds no h5py object of theirs. It is let
go of when the file changes, or when the table of open files needs room.
"""

import math
import os
import stat
import sys
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from time import perf_counter
from typing import Any

import h5py
import xxhash

from tango_safeloader._hdf5.io import open_files
from tango_safeloader._hdf5.io.byte_source import ByteSource
from tango_safeloader._hdf5.io.file_bytes import FileBytes, HeldFile
from tango_safeloader._hdf5.io.own_opening import OwnOpening
from tango_safeloader._hdf5.io.remote import urls
from tango_safeloader._hdf5.io.remote.remote_bytes import RemoteBytes
from tango_safeloader._util.patch import at_fork

# A look at a file's status costs more than reading a row. So it vouches for the file for a few
# times as long as it took, which is less time than truncating or rewriting a file takes.
_TRUSTED_LOOKS = 10
_MAX_TRUSTED_SECONDS = 4e-5
_TRUSTED_ON_MOUNTS = 30  # Seconds. There a look may be a round trip, and nothing is mapped.
_WRITER_OPENS_SECONDS = 2e-4  # Less than it takes to open a file and to write to it.

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CLOCK_TICK_NS = 11_000_000 if sys.platform == "linux" else 20_000_000
_SECOND_NS = 10**9
_SWEEP_SECONDS = 0.5
_MAX_KNOWN = 1 << 16
"""The most entries and answers for all files together, at about 300 bytes each."""

Status = tuple[int, int, int]


class FileVersion:
    """A file as it is between two changes. ``find`` gives one that is open."""

    def __init__(self, trusted_until: float = 0.0) -> None:
        self.number = 0
        """Equal in all processes, and different after any change to the file. Never 0 if open."""
        self.trusted_until, self._trusted_for = trusted_until, 0.0
        self.entries: dict[str, Any] = {}
        """What is at each full name: see ``HDF5File.entry``."""
        self.answers: dict[Any, Any] = {}
        """Everything else that is known, such as lists of members and values of attributes."""
        self.source: ByteSource | None = None
        self.descriptor: HeldFile | None = None
        self.size = self.superblock = 0
        self.type_names: tuple[Any, ...] = ()
        """h5py's settings that decide which types are read as bool and as complex."""
        self._place: Hashable = None
        self._status = (0, 0, 0)
        self._opening: OwnOpening | None = None
        self._users: set[object] = set()
        self._no_writer_until = 0.0  # Compared with trusted_until, which spares reading the clock.
        self._table_entry: open_files.Entry | None = None
        self._kept_open: _KeptOpen | None = None

    def unchanged(self) -> bool:
        """Ask before each read: touching the map of a truncated file would kill the process."""
        now = perf_counter()
        if (descriptor := self.descriptor) is None:
            return now < self.trusted_until
        if self._trusted_for >= _TRUSTED_ON_MOUNTS and now < self.trusted_until:
            return True
        try:
            found = os.fstat(descriptor.number)
        except OSError:  # Deleted, on a network file system.
            return False
        if (found.st_size, found.st_mtime_ns, found.st_ctime_ns) != self._status:
            return False
        if self._trusted_for < _TRUSTED_ON_MOUNTS:
            self._trusted_for = min((perf_counter() - now) * _TRUSTED_LOOKS, _MAX_TRUSTED_SECONDS)
        self.trusted_until = now + self._trusted_for
        return True

    def is_at(self, path: str | int) -> bool:
        try:
            found = os.stat(path)
        except OSError:
            return False
        return (found.st_dev, found.st_ino) == self._place and _status(found) == self._status

    def opening(self) -> OwnOpening | None:
        """HDF5's opening of it. ``None`` once it has been let go of."""
        opening = self._opening
        # Some programs close every file that HDF5 has open.
        if not (opening and opening.identifier.valid) and (source := self.source):
            opening = self._opening = OwnOpening(source)
        return opening

    def enter(self, user: object, lock: bool) -> bool:
        """Count a user, after ``find``. False if it wants HDF5's lock, and a writer has that.

        A file that is opened for each item is locked only now and then. It was free of writers a
        moment ago, and one that stays open is locked at its next check.
        """
        self._users.add(user)
        return self.trusted_until < self._no_writer_until or not lock or self.lock()

    def lock(self) -> bool:
        if (descriptor := self.descriptor) is None or descriptor.is_locked:
            return True
        with _lock:
            if not descriptor.lock():
                return False
        if self._trusted_for < _TRUSTED_ON_MOUNTS:
            self._no_writer_until = perf_counter() + _WRITER_OPENS_SECONDS + self._trusted_for
        return True

    def leave(self, user: object) -> None:
        self._users.discard(user)
        if self._users:
            return
        if not keep_when_closed:
            return self.release()
        if (descriptor := self.descriptor) is not None and descriptor.is_locked:
            with _lock:
                descriptor.unlock()
        if self._opening is not None and self._kept_open is None:
            self._kept_open = _KeptOpen(self)

    def release(self) -> None:
        """Nothing is closed under a thread that is reading: the source goes with its last user."""
        with _lock:
            descriptor, self.descriptor, self.trusted_until = self.descriptor, None, 0.0
            if descriptor is not None:
                descriptor.unlock()
            if _by_place.get(self._place) is self:
                del _by_place[self._place]
        self.entries, self.answers = {}, {}
        self.source = self._opening = self._table_entry = self._kept_open = None

    def _open_file(self, path: str, status: os.stat_result, descriptor: HeldFile | None) -> bool:
        self._place, self._status = (status.st_dev, status.st_ino), _status(status)
        self.descriptor = descriptor = descriptor or HeldFile(path)
        if not self.is_at(descriptor.number):
            return False
        source = FileBytes(path, descriptor, status)
        self._trusted_for = 0 if source.is_local else _TRUSTED_ON_MOUNTS
        self.trusted_until = perf_counter() + self._trusted_for
        return self._open(source)

    def _open(self, source: ByteSource) -> bool:
        self.source, self.size = source, source.size
        while self.superblock + 12 <= self.size:
            source.read_metadata(self.superblock, memoryview(start := bytearray(12)))
            if start[:8] == _SIGNATURE:
                break
            self.superblock = max(512, 2 * self.superblock)
        else:
            return False
        # From its third version, the superblock tells of a writer. A SWMR writer holds no lock.
        if start[8] >= 3 and start[11]:
            return False
        config = h5py.get_config()
        self.type_names = config.bool_names, config.complex_names
        identity = self._place, self._status, self.type_names
        self.number = xxhash.xxh3_64_intdigest(repr(identity).encode()) | 1
        _by_place[self._place] = self
        self._table_entry = open_files.files.enter(self, source.path)
        return True


class _KeptOpen:
    """A closed file's place among the few that stay open in HDF5, for the next item."""

    def __init__(self, version: FileVersion) -> None:
        self._version = version
        self._table_entry = open_files.closed_files.enter(self)

    def release(self) -> None:
        version = self._version
        version._kept_open = None
        if not version._users:
            version._opening = None


NOT_OPEN = FileVersion()
LEFT_TO_H5PY = FileVersion(math.inf)
"""Stands for a file that only h5py reads, such as one in memory or one that has a writer."""


def find(path: str, wait: bool, held: HeldFile | None = None) -> FileVersion:
    """The file as it is now, or ``LEFT_TO_H5PY``. For a file that was seen before, it costs a stat.

    With ``held``, it is that open file, wherever ``path`` leads by now.

    File times advance in ticks, so a second change within one tick would go unseen. A file that
    has just changed is therefore waited for or, without ``wait``, left to h5py.
    """
    now = perf_counter()
    try:
        status = os.stat(path if held is None else held.number)
    except (OSError, ValueError):
        return LEFT_TO_H5PY
    if (known := _by_place.get((status.st_dev, status.st_ino))) is not None:
        if known._status == (status.st_size, status.st_mtime_ns, status.st_ctime_ns):
            known.trusted_until = now + known._trusted_for
            return known
        known.release()
    if not stat.S_ISREG(status.st_mode):
        return LEFT_TO_H5PY
    if seconds := _left_of_tick(status):
        if not wait:
            return LEFT_TO_H5PY
        time.sleep(seconds)
    _release_changed(now)
    version = FileVersion()
    with suppress(OSError):
        if version._open_file(path, status, held):
            return version
    version.release()
    return LEFT_TO_H5PY


def find_remote(url: str) -> FileVersion:
    """The version of an object that this process has been told of. It never changes."""
    found = urls.describe(url)
    if (version := _by_place.get(found)) is None:
        version = FileVersion(math.inf)
        version._place = found
        if not version._open(RemoteBytes(found)):
            return LEFT_TO_H5PY
    return version


def open_sources() -> dict[int, ByteSource]:
    """By the number of their version."""
    return {each.number: each.source for each in list(_by_place.values()) if each.source}


def locks_files(option: Any) -> bool:
    """Whether HDF5 locks a file that is opened with ``locking=option``."""
    setting = os.environ.get("HDF5_USE_FILE_LOCKING")
    if setting in ("FALSE", "0", "TRUE", "1", "BEST_EFFORT"):
        return setting not in ("FALSE", "0")
    return option not in (False, "false")


def in_use(path: Any) -> bool:
    """Whether something in this process is reading the file, perhaps unknown to HDF5."""
    try:
        status = os.stat(path)
    except (OSError, TypeError, ValueError):
        return False
    return bool(_by_place.get((status.st_dev, status.st_ino), NOT_OPEN)._users)


def make_room(count: int = 1) -> None:
    """Call when adding to a file's ``entries`` or ``answers``. The catalog still has the rest."""
    global _known
    _known += min(count, _MAX_KNOWN // 8)
    if _known > _MAX_KNOWN:
        forget_all()


def forget_all() -> None:
    global _known
    _known = 0
    for version in list(_by_place.values()):
        version.entries, version.answers = {}, {}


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
        for version in list(_by_place.values()):
            if not (version._users or version.unchanged()):
                version.release()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for version in list(_by_place.values()):
        version.release()


keep_when_closed = False
"""Whether a version stays open, though unlocked, when its last user has gone. True in workers."""

_by_place: dict[Hashable, FileVersion] = {}
_known = 0
_next_sweep = 0.0
_lock = threading.RLock()

at_fork(after_in_child=_after_fork)
