"""A position of its own in each read-only file, for a worker that is forked from the parent.

A fork shares the position in every open file, so one process's ``seek`` moves another's ``read``.
"""

import os
import stat
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from tango_safeloader._util.errors import SafeLoaderWarning

_DESCRIPTORS = "/proc/self/fd"

AVAILABLE = sys.platform == "linux" and os.path.isdir(_DESCRIPTORS)
"""Whether this system can open a descriptor's file again, even if it was moved or deleted."""


class Position(NamedTuple):
    descriptor: int
    flags: int
    offset: int
    file: os.stat_result


def is_private(descriptor: int) -> bool:
    """Whether each forked worker will have its own position in this descriptor."""
    return AVAILABLE and _position(descriptor) is not None


def capture() -> list[Position]:
    """In the parent, just before the fork. Afterwards it may already have read on."""
    descriptors = map(int, os.listdir(_DESCRIPTORS)) if AVAILABLE else ()
    return list(filter(None, map(_position, descriptors)))


def separate(positions: Iterable[Position]) -> None:
    """In the child: open each file again, under its old number and at its old position."""
    for descriptor, flags, offset, file in positions:
        if (now := _position(descriptor)) is None or not os.path.samestat(now.file, file):
            continue  # A fork hook has closed it.
        link = f"{_DESCRIPTORS}/{descriptor}"
        try:
            own = os.open(link, flags & ~os.O_NOFOLLOW)
        except OSError as error:
            message = (
                f"Forked workers share their position in {os.readlink(link)}, which cannot be "
                f"opened again ({error.strerror}). Reading from it may give wrong data."
            )
            warnings.warn(message, SafeLoaderWarning, stacklevel=1)
            continue
        os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
        os.close(own)


def _position(descriptor: int) -> Position | None:
    import fcntl

    with suppress(OSError):
        file, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if stat.S_ISREG(file.st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
            return Position(descriptor, flags, os.lseek(descriptor, 0, os.SEEK_CUR), file)
    return None
