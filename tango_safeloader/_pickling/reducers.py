"""Reducers for objects that pickle breaks or changes, though a forked worker has them whole."""

import copyreg
import functools
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

Reducer = Callable[[Any], Any]

PROTOCOL = 5
_HEAP_TYPE = 1 << 9  # In the flags of a class that a class statement made.


def reduce(obj: Any, for_worker: bool) -> Any:
    """A reduction, or ``NotImplemented`` if the usual one is right.

    What a library leaves out of its own pickles is added only ``for_worker``, so that stored
    pickles stay what the library would write.
    """
    cls: type = type(obj)
    reducer = reducer_for(cls, for_worker)
    return reducer(obj) if reducer else NotImplemented


@functools.lru_cache(maxsize=4096)
def reducer_for(cls: type, for_worker: bool) -> Reducer | None:
    if cls in copyreg.dispatch_table:
        return None
    for base in cls.__mro__ if for_worker and cls.__dictoffset__ else ():
        if reducer := _LOSSY.get(f"{base.__module__}.{base.__qualname__}"):
            return reducer
        if any(name in vars(base) for name in ("__reduce__", "__reduce_ex__", "__getstate__")):
            break  # This subclass sees to its own pickle.
    forwards = any(
        "__getattr__" in vars(base) or "__getattribute__" in vars(base)
        for base in filter(_is_from_python, cls.__mro__)
    )
    return _reduce_forwarding if forwards and not hasattr(cls, "__setstate__") else None


def set_state(obj: Any, state: Any) -> None:
    """What pickle does with a state, but with no lookup that could reach ``__getattr__``.

    Stored results of ``portable()`` name this function.
    """
    if hasattr(type(obj), "__setstate__"):
        return obj.__setstate__(state)
    state, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if state:
        object.__getattribute__(obj, "__dict__").update(state)
    for name, value in (slots or {}).items():
        object.__setattr__(obj, name, value)


def _reduce_forwarding(obj: Any) -> Any:
    """pickle asks the new, empty object for ``__setstate__``, and a wrapper recurses for ever."""
    reduced = _default_reduction(obj) or obj.__reduce_ex__(PROTOCOL)
    if isinstance(reduced, str):
        return reduced
    *parts, setter = all_six(reduced)
    return *parts, setter or set_state


def _default_reduction(obj: Any) -> tuple[Any, ...] | None:
    """What ``object`` would give, but without asking the wrapped object for its state.

    Python 3.10 looks for ``__getstate__`` on the instance, and any version for unset slots.
    """
    cls = type(obj)
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
    if any(getattr(cls, name, None) is not getattr(object, name, None) for name in hooks):
        return None
    # A class written in C may have state that cannot be seen from here.
    if not all(_is_from_python(base) or base in (object, dict, list) for base in cls.__mro__):
        return None
    slots = {}
    for name in copyreg._slotnames(cls):  # type: ignore[attr-defined]
        with suppress(AttributeError):
            slots[name] = object.__getattribute__(obj, name)
    attributes = object.__getattribute__(obj, "__dict__") if cls.__dictoffset__ else None
    state = (attributes, slots) if slots else attributes or None
    items = list.__iter__(obj) if issubclass(cls, list) else None
    pairs = iter(dict.items(obj)) if issubclass(cls, dict) else None
    # Not copyreg.__newobj__, for which pickle insists that __class__ is not forwarded.
    return new_instance, (cls,), state, items, pairs


def new_instance(cls: Any) -> Any:
    """Stored results of ``portable()`` name this function."""
    return cls.__new__(cls)


def _is_from_python(cls: type) -> bool:
    new = vars(cls).get("__new__")
    return bool(cls.__flags__ & _HEAP_TYPE) and type(new) is not types.BuiltinFunctionType


def all_six(reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """A reduction's function, arguments, state, items, pairs and state setter."""
    return reduced + (None,) * (6 - len(reduced))


def _reduce_with_properties(obj: Any) -> Any:
    """RDKit leaves out the properties of molecules, atoms and bonds, and rounds coordinates."""
    options = sys.modules["rdkit.Chem.rdchem"].PropertyPickleOptions
    everything = int(options.AllProps) | int(getattr(options, "CoordsAsDouble", 0))
    function, args, *rest = obj.__reduce_ex__(PROTOCOL)
    is_binary = len(args) == 1 and type(args[0]) is bytes
    return function, (obj.ToBinary(everything),) if is_binary else args, *rest


def _reduce_with_attributes(obj: Any) -> Any:
    """These classes pickle their contents, but not the attributes of a subclass's instance."""
    attributes = object.__getattribute__(obj, "__dict__")
    if not attributes or isinstance(obj, np.memmap):  # A memmap's attributes describe its map.
        return NotImplemented
    function, args, state, items, pairs, _ = all_six(obj.__reduce_ex__(PROTOCOL))
    return function, args, (state, attributes), items, pairs, _set_state_and_attributes


def _set_state_and_attributes(obj: Any, parts: tuple[Any, dict[str, Any]]) -> None:
    if parts[0] is not None:
        set_state(obj, parts[0])
    object.__getattribute__(obj, "__dict__").update(parts[1])


_LOSSY: dict[str, Reducer] = {
    "rdkit.Chem.rdchem.Mol": _reduce_with_properties,
    "rdkit.Chem.rdchem.RWMol": _reduce_with_properties,
    "rdkit.Chem.rdChemReactions.ChemicalReaction": _reduce_with_properties,
    "numpy.ndarray": _reduce_with_attributes,
    "collections.defaultdict": _reduce_with_attributes,
    "collections.Counter": _reduce_with_attributes,
}
"""By the class's full name, so that no library is imported."""
