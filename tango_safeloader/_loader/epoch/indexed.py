"""One pass over a loader: what has been asked for, delivered and skipped, and how to resume it."""

import copy
import logging
import sys
import warnings
from collections.abc import Container, Iterator, Sized
from contextlib import suppress
from typing import Any

import torch
import xxhash

from tango_safeloader._loader.epoch.order import Order
from tango_safeloader._loader.epoch.plain_data import from_plain, to_plain
from tango_safeloader._loader.reading.diagnosis import Diagnosis
from tango_safeloader._loader.reading.failures import Failure, PackedError
from tango_safeloader._loader.reading.fetcher import Outcome, Task
from tango_safeloader._loader.seeds.streams import derive, draw_seed
from tango_safeloader._loader.wrappers import show_indices
from tango_safeloader._util.errors import SafeLoaderWarning, SampleError
from tango_safeloader._util.machine import rank_and_world_size

logger = logging.getLogger("tango_safeloader")

NO_BATCH: Any = object()
"""What ``accept`` gives when there is nothing to deliver, and the next result is to be taken."""


class Epoch:
    """What the passes over both kinds of dataset have in common.

    It must not refer to the loader, which refers to it: the cycle would keep workers alive.
    """

    indices: Any = None
    is_repeat = False
    owed = 0

    def __init__(self, loader: Any, number: int) -> None:
        self.number, self.position, self.finished = number, 0, False
        self.skipped: list[Any] = []
        self.rank, self.world_size = rank_and_world_size()
        self.key = None if loader.seed is None else derive(loader.seed, self.rank, number)
        # Or torch would draw the workers' base seed from the trainer's stream.
        self.generator = loader.generator if self.key is None else _generator(self.key)

    def finish(self) -> None:
        self.finished = True


class IndexedEpoch(Epoch):
    """A pass over a map-style dataset. To torch it is the sampler, which gives tasks."""

    def __init__(self, loader: Any, number: int, as_arrays: bool = False) -> None:
        super().__init__(loader, number)
        self.diagnosis: Diagnosis | None = None
        self._order = Order(loader, number, as_arrays)
        self._batched, self._skip_limit = loader._auto_collation, loader.skip_errors
        if self.key is None and self._skip_limit:
            self.key = derive(_next_seed_of(loader.generator), self.rank, number)
        self._failures: dict[str, str] = {}  # What was logged of each skipped index, by its repr.
        self._spare: Any = None  # Indices to read again, for each batch that this rank is `owed`.
        self._sent: dict[int, tuple[int | None, Task]] = {}  # Position and task, by torch's count.
        self._count = 0
        self._later_done: set[int] = set()  # Positions delivered early, with in_order=False.
        self._last: tuple[int, Any] | None = None  # The latest position delivered, and its indices.
        self._expected: list[int] | None = None  # That position and a digest, from a loaded state.
        # For a sampler that saves its own place, which is ahead of ours by the workers' tasks.
        self._ahead: dict[int, Any] = {}
        self._drawn, self._exhausted, self._sampler_state = 0, False, None

    def __len__(self) -> int:
        return len(self._order.index_sampler)

    def __iter__(self) -> Iterator[Task]:
        if self._order.stateful is not None:
            self._numbered = self._from_stateful(self._order.batches(0))
        else:
            start = min(self.position, self._expected[0]) if self._expected else self.position
            self._numbered = enumerate(self._order.batches(start), start)
            if self.position or self._later_done:
                self._numbered = self._not_yet_delivered(self._numbered)
        return self

    def __next__(self) -> Task:
        position, indices = next(self._numbered, (None, self._spare))
        if position is not None:
            key = None if self.key is None else derive(self.key, position)
        elif self.owed and indices is not None and not self._sent:
            key = derive(self.key, "repeat", self.owed)
        else:
            raise StopIteration
        self._sent[self._count] = position, (key, indices)
        self._count += 1
        return key, indices

    def pass_over_failed(self, awaited: Container[int]) -> None:
        """The user goes on after an error. Until now, resuming would have read its batch again."""
        for count in [count for count in self._sent if count not in awaited]:
            self._mark_done(count)

    def accept(self, result: Any, awaited: Container[int]) -> Any:
        """The batch in a fetcher's result, which is for the one task that is no longer awaited."""
        for count in self._sent:
            if count not in awaited:
                break
        position, task = self._sent[count]
        kept = task[1] if self._batched else [task[1]]
        if type(result) is Outcome:
            self._examine(task, result)
            kept = kept if result.kept is None else result.kept
            result = NO_BATCH if result.kept == [] else result.batch
        self._mark_done(count)
        self.indices, self.is_repeat = kept if self._batched else None, position is None
        if self._skip_limit and self.world_size > 1:
            self._keep_ranks_even(None if result is NO_BATCH else kept)
        return result

    def finish(self) -> None:
        if self.owed:
            raise SampleError(
                f"skip_errors has left rank {self.rank} with no sample that can be read, so it "
                f"cannot give as many batches as the other ranks.\n{self._list_failures()}"
            )
        super().finish()

    def save(self, started: bool) -> dict[str, Any]:
        state: dict[str, Any] = {"snapshots": to_plain(self._order.save(started))}
        if (sampler := self._order.stateful) is not None:
            state["sampler"] = copy.deepcopy(self._sampler_state or sampler.state_dict())
            exhausted = self._exhausted or self._drawn >= _length(self._order.index_sampler)
            state["ahead"] = to_plain((self._ahead, self._drawn, exhausted))
        last = self._expected
        if self._last and not self._order.is_ours:
            last = [self._last[0], _digest(self._last[1])]
        skipping = (self.skipped, self._failures, self.owed, self._spare)
        return state | {
            "later_done": sorted(self._later_done),
            "last": last,
            "key": self.key if started else None,
            "skipping": to_plain(skipping),
        }

    def load(self, state: dict[str, Any], started: bool) -> None:
        """A state without the keys of ``save`` gives only the position."""
        self.position = state["position"]
        if "snapshots" in state:
            self._order.load(from_plain(state["snapshots"]), started)
            self._later_done, self._expected = set(state["later_done"]), state["last"]
            self.skipped, self._failures, self.owed, self._spare = from_plain(state["skipping"])
            self.key = state["key"] if self.key is not None and state["key"] else self.key
        if "sampler" in state and self._order.stateful is not None:
            self._order.stateful.load_state_dict(copy.deepcopy(state["sampler"]))
            self._ahead, self._drawn, self._exhausted = from_plain(state["ahead"])
            self._sampler_state = state["sampler"]
        else:
            self._order.stateful = None if self.position else self._order.stateful
        if started:  # The first run has drawn the workers' base seed, so this one must draw none.
            self.generator = _generator(derive(self.key, self.rank, self.number, self.position))

    def _from_stateful(self, batches: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        yield from list(self._ahead.items())
        # Loaded with its state from the end of an epoch, a sampler may need a pass to start anew.
        for attempt in range(0 if self._exhausted else 2):
            for indices in self._order.batches(0) if attempt else batches:
                self._ahead[self._drawn], self._sampler_state = indices, None
                self._drawn += 1
                yield self._drawn - 1, indices
            if self._drawn:
                break
        self._exhausted, self._sampler_state = True, None

    def _not_yet_delivered(self, numbered: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        start, done = self.position, set(self._later_done)
        checked, digest = self._expected or (None, None)
        for position, indices in numbered:
            if position == checked and _digest(indices) != digest:
                warnings.warn(
                    "The sampler does not repeat the order that it had when the state was saved, "
                    "so this epoch will miss some samples and repeat others. Give the loader a "
                    "seed, and have the sampler draw from a global generator or one that it holds.",
                    SafeLoaderWarning,
                    stacklevel=2,
                )
            if position >= start and position not in done:
                yield position, indices

    def _mark_done(self, count: int) -> None:
        position, (_, indices) = self._sent.pop(count)
        if position is None:
            self.owed -= 1
            return
        self._last = position, indices
        self._ahead.pop(position, None)
        if position == self.position:
            self.position += 1
        else:
            self._later_done.add(position)
        while self.position in self._later_done:
            self._later_done.remove(self.position)
            self.position += 1

    def _examine(self, task: Task, outcome: Outcome) -> None:
        if outcome.fatal:
            raise self._exception(outcome.fatal)
        if outcome.reading is not None and self.diagnosis:
            self.diagnosis.verify(task, outcome, self._batched)
        for failure in outcome.skipped:
            index = from_plain(to_plain(failure.indices[0]))
            if repr(index) in self._failures:  # A sampler may draw one sample many times.
                continue
            if len(self.skipped) >= self._skip_limit:
                diagnosis = self._diagnose(failure)
                raise SampleError(
                    f"More samples have failed in this epoch than skip_errors={self._skip_limit} "
                    f"allows. Their indices are {show_indices([*self.skipped, index])}.\n"
                    + f"{self._list_failures(failure.summary())}\n{diagnosis}".rstrip()
                ) from failure.exception()
            self.skipped.append(index)
            self._failures[repr(index)] = failure.summary()
            count = f"{len(self.skipped)} of skip_errors={self._skip_limit}"
            logger.warning("Skipped a sample (%s). %s", count, failure.summary())

    def _exception(self, failure: Failure) -> Exception:
        return failure.exception(self._diagnose(failure))

    def _diagnose(self, failure: Failure) -> str:
        in_worker = isinstance(failure.error, PackedError)
        return self.diagnosis.of_failure(failure) if in_worker and self.diagnosis else ""

    def _list_failures(self, *more: str) -> str:
        return "\n".join(f"  {line}" for line in [*self._failures.values(), *more])

    def _keep_ranks_even(self, kept: Any) -> None:
        """A rank with fewer batches would leave the others waiting in their next all-reduce."""
        if kept is None:
            self.owed += 1
            self._spare = None if self.is_repeat else self._spare
        elif self._spare is None:
            self._spare = from_plain(to_plain(list(kept))) if self._batched else kept[0]


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _next_seed_of(generator: torch.Generator | None) -> int:
    """What a draw would give. None is made, since that would change the sampler's order."""
    if generator is None or generator.device.type != "cpu":
        generator = torch.default_generator
    return draw_seed(torch.Generator().set_state(generator.get_state()))


def _digest(indices: Any) -> int:
    text = repr(to_plain(indices)).partition(" at 0x")[0]
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1


def _length(sampler: Sized) -> int:
    with suppress(TypeError, NotImplementedError):
        return len(sampler)
    return sys.maxsize
