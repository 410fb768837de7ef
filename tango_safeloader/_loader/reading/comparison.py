"""Comparing two items or batches, part by part."""

import dataclasses
import reprlib
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

_MAX_DEPTH = 20

# By bytes in a real number. A worker has one thread, so it may add up in another order.
_TOLERANCE = {2: 2e-3, 4: 1e-5}
_FINE_TOLERANCE = 1e-11


class Summary(NamedTuple):
    """A value as plain parts, which can be pickled and which later changes to it do not reach."""

    kind: str
    content: Any = None
    """An array, a number or text, or a dict of summaries by the subscript that leads to each."""


def difference(a: Any, b: Any) -> str | None:
    """Where two items or batches first differ, and how. Rounding does not count."""
    found = differences(summarize(a), summarize(b))
    return next((f"{path}: {how}" if path else how for path, how in found), None)


def summarize(value: Any, enclosing: tuple[int, ...] = ()) -> Summary:
    cls = value.__class__
    with suppress(Exception):  # What cannot be looked into is compared by its class alone.
        if id(value) not in enclosing and len(enclosing) < _MAX_DEPTH:
            return _summarize(value, cls, (*enclosing, id(value)))
    return Summary(cls.__name__)


def _summarize(value: Any, cls: type, enclosing: tuple[int, ...]) -> Summary:
    parts: dict[str, Any]
    if value is None or cls in (bool, int, str, bytes):
        return Summary(cls.__name__, value)
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().resolve_conj()
        dense = dense.float() if dense.dtype is torch.bfloat16 else dense
        return Summary(f"a {value.dtype} tensor of {list(value.shape)}", dense.numpy().copy())
    if cls is float or hasattr(cls, "__array__") or hasattr(cls, "__array_interface__"):
        array = np.asarray(value).copy()
        if array.dtype.hasobject or array.dtype.names:
            return summarize(array.tolist(), enclosing)
        return Summary(f"a {array.dtype} array of {list(array.shape)}", array)
    if isinstance(value, Mapping):
        parts = {f"[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, (list, tuple)):
        parts = {f"[{place}]": item for place, item in enumerate(value)}
        return Summary(f"a {cls.__name__} of {len(parts)}", _summarize_parts(parts, enclosing))
    elif isinstance(value, Set):
        return Summary(cls.__name__, sorted(map(_lasting_repr, value)))
    elif dataclasses.is_dataclass(value):
        parts = {f".{f.name}": getattr(value, f.name) for f in dataclasses.fields(value)}
    elif hasattr(value, "__dict__") and not callable(value):
        parts = {f".{name}": item for name, item in vars(value).items()}
    else:
        return Summary(cls.__name__, _lasting_repr(value))
    return Summary(f"a {cls.__name__}", _summarize_parts(parts, enclosing))


def _summarize_parts(parts: dict[str, Any], enclosing: tuple[int, ...]) -> dict[str, Summary]:
    return {step: summarize(part, enclosing) for step, part in parts.items()}


def _lasting_repr(value: Any) -> str:
    """The ``repr`` of a value that is compared by content. Any other may show an address."""
    return "" if type(value).__eq__ is object.__eq__ else repr(value).partition(" at 0x")[0]


def differences(a: Summary, b: Summary, path: str = "") -> Iterator[tuple[str, str]]:
    """The path of each part that differs, and its two values."""
    if a.kind != b.kind or type(a.content) is not type(b.content):
        yield path, f"{a.kind} against {b.kind}"
    elif isinstance(a.content, dict):
        absent = Summary("nothing")
        for step in {**a.content, **b.content}:
            pair = a.content.get(step, absent), b.content.get(step, absent)
            yield from differences(*pair, path + step)
    elif isinstance(a.content, np.ndarray):
        if (unequal := _unequal(a.content, b.content)).any():
            place = tuple(map(int, np.unravel_index(unequal.argmax(), unequal.shape)))
            where = f" at {list(place)}" if place else ""
            yield path, f"{a.content[place]} against {b.content[place]}{where}"
    elif a.content != b.content:
        yield path, f"{reprlib.repr(a.content)} against {reprlib.repr(b.content)}"


def _unequal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind not in "fc":
        return np.asarray((a != b) & ((a == a) | (b == b)))  # NaT is not equal to itself.
    tolerance = _TOLERANCE.get(a.real.itemsize, _FINE_TOLERANCE)
    with np.errstate(all="ignore"):
        sizes = np.abs(a[np.isfinite(a)])
        typical = float(np.median(sizes)) if sizes.size else 0
        return np.asarray(~np.isclose(a, b, tolerance, tolerance * typical, equal_nan=True))
