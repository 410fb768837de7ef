"""The payload for workers: the user's objects, and the project's variables that they can reach.

The variables are in the objects' own pickle, so what is one object here is one object there. Each
is assigned as soon as the class or function that uses it has been loaded, which is before any
``__setstate__`` of that class runs.
"""

import copyreg
import importlib
import logging
import sys
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import IO, Any

import numpy as np
import torch

from tango_safeloader._handles import kind_table
from tango_safeloader._pickling import modules, payload, reducers, views
from tango_safeloader._pickling.libraries import is_library, namespace
from tango_safeloader._pickling.pickler import by_value
from tango_safeloader._pickling.project import rebuilding, sendable
from tango_safeloader._pickling.project.definitions import definition, has_address, home
from tango_safeloader._pickling.project.reach import CACHED_RESULT, Reach, Variable
from tango_safeloader._util import object_graph
from tango_safeloader._util.errors import InputError

logger = logging.getLogger("tango_safeloader")


class _Call:
    """Pickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args


class _Remaining:
    """Pickles as the assignments that no class or function has taken along."""


class StatePickler(payload.PayloadPickler):
    """Shows each class and function that it meets to the search, and adds what that finds."""

    def __init__(self, file: IO[bytes], overlaps: views.Overlaps | None = None) -> None:
        self.reach = Reach(modules.Imports.of_included())
        self._met: set[type] = set()
        self._datasets: set[type] = set()
        """Classes of datasets whose ``__init__`` is left out of the search."""
        self._ordinary: set[type] = set()
        self._markers: dict[int, tuple[str, str]] = {}
        self._cells: dict[int, types.CellType] = {}
        """By the id of a closure's cell, the empty one that all its functions are sent with."""
        super().__init__(file, overlaps)

    def dump_payload(self, obj: Any) -> None:
        self.dump((obj, _Remaining(), self.classes))

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in self._ordinary:
            return NotImplemented
        if cls is _Call:
            return obj.function, obj.args
        if cls is _Remaining:
            assignments = self._assignments()
            return tuple, ([*assignments, _Remaining()] if assignments else [],)
        if cls is types.FunctionType or issubclass(cls, type):
            return super().reducer_override(obj)
        if is_first := cls not in self._met:
            self._met.add(cls)
            if self.reach.add_instance_of(cls):
                self._datasets.add(cls)
            self._markers.update(sendable.markers_of(cls))
        if marker := sendable.home_of_object(obj) if cls is object else self._markers.get(id(obj)):
            if is_library(marker[0]) or marker[0] in self.reach.imports.project:
                return rebuilding.marker, (*marker, cls)
        elif issubclass(cls, types.ModuleType):
            self.reach.add(obj)
        elif callable(obj) and (inner := object_graph.instance_dict(obj).get("__wrapped__")):
            self.reach.add_inside(inner)  # Such a wrapper may pickle as a name.
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented and cls in self._datasets and cls not in self.dispatch_table:
            return self._reduce_dataset(obj)
        if is_first and reduced is NotImplemented and _is_ordinary(obj):
            self._ordinary.add(cls)  # So that a million records cost one look-up each.
        return reduced

    def reduce_definition(self, obj: Any) -> Any:
        self.reach.add(obj)
        module = obj.__module__
        if type(module) is not str or module.partition(".")[0] in _MACHINERY:
            return super().reduce_definition(obj)
        assignments = self._assignments()
        if has_address(obj):
            address = module, obj.__qualname__
            return definition, address, assignments, None, None, rebuilding.ignore
        reduced = self._reduce_unnamed(obj)
        assignments += self._assignments()
        if not assignments:
            return reduced
        if reduced is NotImplemented:  # A library's wrapper, found by the name that it wraps.
            reduced = rebuilding.named, (module, obj.__qualname__)
        build, args, state, _, _, fill = reducers.all_six(reduced)
        return build, args, (assignments, fill, state), None, None, rebuilding.fill

    def _reduce_dataset(self, obj: Any) -> Any:
        """The usual reduction, without the class: in a pickle, that would count as callable."""
        build, args, *rest = reduced = obj.__reduce_ex__(reducers.PROTOCOL)
        if build is not copyreg.__newobj__:  # type: ignore[attr-defined]
            return reduced
        return rebuilding.new_instance, (self._assignments(), _address(args[0]), *args[1:]), *rest

    def _reduce_unnamed(self, obj: Any) -> Any:
        """A library's definition, or one of the user's that no import makes, such as a lambda."""
        reduced = super().reduce_definition(obj)
        if type(obj) is not types.FunctionType:
            return reduced
        module = home(obj)
        is_users = module or obj.__globals__ is namespace("__main__")
        if reduced is NotImplemented and is_users and self._can_send(obj):
            # functools.wraps gave it another function's name, perhaps after the import.
            reduced = by_value(sys.modules[obj.__module__], super().reduce_definition, obj)
        if reduced is NotImplemented or not self.reach.shares_globals(obj):
            return reduced
        # cloudpickle gives each function its own copy of its globals, and cells of its own.
        build, (code, _, *unset, empty_cells), (attributes, slots), *rest = reduced
        pairs = zip(obj.__closure__ or (), empty_cells or (), strict=True)
        cells = tuple(self._cells.setdefault(id(cell), empty) for cell, empty in pairs)
        args = (code, _Call(rebuilding.globals_of, module), *unset, cells or None)
        return build, args, (attributes, {**slots, "__globals__": {}}), *rest

    def _assignments(self) -> list[_Call]:
        """A call for each variable that has been reached since this was last asked."""
        calls: list[tuple[bool, _Call]] = []
        while variables := self.reach.take():
            for variable in variables:
                # The user's instances go last, as loading one may run code that reads the others.
                late = type(variable.value) in object_graph.CONTAINERS or not is_library(
                    type(variable.value).__module__
                )
                calls.append((late, self._assignment(variable)))
        for _, call in calls:
            if call.function is rebuilding.update:
                _, name, parts = call.args
                words, assigned = self.reach.words, self.reach.assigned
                parts.unused, parts.made_on_use = name not in words, name in assigned
                parts.mark_unused(words, assigned)
        return [call for _, call in sorted(calls, key=lambda entry: entry[0])]

    def _assignment(self, variable: Variable) -> _Call:
        owner, name, value = variable
        owner = owner if type(owner) is str else _address(owner)
        if name is None:
            return _Call(rebuilding.keep_only, owner, value)
        if name == CACHED_RESULT:
            if self._can_send(value):
                return _Call(rebuilding.fill_cache, owner, value)
            return _Call(tuple)
        if module := modules.name_of(value):
            if not modules.unimportable(module):
                return _Call(rebuilding.assign, owner, name, _Call(importlib.import_module, module))
        elif library := sendable.library_with(name, value):
            return _Call(rebuilding.assign_from_library, owner, name, library)
        if self._can_send(value):
            assign = rebuilding.assign_if_lacking if sendable.is_idle(value) else rebuilding.assign
            return _Call(assign, owner, name, value)
        if sendable.is_for_forks_only(value):
            raise InputError(
                f"{name} in {variable.owner} was made for forked processes only, so a worker or "
                "rank that starts clean would have one of its own. Make it with "
                "tango_safeloader.get_context(), as in get_context().Value('i')."
            )
        logger.debug("%s of %s cannot be pickled, so workers keep their own", name, variable.owner)
        return _Call(rebuilding.update, owner, name, sendable.parts_of(value, self._can_send))

    def _can_send(self, value: Any) -> bool:
        needed = sendable.modules_needed(value)
        if needed is None:
            self.reach.add_inside(value)
        for module in needed or ():
            self.reach.imports.add(module)
        return needed is not None


# Reductions are made of the functions of these packages, so those cannot take assignments along.
_MACHINERY = {"tango_safeloader", "cloudpickle", "builtins", "copyreg", "importlib"}


def _address(obj: Any) -> _Call:
    return _Call(definition, obj.__module__, obj.__qualname__)


def _is_ordinary(obj: Any) -> bool:
    """Whether no reducer of ours could apply to another instance of this object's class."""
    cls: Any = type(obj)
    return not (
        (is_library(cls.__module__) and not issubclass(cls, PurePath))
        or issubclass(cls, (np.ndarray, torch.Tensor, types.ModuleType))
        or callable(obj)
        or kind_table.describer(cls)
        or reducers.reducer_for(cls, True)
        or sendable.markers_of(cls)
    )
