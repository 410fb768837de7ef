"""The bytes of a file on a disk or a mount: through a memory map, or by positioned reads.

A failed read through a map is a SIGBUS, and a page that is not cached is read with megabytes
around it. So only local files are mapped, and large ones only once they are in the page cache.
"""

import io
import os
import random
import sys
import threading
from contextlib import suppress
from time import perf_counter
from typing import Any

from tango_safeloader._hdf5.io import open_files
from tango_safeloader._hdf5.io.byte_source import ByteSource
from tango_safeloader._hdf5.io.pace import pace_of
from tango_safeloader._util.file_errors import HandleError
from tango_safeloader._util.machine import is_local

if sys.platform != "win32":
    import fcntl

_ALWAYS_MAPPED = 4 << 20
_PROBES = 12


class HeldFile:
    """An open file, which stays the same file whatever becomes of its name.

    It is closed with its last reference, so never under a thread that is reading.
    """

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self.process, self.is_locked = os.getpid(), False
        self.position_lock = threading.Lock()
        open_files.descriptors.add(self)

    def __del__(self, close: Any = os.close) -> None:
        if self.number >= 0:
            close(self.number)

    def lock(self) -> bool:
        """Take the lock of HDF5's readers. False if a writer has it."""
        if not self.is_locked and sys.platform != "win32":
            try:
                fcntl.flock(self.number, fcntl.LOCK_SH | fcntl.LOCK_NB)
                self.is_locked = True
            except BlockingIOError:
                return False
            except OSError:  # The file system has no locks.
                pass
        return True

    def unlock(self) -> None:
        if self.is_locked:
            self.is_locked = False
            if self.process == os.getpid():  # A fork would undo its parent's lock.
                fcntl.flock(self.number, fcntl.LOCK_UN)


class FileBytes(ByteSource):
    """One version of a file."""

    def __init__(self, path: str, descriptor: HeldFile, status: os.stat_result) -> None:
        super().__init__(path, status.st_size, pace_of(status.st_dev))
        self._descriptor, self._number = descriptor, descriptor.number
        self.is_local = is_local(path, status.st_dev)
        self.memory = self.map_for(0, self.size)

    def map_for(self, offset: int, size: int) -> Any:
        if self.memory is not None or not self.is_local:
            return self.memory
        is_quick = self.size <= _ALWAYS_MAPPED or self._is_cached(offset, size)
        return self._mapped(self._number) if is_quick else None

    def as_file(self) -> Any:
        # This is quicker, but it moves the descriptor's position, which a fork shares.
        if self.memory is None or self._descriptor.process != os.getpid() or not _CAN_PREAD:
            return super().as_file()
        file: Any = io.FileIO(self._number, closefd=False)
        file.descriptor = self._descriptor
        return file

    def read_into(self, offset: int, out: Any) -> None:
        if self._requests or not _CAN_PREAD:
            return super().read_into(offset, out)
        # The same in fewer calls, which is what a cached row's time goes on.
        started = perf_counter()
        try:
            done = os.preadv(self._number, (out,), offset)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None
        if done < len(out):
            self.fetch_into(offset + done, out[done:])
        self.pace.note(perf_counter() - started, len(out))

    def fetch_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            try:
                done = (
                    os.preadv(self._number, (out,), offset)
                    if _CAN_PREAD
                    else self._seek(offset, out)
                )
            except OSError as error:
                raise OSError(error.errno, error.strerror, self.path) from None
            if not done:
                raise HandleError(f"{self.path} was cut short while it was being read.")
            offset, out = offset + done, out[done:]

    def _seek(self, offset: int, out: memoryview) -> int:
        with self._descriptor.position_lock:
            os.lseek(self._number, offset, os.SEEK_SET)
            data = os.read(self._number, len(out))
        out[: len(data)] = data
        return len(data)

    def _is_cached(self, offset: int, size: int) -> bool:
        """By a few bytes at random places. Where the system cannot tell, it is taken to be."""
        with suppress(AttributeError, NotImplementedError):
            for _ in range(_PROBES):
                try:
                    place = offset + _places.randrange(size)
                    os.preadv(self._number, (bytearray(1),), place, os.RWF_NOWAIT)
                except OSError as error:
                    return not isinstance(error, BlockingIOError)
        return True


_CAN_PREAD = hasattr(os, "preadv")
_places = random.SystemRandom()  # Not the same places each time, as a probe brings its page in.
