"""The defaults that a running step gives to the loaders that are made while it runs."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from tango_safeloader._loader.seeds.streams import derive
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located
from tango_safeloader._util.patch import Patch
from tango_safeloader._workers.start.context import SafeContext


@dataclass(eq=False)
class StepDefaults:
    step: str
    seed: int | str
    num_workers: int | str = 0
    worker_options: dict[str, Any] = field(default_factory=dict)
    loaders_seeded: int = 0
    waited_seconds: float = 0
    most_workers: int = 0
    """The largest worker count among the loaders that the step has waited for."""

    def next_seed(self) -> int:
        with _lock:
            self.loaders_seeded += 1
            return derive(self.seed, "loader", self.loaders_seeded)

    def context(self) -> SafeContext:
        return SafeContext(self.worker_options.get("start_method") or "auto", self.step)


_lock = threading.RLock()
_in_context: ContextVar[StepDefaults | None] = ContextVar("step_defaults")
_running: list[StepDefaults | None] = []
_STARTED_BY = "_tango_safeloader_step"  # The attribute of a thread that a step started.


def current() -> StepDefaults | None:
    """The defaults of the step that is running in this thread, or that started this thread."""
    if not _running:
        return None
    step = _in_context.get(getattr(threading.current_thread(), _STARTED_BY, None))
    return step if step in _running else None


@contextmanager
def apply_defaults(defaults: StepDefaults | None) -> Iterator[None]:
    """Give safe loaders these defaults, and plain ones their context. ``None`` means no step's.

    The context is not made the process's default, where it would reach ``Pool`` as well.
    """
    token = _in_context.set(defaults)
    _running.append(defaults)
    try:
        with _CONTEXT_PATCH, _THREAD_PATCH:
            yield
    finally:
        _in_context.reset(token)
        _running.remove(defaults)


def note_wait(seconds: float, num_workers: int) -> None:
    """Count time spent waiting for a batch towards the running step's total."""
    if step := current():
        step.waited_seconds += seconds
        step.most_workers = max(step.most_workers, num_workers)


def require_length(dataset: Any) -> None:
    if not isinstance(dataset, IterableDataset) and not hasattr(type(dataset), "__len__"):
        raise InputError(
            f"the dataset, a {dataset.__class__.__name__}, has no __len__, so the loader cannot "
            "tell which indices to read. Define __len__, or give the loader a sampler."
        )


def _with_step_context(stock: Any) -> property:
    """``DataLoader.multiprocessing_context``, which gives the running step's where it is unset."""

    def get(loader: Any) -> Any:
        context, defaults = stock.__get__(loader), current()
        if context is not None or defaults is None or not loader.num_workers:
            return context
        if type(getattr(loader, "sampler", None)) is SequentialSampler:
            with located(f'step "{defaults.step}"'):
                require_length(loader.sampler.data_source)
        return defaults.context()

    return property(get, stock.__set__)


def _passing_on_the_step(stock: Any) -> Any:
    """``Thread.start``, which notes the running step: a new thread inherits no context."""

    @functools.wraps(stock)
    def start(thread: threading.Thread) -> None:
        if step := current():
            vars(thread)[_STARTED_BY] = step
        stock(thread)

    return start


_CONTEXT_PATCH = Patch(DataLoader, "multiprocessing_context", _with_step_context)
_THREAD_PATCH = Patch(threading.Thread, "start", _passing_on_the_step)
