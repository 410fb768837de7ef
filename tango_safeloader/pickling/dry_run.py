"""A dry run of pickling and unpickling that goes on past each failure, and changes nothing."""

import io
import mmap
import pickle
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tango_safeloader.errors import Refusal
from tango_safeloader.handles import table
from tango_safeloader.handles.recipe import Recipe
from tango_safeloader.pickling import paths, payload, tensors
from tango_safeloader.pickling.paths import Place, Step
from tango_safeloader.pickling.payload import LARGE, PayloadPickler, starting_a_process
from tango_safeloader.pickling.pickler import PROTOCOL


class DryRun(PayloadPickler):
    """Follows ``root`` exactly where the real pickler would. All results are keyed by ``id``."""

    def __init__(self, root: Any) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self.root = root
        self.failures: dict[int, BaseException] = {}
        self.recipes: dict[int, Recipe] = {}
        self.sizes: dict[int, int] = {}
        self.too_deep = False
        self._reductions: dict[int, tuple[Any, Any]] = {}
        with starting_a_process():
            self.places: list[Place] = list(paths.walk(root, self._children))

    def pickle_and_load(self) -> int:
        """Pickle and unpickle, adding to ``failures``. Returns the size of the payload."""
        try:
            with starting_a_process():
                self.dump(self.root)
            data = self._stream.getvalue()
            failures = DryLoad(data, self, copy_data=False).failures()
            # The stand-ins for large data may be to blame, so only now is it worth a copy.
            self.failures |= failures and DryLoad(data, self, copy_data=True).failures()
        except Exception as error:
            if RecursionError not in (type(error), type(error.__cause__)):
                self.failures.setdefault(id(self.root), LoadFailure(error))
            elif not self.failures:
                # build() and fill() add levels of their own, so let the real pickler decide.
                try:
                    payload.dump(self.root)
                except Exception:
                    self.too_deep = True
        return self._stream.tell() + sum(self.sizes.values())

    def reducer_override(self, obj: Any) -> Any:
        """The reduction, rewritten so that a failure to load is noted against its object."""
        if obj is build or obj is fill or obj is ignore or obj is NotRebuilt:
            return NotImplemented
        reduced = self._reduction(obj)
        if id(obj) in self.failures:
            return NotRebuilt, ()
        if type(reduced) is not tuple:
            return reduced
        if (stand_in := _stand_in(obj, self.recipes)) is not None:  # Its state still loads.
            return *self.attach(stand_in), reduced[1:5], None, None, ignore
        function, args, *rest = reduced
        state = (id(obj), *rest) if any(part is not None for part in rest) else None
        return build, (id(obj), function, args), state, None, None, fill

    def reduce_recipe(self, obj: Any, recipe: Recipe) -> Any:
        self.recipes[id(obj)] = recipe
        return super().reduce_recipe(obj, recipe)

    def reduce_storage(self, storage: torch.UntypedStorage) -> tuple[Any, ...]:
        self.sizes[id(storage)] = storage.nbytes()
        if storage.nbytes() >= LARGE:
            return self.attach(storage)
        return super().reduce_storage(storage)

    def _reduction(self, obj: Any) -> Any:
        """Made once, so that the walk and the pickle see the same objects."""
        if id(obj) not in self._reductions:
            try:
                reduced = self._reduce(obj)
            except Exception as error:
                self.failures[id(obj)], reduced = error.with_traceback(None), None
            self._reductions[id(obj)] = obj, reduced
        return self._reductions[id(obj)][1]

    def _reduce(self, obj: Any) -> Any:
        cls = type(obj)
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented:
            if cls is types.FunctionType or issubclass(cls, type):
                return NotImplemented
            if cls is np.ndarray and not obj.dtype.hasobject and obj.nbytes >= LARGE:
                self.sizes[id(obj)] = obj.nbytes
                return self.attach(np.broadcast_to(obj, obj.shape))  # A read-only view.
            reducer = self.dispatch_table.get(cls)
            reduced = reducer(obj) if reducer else obj.__reduce_ex__(PROTOCOL)
        if isinstance(reduced, str):
            pickle.dumps(obj, PROTOCOL)  # Raises if nothing is found under that name.
            return reduced
        function, args, state, items, pairs, setter = reduced + (None,) * (6 - len(reduced))
        return function, args, state, items and list(items), pairs and list(pairs), setter

    def _children(self, obj: Any) -> Iterator[tuple[tuple[Step, ...], Any]]:
        if type(obj) in paths.CONTAINERS:
            yield from (((step,), child) for step, child in paths.members(obj))
            return
        if type(obj) in paths.ATOMS or type(obj) is pickle.PickleBuffer:
            return
        if type(reduced := self._reduction(obj)) is not tuple:
            return
        # Name each piece of the reduction by where the object keeps it, if it does.
        kept = {id(child): step for step, child in reversed(list(paths.members(obj)))}
        pending = [(_piece(obj, index), piece) for index, piece in enumerate(reduced)]
        seen = set()
        for steps, piece in pending:
            if type(piece) in paths.ATOMS or id(piece) in seen:
                continue
            seen.add(id(piece))
            if id(piece) in kept:
                yield (kept[id(piece)],), piece
            elif type(piece) in paths.CONTAINERS:
                pending += [((*steps, step), child) for step, child in paths.members(piece)]
            elif type(piece) is types.CellType:
                with suppress(ValueError):
                    pending.append((steps, piece.cell_contents))
            else:
                yield steps, piece


class StockDryRun(DryRun):
    """The same, for a loader that uses ``multiprocessing``'s pickler."""

    def reduce_definition(self, obj: Any) -> Any:
        _refuse_unless_plain(obj)
        return NotImplemented

    def reduce_recipe(self, obj: Any, recipe: Recipe) -> Any:
        kind = table.describer(type(obj))
        if kind and kind.reach is table.Reach.OURS and not isinstance(obj, np.ndarray):
            _refuse_unless_plain(obj)
        return super().reduce_recipe(obj, recipe)


def _refuse_unless_plain(obj: Any) -> None:
    try:
        pickle.dumps(obj)
    except Exception:
        fix = 'Give the loader type: "safeloader", or use a SafeLoaderStep.'
        raise Refusal("A stock loader cannot send this.", fix) from None


def _piece(obj: Any, index: int) -> tuple[Step, ...]:
    """The path to one element of a reduction."""
    inherited = getattr(object, "__getstate__", None)
    if index == 2 and getattr(type(obj), "__getstate__", None) is not inherited:
        return (("{0}.__getstate__()", None),)
    template = "{0}.__reduce_ex__(5)[{1}]"
    return ((f"list({template})" if index in (3, 4) else template, index),)


def _stand_in(obj: Any, recipes: dict[int, Recipe]) -> Any:
    """What to load in place of ``obj``, if loading it could do harm.

    Loading a class in its own process rewrites it, and a copy's ``__del__`` may delete files.
    """
    cls = type(obj)
    if cls is types.FunctionType or issubclass(cls, type):
        return obj
    finalized = type(getattr(cls, "__del__", None)) is types.FunctionType
    return NotRebuilt(cls) if finalized and id(obj) not in recipes else None


class LoadFailure(Exception):
    """Wraps an error that came only when the object was rebuilt."""


class NotRebuilt:
    """Takes the place of an object that was not rebuilt. Errors that name it are not reported."""

    def __init__(self, cls: type = object) -> None:
        self._cls = cls

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._cls


def build(key: int, function: Any, args: tuple[Any, ...]) -> Any:
    """What pickle does with the first two parts of a reduction. ``key`` is the original's id."""
    return function(*args)


def ignore(obj: Any, parts: tuple[Any, ...]) -> None:
    pass


def fill(obj: Any, parts: tuple[Any, ...]) -> None:
    """What pickle does with the last four parts of a reduction."""
    _, state, items, pairs, setter = parts
    if items:
        obj.extend(items) if hasattr(obj, "extend") else list(map(obj.append, items))
    for key, value in pairs or ():
        obj[key] = value
    if state is None:
        return
    if setter is not None:
        setter(obj, state)
    elif (setstate := getattr(obj, "__setstate__", None)) is not None:
        setstate(state)
    else:
        state, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
        if state:
            obj.__dict__.update(state)
        for name, value in (slots or {}).items():
            setattr(obj, name, value)


class DryLoad(payload.AttachmentUnpickler):
    """Goes on past failures. Large data is read-only, zeros or a copy: never the user's own."""

    def __init__(self, data: bytes, pickler: PayloadPickler, copy_data: bool) -> None:
        def harmless(obj: Any) -> Any:
            if type(obj) is torch.UntypedStorage and obj.nbytes():
                size = obj.nbytes()
                return obj.clone() if copy_data else tensors.storage_over(mmap.mmap(-1, size))
            return obj.copy("K") if copy_data and type(obj) is np.ndarray else obj

        buffers = [bytearray(b) if copy_data else b.toreadonly() for b in pickler.buffers]
        super().__init__(data, buffers, list(map(harmless, pickler.attachments)))
        self._failures: dict[int, BaseException] = {}

    def failures(self) -> dict[int, BaseException]:
        self.load()
        return self._failures

    def find_class(self, module: str, name: str) -> Any:
        found, failures = super().find_class(module, name), self._failures

        def guarded(*args: Any) -> Any:
            try:
                return found(*args)
            except Exception as error:
                if "NotRebuilt" not in str(error) and type(args[0]) is not NotRebuilt:
                    key = args[0] if found is build else args[1][0]
                    failures.setdefault(key, LoadFailure(error.with_traceback(None)))
                return NotRebuilt()

        return guarded if found is build or found is fill else found
