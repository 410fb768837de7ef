"""The memory that one worker shares with its parent.

It holds the flag that tells the worker to stop, the worker's traceback should it crash, and then
slots for batches. The worker fills a free slot. The parent copies the batch out and frees the slot,
or lends a large batch where it lies and frees the slot once the user has dropped it.
"""

import faulthandler
import os
import signal
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tango_safeloader.patches import at_fork
from tango_safeloader.storage.shared_memory import Segment, in_memory, padded

TRACE_SIGNAL = getattr(signal, "SIGURG", None)
"""Asks a worker for its traceback. One that is still starting ignores this signal."""

_TRACE_START, _SLOTS_START = 64, 1 << 16
_SLOT_HEADER = padded(1)
# A loan holds a descriptor and the whole buffer. Someone who keeps every batch soon gets copies.
_MAX_LOANS = 12

_loans: dict[int, bool] = {}
"""For each, whether its slot may be used again."""


class BatchBuffer:
    def __init__(self, segment: Segment | None = None) -> None:
        self._segment = segment or Segment(_SLOTS_START)
        self._view = memoryview(self._segment.map())
        self._slots: list[tuple[int, int]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchBuffer, (self._segment,)

    def stop(self) -> None:
        self._view[0] = 1

    def stopped(self) -> bool:
        return self._view[0] == 1

    def record_crashes(self) -> None:
        os.lseek(self._segment.fd, _TRACE_START, os.SEEK_SET)
        faulthandler.disable()  # So that enabling takes the signals back from torch.
        faulthandler.enable(self._segment.fd, all_threads=False)
        if TRACE_SIGNAL is not None:
            faulthandler.register(TRACE_SIGNAL, self._segment.fd, all_threads=False)

    def crash_trace(self) -> str:
        text = bytes(self._view[_TRACE_START:_SLOTS_START]).rstrip(b"\0").decode(errors="replace")
        return text.partition("Extension modules:")[0].strip()

    def put(self, parts: Sequence[Any], size: int) -> int:
        """Where the parts now lie, one after another; or 0 if there is no memory for them."""
        for start, capacity in self._slots:
            if capacity >= size and not self._view[start]:
                break
        else:
            if not (start := self._grow(size)):
                return 0
        view, position = self._view, start + _SLOT_HEADER
        view[start] = 1
        for part in parts:
            view[position : position + len(part)] = part
            position += padded(len(part))
        return start

    def look(self, start: int, size: int) -> memoryview:
        end = start + _SLOT_HEADER + size
        if end > len(self._view):
            self._view = memoryview(self._segment.map())
        return self._view[start + _SLOT_HEADER : end]

    def lend(self, start: int, size: int) -> np.ndarray | None:
        """The slot's bytes, until the last array over them is gone; or ``None`` if too many are."""
        if len(_loans) >= _MAX_LOANS:
            return None
        memory = np.frombuffer(self.look(start, size), np.uint8)
        _loans[id(memory)] = True
        weakref.finalize(memory, _repay, id(memory), self._view, start).atexit = False
        return memory

    def free(self, start: int) -> None:
        self._view[start] = 0

    def close(self) -> None:
        self._view = memoryview(bytearray(_SLOTS_START))
        self._segment.close()

    def _grow(self, size: int) -> int:
        if in_memory():
            # Sizes go up in steps, so that batches of varying size need few slots.
            step = 1 << max(12, size.bit_length() - 2)
            start, length = len(self._view), -(-(size + _SLOT_HEADER) // step) * step
            with suppress(OSError):
                os.posix_fallocate(self._segment.fd, start, length)  # An error now, not a SIGBUS.
                self._view = memoryview(self._segment.map())
                self._slots.append((start, length - _SLOT_HEADER))
                return start
        return 0


def _repay(loan: int, view: memoryview, start: int) -> None:
    if _loans.pop(loan):
        view[start] = 0


def _before_fork() -> None:
    """A forked child goes on seeing these batches after the parent has dropped them."""
    for loan in list(_loans):
        _loans[loan] = False


at_fork(before=_before_fork)
