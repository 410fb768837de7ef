"""What a step id should know of a transform. Tango knows only a function's or a class's name."""

import bisect
import copyreg
import dis
import functools
import importlib
import importlib.util
import logging
import os
import random
import re
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash

from tango_safeloader._pickling.libraries import is_library, is_library_folder
from tango_safeloader._util import bytecode, object_graph

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range)
_STATE_IS_NO_SETTING = (
    *(random.Random, np.random.Generator, np.random.RandomState, torch.Generator),
    *(logging.Logger, type(os.environ)),
)
_LAYOUT_ONLY = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")
_NOT_CODE = {"__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "_abc_impl"}
_NOT_CODE |= {"__annotations__", "__annotate_func__", "__annotations_cache__", "__slotnames__"}
_NOT_CODE |= {"__dataclass_fields__", "__dataclass_params__", "__static_attributes__"}


def code_digest(transforms: list[tuple[Any, bool]]) -> str | None:
    """A digest of the user's code that these reach, and of the values that the code uses.

    Each comes with whether a config names it. ``None`` if ``unnamed_identity`` and Tango's
    own hash show all of that.
    """
    reader = _CodeReader()
    for transform, is_named in transforms:
        reader.read(transform, is_named)
    return reader.hash.hexdigest() if reader.adds_something else None


class _CodeReader:
    """Hashes objects by what they are made of. A library's code counts by its name."""

    def __init__(self) -> None:
        self.hash, self.adds_something = xxhash.xxh3_128(), False
        self._seen: dict[int, tuple[int, Any]] = {}

    def read(self, root: Any, is_hidden: bool = True) -> None:
        waiting = [(root, is_hidden)]  # Each with whether ``unnamed_identity`` misses it.
        while waiting:
            obj, is_hidden = waiting.pop()
            if type(obj) in _PLAIN:
                self.hash.update(
                    f"{obj:x};".encode() if type(obj) is int else ascii([obj]).encode()
                )
            elif id(obj) in self._seen and type(obj) not in (tuple, frozenset):
                self.hash.update(f"<{self._seen[id(obj)][0]}>".encode())
            else:
                if type(obj) not in (tuple, frozenset):  # The compiler may share equal ones.
                    self._seen[id(obj)] = len(self._seen), obj
                parts = list(self._parts(obj, is_hidden))
                self.hash.update(f"({len(parts)}".encode())
                is_plain = type(obj) in (*object_graph.CONTAINERS, *_SEEN_THROUGH)
                waiting += [(part, is_hidden or not is_plain) for part in reversed(parts)]

    def _parts(self, obj: Any, is_hidden: bool) -> Iterator[Any]:
        cls = type(obj)
        if issubclass(cls, _STATE_IS_NO_SETTING):
            yield cls.__name__, _seed_of(obj)
        elif cls is types.FunctionType:
            yield from self._of_function(obj, is_hidden)
        elif cls is types.CodeType:
            yield from _instructions(obj)
        elif issubclass(cls, type):
            yield obj.__module__, obj.__qualname__, vars(obj).get("WRAPPED_FUNC")
            if not is_library(obj.__module__) and obj.__flags__ & _IS_MADE_IN_PYTHON:
                self.adds_something = True
                yield (
                    obj.__bases__,
                    sorted(item for item in vars(obj).items() if item[0] not in _NOT_CODE),
                )
        elif issubclass(cls, types.ModuleType):
            yield obj.__name__
        elif cls in (list, tuple):
            yield from (cls.__name__, *obj)
        elif cls in (dict, types.MappingProxyType):
            yield from (part for item in obj.items() for part in item)
        elif cls in (set, frozenset):  # Their order differs from process to process.
            yield from sorted(map(self._digest, obj))
        elif issubclass(cls, torch.Tensor):
            values = obj.detach().cpu().to_dense().contiguous().reshape(-1)
            yield str(obj.dtype), tuple(obj.shape), values.view(torch.uint8).numpy()
        elif issubclass(cls, np.ma.MaskedArray):
            yield np.asarray(obj), np.ma.getmaskarray(obj), np.asarray(obj.fill_value)
        elif issubclass(cls, np.ndarray) and not obj.dtype.hasobject:
            yield (
                str(obj.dtype),
                obj.shape,
                xxhash.xxh3_128_digest(np.ascontiguousarray(obj).reshape(-1).view("u1").data),
            )
        elif cls in (staticmethod, classmethod, property, functools.cached_property):
            yield [getattr(obj, name, None) for name in ("__func__", "fget", "func")]
        elif cls is types.MethodType:
            self.adds_something = True  # Tango leaves out the object that it is bound to.
            yield obj.__func__, obj.__self__
        else:
            yield from (cls, _state_of(obj))

    def _digest(self, obj: Any) -> str:
        reader = _CodeReader()
        reader._seen = {} if type(obj) in _PLAIN else dict(self._seen)
        reader.read(obj)
        self.adds_something |= reader.adds_something
        return reader.hash.hexdigest()

    def _of_function(self, function: types.FunctionType, is_hidden: bool) -> Iterator[Any]:
        held = [value for _, value in object_graph.members(function, with_globals=False)]
        # By its globals, since a decorator's wrapper has the names of what it wraps.
        if is_library(function.__globals__.get("__name__")):
            is_made = "<" in function.__qualname__ or hasattr(function, "__wrapped__")
            yield function.__module__, function.__qualname__, held if is_made else None
            return
        self.adds_something |= is_hidden or "<" not in function.__qualname__
        uses = bytecode.uses(function.__code__)
        values = [*held, *(function.__globals__.get(chain[0]) for chain in uses.chains)]
        for statement in uses.imports:
            name = statement.absolute(function.__globals__.get("__package__"))
            values += map(_own_module, (name, *(f"{name}.{each}" for each in statement.names)))
        words = uses.words | {value for value in values if type(value) is str}  # For getattr.
        if "globals" in words:
            values += (function.__globals__[w] for w in sorted(words & function.__globals__.keys()))
        entered = set()
        for value in values:  # It grows, by what the code may take from the user's modules.
            if isinstance(value, types.ModuleType) and not is_library(value.__name__):
                self.adds_something = True
                names = () if value in entered else sorted(words & vars(value).keys())
                values += (vars(value)[word] for word in names if not word.startswith("__"))
                entered.add(value)
        yield function.__code__, function.__defaults__, function.__kwdefaults__, values


_SEEN_THROUGH = (types.FunctionType, types.CodeType, functools.partial)
_IS_MADE_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE


def _seed_of(obj: Any) -> Any:
    """The seed that a generator was given, if it remembers one. Its state differs in each run."""
    if isinstance(obj, np.random.Generator):
        entropy = getattr(obj.bit_generator._seed_seq, "entropy", None)  # type: ignore[attr-defined]
        return None if isinstance(entropy, int) and entropy >= 2**64 else entropy
    is_own = isinstance(obj, torch.Generator) and obj is not torch.default_generator
    return obj.initial_seed() if is_own else None


def _state_of(obj: Any) -> Any:
    """What its pickle would hold, or else its attributes."""
    if type(obj) is functools.partial:
        return obj.func, obj.args, obj.keywords
    with suppress(Exception):
        reduce = copyreg.dispatch_table.get(type(obj))  # type: ignore[attr-defined]
        reduced = reduce(obj) if reduce else obj.__reduce_ex__(4)
        if isinstance(reduced, str):  # It goes by its name, as a cached function does.
            return reduced, getattr(obj, "__wrapped__", None)
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return object_graph.instance_dict(obj)


def _own_module(name: str) -> types.ModuleType | None:
    """A module that a function imports, unless it is a library, which is then left unloaded."""
    with suppress(Exception):
        if (package := name.partition(".")[0]) in sys.modules:
            is_own = not is_library(package)
        else:
            spec: Any = importlib.util.find_spec(package)
            place = spec.origin or next(iter(spec.submodule_search_locations))
            is_own = os.path.isabs(place) and not is_library_folder(place)
        return importlib.import_module(name) if is_own else None
    return None


def _instructions(code: types.CodeType) -> Iterator[Any]:
    """What code does, without its lines, its docstring or the positions that layout moves."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _LAYOUT_ONLY]
    offsets = [step.offset for step in steps]
    yield code.co_argcount, code.co_kwonlyargcount, code.co_varnames
    for step in steps:
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            yield step.opname, bisect.bisect_left(offsets, step.argval)
        elif len(names := re.findall(r"(?:LOAD|STORE)_FAST", step.opname)) == 2:
            yield from zip(names, step.argval, strict=True)  # Two that are fused if on one line.
        else:
            yield step.opname.removesuffix("_BORROW"), step.argval
    for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
        yield [bisect.bisect_left(offsets, at) for at in (entry.start, entry.end, entry.target)]


def unnamed_identity(obj: Any, within: tuple[int, ...] = ()) -> Any:
    """``obj``, with each unnamed function in it replaced by its code and the values it uses."""
    if id(obj) in within:
        return "itself"
    inner = functools.partial(unnamed_identity, within=(*within, id(obj)))
    if type(obj) is types.FunctionType and "<" in obj.__qualname__:
        return inner(obj.__code__), [inner(value) for _, value in object_graph.members(obj)]
    if type(obj) is functools.partial:
        return inner((obj.func, obj.args, obj.keywords))
    if type(obj) is types.CodeType:
        return repr((obj.co_code, obj.co_names, inner(obj.co_consts)))
    if type(obj) is types.ModuleType:
        return obj.__name__
    if type(obj) in (set, frozenset):  # Their order differs from process to process.
        return sorted(map(repr, obj))
    if type(obj) is dict:
        return inner(list(obj.items()))
    return list(map(inner, obj)) if type(obj) in (list, tuple) else obj
