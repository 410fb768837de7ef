"""Seeing, from outside, that a forked worker waits for a thread that it does not have.

A lock, a future or a thread pool waits on a *private futex*, which only another thread of the same
process can release. So a process whose threads all wait on one will never go on, except by a
timeout. Sleeping, reading and waiting for another process are other system calls.
"""

import os
import platform
import sys
import time
from pathlib import Path
from typing import NamedTuple

_FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}.get(
    platform.machine()
)
_PRIVATE, _COMMAND, _WAITS = 0x80, 0x7F, (0, 9)  # From linux/futex.h.

_PATIENCE = 1.0
_PATIENCE_WITH_TIMEOUT = 10.0  # Such a wait may be a way to sleep, or a loop that polls for ever.
_IDLE_SHARE = 0.02  # Of one CPU. A loop that only renews its timeout uses less.


class _Stall(NamedTuple):
    """When a process was first seen waiting, and how much CPU time it had used by then."""

    since: float
    cpu_seconds: float


def can_see(pid: int) -> bool:
    """Some sandboxes lack the file, and some clusters withhold the right to read it."""
    try:
        return sys.platform == "linux" and bool(_FUTEX and Path(f"/proc/{pid}/syscall").read_text())
    except OSError:
        return False


class HangWatch:
    """Looks at one process each time it is asked. ``timeouts`` makes waits with one count too."""

    def __init__(self, pid: int, timeouts: bool) -> None:
        self._folder, self._timeouts = Path(f"/proc/{pid}"), timeouts
        self._stall: _Stall | None = None

    def note_progress(self) -> None:
        self._stall = None

    def is_hung(self) -> bool:
        try:
            patience, now = self._patience(), _Stall(time.monotonic(), self._cpu_seconds())
        except OSError:  # It has ended, or one of its threads has.
            patience = None
        if patience is None:
            self._stall = None
            return False
        stall = self._stall = self._stall or now
        waited = now.since - stall.since
        if now.cpu_seconds - stall.cpu_seconds > _IDLE_SHARE * max(waited, 1):
            self._stall = now
            return False
        return waited >= patience

    def _patience(self) -> float | None:
        """How long the process must stay as it is to count as hung. ``None`` if it is at work."""
        has_timeout = False
        for thread in (self._folder / "task").iterdir():
            # The call's number, then its arguments: address, operation, value and timeout.
            call, *arguments = (thread / "syscall").read_text().split()
            if call != str(_FUTEX):
                return None
            operation, timeout = int(arguments[1], 16), int(arguments[3], 16)
            if not operation & _PRIVATE or operation & _COMMAND not in _WAITS:
                return None
            has_timeout |= bool(timeout)
        if has_timeout:
            return _PATIENCE_WITH_TIMEOUT if self._timeouts else None
        return _PATIENCE

    def _cpu_seconds(self) -> float:
        fields = (self._folder / "stat").read_bytes().rpartition(b")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
