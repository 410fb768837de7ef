"""The defaults that a running step gives to the loaders that are made while it runs."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from tango_safeloader._loader.seeds.seeding import derive
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located
from tango_safeloader._util.patch import Patch, at_fork
from tango_safeloader._workers.start.context import SafeContext


@dataclass(eq=False)
class StepDefaults:
    """One run of a step. A stock step has one too, which gives plain loaders our workers."""

    step: str
    seed: int | str
    num_workers: int | str = 0
    worker_options: dict[str, Any] = field(default_factory=dict)
    loaders_seeded: int = 0
    waited_seconds: float = 0
    worked_seconds: float = 0
    """The time that workers have spent making the batches, all together."""
    storage_seconds: float = 0
    """How much of that time, or of ``waited_seconds`` with no workers, went on slow storage."""
    most_workers: int = 0
    """The largest worker count among the loaders that the step has waited for."""
    is_safe: bool = True
    """False for a stock step, whose safe loaders take nothing from it."""
    follows_torch: bool = False
    """Whether ``seed`` becomes the one that the step gives to ``torch.manual_seed``."""
    splits_rows: bool = False
    """Whether all ranks read each loader in step, so that it splits even if it does not shuffle."""
    note_dataset: Callable[[Any], Any] = id
    """Is told the dataset of each safe loader."""

    def next_seed(self) -> int:
        with _lock:
            self.loaders_seeded += 1
            return derive(self.seed, "loader", self.loaders_seeded)

    def context(self) -> SafeContext:
        context = SafeContext.for_loader(self.worker_options.get("start_method", "auto"), self.step)
        context.fast_hdf5 = self.worker_options.get("fast_hdf5", True)
        return context


_lock = threading.RLock()
_in_context: ContextVar[StepDefaults | None] = ContextVar("step_defaults")
_running: list[StepDefaults] = []
# Another thread may hold the lock at a fork, and would never release it in the child.
at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))
_STARTED_BY = "_tango_safeloader_step"  # The attribute of a thread that a step started.


def current() -> StepDefaults | None:
    """The defaults of the ``SafeLoaderStep`` that is running, if one is."""
    return step if (step := _any_step()) and step.is_safe else None


def _any_step() -> StepDefaults | None:
    """The step that is running in this thread, or that started this thread."""
    if not _running:
        return None
    step = _in_context.get(getattr(threading.current_thread(), _STARTED_BY, None))
    return step if step in _running else None


@contextmanager
def apply_defaults(defaults: StepDefaults) -> Iterator[None]:
    """Give safe loaders these defaults, and plain ones their context.

    The context is not made the process's default, where it would reach ``Pool`` as well.
    """
    token = _in_context.set(defaults)
    _running.append(defaults)
    try:
        with _CONTEXT_PATCH, _THREAD_PATCH, _SEED_PATCH:
            yield
    finally:
        _in_context.reset(token)
        _running.remove(defaults)


def note_wait(seconds: float, num_workers: int) -> None:
    """Count time spent waiting for a batch towards the running step's total."""
    if step := current():
        step.waited_seconds += seconds
        step.most_workers = max(step.most_workers, num_workers)


def note_work(seconds: float, on_storage: float) -> None:
    if step := current():
        step.worked_seconds += seconds
        step.storage_seconds += on_storage


def require_length(dataset: Any) -> None:
    if not isinstance(dataset, IterableDataset) and not hasattr(type(dataset), "__len__"):
        raise InputError(
            f"the dataset, a {dataset.__class__.__name__}, has no __len__, so the loader cannot "
            "tell which indices to read. Define __len__, or give the loader a sampler."
        )


def has_torchs_iterator(loader: DataLoader[Any]) -> bool:
    """False for a subclass with an iterator of its own, such as torchdata's."""
    return type(loader)._get_iterator is DataLoader._get_iterator


def _with_step_context(stock: Any) -> property:
    """``DataLoader.multiprocessing_context``, which gives the running step's where it is unset."""

    def get(loader: Any) -> Any:
        context, defaults = stock.__get__(loader), _any_step()
        if context is not None or defaults is None or not loader.num_workers:
            return context
        if not (defaults.is_safe or has_torchs_iterator(loader)):
            return None
        if type(getattr(loader, "sampler", None)) is SequentialSampler:
            with located(f'step "{defaults.step}"'):
                require_length(loader.sampler.data_source)
        return defaults.context()

    return property(get, stock.__set__)


def _passing_on_the_step(stock: Any) -> Any:
    """``Thread.start``, which notes the running step: a new thread inherits no context."""

    @functools.wraps(stock)
    def start(thread: threading.Thread) -> None:
        if step := _any_step():
            vars(thread)[_STARTED_BY] = step
        stock(thread)

    return start


def _noting_the_seed(stock: Any) -> Any:
    """``torch.cuda.manual_seed_all``, which ``torch.manual_seed`` calls however it was imported."""

    @functools.wraps(stock)
    def manual_seed_all(seed: int) -> None:
        if (step := current()) and step.follows_torch:
            step.seed = int(seed)
        stock(seed)

    return manual_seed_all


_SEED_PATCH = Patch(torch.cuda, "manual_seed_all", _noting_the_seed)
_CONTEXT_PATCH = Patch(DataLoader, "multiprocessing_context", _with_step_context)
_THREAD_PATCH = Patch(threading.Thread, "start", _passing_on_the_step)
