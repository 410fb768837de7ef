"""The identity of a file: enough to tell, later, whether it is still the same one."""

import os
import re
import shlex
import sys
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from tango_safeloader._hdf5.io.content_digest import content_digest, known_digest
from tango_safeloader._hdf5.io.remote import urls
from tango_safeloader._hdf5.io.remote.credentials import is_url
from tango_safeloader._util.file_errors import HandleError, Refusal
from tango_safeloader._util.machine import has_stable_inodes, is_local

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_STATUS_BYTES = 48  # The part of the superblock that closing a file rewrites.
_UNKNOWN = "?"
_HASHED_UNASKED = 2 << 30  # Bytes for one result.
_FS_IOC_GETVERSION = 0x80087601


@dataclass(frozen=True)
class Stamp:
    """A path, and what was known about the file there.

    A *live* stamp has an inode and is good on this machine, during this run. A *stored* stamp has
    none, so it outlasts copies and restores. One without a size has not seen its file yet.
    """

    path: str
    size: int | None = None
    mtime_ns: int | None = None
    inode: int | None = None
    generation: int | None = None
    digest: str | None = None
    """Of the content that it must have or, for a URL, the server's version tag.

    A live stamp with none follows its file, as h5py would. ``_UNKNOWN`` accepts no change at all.
    """
    changing: bool = False
    """The file has a writer, so its size and time may move while workers read it."""
    hdf5: bool = False

    @classmethod
    def of(cls, path: Any, *, changing: bool = False, hdf5: bool = False) -> "Stamp":
        """The live stamp of the file that is at ``path`` now."""
        if is_url(path):
            found = urls.describe(path)
            return cls(path, found.size, digest=found.tag, hdf5=hdf5)
        path = os.path.abspath(os.fsdecode(path))
        stat = _stat(path)
        # Not for other formats: a second open and close would drop this process's SQLite locks.
        generation = _generation(path) if hdf5 and is_local(path, stat.st_dev) else None
        return cls(
            path, stat.st_size, stat.st_mtime_ns, stat.st_ino, generation, None, changing, hdf5
        )

    def moved(self) -> bool:
        if is_url(self.path):
            return False
        stat = _stat(self.path)
        return (stat.st_size, stat.st_mtime_ns) != (self.size, self.mtime_ns)

    def pinned(self) -> "Stamp":
        """Check the file against this stamp, and return its live stamp."""
        now = Stamp.of(self.path, changing=self.changing, hdf5=self.hdf5)
        if is_url(self.path):
            if now != self:
                raise HandleError(f"{self.path} has changed since this dataset was made of it.")
            return now
        if self.size is None or now.size is None or os.path.isdir(self.path):
            return now
        if self.inode is None:
            if now.size != self.size:
                raise HandleError(
                    f"{self.path} has {now.size:,} bytes, but had {self.size:,} when this result "
                    "was stored. Restore the file, or run the step that stored it again."
                )
        elif not self._is_same_file(now):
            raise HandleError(
                f"{self.path} was replaced by another file after it was opened. "
                "Open it again, and keep it in place while it is in use."
            )
        elif self.changing:
            return now
        elif now.size < self.size:
            raise HandleError(
                f"{self.path} was truncated from {self.size:,} to {now.size:,} bytes "
                "after it was opened."
            )
        if self.inode is not None and not self.digest:
            return now
        if not self._has_same_content(now):
            raise HandleError(self._modified(now))
        return now.fixed(self.digest)

    def fixed(self, digest: str | None = None) -> "Stamp":
        """One that refuses other content. With no digest, a change of time counts as that."""
        if self.changing or is_url(self.path):
            return self
        return replace(self, digest=digest or self.digest or _UNKNOWN)

    def _has_same_content(self, now: "Stamp") -> bool:
        if self.mtime_ns is None:  # It was stored while it had a writer.
            return now.stored().digest == self.digest
        if now.size != self.size:
            return False
        is_known = self.digest not in (None, _UNKNOWN)
        # Some tools restore a file's time, so a stored digest is checked where that is quick.
        is_quick = self.inode is None and (self.size or 0) <= _HASHED_UNASKED
        if now.mtime_ns == self.mtime_ns and not (is_known and is_quick):
            return True
        if is_known and not _is_locked_here(self):
            return content_digest(self.path) == self.digest
        return now.mtime_ns == self.mtime_ns

    def _modified(self, now: "Stamp") -> str:
        cure = "Restore it, or make the dataset or run the step that opened it again."
        if self.mtime_ns and now.size == self.size and self.digest in (None, _UNKNOWN):
            time = "{}.{:09}".format(*divmod(self.mtime_ns, 10**9))
            cure += f" If it was only copied or touched: touch -d @{time} {shlex.quote(self.path)}"
        return f"{self.path} was modified after this dataset or result was made of it. {cure}"

    def _is_same_file(self, now: "Stamp") -> bool:
        if (now.inode, now.generation) == (self.inode, self.generation):
            return True
        alike = (now.size, now.mtime_ns) == (self.size, self.mtime_ns)
        return alike and not has_stable_inodes(self.path)

    def stored(self) -> "Stamp":
        """The form of a live stamp that goes into caches and step ids."""
        if is_url(self.path):
            return self
        stamp = replace(self, inode=None, generation=None, digest=None)
        if self.changing and self.hdf5:
            # Closing the file will move its time, so its content identifies it instead.
            digest = _hdf5_digest(self.path, self.size, self.mtime_ns, _stat(self.path).st_ctime_ns)
            return replace(stamp, mtime_ns=None, digest=digest)
        if not (budget := for_cache.get()):
            return stamp
        is_known = self.digest not in (None, _UNKNOWN)
        return replace(stamp, digest=self.digest) if is_known else budget.with_digest(stamp)

    def as_json(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if v is not None and v is not False}


class DigestBudget:
    """Gives the stamps of one result their digests, so that a copy of a file is known as that."""

    def __init__(self) -> None:
        self._bytes_left = _HASHED_UNASKED

    def with_digest(self, stamp: Stamp) -> Stamp:
        if stamp.size is None or not os.path.isfile(stamp.path) or _is_locked_here(stamp):
            return stamp
        if not (digest := known_digest(stamp.path)) and stamp.size <= self._bytes_left:
            self._bytes_left -= stamp.size
            digest = content_digest(stamp.path)
        return replace(stamp, digest=digest)


for_cache: ContextVar[DigestBudget | None] = ContextVar("for_cache", default=None)
"""Set while Tango's cache writes a result. A stamp in a step's id has no such digest."""


def path_of(name: Any, descriptor: int | None = None) -> str:
    """The absolute path of a file that was opened as ``name``, perhaps before a ``chdir``."""
    named = isinstance(name, (str, bytes, os.PathLike))
    candidates = [os.path.abspath(os.fsdecode(name))] if named else []
    if descriptor is not None:
        with suppress(OSError):
            candidates.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    for path in candidates:
        with suppress(OSError):
            stat = os.stat(path)
            if descriptor is None or _is_open_as(path, stat, os.fstat(descriptor)):
                return path
    shown = f"Its file, {os.fsdecode(name)}," if named else "Its file has no name: it"
    raise Refusal(
        f"{shown} was deleted or replaced while open.",
        "Keep the file at its path for as long as it is in use.",
    )


def _is_open_as(path: str, named: os.stat_result, held: os.stat_result) -> bool:
    alike = (named.st_size, named.st_mtime_ns) == (held.st_size, held.st_mtime_ns)
    return os.path.samestat(named, held) or (alike and not has_stable_inodes(path))


def _stat(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        raise HandleError(f"Cannot open {path}: {error.strerror}.") from None


def _is_locked_here(stamp: Stamp) -> bool:
    """Whether opening and closing the file might drop this process's locks on it, as SQLite's."""
    if stamp.hdf5:
        return False
    try:
        locks = Path("/proc/locks").read_text()
    except OSError:
        return True
    return bool(re.search(rf"POSIX .* {os.getpid()} \w+:\w+:{_stat(stamp.path).st_ino} ", locks))


def _generation(path: str) -> int | None:
    """Tells a new file from a deleted one whose inode number it took, as is usual on ext4."""
    if sys.platform != "linux":
        return None
    import fcntl

    try:
        with open(path, "rb", buffering=0) as file:
            return int.from_bytes(fcntl.ioctl(file, _FS_IOC_GETVERSION, bytes(8)), "little")
    except OSError:
        return None


@lru_cache(maxsize=256)
def _hdf5_digest(path: str, size: int, *times_ns: int) -> str:
    """The times are there only so that a changed file is not found in the cache."""
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        superblock = 0
        while superblock < size and file.read(8) != _HDF5_SIGNATURE:
            superblock = file.seek(max(512, 2 * superblock))
        file.seek(0)
        if superblock < size:
            digest.update(file.read(superblock))
            file.seek(_HDF5_STATUS_BYTES, os.SEEK_CUR)
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
