"""Messages over a socket pair. Sending never blocks, so the two ends cannot deadlock."""

import enum
import errno
import selectors
import socket
import struct
import threading
import time
import weakref
from contextlib import suppress

from tango_safeloader._util.patch import at_fork
from tango_safeloader._util.shared_memory import in_memory

# Unlike epoll, poll takes no descriptor of its own. Unlike select, it accepts any descriptor.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

_HEADER = struct.Struct("<BQ")  # A message's topic and length.
_READ_SIZE = 1 << 16
_WRITE_SIZE = 1 << 18  # macOS answers ENOBUFS, and sends nothing, if it cannot buffer a write.
_TRY_AGAIN = {errno.EAGAIN, errno.EWOULDBLOCK, errno.ENOBUFS, errno.ENOMEM}


class Topic(enum.IntEnum):
    """What a message is."""

    DATA = 0  # A task or a batch.
    REPORT = 1  # A log record or a warning.
    FAILURE = 2  # An error that ends the epoch.
    OPENING = 3  # What a worker needs for a new run of tasks.


class MessageSocket:
    """One end of the pair. Any thread may send, and one receives."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        end.set_inheritable(False)
        if not in_memory():
            _enlarge_buffers(end)
        self.socket = end
        self.close = weakref.finalize(self, end.close)
        self.close.atexit = False  # Workers are dismissed through it then.
        self._scratch = memoryview(bytearray(_READ_SIZE))
        self._received, self._unsent = bytearray(), bytearray()
        self._lock = threading.RLock()
        _open_ends.add(self)

    def send(self, topic: int, body: bytes) -> None:
        """A message to an end that has gone is dropped: ``receive`` is what reports that."""
        frame = _HEADER.pack(topic, len(body)) + body
        with self._lock:
            if self._unsent:  # A thread is sending earlier messages, and will send this one too.
                self._unsent += frame
            elif (sent := self._write(frame)) < len(frame):
                self._unsent += memoryview(frame)[sent:]
                threading.Thread(target=self._send_rest, daemon=True).start()

    def receive(self) -> list[tuple[int, bytes]] | None:
        """The messages that one read completes, or ``None`` once the other end has gone."""
        try:
            count = self.socket.recv_into(self._scratch)
        except OSError as error:
            return [] if error.errno in _TRY_AGAIN else None
        if not count:
            return None
        received = self._received
        received += self._scratch[:count]
        messages, start = [], 0
        while len(received) - start >= _HEADER.size:
            topic, size = _HEADER.unpack_from(received, start)
            end = start + _HEADER.size + size
            if end > len(received):
                break
            messages.append((topic, bytes(received[start + _HEADER.size : end])))
            start = end
        del received[:start]
        return messages

    def _write(self, data: bytes | bytearray) -> int:
        """How many of the bytes are done with."""
        try:
            return self.socket.send(data[:_WRITE_SIZE])
        except OSError as error:
            if error.errno in _TRY_AGAIN:
                return 0
            with suppress(OSError):  # So that an end which is still there waits no longer.
                self.socket.shutdown(socket.SHUT_RDWR)
            return len(data)

    def _send_rest(self) -> None:
        with Selector() as selector, suppress(ValueError):  # The socket was closed meanwhile.
            selector.register(self.socket, selectors.EVENT_WRITE)
            while True:
                selector.select(timeout=1)
                with self._lock:
                    del self._unsent[: (sent := self._write(self._unsent))]
                    if not self._unsent:
                        return
                if not sent:  # A socket counts as writable while the system is short of buffers.
                    time.sleep(0.01)


def _enlarge_buffers(end: socket.socket) -> None:
    """For batches on macOS, whose buffers are 8 KB, and Windows, where the pair is loopback TCP."""
    for setting in (
        (socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20),
        (socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20),
        (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    ):
        with suppress(OSError):
            end.setsockopt(*setting)


def _close_inherited() -> None:
    """A copy of one end in a forked child would hide from the other end that its peer died."""
    for end in list(_open_ends):
        end.close()


_open_ends: "weakref.WeakSet[MessageSocket]" = weakref.WeakSet()

at_fork(after_in_child=_close_inherited)
