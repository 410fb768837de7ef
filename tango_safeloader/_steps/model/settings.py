"""Noticing which attributes of a model or a dataset have been set."""

import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tango_safeloader._handles.proxy import is_proxy
from tango_safeloader._loader.wrappers import datasets_in

SCALARS = (type(None), bool, int, float, str)
_FEW = 64  # A longer list or dict holds data, not settings.

Snapshot = dict[str, tuple[Any, int]]
"""By its path, each value, and for a tensor the count of changes that were made in place."""


class Settings:
    """The attributes of some objects, each with a path that is the same in every run."""

    def __init__(self, holders: Mapping[str, dict[str, Any]]) -> None:
        self._holders = holders

    @classmethod
    def of_model(cls, model: torch.nn.Module) -> "Settings":
        """All that its ``state_dict`` lacks, and so the buffers of a module that hides some."""
        holders = {f"{name}.": vars(module) for name, module in model.named_modules()}
        for name, module in model.named_modules():
            if getattr(module, "_non_persistent_buffers_set", None):
                holders[f"{name}._buffers."] = module._buffers
        return cls(holders)

    @classmethod
    def of_data(cls, dataset: Any, collate_fn: Any = None) -> "Settings":
        """Those of the datasets within, of their transforms and such, and of the collator."""
        holders = dict(_holders("collate_fn.", collate_fn, 2))
        for number, part in enumerate(datasets_in(dataset)):
            holders |= _holders(f"{type(part).__name__}#{number}.", part, 3)
        return cls(holders)

    def read(self) -> Snapshot:
        return {
            f"{path}{name}": (value, _edits(value))
            for path, holder in self._holders.items()
            for name, value in holder.items()
        }

    def changed_since(self, before: Snapshot) -> dict[str, Any]:
        now = self.read()
        return {path: now[path][0] for path in now if not _is_same(now[path], before.get(path))}

    def write(self, values: Mapping[str, Any]) -> None:
        for path, value in values.items():
            holder, dot, name = path.rpartition(".")
            self._holders.get(holder + dot, {})[name] = value

    def go_back_to(self, before: Snapshot) -> None:
        self.write({path: before[path][0] for path in self.changed_since(before) if path in before})


def _edits(value: Any) -> int:
    return value._version if type(value) is torch.Tensor and not value.is_inference() else 0


def _is_same(now: tuple[Any, int], then: tuple[Any, int] | None) -> bool:
    if then is None or now[1] != then[1]:
        return False
    is_scalar = type(now[0]) is type(then[0]) and type(now[0]) in SCALARS
    return now[0] is then[0] or (is_scalar and now[0] == then[0])


def _holders(path: str, obj: Any, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    if not depth or is_proxy(obj) or isinstance(obj, (type, types.ModuleType, types.MethodType)):
        return
    inner: Any = obj if type(obj) is dict else vars(obj) if type(obj).__dictoffset__ else None
    if type(obj) in (list, tuple) and len(obj) <= _FEW:
        inner = dict(enumerate(obj))
    elif inner is not None and (inner is not obj or len(inner) <= _FEW):
        if all(type(name) is str and "." not in name for name in inner):
            yield path, inner
    else:
        return
    for name, value in inner.items():
        if not str(name).startswith("_"):
            yield from _holders(f"{path}{name}.", value, depth - (type(obj) is not list))
