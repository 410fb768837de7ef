"""Changing another library for a while, and running code at a fork."""

import os
import threading
from collections.abc import Callable
from operator import delitem, setitem
from typing import Any

at_fork = getattr(os, "register_at_fork", lambda **hooks: None)  # Windows never forks.


class Patch:
    """Replaces an attribute, or a dict's entry, with ``replace(the present value)``.

    Where the owner does not define it, the present value is the inherited one, or ``None``.

    It holds from the first ``apply()`` to the matching ``undo()``, or for a ``with`` block. If
    someone has put their own value there meanwhile, that stays. Theirs may go on calling ours, so a
    replacement must be harmless when it is not ``active``.
    """

    def __init__(self, owner: Any, name: Any, replace: Callable[[Any], Any]) -> None:
        self._values = owner if isinstance(owner, dict) else vars(owner)
        self._owner, self._name, self._replace = owner, name, replace
        self._original = self._ours = _ABSENT
        self.active = 0

    def apply(self) -> None:
        with _lock:
            if not self.active:
                self._original = present = self._values.get(self._name, _ABSENT)
                if present is _ABSENT:
                    present = getattr(self._owner, str(self._name), None)
                self._ours = self._replace(present)
                self._set(self._ours)
            self.active += 1

    def undo(self, *_: Any) -> None:
        with _lock:
            self.active -= 1
            if not self.active and self._values.get(self._name, _ABSENT) is self._ours:
                self._set(self._original)

    __enter__, __exit__ = apply, undo

    def _set(self, value: Any) -> None:
        put, remove = (setitem, delitem) if self._owner is self._values else (setattr, delattr)
        if value is _ABSENT:
            remove(self._owner, self._name)
        else:
            put(self._owner, self._name, value)


_ABSENT = object()
_lock = threading.RLock()

# Another thread may hold the lock at a fork, and would never release it in the child.
at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))
