"""A dry run of pickling and unpickling that goes on past each failure, and changes nothing.

The walk, which gives each object its path, runs in Python. So it looks only at the start of a long
container, and leaves the rest to the pickler. It goes through all of one only in search of a
failure or a handle that the pickler has met.
"""

import collections
import functools
import io
import itertools
import math
import mmap
import pickle
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tango_safeloader._handles import kind_table
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._pickling import payload, reducers, views
from tango_safeloader._pickling.check.dry_load import (
    DryLoad,
    LoadFailure,
    NotRebuilt,
    build,
    fill,
    ignore,
)
from tango_safeloader._pickling.payload import PayloadPickler, starting_a_process
from tango_safeloader._pickling.reducers import PROTOCOL
from tango_safeloader._pickling.tensors import LARGE
from tango_safeloader._util import object_graph
from tango_safeloader._util.errors import Refusal
from tango_safeloader._util.object_graph import Link, Place

_SAMPLE = 256
"""How many elements of a container the walk looks at."""

_TRUSTED_AFTER = 64  # Once this many instances of a class have pickled, the rest go unguarded.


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
        self._unclaimed: dict[int, float] = {}  # The bytes of each base that no view accounts for.
        self._reduced: collections.Counter[type] = collections.Counter()
        self._trusted: set[type] = set()
        self._may_trust = True
        with starting_a_process():
            self.walked: list[Place] = list(object_graph.walk(root, self._children))

    @functools.cached_property
    def places(self) -> list[Place]:
        """Those ``walked`` so far, and those of all the failures and handles."""
        self._try(self._pickle)
        self._walk_to_the_rest()
        return self.walked

    def pickle_and_load(self) -> int:
        """Pickle and unpickle, adding to ``failures``. Returns the size of the payload."""
        self._try(self._pickle, self._load)
        self._walk_to_the_rest()
        self.places = self.walked
        return self._stream.tell() + sum(self.sizes.values())

    def reducer_override(self, obj: Any) -> Any:
        """The reduction, rewritten so that a failure to load is noted against its object."""
        cls = type(obj)
        if cls in self._trusted:
            return reducers.reduce(obj, for_worker=True)
        if cls is np.ndarray and type(views.root_of(obj)) is not mmap.mmap:
            return self._reduce_array(obj)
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

    def reduce_other(self, obj: Any) -> Any:
        cls = type(obj)
        if issubclass(cls, np.ndarray):
            if (reduced := self._reduce_array(obj)) is not NotImplemented:
                return reduced
        elif self._may_trust:
            self._reduced[cls] += 1
            if self._reduced[cls] == _TRUSTED_AFTER and not (
                kind_table.kind_of(cls) or _has_del(cls)
            ):
                self._trusted.add(cls)
        return reducers.reduce(obj, for_worker=True)

    def reduce_recipe(self, obj: Any, recipe: Recipe) -> Any:
        self.recipes[id(obj)] = recipe
        return super().reduce_recipe(obj, recipe)

    def reduce_storage(self, storage: torch.UntypedStorage) -> tuple[Any, ...]:
        self.sizes[id(storage)] = storage.nbytes()
        if storage.nbytes() >= LARGE:
            return self.attach(storage)
        return super().reduce_storage(storage)

    def _reduce_array(self, array: np.ndarray) -> Any:
        """Leave out a large array, and any view, whose values may be far more than its memory."""
        if (array.base is None and array.nbytes < LARGE) or not views.is_plain(array):
            return NotImplemented
        if id(array) not in self.sizes:
            root = array if array.base is None else views.root_of(array)
            left = self._unclaimed.get(
                id(root), root.nbytes if type(root) is np.ndarray else math.inf
            )
            self.sizes[id(array)] = size = int(min(views.size_sent(array), left))
            self._unclaimed[id(root)] = left - size
        return self.attach(array)

    def _try(self, *stages: Any) -> None:
        try:
            for stage in stages:
                stage()
        except Exception as error:
            too_deep = RecursionError in (type(error), type(error.__cause__))
            if self._trusted and not too_deep:  # Only a guard can tell which object it was.
                self._trusted, self._may_trust = set(), False
                self._try(*stages)
            elif not too_deep:
                self.failures.setdefault(id(self.root), LoadFailure(error))
            elif not self.failures:
                # build() and fill() add levels of their own, so let the real pickler decide.
                try:
                    payload.dump(self.root)
                except Exception:
                    self.too_deep = True

    def _pickle(self) -> None:
        self.clear_memo()
        self.buffers.clear()
        self._stream.truncate(self._stream.seek(0))
        with starting_a_process():
            self.dump(self.root)

    def _load(self) -> None:
        data = self._stream.getvalue()
        with suppress(Exception):
            if not DryLoad(data, self, copy_data=False).failures():
                return
        # The stand-ins for large data may be to blame, so only now is it worth a copy.
        self.failures |= DryLoad(data, self, copy_data=True).failures()

    def _walk_to_the_rest(self) -> None:
        handles = (
            key for key, recipe in self.recipes.items() if kind_table.named(recipe.kind).is_data
        )
        wanted = {*self.failures, *handles}
        if not self.too_deep and wanted <= {id(place.obj) for place in self.walked}:
            return
        self.walked = []
        with starting_a_process():
            for place in object_graph.walk(
                self.root, functools.partial(self._children, sample=None)
            ):
                self.walked.append(place)
                wanted.discard(id(place.obj))
                if not wanted and not self.too_deep:
                    break

    def _reduction(self, obj: Any) -> Any:
        """Made once, so that the walk and the pickle see the same objects."""
        if id(obj) not in self._reductions:
            try:
                reduced = self._reduce(obj)
            except Exception as error:
                self.failures[id(obj)], reduced = error.with_traceback(None), None
                self._trusted.discard(type(obj))
                self._reduced[type(obj)] = _TRUSTED_AFTER  # So that it never comes to be trusted.
            self._reductions[id(obj)] = obj, reduced
        return self._reductions[id(obj)][1]

    def _reduce(self, obj: Any) -> Any:
        cls = type(obj)
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented:
            if cls is types.FunctionType or issubclass(cls, type):
                return NotImplemented
            reducer = self.dispatch_table.get(cls)
            reduced = reducer(obj) if reducer else obj.__reduce_ex__(PROTOCOL)
        if isinstance(reduced, str):
            pickle.dumps(obj, PROTOCOL)  # Raises if nothing is found under that name.
            return reduced
        function, args, state, items, pairs, setter = reducers.all_six(reduced)
        return function, args, state, items and list(items), pairs and list(pairs), setter

    def _children(
        self, obj: Any, sample: int | None = _SAMPLE
    ) -> Iterator[tuple[tuple[Link, ...], Any]]:
        if type(obj) in object_graph.CONTAINERS:
            yield from (((step,), child) for step, child in _members(obj, sample))
            return
        if type(obj) in object_graph.ATOMS or type(obj) is pickle.PickleBuffer:
            return
        if type(reduced := self._reduction(obj)) is not tuple:
            return
        # Name each piece of the reduction by where the object keeps it, if it does.
        kept = {id(child): step for step, child in reversed(list(object_graph.members(obj)))}
        pending = [(_piece(obj, index), piece) for index, piece in enumerate(reduced)]
        seen = set()
        for steps, piece in pending:
            if type(piece) in object_graph.ATOMS or id(piece) in seen:
                continue
            seen.add(id(piece))
            if id(piece) in kept:
                yield (kept[id(piece)],), piece
            elif type(piece) in object_graph.CONTAINERS:
                pending += [((*steps, step), child) for step, child in _members(piece, sample)]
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
        kind = kind_table.describer(type(obj))
        if kind and kind.audience is kind_table.Audience.OURS and not isinstance(obj, np.ndarray):
            _refuse_unless_plain(obj)
        return super().reduce_recipe(obj, recipe)


def _members(container: Any, sample: int | None) -> Iterator[tuple[Link, Any]]:
    if sample is None or len(container) <= sample:
        return object_graph.members(container)
    if type(container) in (set, frozenset):  # A smaller set would have another order.
        return itertools.islice(object_graph.members(container), sample)
    if type(container) is dict:
        return object_graph.members(dict(itertools.islice(container.items(), sample)))
    return object_graph.members(container[:sample])


def _refuse_unless_plain(obj: Any) -> None:
    try:
        pickle.dumps(obj)
    except Exception:
        fix = "Leave out the loader's multiprocessing_context."
        raise Refusal("A stock loader cannot send this.", fix) from None


def _piece(obj: Any, index: int) -> tuple[Link, ...]:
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
    return NotRebuilt(cls) if _has_del(cls) and id(obj) not in recipes else None


def _has_del(cls: type) -> bool:
    return type(getattr(cls, "__del__", None)) is types.FunctionType
