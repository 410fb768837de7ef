"""The signals by which a scheduler says that a job is about to be ended."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


def unhandled_signals() -> tuple[int, ...]:
    """Those that the user has no handler for."""
    return tuple(number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL)


@contextmanager
def handling_stops(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle those that nothing else does. Python allows that only in the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    taken = unhandled_signals() if is_main else ()
    for number in taken:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number in taken:
            if signal.getsignal(number) == handler:  # A callback may have set its own since.
                signal.signal(number, signal.SIG_DFL)
