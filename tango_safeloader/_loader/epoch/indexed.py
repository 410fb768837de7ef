"""One pass over a map-style dataset."""

import copy
import itertools
import logging
import sys
from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any

import torch
import xxhash

from tango_safeloader._loader.epoch.epoch import NO_BATCH, Epoch, seeded_generator
from tango_safeloader._loader.epoch.order import Order
from tango_safeloader._loader.epoch.plain_data import from_plain, to_plain
from tango_safeloader._loader.plan import PassPlan
from tango_safeloader._loader.reading.diagnosis import Diagnosis
from tango_safeloader._loader.reading.failures import Failure, PackedError
from tango_safeloader._loader.reading.task import Outcome, Task
from tango_safeloader._loader.seeds.seeding import derive, draw_seed
from tango_safeloader._loader.wrappers import show_indices
from tango_safeloader._util.errors import InputError, SampleError

logger = logging.getLogger("tango_safeloader")


class IndexedEpoch(Epoch):
    """Its tasks are the sampler's batches. It counts what ``skip_errors`` leaves out."""

    def __init__(self, plan: PassPlan, number: int) -> None:
        super().__init__(plan, number)
        self.diagnosis: Diagnosis | None = None
        self._order = Order(plan, number)
        self._batched, self._skip_limit = plan.batched, plan.skip_errors
        if self.key is None and self._skip_limit:
            self.key = derive(_next_seed_of(plan.generator), self.rank, number)
        self.may_repeat = self._skip_limit > 0 and self.world_size > 1 and self._order.is_split
        self.owed = 0  # Batches that this rank has lost whole, and will make up for at the end.
        self._failures: dict[str, str] = {}  # What was logged of each skipped index, by its repr.
        self._spare: Any = None  # Indices to read again, for each batch that this rank is `owed`.
        self._unfinished = 0  # Tasks that were given out, and are not done.
        self._later_done: set[int] = set()  # Positions delivered early, with in_order=False.
        self._last: tuple[int, Any] | None = None  # The latest position delivered, and its indices.
        self._expected: list[int] | None = None  # That position and a digest, from a loaded state.
        # For a sampler that saves its own place, which is ahead of ours by the workers' tasks.
        self._ahead: dict[int, Any] = {}
        self._drawn, self._exhausted, self._sampler_state = 0, False, None

    def start(self) -> None:
        self._peeked: list[tuple[int, Any]] = []
        if self._order.stateful is not None:
            self._numbered = self._from_stateful(self._order.batches(0))
        else:
            start = min(self.position, self._expected[0]) if self._expected else self.position
            self._numbered = enumerate(self._order.batches(start), start)
            if self.position or self._later_done:
                self._numbered = self._not_yet_delivered(self._numbered)
        if (turn := self.plan.turn) is not None:
            self._numbered = (each for each in self._numbered if each[0] % turn.ranks == turn.rank)

    @property
    def latest_position(self) -> int:
        """That of the batch that was delivered last."""
        return self._last[0] if self._last else -1

    def next_task(self, reader: int) -> Task | None:
        position, indices = (
            self._peeked.pop() if self._peeked else next(self._numbered, (None, self._spare))
        )
        if position is not None:
            key = None if self.key is None else derive(self.key, position)
        elif self.owed and indices is not None and not self._unfinished:
            key = derive(self.key, "repeat", self.owed)
        else:
            return None
        self._unfinished += 1
        return Task(position, key, indices)

    def next_indices(self) -> list[Any]:
        """Those of the next task, unless asking the sampler early could change anything."""
        if self._order.is_ours and self._batched and not self._peeked:
            self._peeked += itertools.islice(self._numbered, 1)
        return [indices for _, indices in self._peeked]

    def accept(self, reader: int, task: Task, result: Any) -> Any:
        kept = task.indices if self._batched else [task.indices]
        if type(result) is Outcome:
            self._examine(task, result)
            kept = kept if result.kept is None else result.kept
            result = NO_BATCH if result.kept == [] else result.batch
        self.pass_over(reader, task)
        self.indices, self.is_repeat = kept if self._batched else None, task.position is None
        if self.may_repeat:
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

    def load(self, state: dict[str, Any]) -> None:
        self.position, started = state["position"], state["started"]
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
            self.generator = seeded_generator(
                derive(self.key, self.rank, self.number, self.position)
            )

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
                raise InputError(
                    "The sampler does not repeat the order that it had when the state was saved, "
                    "so this epoch would miss some samples and repeat others. Give the loader a "
                    "seed, have the sampler draw from a global generator or one that it holds, "
                    "and start again. Or go on with the next epoch, by set_epoch()."
                )
            if position >= start and position not in done:
                yield position, indices

    def pass_over(self, reader: int, task: Task) -> None:
        position, _, indices = task
        self._unfinished -= 1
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
            raise outcome.fatal.exception(self._diagnose(outcome.fatal))
        if outcome.reading is not None and self.diagnosis:
            self.diagnosis.verify(task, outcome)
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
