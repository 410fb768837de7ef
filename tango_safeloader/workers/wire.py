"""Messages over a socket pair. Sending never blocks, so the two ends cannot deadlock."""

import collections
import enum
import selectors
import socket
import struct
import threading
import weakref
from contextlib import suppress

from tango_safeloader.patches import at_fork
from tango_safeloader.storage.shared_memory import in_memory

# Unlike epoll, these take no descriptor; and poll has no limit on descriptor numbers.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

_HEADER = struct.Struct("<BQ")
_READ_SIZE = 1 << 16


class Topic(enum.IntEnum):
    DATA = 0
    REPORT = 1
    """A log record or a warning."""
    FAILURE = 2


class MessageSocket:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        end.set_inheritable(False)
        if not in_memory():
            _widen(end)
        self.socket = end
        self.close = weakref.finalize(self, end.close)
        self._scratch = memoryview(bytearray(_READ_SIZE))
        self._received = bytearray()
        self._backlog: collections.deque[memoryview] = collections.deque()
        self._lock = threading.RLock()
        _wires.add(self)

    def send(self, topic: int, body: bytes) -> None:
        """A message to an end that has gone is dropped: ``receive`` is what reports that."""
        frame = _HEADER.pack(topic, len(body)) + body
        with self._lock:
            waiting = bool(self._backlog)
            sent = 0 if waiting else self._write(frame)
            if sent < len(frame):
                self._backlog.append(memoryview(frame)[sent:])
                if not waiting:
                    threading.Thread(target=self._send_backlog, daemon=True).start()

    def receive(self) -> list[tuple[int, bytes]] | None:
        """The messages that one read completes, or ``None`` once the other end has gone."""
        try:
            count = self.socket.recv_into(self._scratch)
        except BlockingIOError:
            return []
        except OSError:
            return None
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

    def _write(self, data: bytes | memoryview) -> int:
        try:
            return self.socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)

    def _send_backlog(self) -> None:
        with Selector() as selector:
            try:
                selector.register(self.socket, selectors.EVENT_WRITE)
            except ValueError:  # Closed meanwhile.
                return
            while True:
                selector.select(timeout=1)
                with self._lock:
                    rest = self._backlog[0][self._write(self._backlog[0]) :]
                    self._backlog.popleft()
                    if rest:
                        self._backlog.appendleft(rest)
                    if not self._backlog:
                        return


def _widen(end: socket.socket) -> None:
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
    for wire in list(_wires):
        wire.close()


_wires: "weakref.WeakSet[MessageSocket]" = weakref.WeakSet()

at_fork(after_in_child=_close_inherited)
