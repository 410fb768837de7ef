"""The loaders, datasets and results of other steps that are among a step's arguments."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from tango.common import FromParams, Params, RegistrableFunction
from tango.common.dataset_dict import DatasetDictBase
from tango.common.from_params import create_kwargs
from tango.common.lazy import Lazy
from tango.integrations.torch import DataLoader
from tango.step import Step, StepIndexer, WithUnresolvedSteps

from tango_safeloader._dataset.dataset import HDF5Dataset
from tango_safeloader._loader import components, step_defaults
from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._loader.seeds.seeding import derive
from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located
from tango_safeloader._util.object_graph import is_flat

_SEQUENCES = (list, tuple, set, frozenset)


def leaves(arguments: Mapping[str, Any], into_lazy: bool = False) -> Iterator[tuple[str, Any]]:
    """Each value in the arguments, with its path. Only plain containers are looked into."""

    def visit(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        cls = type(value)
        if into_lazy and issubclass(cls, Lazy):
            yield from visit(path, value._params)
            yield from visit(path, value._constructor_extras)
        elif into_lazy and issubclass(cls, WithUnresolvedSteps):
            yield from visit(path, (value.args, value.kwargs))
        elif issubclass(cls, (dict, Params)) and not issubclass(cls, torch.utils.data.Dataset):
            for key, item in value.items():
                yield from visit(f"{path}[{key!r}]", item)
        elif issubclass(cls, _SEQUENCES) and not issubclass(cls, torch.utils.data.Dataset):
            for index, item in enumerate(() if is_flat(value) else value):
                yield from visit(f"{path}[{index}]", item)
        else:
            yield path, value

    for name, value in arguments.items():
        yield from visit(name, value)


def steps_in(value: Any) -> Iterator[Step[Any]]:
    """The steps whose results a value is, or holds."""
    for _, leaf in leaves({"": value}, into_lazy=True):
        if issubclass(type(leaf), (Step, StepIndexer)):
            yield leaf if isinstance(leaf, Step) else leaf.step


def is_pending(value: Any) -> bool:
    """Whether a value is, or holds, the result of a step that has yet to run."""
    return next(steps_in(value), None) is not None


def lazy_keys(lazy: Lazy[Any]) -> dict[str, Any]:
    """What the config says of a lazy object."""
    params = lazy._params
    return {"type": params} if isinstance(params, str) else dict(Params(params).as_dict(quiet=True))


def is_lazy_loader(value: Any) -> bool:
    if not issubclass(type(value), Lazy):
        return False
    cls = getattr(value._constructor, "__origin__", value._constructor)
    return isinstance(cls, type) and issubclass(cls, torch.utils.data.DataLoader)


def loader_config(lazy: Lazy[Any], safe_by_default: bool) -> tuple[Any, dict[str, Any]]:
    """The class that a lazy loader will build, and its keys other than ``type``."""
    keys = lazy_keys(lazy)
    cls = getattr(lazy._constructor, "__origin__", lazy._constructor)
    if (choice := keys.pop("type", None)) is not None:
        cls = components.resolve_type(choice, DataLoader)
    elif safe_by_default and cls in (DataLoader, torch.utils.data.DataLoader):
        cls = SafeDataLoader
    return cls, keys


class StepLoader(Lazy[Any]):
    """A lazy loader that carries its step's settings, as distributed ranks never see the step."""

    _source: tuple[StepDefaults, str] | None = None
    """The step's own defaults, if their seed may yet change, and this argument's path."""

    def __init__(self, lazy: Lazy[Any], path: str, step: StepDefaults) -> None:
        cls, keys = loader_config(lazy, safe_by_default=True)
        if isinstance(cls, type) and issubclass(cls, SafeDataLoader):
            super().__init__(cls, Params(keys), lazy._constructor_extras)
        else:
            super().__init__(lazy._constructor, lazy._params, lazy._constructor_extras)
        self._step = replace(step, seed=derive(step.seed, path), loaders_seeded=0)
        if step.follows_torch:
            self._step.follows_torch, self._source = False, (step, path)

    def construct(self, **kwargs: Any) -> Any:
        if self._source:
            self._step.seed = derive(self._source[0].seed, self._source[1])
        with step_defaults.apply_defaults(self._step), located(f'step "{self._step.step}"'):
            loader = super().construct(**kwargs)
            if loader.num_workers:
                # Store the step's context: a rank iterates with no step running to supply it.
                loader.multiprocessing_context = loader.multiprocessing_context
        return loader


def bind_loaders(value: Any, path: str, step: StepDefaults) -> Any:
    """``value``, with each lazy or ready-made loader in it given the step's defaults."""
    if is_lazy_loader(value):
        return StepLoader(value, path, step)
    if issubclass(type(value), SafeDataLoader):
        with step_defaults.apply_defaults(step):
            return value._for_current_step()
    if type(value) is dict:
        return {key: bind_loaders(item, f"{path}[{key!r}]", step) for key, item in value.items()}
    if type(value) in (list, tuple) and not is_flat(value):
        return type(value)(bind_loaders(item, f"{path}[{i}]", step) for i, item in enumerate(value))
    return value


def is_unbuilt(split: Any) -> bool:
    """Whether a split is still as a config wrote it: ``{type: ...}``, or a reference with a key."""
    is_inline = type(split) is dict and isinstance(split.get("type"), str)
    return is_inline or type(split) is StepIndexer


def with_datasets_built(arguments: dict[str, Any]) -> dict[str, Any]:
    """Build each split of ``dataset_dict`` that is written as ``{type: ...}``. Tango does not."""
    splits: Any = arguments.get("dataset_dict")
    given = getattr(splits, "splits", None) if isinstance(splits, DatasetDictBase) else None
    if type(given) is not dict or not any(map(is_unbuilt, given.values())):
        return arguments
    if is_pending(list(filter(is_unbuilt, given.values()))):
        # Tango would leave a reference with a key unresolved. The rest is built once it has run.
        later = WithUnresolvedSteps(type(splits), splits=given, metadata=splits.metadata)
        return {**arguments, "dataset_dict": later}
    built = {
        name: _build_dataset(f"dataset_dict[{name!r}]", split) if is_unbuilt(split) else split
        for name, split in given.items()
    }
    return {**arguments, "dataset_dict": replace(splits, splits=built)}


def _build_dataset(path: str, spec: dict[str, Any]) -> Any:
    make, keys = components.resolve(path, spec, RegistrableFunction)
    make = getattr(make, "WRAPPED_FUNC", make)
    with located(path):
        if isinstance(make, type) and issubclass(make, FromParams):
            keys = create_kwargs(make.__init__, make, Params(keys))  # type: ignore[arg-type]
        elif isinstance(make, type) and issubclass(make, HDF5Dataset) and "transform" in keys:
            keys["transform"] = components.build_callable("transform", keys["transform"])
        try:
            inspect.signature(make).bind(**keys)
        except TypeError as error:
            raise InputError(f"{spec['type']}: {error}.") from None
        return make(**keys)
