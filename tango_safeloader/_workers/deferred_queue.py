"""Queues and events whose kind is chosen when they are first used."""

import weakref
from collections.abc import Callable
from typing import Any


class DeferredQueue:
    """A queue or event whose use is not known yet.

    A loader makes its queues before its workers, as any program does. If one is handed to a loader
    worker, it becomes a channel. If it is used in any other way, it becomes the standard kind.
    """

    def __init__(self, standard: Callable[[], Any]) -> None:
        self._standard = standard
        self._join_cancelled = False
        self.actual: Any = None
        _deferred.add(self)

    @staticmethod
    def settle_all() -> None:
        """Call this before a fork, after which each process would make a queue of its own."""
        for deferred in list(_deferred):
            deferred._settled()

    def become(self, channel: Callable[[], Any]) -> Any:
        if self.actual is None:
            self.actual = channel()
        return self.actual

    def cancel_join_thread(self) -> None:
        self._join_cancelled = True
        if hasattr(self.actual, "cancel_join_thread"):  # A channel has no thread to join.
            self.actual.cancel_join_thread()

    def _settled(self) -> Any:
        if self.actual is None:
            self.actual = self._standard()
            if self._join_cancelled:
                self.actual.cancel_join_thread()
        return self.actual

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._settled(), name)
        if callable(value):
            vars(self)[name] = value
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return list.pop, ([self._settled()],)  # Unpickles as the standard queue itself.


_deferred: "weakref.WeakSet[DeferredQueue]" = weakref.WeakSet()
