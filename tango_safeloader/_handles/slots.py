"""The real objects behind proxies. Each recipe is opened once in each process."""

import io
import threading
import weakref
from dataclasses import replace
from typing import Any

from tango_safeloader._handles import kind_table
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._hdf5.io import open_files
from tango_safeloader._util.patch import at_fork


class Slot:
    """Holds the real object of one recipe, while it is open."""

    def __init__(self, recipe: Recipe, parents: tuple["Slot", ...] = ()) -> None:
        self.recipe = recipe
        self.kind = kind_table.named(recipe.kind)
        self.real: Any = None
        self._parents = parents
        self._dependents: weakref.WeakSet[open_files.Holder] | None = None
        self._table_entry: open_files.Entry | None = None
        self._lock = threading.RLock()

    def get(self) -> Any:
        real = self.real
        return self._open() if real is None else real

    def paths(self) -> list[str]:
        """The files that it reads, by itself or through its parents."""
        inherited = (path for parent in self._parents for path in parent.paths())
        return [*(stamp.path for stamp in self.recipe.files), *inherited]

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
        with _lock:
            dependents, self._dependents = list(self._dependents or ()), None
            self._table_entry = None
        for dependent in dependents:
            dependent.release()
        self.real = None

    def release_with(self, dependent: open_files.Holder) -> None:
        """Have something that keeps the real object open let go of it when this slot does."""
        with _lock:
            if self._dependents is None:
                self._dependents = weakref.WeakSet()
            self._dependents.add(dependent)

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
        kind = kind_table.kind_of(type(real)) or self.kind
        with _lock:
            _opened.add(self)
        for parent in self._parents:
            parent.release_with(self)
        if kind.evictable:
            bounded = open_files.members if self._parents else open_files.files
            path = self.recipe.files[0].path if _is_shared(self.recipe) else None
            self._table_entry = bounded.enter(self, path)


def slot_for(recipe: Recipe, parents: tuple[Slot, ...]) -> Slot:
    """A new slot, or the one that an equal recipe of a shared kind has already."""
    if not _is_shared(recipe):
        return Slot(recipe, parents)
    with _lock:
        return _shared.setdefault(recipe.encode(live=True), Slot(recipe))


def _is_shared(recipe: Recipe) -> bool:
    plain = not recipe.parts and all(stamp.size is not None for stamp in recipe.files)
    return bool(plain and recipe.files and kind_table.named(recipe.kind).shared)


def _after_fork() -> None:
    """Make a forked child open its own, wherever that loses no state."""
    global _lock
    _lock = threading.RLock()
    for slot in list(_opened):
        slot._lock = threading.RLock()
        if slot.kind.shared:
            _inherited.append((slot, slot.real))  # Closing it could flush into the file.
            slot.release()


def keep_inherited_files() -> None:
    """In a fork that has its own position in each file: go on from where ``lazy(open)`` was."""
    for slot, real in _inherited:
        if isinstance(real, (io.TextIOWrapper, io.BufferedReader, io.FileIO)) and not real.closed:
            slot.adopt(real)


_lock = threading.RLock()
_shared: "weakref.WeakValueDictionary[Any, Slot]" = weakref.WeakValueDictionary()
_opened: "weakref.WeakSet[Slot]" = weakref.WeakSet()
_inherited: list[tuple[Slot, Any]] = []

at_fork(after_in_child=_after_fork)
