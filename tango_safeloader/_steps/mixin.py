"""``SafeLoaderStep`` and its decorator."""

import functools
import inspect
import numbers
import time
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import numpy as np
from tango.common.dataset_dict import DatasetDictBase
from tango.format import Format
from tango.integrations.torch import TorchFormat
from tango.step import FunctionalStep, Step
from torch.utils.data import Dataset

from tango_safeloader._handles import kind_table
from tango_safeloader._handles.registration import enable_subclass
from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._loader.options import KEYS
from tango_safeloader._loader.step_defaults import StepDefaults, apply_defaults
from tango_safeloader._pickling.check.checker import refusals
from tango_safeloader._pickling.check.dry_run import DryRun
from tango_safeloader._pickling.modules import Imports
from tango_safeloader._steps.arguments import bind_loaders
from tango_safeloader._steps.base import CheckedStep, run_parameters, with_defaults
from tango_safeloader._steps.files_read import FilesRead
from tango_safeloader._steps.validation import DEFAULT, StepKeys, plan_step
from tango_safeloader._steps.waiting import log_waiting
from tango_safeloader._util import object_graph
from tango_safeloader._util.errors import (
    OpenForWriting,
    SafeLoaderWarning,
    UnpicklableError,
    format_problems,
)
from tango_safeloader._util.inputs import Raw, located, refuse_unknown
from tango_safeloader._util.patch import Patch
from tango_safeloader._workers.start.context import SafeContext

T = TypeVar("T")

DEFAULT_SEED = 42
_END = object()

_Count: TypeAlias = Raw[int | str | None]
_Options: TypeAlias = Raw[dict[str, Any] | None]

checking_only: ContextVar[bool] = ContextVar("checking_only", default=False)
"""Set by ``tango-safeloader check``, which reports on steps and does not run them."""


class SafeLoaderStep(CheckedStep[T]):
    """A step whose loaders work with any dataset and any number of workers.

    Use it alone, or list it first beside another step class. In its ``run()``, and in threads that
    it starts, ``SafeDataLoader`` and a ``Lazy[DataLoader]`` with no ``type`` get a seed and these
    keys, which are no part of the step's id.

    :param num_workers: The count for each loader that names none, but a stream's.
    :param worker_options: Likewise ``start_method``, ``prefetch_factor``, ``pin_memory``,
        ``persistent_workers``, ``timeout``, ``verify`` and ``fast_hdf5``.
    """

    _OPTIONAL_KEYS = {"num_workers": _Count, "worker_options": _Options}
    _MAY_FOLLOW_TORCH = True
    """Whether a ``run()`` with no ``seed`` may seed its loaders through ``torch.manual_seed``."""
    _given_keys: dict[str, Any]
    _defaults: StepDefaults | None = None

    def dataloader(self, dataset: Any, **options: Any) -> SafeDataLoader:
        """A ``SafeDataLoader`` with this step's worker settings, and a seed of its own."""
        if self._defaults is None:  # run() was called directly.
            self._defaults = self._defaults_for(self.kwargs)
        with running(self._defaults):
            refuse_unknown(options, KEYS, "loader option")
            return SafeDataLoader(dataset, **options)

    def _step_keys(self, kwargs: Mapping[str, Any]) -> StepKeys:
        return StepKeys.read(self._given_keys, with_defaults(type(self), kwargs))

    def _normalised_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Adjust the arguments: when the config is read, and again once other steps have run."""
        return arguments

    def _validate(self, name: str, kwargs: dict[str, Any]) -> None:
        kwargs.update(self._normalised_arguments(kwargs))
        ours = kwargs.keys() & self._OPTIONAL_KEYS.keys() - run_parameters(type(self)).keys()
        self._given_keys = {key: kwargs.pop(key) for key in sorted(ours)}
        keys = self._step_keys(kwargs)
        if checking_only.get():
            return
        plan = plan_step(with_defaults(type(self), kwargs), keys)
        methods = {each.start_method for each in plan.loaders + plan.implied if each.num_workers}
        if plan.ranks > 1 or methods:
            Imports.of_included()  # Reads the project's files for a clean start, before any edit.
        if not (plan.sent or methods or (keys.source == DEFAULT and not plan.loaders)):
            return  # The config says that nothing will go to another process.
        for method in filter(None, methods) if plan.ranks == 1 else ():  # Ranks start their own.
            SafeContext.for_loader(method, name).warm_up(*plan.objects.values())
        certain, possible = plan.problems(plan.reports())
        if certain:
            raise UnpicklableError.listing(certain, name)
        if possible and "fork" not in methods:
            message = f'step "{name}" has arguments that could not be sent to another process:'
            warnings.warn(f"{message}\n{format_problems(possible)}", SafeLoaderWarning, 2)

    def _to_params(self) -> dict[str, Any]:
        """For ``-j``, Tango makes a config from ``kwargs``, which our keys were taken out of."""
        return {**vars(self), "kwargs": {**self.kwargs, **self._given_keys}}

    def _run_with_work_dir(self, workspace: Any, needed_by: Step[Any] | None = None) -> T:
        # Only the call of run() is wrapped, since this method also runs the steps upstream.
        if "run" in vars(self):
            return super()._run_with_work_dir(workspace, needed_by)
        run, files = self.run, FilesRead(self, workspace)
        vars(self)["run"] = functools.wraps(run)(functools.partial(self._run_safely, run, files))
        try:
            return super()._run_with_work_dir(workspace, needed_by)
        finally:
            del vars(self)["run"]
            self._defaults = None

    def _run_safely(self, run: Callable[..., Any], files: FilesRead, /, **kwargs: Any) -> Any:
        defaults = self._defaults = self._defaults_for(kwargs)
        defaults.note_dataset = files.add
        files.add([value for name, value in kwargs.items() if "dataset" in name])
        kwargs = {name: bind_loaders(value, name, defaults) for name, value in kwargs.items()}
        started = time.perf_counter()
        with running(defaults):
            result = run(**self._normalised_arguments(kwargs))
        seconds = time.perf_counter() - started
        # Tango's cache reads any iterator to its end, except in torch's format.
        drained = self.cache_results and not isinstance(self.format, TorchFormat)
        if inspect.isgenerator(result) or (drained and issubclass(type(result), Iterator)):
            if hasattr(type(result), "write"):  # A file is an iterator too, and may be a writer.
                self._cacheable(result)
            return self._continue_safely(result, defaults, seconds, files)
        files.add(result if issubclass(type(result), (Dataset, DatasetDictBase)) else ())
        files.record()
        log_waiting(defaults, seconds)
        return self._cacheable(result)

    def _continue_safely(
        self, items: Any, defaults: StepDefaults, seconds: float, files: FilesRead
    ) -> Iterator[Any]:
        """A generator's body runs after ``run()`` has returned, perhaps within another step."""
        try:
            while True:
                self._defaults, started = defaults, time.perf_counter()
                with running(defaults):
                    item = next(items, _END)
                seconds += time.perf_counter() - started
                if item is _END:
                    break
                yield self._cacheable(item)
            files.record()
            log_waiting(defaults, seconds)
        finally:
            if inspect.isgenerator(items):
                items.close()

    def _defaults_for(self, kwargs: Mapping[str, Any]) -> StepDefaults:
        with located(f'step "{self.name}"'):
            keys = self._step_keys(kwargs)
        seed = with_defaults(type(self), kwargs).get("seed")
        defaults = StepDefaults(self.name, DEFAULT_SEED, keys.num_workers, keys.worker_options)
        if isinstance(seed, (numbers.Real, str)):
            defaults.seed = int(seed) if isinstance(seed, numbers.Integral) else str(seed)
        else:
            defaults.follows_torch = self._MAY_FOLLOW_TORCH
        return defaults

    def _cacheable(self, result: Any) -> Any:
        """Refuse files open for writing: Tango's cache would reopen them, and so empty them."""
        if self.cache_results and _may_hold_handles(result):
            dry_run = DryRun(result)
            for cls in {type(place.obj) for place in dry_run.places}:
                enable_subclass(cls)
            if writers := refusals(dry_run, "result", OpenForWriting):
                raise UnpicklableError.listing(writers, self.name, "cache {} in its result")
        return result


@contextmanager
def running(defaults: StepDefaults) -> Iterator[None]:
    """The stretch of a step's code in which loaders take its defaults, and errors its name."""
    with apply_defaults(defaults), located(f'step "{defaults.step}"'):
        yield


def serve_stock_steps() -> None:
    """For good: while any step runs, its plain loaders get our workers.

    A step that runs inside another thus never takes the outer one's seeds, which its id omits.
    """

    def in_a_scope(stock: Any) -> Any:
        @functools.wraps(stock)
        def run(step: Step[Any], *args: Any, **kwargs: Any) -> Any:
            with apply_defaults(StepDefaults(step.name, DEFAULT_SEED, is_safe=False)):
                return stock(step, *args, **kwargs)

        return run

    Patch(Step, "_run_with_work_dir", in_a_scope).apply()


def _may_hold_handles(result: Any) -> bool:
    """A look at C speed, since a generator step may yield millions of small items."""

    def needs_a_look(cls: type) -> bool:
        kind = kind_table.kind_of(cls)
        return cls is types.FunctionType or bool(kind and not kind.eager)

    def is_leaf(cls: type) -> bool:
        return issubclass(cls, (type, types.ModuleType, np.ndarray)) or needs_a_look(cls)

    leaves = object_graph.scan([result], is_leaf)[1].values()
    return any(needs_a_look(type(leaf)) or _holds_objects(leaf) for leaf in leaves)


def _holds_objects(leaf: Any) -> bool:
    return issubclass(type(leaf), np.ndarray) and leaf.dtype.hasobject


def safeloader_step(
    name: str | None = None,
    *,
    exist_ok: bool = False,
    bind: bool = False,
    deterministic: bool = True,
    cacheable: bool | None = None,
    version: str | None = None,
    format: Format[Any] = Step.FORMAT,
    skip_id_arguments: set[str] | None = None,
    metadata: dict[str, Any] | None = None,
) -> Callable[[Callable[..., T]], type[SafeLoaderStep[T]]]:
    """Tango's ``@step``, making a ``SafeLoaderStep``. Pass ``bind=True`` to get ``self``.

    >>> @safeloader_step(bind=True)
    ... def count_batches(self, rows: int) -> int:
    ...     return len(list(self.dataloader(range(rows), batch_size=4)))
    >>> count_batches(rows=10, num_workers=2).result()
    3
    """
    if callable(name):
        raise TypeError("Write @safeloader_step(), with parentheses.")

    def decorate(function: Callable[..., T]) -> type[SafeLoaderStep[T]]:
        attributes = {
            "__module__": function.__module__,
            "__doc__": function.__doc__,
            "WRAPPED_FUNC": function,
            "BIND": bind,
            "DETERMINISTIC": deterministic,
            "CACHEABLE": cacheable,
            "VERSION": version,
            "FORMAT": format,
            "SKIP_ID_ARGUMENTS": skip_id_arguments or set(),
            "METADATA": metadata or {},
        }
        cls = type(function.__name__, (SafeLoaderStep, FunctionalStep), attributes)
        return Step.register(name or function.__name__, exist_ok=exist_ok)(cls)

    return decorate
