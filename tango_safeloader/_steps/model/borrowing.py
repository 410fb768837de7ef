"""Leaving a step's model and datasets as they were, since Tango gives later steps the same ones."""

import copy
import types
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from tango.common.lazy import Lazy

from tango_safeloader._loader.wrappers import attributes_restored
from tango_safeloader._steps.model.settings import Settings
from tango_safeloader._util.object_graph import ATOMS, is_flat


@contextmanager
def borrowed_data(dataset: Any) -> Iterator[None]:
    """Undo what ``set_epoch`` and callbacks set on a dataset."""
    settings = Settings.of_data(dataset)
    before = settings.read()
    try:
        with attributes_restored(dataset):
            yield
    finally:
        settings.go_back_to(before)


@contextmanager
def borrowed_model(model: torch.nn.Module, device: torch.device) -> Iterator[Any]:
    """The model in eval mode on that device. It is not copied, as it may fill half the memory."""
    settings, buffers = Settings.of_model(model), copy.deepcopy(dict(model.named_buffers()))
    before, home = settings.read(), next((each.device for each in model.parameters()), "cpu")
    try:
        yield model.eval().to(device)
    finally:
        settings.go_back_to(before)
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
    for module in copied.modules():  # Since Python 3.14, deepcopy looks up no function in its memo.
        for held in (vars(module), module._forward_hooks, module._forward_pre_hooks):
            functions = {
                key: each for key, each in held.items() if type(each) is types.FunctionType
            }
            held.update({key: memo.get(id(each), each) for key, each in functions.items()})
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


def own_values(value: Any) -> Any:
    """An item or batch that code may change in place, though the dataset keeps the original."""
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) in (list, tuple):
        return type(value)(
            value if is_flat(value) and type(value[0]) in ATOMS else map(own_values, value)
        )
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        value.update({key: own_values(each) for key, each in value.items()})
    return value
