"""Leaving a step's model and datasets as they were, since Tango gives later steps the same ones."""

import copy
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from tango.common.lazy import Lazy

from tango_safeloader._handles.proxy import is_proxy
from tango_safeloader._loader.wrappers import attributes_restored, datasets_in

_SCALARS = (bool, int, float, str)
_FEW = 64  # A longer list or dict holds data, not settings.


class Settings:
    """The numbers, texts and functions among some objects' attributes, each with a path."""

    def __init__(self, holders: Mapping[str, dict[str, Any]]) -> None:
        self._holders = holders

    @classmethod
    def of_model(cls, model: torch.nn.Module) -> "Settings":
        return cls({f"{name}.": vars(module) for name, module in model.named_modules()})

    @classmethod
    def of_data(cls, dataset: Any, collate_fn: Any = None) -> "Settings":
        """Those of the datasets within, of their transforms and such, and of the collator."""
        holders = dict(_holders("collate_fn.", collate_fn, 2))
        for number, part in enumerate(datasets_in(dataset)):
            holders |= _holders(f"{type(part).__name__}#{number}.", part, 3)
        return cls(holders)

    def read(self) -> dict[str, Any]:
        return {
            f"{path}{name}": value
            for path, holder in self._holders.items()
            for name, value in holder.items()
            if type(value) in _SCALARS or callable(value)
        }

    def changed_since(self, before: Mapping[str, Any]) -> dict[str, Any]:
        return {
            path: now
            for path, now in self.read().items()
            if now is not (then := before.get(path))
            and not (type(now) is type(then) and type(now) in _SCALARS and now == then)
        }

    def write(self, values: Mapping[str, Any]) -> None:
        for path, value in values.items():
            holder, dot, name = path.rpartition(".")
            self._holders.get(holder + dot, {})[name] = value


def scalars_of(values: Mapping[str, Any]) -> dict[str, Any]:
    return {path: value for path, value in values.items() if type(value) in _SCALARS}


def _holders(path: str, obj: Any, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    if not depth or is_proxy(obj) or isinstance(obj, (type, types.ModuleType)):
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


@contextmanager
def borrowed_data(dataset: Any) -> Iterator[None]:
    """Undo what ``set_epoch`` and callbacks set on a dataset."""
    settings = Settings.of_data(dataset)
    before = settings.read()
    try:
        with attributes_restored(dataset):
            yield
    finally:
        settings.write(
            {path: before[path] for path in settings.changed_since(before) & before.keys()}
        )


@contextmanager
def borrowed_model(model: torch.nn.Module, device: torch.device) -> Iterator[Any]:
    """The model in eval mode on that device. It is not copied, as it may fill half the memory."""
    settings, buffers = Settings.of_model(model), copy.deepcopy(dict(model.named_buffers()))
    before, home = settings.read(), next((each.device for each in model.parameters()), "cpu")
    try:
        yield model.eval().to(device)
    finally:
        settings.write(before)
        model.to(home)
        for name, buffer in buffers.items():
            owner, _, last = name.rpartition(".")
            model.get_submodule(owner)._buffers[last] = buffer


def own_copy(model: Any) -> Any:
    """A model that training may change. A lazy one copies what its config refers to by itself."""
    if isinstance(model, Lazy):
        model = copy.copy(model)
        model._constructor_extras = {
            key: own_copy(value) if isinstance(value, torch.nn.Module) else value
            for key, value in model._constructor_extras.items()
        }
        return model
    memo: dict[int, Any] = {}
    cells: list[types.CellType] = []
    modules = {id(module): module for module in model.modules()}
    for module in modules.values():
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        for value in (*vars(module).values(), *hooks):
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # As weight_norm leaves one.
                memo[id(value)] = value.detach().clone()
            elif type(value) is types.FunctionType and value.__closure__:
                # deepcopy shares functions, so a hook would go on using the first model.
                memo[id(value)], own = _with_new_cells(value)
                cells += own
    copied = copy.deepcopy(model, memo)
    for cell in cells:
        with suppress(ValueError):  # An empty cell.
            cell.cell_contents = memo.get(id(cell.cell_contents), cell.cell_contents)
    return copied


def _with_new_cells(function: Any) -> tuple[Any, tuple[types.CellType, ...]]:
    cells = tuple(types.CellType() for _ in function.__closure__)
    for new, old in zip(cells, function.__closure__, strict=True):
        with suppress(ValueError):
            new.cell_contents = old.cell_contents
    twin = types.FunctionType(function.__code__, function.__globals__, None, None, cells)
    twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return twin, cells
