"""The stretch of a step's code during which its settings hold."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tango.step import Step

from tango_safeloader.inputs import located
from tango_safeloader.loading.defaults import StepDefaults, lend

_STOCK_RUN = Step._run_with_work_dir

_lock = threading.Lock()
_running = 0


@contextmanager
def running(defaults: StepDefaults) -> Iterator[None]:
    global _running
    with _lock:
        _running += 1
        Step._run_with_work_dir = _run_apart  # type: ignore[method-assign]
    try:
        with lend(defaults), located(f'step "{defaults.step}"'):
            yield
    finally:
        with _lock:
            _running -= 1
            if not _running:
                Step._run_with_work_dir = _STOCK_RUN  # type: ignore[method-assign]


def _run_apart(self: Step[Any], *args: Any, **kwargs: Any) -> Any:
    """A step that runs inside another must not take its seeds, which its id does not cover."""
    with lend(None):
        return _STOCK_RUN(self, *args, **kwargs)
