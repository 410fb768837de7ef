"""One pass over a loader's data, as its iterator sees it: a source of tasks, and their keeper."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from tango_safeloader._loader.plan import PassPlan
from tango_safeloader._loader.reading.task import Task
from tango_safeloader._loader.seeds.seeding import derive

NO_BATCH: Any = object()
"""What ``accept`` gives when there is nothing to deliver, and the next result is to be taken."""


class Epoch(ABC):
    """Knows what has been asked for and delivered, and so how to resume.

    A *reader* is a worker, by its id, or the main process as reader 0.
    """

    indices: Any = None
    """Those of the samples in the latest batch, if it was made from any."""
    is_repeat = False
    first_reader = 0
    may_repeat = False
    """Whether it may have more tasks after ``next_task`` has given ``None``."""

    def __init__(self, plan: PassPlan, number: int) -> None:
        self.plan, self.number = plan, number
        self.position, self.finished = 0, False
        self.skipped: list[Any] = []
        self.rank, self.world_size = plan.seeded_as
        self.key = None if plan.seed is None else derive(plan.seed, self.rank, number)
        # With a seed, the workers' base seed is not drawn from the trainer's stream.
        self.generator = plan.generator if self.key is None else seeded_generator(self.key)

    @abstractmethod
    def start(self) -> None:
        """What ``iter(sampler)`` is to torch's loader."""

    @abstractmethod
    def next_task(self, reader: int) -> Task | None:
        """``None`` if there is no more for that reader to do."""

    @abstractmethod
    def accept(self, reader: int, task: Task, result: Any) -> Any:
        """The batch in a reader's result, or ``NO_BATCH``. It raises what the reader met."""

    @abstractmethod
    def pass_over(self, reader: int, task: Task) -> None:
        """The user goes on after that task's error. Until now, resuming would have repeated it."""

    @abstractmethod
    def save(self, started: bool) -> dict[str, Any]:
        """Its part of a loader's state. If not ``started``, the pass is yet to begin."""

    @abstractmethod
    def load(self, state: dict[str, Any]) -> None:
        """A state without the keys of ``save`` gives only the position."""

    def call_here(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call it with the global generators that this pass has in the main process."""
        return function(*args)

    def finish(self) -> None:
        self.finished = True


def seeded_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
