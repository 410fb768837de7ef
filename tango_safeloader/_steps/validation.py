"""What can be known of a step's loaders and datasets before anything runs."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from tango.common import RegistrableFunction
from tango.common.dataset_dict import DatasetDictBase
from tango.common.lazy import Lazy
from tango.integrations.torch import DataCollator, DataLoader, Sampler
from torch.utils.data import Dataset, IterableDataset

from tango_safeloader._loader import components
from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._loader.options import KEYS, WORKER_OPTIONS, read_options, worker_count
from tango_safeloader._pickling.check.checker import Report, report_on
from tango_safeloader._pickling.check.dry_run import DryRun, StockDryRun
from tango_safeloader._pickling.check.problems import Cures, class_of
from tango_safeloader._steps.arguments import is_lazy_loader, is_pending, leaves, loader_config
from tango_safeloader._util.errors import InputError, Problem
from tango_safeloader._util.inputs import located, refuse_unknown
from tango_safeloader._util.object_graph import ATOMS

DEFAULT = "the default"
_VARIABLE = "TANGO_SAFELOADER_NUM_WORKERS"
_SENT_BY_NAME = ("dataset", "collat", "worker_init")
_SAFE_ONLY = ("start_method", "seed", "verify", "fast_hdf5", "skip_errors", "shard")
_COMPONENTS = {
    "sampler": Sampler,
    "batch_sampler": Sampler,
    "collate_fn": DataCollator,
    "worker_init_fn": RegistrableFunction,
}


@dataclass(frozen=True)
class StepKeys:
    """The step keys ``num_workers`` and ``worker_options``, and where the count came from."""

    num_workers: int | str = 0
    source: str = DEFAULT
    worker_options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, given: Mapping[str, Any], run_arguments: Mapping[str, Any]) -> "StepKeys":
        options = given.get("worker_options") or {}
        if not isinstance(options, Mapping):
            raise InputError(f"worker_options must be an object; got {options!r}.")
        with located("worker_options"):
            refuse_unknown(options, WORKER_OPTIONS)
            options = {k: v for k, v in read_options(options).items() if v is not None}
        for source, name, value in (
            ("the step", "num_workers", given.get("num_workers")),
            ("run()", "num_workers", run_arguments.get("num_workers")),
            (_VARIABLE, _VARIABLE, os.environ.get(_VARIABLE, "").strip() or None),
        ):
            if value is not None and not is_pending(value):
                return cls(worker_count(name, value), source, options)
        return cls(worker_options=options)


@dataclass
class LoaderPlan:
    """How one of a step's loaders will run, and where its worker count comes from."""

    path: str
    is_safe: bool
    num_workers: int | str
    source: str
    start_method: str | None
    """``None`` for a plain loader that names a context, and so uses the standard pickler."""


@dataclass
class StepPlan:
    """A step's loaders, and the objects that must be able to reach another process."""

    loaders: list[LoaderPlan] = field(default_factory=list)
    implied: list[LoaderPlan] = field(default_factory=list)
    """What a loader that ``run()`` makes would get."""
    objects: dict[str, Any] = field(default_factory=dict)
    """Datasets, collators and samplers that exist already, by path."""
    pending: list[str] = field(default_factory=list)
    """The paths of datasets, collators and samplers that only a run will make."""
    ranks: int = 1
    sent: set[str] = field(default_factory=set)
    """The paths of the objects that are sure to be pickled."""

    def datasets(self) -> dict[str, Any]:
        return {path: obj for path, obj in self.objects.items() if is_dataset(obj)}

    def reports(self) -> dict[str, Report]:
        with_workers = [loader for loader in self.loaders if loader.num_workers]
        methods = [loader.start_method for loader in with_workers or self.loaders]
        ours = any(methods) or not methods
        dry_run = DryRun if ours else StockDryRun
        cures = Cures.LAZY if self.ranks > 1 else Cures.LAZY_OR_FORK  # Ranks are never forked.
        return {path: report_on(dry_run(obj), path, cures) for path, obj in self.objects.items()}

    def problems(self, reports: Mapping[str, Report]) -> tuple[list[Problem], list[Problem]]:
        """The problems that will stop the step, and those that only might."""
        found = [(path in self.sent, p) for path in reports for p in reports[path].problems]
        return [p for sent, p in found if sent], [p for sent, p in found if not sent]


def plan_step(arguments: Mapping[str, Any], keys: StepKeys | None) -> StepPlan:
    """Raises ``InputError`` for a bad option. ``keys`` is ``None`` for a stock step."""
    ranks = arguments.get("device_count")
    plan = StepPlan(ranks=ranks if type(ranks) is int else 1)
    if keys is not None:
        plan.implied = [_plan_loader("self.dataloader()", True, {}, keys)]
    for path, value in leaves(arguments):
        if is_lazy_loader(value):
            with located(path):
                _add_lazy_loader(plan, path, value, keys)
        elif issubclass(type(value), torch.utils.data.DataLoader):
            _add_built_loader(plan, path, value, keys)
    for name, value in arguments.items():
        for path, obj in _data_in(name, value, arguments if plan.ranks == 1 else {}):
            if is_pending(obj) or issubclass(type(obj), Lazy):
                plan.pending.append(path)
            else:
                plan.objects[path] = obj
    plan.sent = {path for path, obj in plan.objects.items() if _is_sent(path, obj, plan, keys)}
    return plan


def split_names(arguments: Mapping[str, Any]) -> list[str]:
    """The splits that keys such as ``train_split`` name, the training split first."""
    keys = sorted(arguments, key=lambda key: key != "train_split")
    given = (arguments[key] for key in keys if key == "split" or key.endswith("_split"))
    return [name for name in given if isinstance(name, str)]


def _add_lazy_loader(plan: StepPlan, path: str, lazy: Lazy[Any], keys: StepKeys | None) -> None:
    cls, given = loader_config(lazy, safe_by_default=keys is not None)
    is_safe = isinstance(cls, type) and issubclass(cls, SafeDataLoader)
    everything = lazy._constructor_extras | given
    known = {key: value for key, value in everything.items() if not is_pending(value)}
    plan.pending += [f"{path}.{key}" for key in given if key not in known]
    options = known
    if cls in (SafeDataLoader, DataLoader):
        refuse_unknown(given, [key for key in KEYS if is_safe or key not in _SAFE_ONLY])
        options = read_options(known)
        for name, registry in _COMPONENTS.items():
            if components.is_spec(known.get(name)):
                components.check_arguments(name, known[name], registry)
    if cls is DataLoader:
        _try_stock_loader(known)
    loader = _plan_loader(path, is_safe, options, keys)
    plan.loaders.append(loader)
    for name in ("dataset", "collate_fn", "worker_init_fn"):
        value = known.get(name)
        if name in _COMPONENTS and components.is_spec(value):
            if not loader.num_workers:
                continue
            try:
                value = components.build_callable(name, value, _COMPONENTS[name])
            except OSError:  # It may read a file that an earlier step writes.
                plan.pending.append(f"{path}.{name}")
                continue
            except TypeError as error:
                raise InputError(f"{name}: {error}") from None
        if value is not None:
            plan.objects[f"{path}.{name}"] = value


def _try_stock_loader(options: Mapping[str, Any]) -> None:
    """A stock loader is stricter than ours about types and combinations, so build one."""
    plain = {key: value for key, value in options.items() if key not in (*_COMPONENTS, "dataset")}
    try:
        torch.utils.data.DataLoader([0], **plain)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        message = f'a stock loader refuses {plain}: {error} Try type: "safeloader".'
        raise InputError(message) from None


def _add_built_loader(plan: StepPlan, path: str, loader: Any, keys: StepKeys | None) -> None:
    is_safe = isinstance(loader, SafeDataLoader)
    options = read_options(loader._given) if is_safe and loader._given else vars(loader)
    plan.loaders.append(_plan_loader(path, is_safe, options, keys))
    plan.objects |= {f"{path}.{name}": getattr(loader, name) for name in ("dataset", "collate_fn")}


def _plan_loader(
    path: str, is_safe: bool, options: Mapping[str, Any], keys: StepKeys | None
) -> LoaderPlan:
    count, source = options.get("num_workers"), "the loader"
    if count is None:
        count, source = (keys.num_workers, keys.source) if keys and is_safe else (0, DEFAULT)
    method = options.get("start_method")
    if context := options.get("multiprocessing_context"):
        method = getattr(context, "start_method", context.get_start_method()) if is_safe else None
    elif method is None:
        method = (keys.worker_options if keys else {}).get("start_method", "auto")
    return LoaderPlan(path, is_safe, count, source, method)


def _data_in(name: str, value: Any, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """What in one argument may go to a worker, going by its type or the argument's name."""
    if issubclass(type(value), DatasetDictBase):
        named = split_names(arguments)
        for split in value:
            if split in named or not named:
                yield f"{name}[{split!r}]", value[split]
        return
    by_name = any(word in name for word in _SENT_BY_NAME)
    for path, leaf in leaves({name: value}):
        cls = class_of(leaf)
        if cls in ATOMS or is_lazy_loader(leaf) or issubclass(cls, torch.utils.data.DataLoader):
            continue
        if by_name or issubclass(cls, (Dataset, DataCollator, torch.utils.data.Sampler)):
            yield path, leaf


def is_dataset(obj: Any) -> bool:
    return issubclass(class_of(obj), Dataset) or hasattr(class_of(obj), "__getitem__")


def _is_sent(path: str, obj: Any, plan: StepPlan, keys: StepKeys | None) -> bool:
    cls = class_of(obj)
    if issubclass(cls, torch.utils.data.Sampler) or not (is_dataset(obj) or callable(obj)):
        return False  # Samplers run in the parent.
    owners = [loader for loader in plan.loaders if path.startswith(f"{loader.path}.")]
    if plan.ranks > 1 and keys is not None:
        return True
    streams = issubclass(cls, IterableDataset)
    return any(
        loader.num_workers
        and loader.start_method != "fork"
        and (keys is not None or loader.start_method != "auto")  # No config check would refuse it.
        and not (streams and loader.source != "the loader")
        for loader in owners or plan.loaders or plan.implied
    )
