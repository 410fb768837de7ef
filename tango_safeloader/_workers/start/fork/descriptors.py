"""The descriptors that a forked worker inherits, and what it gets in place of each.

A fork shares each descriptor with its parent. One process's ``seek`` moves another's ``read``, a
library's write reaches a file that the parent is writing too, and a reply on a connection goes to
whoever reads first. So a worker opens each file again, and gets a tripwire for each connection.
"""

import os
import select
import socket
import stat
import sys
from collections import Counter
from contextlib import suppress
from multiprocessing import resource_tracker
from typing import NamedTuple

_FOLDER = "/proc/self/fd"
_SHARED_MEMORY = ("/memfd:", "/dev/shm/")


class _Open(NamedTuple):
    """A descriptor, as it was in the parent."""

    number: int
    status: os.stat_result
    flags: int = 0
    position: int = 0

    @property
    def identity(self) -> tuple[int, int]:
        return self.status.st_dev, self.status.st_ino

    @property
    def link(self) -> str:
        return f"{_FOLDER}/{self.number}"


class Inheritance:
    """Made in the parent just before it forks workers. Each of them calls ``separate``.

    With ``strict``, files that are open for both reading and writing become read-only, and pipes
    and local sockets count as connections. Without it, only TCP does, as the user who asked for a
    fork may mean to share the others. Only Linux can do any of this.
    """

    def __init__(self, strict: bool) -> None:
        self._files: list[_Open] = []
        self._connections: list[_Open] = []
        self._tripwire: _Tripwire | None = None
        everything = _open_descriptors()
        standard = {each.identity for each in everything if each.number <= 2}
        ends = Counter(each.identity for each in everything)
        tracker = resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]
        for each in everything:
            if each.identity in standard or each.number == tracker:
                continue
            mode = each.status.st_mode
            with suppress(OSError):  # Another thread has closed it.
                if stat.S_ISREG(mode):
                    self._note_file(each, strict)
                elif stat.S_ISSOCK(mode):
                    protocol = os.getxattr(each.link, "system.sockprotoname")
                    if protocol.startswith((b"TCP", b"UNIX") if strict else b"TCP"):
                        self._connections.append(each)
                # A pipe whose two ends are both here is a queue, which is made to be shared.
                elif strict and stat.S_ISFIFO(mode) and ends[each.identity] == 1:
                    self._connections.append(each)
        if self._connections:
            self._tripwire = _Tripwire()

    def separate(self) -> None:
        """In a worker: replace each descriptor, under its old number."""
        for file in filter(_is_unchanged, self._files):
            own = os.open(file.link, file.flags & ~(os.O_NOFOLLOW | os.O_TMPFILE))
            os.lseek(own, file.position, os.SEEK_SET)
            _put(own, file.number)
            os.close(own)
        if self._tripwire:
            for connection in filter(_is_unchanged, self._connections):
                _put(self._tripwire.bait.fileno(), connection.number)
            self._tripwire.close()

    def connection_was_used(self) -> bool:
        """In the parent: whether a worker has read from, or written to, what was a connection."""
        return self._tripwire is not None and self._tripwire.is_tripped()

    def close(self) -> None:
        if self._tripwire:
            self._tripwire.close()

    def _note_file(self, file: _Open, strict: bool) -> None:
        import fcntl

        flags = fcntl.fcntl(file.number, fcntl.F_GETFL)
        access = flags & os.O_ACCMODE
        if access == os.O_RDONLY or (
            strict and access == os.O_RDWR and not os.readlink(file.link).startswith(_SHARED_MEMORY)
        ):
            position = os.lseek(file.number, 0, os.SEEK_CUR)
            if not flags & os.O_APPEND:  # Appending is safe: it ignores the position.
                flags &= ~os.O_ACCMODE
            self._files.append(file._replace(flags=flags, position=position))


class _Tripwire:
    """A socket that holds one byte and then ends, so that any use of it shows and none blocks.

    A client that looks at an idle connection before it uses it, as urllib3 does, takes it for
    closed and makes its own.
    """

    def __init__(self) -> None:
        self.bait, self._far_end = socket.socketpair()
        self.bait.setblocking(False)
        self._far_end.send(b"\0")
        self._far_end.shutdown(socket.SHUT_WR)
        self._written = select.poll()
        self._written.register(self._far_end, select.POLLIN)

    def is_tripped(self) -> bool:
        return bool(self._written.poll(0)) or not self.bait.recv(1, socket.MSG_PEEK)

    def close(self) -> None:
        self.bait.close()
        self._far_end.close()


def _open_descriptors() -> list[_Open]:
    found = []
    for number in map(int, os.listdir(_FOLDER) if _can_list() else ()):
        with suppress(OSError):  # That of the listing itself.
            found.append(_Open(number, os.fstat(number)))
    return found


def _can_list() -> bool:
    return sys.platform == "linux" and os.path.isdir(_FOLDER)


def _is_unchanged(before: _Open) -> bool:
    """False if a fork hook, or another thread of the parent, has closed it since."""
    try:
        return os.path.samestat(os.fstat(before.number), before.status)
    except OSError:
        return False


def _put(descriptor: int, number: int) -> None:
    os.dup2(descriptor, number, inheritable=os.get_inheritable(number))
