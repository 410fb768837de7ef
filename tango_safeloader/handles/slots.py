"""What is open in this process: each recipe is opened once, and open files are bounded."""

import threading
import weakref
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from tango_safeloader.handles import table
from tango_safeloader.handles.recipe import Recipe
from tango_safeloader.machine import descriptor_limit
from tango_safeloader.patches import at_fork

_MAX_FILES = 128
_MAX_MEMBERS = 256  # Each open HDF5 dataset holds a chunk cache.


class Slot:
    """Holds the real object of one recipe, while it is open."""

    def __init__(self, recipe: Recipe, parents: tuple["Slot", ...] = ()) -> None:
        self.recipe = recipe
        self.kind = table.named(recipe.kind)
        self.real: Any = None
        self._parents = parents
        self._members: weakref.WeakSet[Slot] | None = None
        self._lock = threading.RLock()

    def get(self) -> Any:
        real = self.real
        return self._open() if real is None else real

    def pin(self) -> Recipe:
        """Check the files, and from now on accept only the very files that are there now."""
        if self.kind.refresh and any(stamp.moved() for stamp in self.recipe.files):
            self.recipe = self.kind.refresh(self.recipe)  # This process may be the writer.
        if self.recipe.files:
            files = tuple(stamp.pinned() for stamp in self.recipe.files)
            self.recipe = replace(self.recipe, files=files)
        return self.recipe

    def release(self) -> None:
        """Let go of the real object. Not closing it keeps it good for anyone who still holds it."""
        with _pool_lock:
            members, self._members = self._members, None
            self._pool.pop(weakref.ref(self), None)
        for member in list(members or ()):
            member.release()
        self.real = None

    @property
    def _pool(self) -> "OrderedDict[weakref.ref[Slot], None]":
        return _members if self._parents else _files

    def _open(self) -> Any:
        with self._lock:
            real = self.real
            if real is None:
                assert self.kind.open is not None
                real = self.kind.open(self.pin())
                self.adopt(real)
        return real

    def adopt(self, real: Any) -> None:
        """Hold an object that was opened as the recipe says."""
        self.real = real
        kind = table.kind_of(type(real)) or self.kind
        bound = _MAX_MEMBERS if self._parents else file_bound()
        evicted = []
        with _pool_lock:
            _opened.add(self)
            for parent in self._parents:
                if parent._members is None:
                    parent._members = weakref.WeakSet()
                parent._members.add(self)
            if kind.evictable:
                # Oldest first: a file in constant use is reopened rarely, and reads pay nothing.
                self._pool[weakref.ref(self)] = None
                while len(self._pool) > bound:
                    evicted.append(self._pool.popitem(last=False)[0]())
        for slot in filter(None, evicted):
            slot.release()


def file_bound() -> int:
    # A file may take two descriptors (one is its memory map), and the program needs its own.
    return max(4, min(_MAX_FILES, descriptor_limit() // 8))


def slot_for(recipe: Recipe, parents: tuple[Slot, ...]) -> Slot:
    """A new slot, or the one that an equal recipe of a shared kind has already."""
    plain = not recipe.parts and all(stamp.size is not None for stamp in recipe.files)
    if not (plain and recipe.files and table.named(recipe.kind).shared):
        return Slot(recipe, parents)
    with _pool_lock:
        return _shared.setdefault(recipe.encode(live=True), Slot(recipe))


def _after_fork() -> None:
    """Make a forked child open its own, wherever that loses no state."""
    global _pool_lock
    _pool_lock = threading.RLock()
    for slot in list(_opened):
        slot._lock = threading.RLock()
        if slot.kind.shared:
            _inherited.append(slot.real)  # Closing it here could flush into the parent's file.
            slot.release()


_pool_lock = threading.RLock()
_files: "OrderedDict[weakref.ref[Slot], None]" = OrderedDict()
_members: "OrderedDict[weakref.ref[Slot], None]" = OrderedDict()
_shared: "weakref.WeakValueDictionary[Any, Slot]" = weakref.WeakValueDictionary()
_opened: "weakref.WeakSet[Slot]" = weakref.WeakSet()
_inherited: list[Any] = []

at_fork(after_in_child=_after_fork)
