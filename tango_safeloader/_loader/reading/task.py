"""What a loader asks of a reader, and what it gets back when that is more than a batch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data._utils.pin_memory import pin_memory

from tango_safeloader._loader.reading.comparison import Summary
from tango_safeloader._loader.reading.failures import Failure

Reading = dict[int | None, Summary]
"""What ``verify`` compares: each item by its place in the batch, and under ``None`` the batch."""


class Task(NamedTuple):
    """One batch to make. Any reader that is given it makes the same one."""

    position: int | None
    """Its place in the epoch, or in one reader's stream. ``None`` if it repeats another."""
    key: int | None = None
    """The seed of its random draws, if it has one."""
    indices: Any = None


class Bookmark(NamedTuple):
    """Where a stream that saves its own place is, by torchdata's protocol."""

    batches_read: int
    dataset_state: Any
    iterator_state: Any
    exhausted: bool
    generator_states: dict[str, Any] | None = None
    """The global generators that the stream draws from, unless they are the trainer's."""


@dataclass
class Outcome:
    """Takes a batch's place when there is more to tell the loader than the batch."""

    batch: Any = None
    kept: list[Any] | None = None
    """The indices that are in the batch, if some were skipped."""
    skipped: list[Failure] = field(default_factory=list)
    fatal: Failure | None = None
    reading: Reading | None = None
    generator_states: dict[str, Any] | None = None
    """For ``verify`` without a seed: the worker's generators just before it read the batch."""
    bookmark: Bookmark | None = None
    first_seen: tuple[int, int | None] | None = None
    """What identifies the first batch of a forked worker's stream."""
    is_end: bool = False
    """Whether the reader's stream has ended, so that there is no batch."""

    @classmethod
    def of(cls, result: Any) -> "Outcome":
        return result if type(result) is cls else cls(result)

    def pin_memory(self) -> "Outcome":
        self.batch = pin_memory(self.batch)
        return self
