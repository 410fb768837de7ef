"""Noticing at once that a forked worker uses a thread pool whose threads stayed in the parent.

A hang would show it too, unless the dataset polls for the result or catches its timeout.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tango_safeloader._util.patch import Patch


class LostThreads(BaseException):
    """Not an ``Exception``, so that no handler of the dataset's hides it."""


def watch() -> None:
    """Make such a pool raise ``LostThreads`` from now on."""
    Patch(ThreadPoolExecutor, "submit", _checked).apply()


def _checked(stock: Callable[..., Any]) -> Callable[..., Any]:
    def submit(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        threads = () if pool._shutdown else tuple(pool._threads)
        if threads and not any(thread.is_alive() for thread in threads):
            raise LostThreads(
                "A forked DataLoader worker uses a ThreadPoolExecutor of the main process's, "
                "which hangs without its threads."
            )
        return stock(pool, *args, **kwargs)

    return submit
