"""The memory that one worker shares with its parent.

It holds the flag that tells the worker to stop, the time that it has worked, its traceback should
it crash, and then slots for batches. The worker fills a free slot. The parent copies the batch out
and frees the slot, or uses a large batch in place and frees the slot once the user has dropped it.
"""

import faulthandler
import os
import signal
import struct
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tango_safeloader._util.patch import at_fork
from tango_safeloader._util.shared_memory import Segment, in_memory, padded

TRACE_SIGNAL = getattr(signal, "SIGURG", None)
"""Asks a worker for its traceback. One that is still starting ignores this signal."""

_WORK, _WORK_START = struct.Struct("dd"), 8
_TRACE_START, _SLOTS_START = 64, 1 << 16
_SLOT_HEADER = padded(1)  # Its first byte is 1 while the slot is in use.
_MAX_BORROWED = 12  # Each keeps a descriptor and a whole buffer, so further batches are copied.
_MAX_LOST = 2  # After forks have cost a buffer this many slots, its batches are copied.

_borrowed: dict[int, bool] = {}
"""Batches that still point into shared memory, by id. False if a forked child may also see one,
so that its slot must never be reused."""


class Work(NamedTuple):
    """The time that a worker has spent on tasks, and how much of it in waiting for storage."""

    seconds: float = 0
    on_storage: float = 0


class BatchBuffer:
    """Made by the parent. Both sides have it, and call the methods of their part."""

    def __init__(self, segment: Segment | None = None) -> None:
        self._segment = segment or Segment(_SLOTS_START)
        self._memory = memoryview(self._segment.map())
        self._lost_slots: list[int] = []  # Those that a forked child may see.
        self._slots: list[tuple[int, int]] = []  # Start and capacity. Only the worker knows them.
        self._work = Work()  # So far, as this side knows it.

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchBuffer, (self._segment,)

    def stop(self) -> None:
        self._memory[0] = 1

    def stopped(self) -> bool:
        return self._memory[0] == 1

    def add_work(self, seconds: float, on_storage: float) -> None:
        self._work = Work(self._work.seconds + seconds, self._work.on_storage + on_storage)
        _WORK.pack_into(self._memory, _WORK_START, *self._work)

    def new_work(self) -> Work:
        known, self._work = self._work, Work(*_WORK.unpack_from(self._memory, _WORK_START))
        return Work(self._work.seconds - known.seconds, self._work.on_storage - known.on_storage)

    def record_crashes(self) -> None:
        os.lseek(self._segment.fd, _TRACE_START, os.SEEK_SET)
        faulthandler.disable()  # The parent may have enabled it, for another file.
        faulthandler.enable(self._segment.fd, all_threads=False)
        if TRACE_SIGNAL is not None:
            faulthandler.register(TRACE_SIGNAL, self._segment.fd, all_threads=False)

    def crash_trace(self) -> str:
        text = bytes(self._memory[_TRACE_START:_SLOTS_START]).rstrip(b"\0").decode(errors="replace")
        return text.partition("Extension modules:")[0].strip()

    def put(self, parts: Sequence[Any], size: int) -> int:
        """Copy the parts into a slot. Returns its start, or 0 if there is no memory for one."""
        free = (at for at, capacity in self._slots if capacity >= size and not self._memory[at])
        if not (start := next(free, 0) or self._add_slot(size)):
            return 0
        view, position = self._memory, start + _SLOT_HEADER
        view[start] = 1
        for part in parts:
            view[position : position + len(part)] = part
            position += padded(len(part))
        return start

    def view(self, start: int, size: int) -> memoryview:
        end = start + _SLOT_HEADER + size
        if end > len(self._memory):
            self._memory = memoryview(self._segment.map())
        return self._memory[start + _SLOT_HEADER : end]

    def borrow_view(self, start: int, size: int) -> np.ndarray | None:
        """The slot's bytes, which release it when dropped. ``None`` if they must be copied."""
        if len(_borrowed) >= _MAX_BORROWED or len(self._lost_slots) >= _MAX_LOST:
            return None
        memory = np.frombuffer(self.view(start, size), np.uint8)
        _borrowed[id(memory)] = True
        release = partial(_release_borrowed, id(memory), self._memory, start, self._lost_slots)
        weakref.finalize(memory, release).atexit = False
        return memory

    def release_slot(self, start: int) -> None:
        self._memory[start] = 0

    def close(self) -> None:
        self._memory = memoryview(bytearray(_SLOTS_START))
        self._segment.close()

    def _add_slot(self, size: int) -> int:
        if in_memory():
            # Sizes go up in steps, so that batches of varying size need few slots.
            step = 1 << max(12, size.bit_length() - 2)
            start, length = len(self._memory), -(-(size + _SLOT_HEADER) // step) * step
            with suppress(OSError):
                os.posix_fallocate(self._segment.fd, start, length)  # An error now, not a SIGBUS.
                self._memory = memoryview(self._segment.map())
                self._slots.append((start, length - _SLOT_HEADER))
                return start
        return 0


def _release_borrowed(key: int, view: memoryview, start: int, lost: list[int]) -> None:
    if _borrowed.pop(key):
        view[start] = 0
    else:
        lost.append(start)


# A forked child goes on seeing the borrowed batches after the parent has dropped them.
at_fork(before=lambda: _borrowed.update(dict.fromkeys(_borrowed, False)))
