"""What decides the order of a user's sampler or ``IterableDataset``, so that it can be repeated."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tango_safeloader._handles.proxy import is_proxy
from tango_safeloader._loader.contents import search
from tango_safeloader._loader.seeds.seeding import Streams
from tango_safeloader._pickling.check.problems import class_of

_MOST_INDICES = 1 << 22  # A longer list or array would be too costly to copy for each epoch.
_CONTAINERS = (list, tuple, dict)


class OrderSources:
    """The generators, counters and lists of indices in a sampler and the samplers that it wraps."""

    def __init__(self, owner: Any, dataset: Any, generator: Any) -> None:
        self._dataset, self._owner_is_dataset = dataset, owner is dataset
        self._parts = dict(_parts(owner, dataset, "sampler", set()))
        held = {"generator": generator}
        for path, part in self._parts.items():
            held[path] = type(part)  # Its code may use a module's generator.
            held |= {
                f"{path}.{name}": value
                for name, value in vars(part).items()
                if not (value is dataset or _is_iterable(value))
                and (self._owner_is_dataset or not _is_dataset(value))
            }
        self._generators = Streams(search(held).generators, include_global=False)

    def save(self, attributes: bool = True) -> dict[str, Any]:
        values = {
            (path, name): _copy(value)
            for path, part in self._parts.items()
            for name, value in vars(part).items()
            if attributes and self._is_saved(name, value)
        }
        return {"generators": self._generators.export(), "attributes": values}

    def restore(self, saved: dict[str, Any]) -> None:
        self._generators.load(saved["generators"])
        for (path, name), value in saved["attributes"].items():
            if path in self._parts:
                _assign(vars(self._parts[path]), name, _copy(value))

    def _is_saved(self, name: str, value: Any) -> bool:
        if self._owner_is_dataset:  # Its other numbers are its data, or describe its open handles.
            return type(value) is int and "epoch" in name
        return _holds_indices(value) and value is not self._dataset


def _parts(obj: Any, dataset: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(obj) not in seen and type(obj).__dictoffset__ and not is_proxy(obj):
        seen.add(id(obj))
        yield path, obj
        for name, value in vars(obj).items():
            if value is not dataset and _is_iterable(value):
                yield from _parts(value, dataset, f"{path}.{name}", seen)


def _is_iterable(value: Any) -> bool:
    """Whether a value may be an inner sampler or stream: it is iterated, but not indexed."""
    cls = class_of(value)
    if issubclass(cls, torch.utils.data.IterableDataset):
        return True
    return hasattr(cls, "__iter__") and not hasattr(cls, "__getitem__")


def _is_dataset(value: Any) -> bool:
    return hasattr(class_of(value), "__getitem__") and not issubclass(type(value), _CONTAINERS)


def _holds_indices(value: Any, depth: int = 2) -> bool:
    """Whether a value is a whole number or a collection of them, judging a list by its first."""
    if type(value) is np.ndarray:
        return value.dtype.kind in "iu" and value.ndim == 1 and value.size <= _MOST_INDICES
    if type(value) is torch.Tensor:
        return value.is_cpu and value.dtype is torch.int64 and _holds_indices(value.numpy())
    if isinstance(value, (list, dict)) and depth and 0 < len(value) <= _MOST_INDICES:
        first = next(iter(value.values() if isinstance(value, dict) else value))
        is_records = isinstance(first, dict)
        return not is_records and _holds_indices(first, depth - 1)
    return type(value) is int or isinstance(value, np.integer)


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list):
        is_flat = not value or isinstance(value[0], (int, np.integer))
        return list(value if is_flat else map(_copy, value))
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    """Keeps the present object where it can, since the user's code may hold and change it too."""
    present: Any = attributes.get(name)
    if isinstance(value, dict) and isinstance(present, dict):
        present.clear()
        present.update(value)
    elif isinstance(value, list) and isinstance(present, list):
        present[:] = value
    elif not (isinstance(present, type(value)) and np.array_equal(value, present)):
        attributes[name] = value
