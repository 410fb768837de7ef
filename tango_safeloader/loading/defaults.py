"""What a running step lends to the loaders that are made while it runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from tango_safeloader.errors import InputError
from tango_safeloader.inputs import located
from tango_safeloader.loading.seeding import derive
from tango_safeloader.workers.context import SafeContext


@dataclass(eq=False)
class StepDefaults:
    step: str
    seed: int | str
    num_workers: int | str = 0
    worker_options: dict[str, Any] = field(default_factory=dict)
    loaders_seeded: int = 0

    def next_seed(self) -> int:
        with _lock:
            self.loaders_seeded += 1
            return derive(self.seed, "loader", self.loaders_seeded)

    def context(self) -> SafeContext:
        return SafeContext(self.worker_options.get("start_method") or "auto", self.step)


_lock = threading.RLock()
_here: ContextVar[tuple[StepDefaults | None, ...]] = ContextVar("step_defaults", default=())
_anywhere: list[StepDefaults | None] = []
_STOCK_CONTEXT: Any = vars(DataLoader)["multiprocessing_context"]


def current() -> StepDefaults | None:
    """A thread that a step started inherits no context, so it takes the newest running step."""
    return next(reversed(_here.get() or tuple(_anywhere)), None)


@contextmanager
def lend(defaults: StepDefaults | None) -> Iterator[None]:
    """Lend a step's defaults, and its context to plain loaders. ``None`` hides an outer step's.

    The context is not made the process's default, where it would reach ``Pool`` as well.
    """
    token = _here.set((defaults,))
    with _lock:
        _anywhere.append(defaults)
        DataLoader.multiprocessing_context = _LENT_CONTEXT  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        _here.reset(token)
        with _lock:
            del _anywhere[len(_anywhere) - 1 - _anywhere[::-1].index(defaults)]
            if not _anywhere:
                DataLoader.multiprocessing_context = _STOCK_CONTEXT  # type: ignore[method-assign]


def require_length(dataset: Any) -> None:
    if not isinstance(dataset, IterableDataset) and not hasattr(type(dataset), "__len__"):
        raise InputError(
            f"the dataset, a {dataset.__class__.__name__}, has no __len__, so the loader cannot "
            "tell which indices to read. Define __len__, or give the loader a sampler."
        )


def _lent_context(loader: Any) -> Any:
    context, defaults = _STOCK_CONTEXT.fget(loader), current()
    if context is not None or defaults is None or not loader.num_workers:
        return context
    if type(getattr(loader, "sampler", None)) is SequentialSampler:
        with located(f'step "{defaults.step}"'):
            require_length(loader.sampler.data_source)
    return defaults.context()


_LENT_CONTEXT = property(_lent_context, _STOCK_CONTEXT.fset)
