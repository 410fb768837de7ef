"""Memory that processes can share, with no name that others could open or that could be left."""

import ctypes
import errno
import mmap
import os
import sys
import tempfile
import weakref
from functools import cache
from multiprocessing import reduction
from multiprocessing.context import assert_spawning
from typing import Any

_ALIGNMENT = 64  # That of torch's own allocations.
_MFD_CLOEXEC = 1


class Segment:
    """An anonymous file. It can be pickled only while a process is being started.

    On Linux it is not in ``/dev/shm``, so the size of that does not matter. It takes memory only
    where it is written to.
    """

    def __init__(self, size: int = 0, *, descriptor: int | None = None) -> None:
        self.fd = _create() if descriptor is None else descriptor
        self.close = weakref.finalize(self, os.close, self.fd)
        if size:
            os.ftruncate(self.fd, size)

    def map(self, *, private: bool = False) -> mmap.mmap:
        """All of it. Writes to a private map stay in this process."""
        return mmap.mmap(self.fd, 0, access=mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE)

    def __reduce__(self) -> tuple[Any, ...]:
        assert_spawning(self)
        if sys.platform == "win32":
            import _winapi
            import msvcrt

            access = _winapi.FILE_GENERIC_READ | _winapi.FILE_GENERIC_WRITE
            return _attach, (reduction.DupHandle(msvcrt.get_osfhandle(self.fd), access),)
        return _attach, (reduction.DupFd(self.fd),)


def _attach(duplicate: Any) -> Segment:
    descriptor = duplicate.detach()
    if sys.platform == "win32":
        import msvcrt

        descriptor = msvcrt.open_osfhandle(descriptor, os.O_RDWR)
    return Segment(descriptor=descriptor)


def padded(size: int) -> int:
    return size + -size % _ALIGNMENT


@cache
def in_memory() -> bool:
    """Whether segments are plain memory. Where they are not, they are unlinked temporary files."""
    if sys.platform != "linux":
        return False
    try:
        os.close(_memory_file())
    except AttributeError:
        return False
    except OSError as error:  # Refused by a sandbox, as opposed to out of descriptors for now.
        return error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES)
    return True


def _create() -> int:
    if in_memory():
        descriptor = _memory_file()
        os.fchmod(descriptor, 0o600)
        return descriptor
    with tempfile.TemporaryFile(prefix="tango_safeloader-") as file:
        return os.dup(file.fileno())


def _memory_file() -> int:
    # Not os.memfd_create, which conda's builds of Python lack though the system has it.
    descriptor = _c_library().memfd_create(b"tango_safeloader", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
