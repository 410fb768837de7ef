"""From an ``IterableDataset`` to batches, in a worker or, with no workers, in the parent."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from tango_safeloader._loader.contents import holders_of, search
from tango_safeloader._loader.reading.batch_digest import batch_digest
from tango_safeloader._loader.reading.failures import Failure
from tango_safeloader._loader.reading.task import Bookmark, Outcome, Task
from tango_safeloader._loader.seeds.seeding import Streams, derive, name_twins
from tango_safeloader._pickling.check.problems import class_of
from tango_safeloader._util.errors import InputError


def is_stateful(obj: Any) -> bool:
    """Whether an object follows torchdata's protocol. A ``Module``'s methods mean its weights."""
    cls = class_of(obj)
    has_methods = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
    return has_methods and not issubclass(cls, torch.nn.Module)


@dataclass(frozen=True)
class Deal:
    """One reader's batches of a stream that all read whole: ``first``, then every ``step``-th."""

    first: int
    step: int
    seed: int
    """The same for all readers, so that a stream which shuffles has the same order in each."""


@dataclass
class StreamOpening:
    """How one reader reads its stream in one pass."""

    batch_size: int | None
    drop_last: bool
    deal: Deal | None = None
    bookmark: Bookmark | None = None
    may_be_at_end: bool = False
    """Whether the dataset was loaded with its state from the end of a pass."""
    first_seen: tuple[int, int | None] = (0, None)
    """``identify`` of the first batch that was delivered, for a reader that must take over."""


class StreamReader:
    """A task names a batch by its number, and the reader reads on up to that one."""

    def __init__(self, dataset: Any, collate_fn: Any, opening: StreamOpening) -> None:
        self._dataset, self._collate_fn, self._opening = dataset, collate_fn, opening
        self._read, self._exhausted = 0, False
        self._streams, self._collating = Streams({}), Streams({})
        is_shared = opening.deal and opening.deal.step > 1
        if opening.deal:
            stored = search(holders_of(dataset, None)).generators
            self._streams = Streams(stored, name_twins(stored, {}))
            self._streams.seed(opening.deal.seed)
            stored = search({"collate_fn": collate_fn}).generators
            self._collating = Streams(stored, name_twins(stored, {}))
        if mark := opening.bookmark:
            self._read, self._exhausted = mark.batches_read, mark.exhausted
            _load_state(dataset, mark.dataset_state)
            self._streams.load(mark.generator_states or {})
        before = Bookmark(0, _state_of(dataset), None, False) if is_shared and not mark else mark
        self._items = iter(dataset)
        if mark:  # A stream that is its own iterator may have gone back to its start.
            is_own = self._items is dataset
            _load_state(self._items, mark.dataset_state if is_own else mark.iterator_state)
        self.has_state = is_stateful(dataset) or is_stateful(self._items)
        self._start = before if is_shared else None
        """A stream may drop a buffer when it resumes. Readers that did so at different places
        would disagree on the batches, so those that share a stream all resume from its start."""

    def fetch(self, task: Task) -> Any:
        """The batch, or an ``Outcome`` for the stream's end or an error."""
        deal, number = self._opening.deal, task.position or 0
        wanted = deal.first + number * deal.step if deal else number
        try:
            while items := self._next_items():
                if not deal:  # Also those that are passed over, for the collator's random draws.
                    batch = self._collate(items)
                elif self._read > wanted or self._read == self._opening.first_seen[0]:
                    batch = self._collating.call_and_restore(self._collate, items, deal.seed)
                else:
                    continue
                if self._read > wanted:
                    return batch
                if self._read == self._opening.first_seen[0]:
                    self._require_as_seen(batch)
        except StopIteration:  # torch lets a collator end a stream.
            self._exhausted = True
        except Exception as error:
            event = f"The IterableDataset or collate_fn failed in its batch {wanted}."
            return Outcome(fatal=Failure(event, [], error))
        return Outcome(is_end=True)

    def identify(self, batch: Any) -> tuple[int, int | None]:
        """How far the stream has been read, and the digest of the batch that was made last."""
        return self._read, batch_digest(batch)

    def _require_as_seen(self, batch: Any) -> None:
        if self.identify(batch) != self._opening.first_seen:
            raise InputError(
                "The stream gives other batches each time it is read, so clean workers cannot go "
                'on where the forked ones stopped. Set start_method: "forkserver".'
            )

    def bookmark(self, with_generators: bool) -> Bookmark:
        return self._start or Bookmark(
            self._read,
            _state_of(self._dataset),
            None if self._items is self._dataset else _state_of(self._items),
            self._exhausted,
            self._streams.export() if with_generators else None,
        )

    def _next_items(self) -> list[Any]:
        """Those of the next batch. There are none at the end."""
        size, is_first = self._opening.batch_size or 1, not self._read
        self._read += 1
        items = [] if self._exhausted else self._take(size)
        if not items and is_first and self._opening.may_be_at_end:
            self._items = iter(self._dataset)  # It has now ended the pass that it was saved in.
            items = self._take(size)
        self._exhausted = len(items) < size
        return [] if self._exhausted and self._opening.drop_last else items

    def _take(self, count: int) -> list[Any]:
        """Not by ``islice``, whose ``iter()`` would rewind a stream that is its own iterator."""
        items: list[Any] = []
        with suppress(StopIteration):
            while len(items) < count:
                items.append(next(self._items))
        return items

    def _collate(self, items: list[Any], seed: int | None = None) -> Any:
        # Only one reader collates a dealt batch, so it must not draw from the stream's generators.
        if seed is not None:
            self._collating.seed(derive(seed, self._read))
        return self._collate_fn(items if self._opening.batch_size else items[0])


def _state_of(obj: Any) -> Any:
    return copy.deepcopy(obj.state_dict()) if is_stateful(obj) else None


def _load_state(obj: Any, state: Any) -> None:
    if state is not None and is_stateful(obj):
        obj.load_state_dict(copy.deepcopy(state))
