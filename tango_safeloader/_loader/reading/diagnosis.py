"""Reading with the main process's state what a worker has read, to see whether the two differ.

Reading a sample may change the dataset, as with ``x = self.rows[i]; x -= mean``. So it is done in
a throwaway fork. Where a fork is unsafe, the main process reads by itself, but only once a clean
*witness* process has read the batch twice and got the same.
"""

import os
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

from tango_safeloader._loader.contents import holders_of, search
from tango_safeloader._loader.plan import PassPlan
from tango_safeloader._loader.reading.comparison import Summary, differences, summarize
from tango_safeloader._loader.reading.failures import Failure, PackedError
from tango_safeloader._loader.reading.fetcher import Fetcher
from tango_safeloader._loader.reading.task import Outcome, Reading, Task
from tango_safeloader._loader.reading.writable import writable_map
from tango_safeloader._loader.seeds.seeding import Streams
from tango_safeloader._loader.wrappers import attributes_restored, describe_sample, show_indices
from tango_safeloader._util.errors import SafeLoaderWarning, SampleError, WorkerError
from tango_safeloader._workers.aside import Aside, in_a_fork
from tango_safeloader._workers.start.choice import ForkTrouble, Start

# Readings that must all agree before a difference is put down to the worker and not to chance.
_LEAST_READINGS, _MOST_READINGS, _READING_SECONDS = 8, 200, 3

_CLEAN_CURES = (
    "Something that the main process has set up or holds has not reached the worker. Set it up in "
    "a module given to `tango run -i`, or in a worker_init_fn"
)
_FORKED_CURES = "The item depends on get_worker_info(), on worker_init_fn or on the process."
_HASH_CURE = (
    " If the item depends on hash() or on the order of a set of strings, sort the set, or set "
    "PYTHONHASHSEED before Python starts: without it, each process hashes strings differently."
)


class Difference(NamedTuple):
    """A part in which two readings differ."""

    place: int | None
    """The item's place in the batch, or ``None`` for the collated batch."""
    path: str
    how: str


class Diagnosis:
    """For one pass. Without ``verify``, it compares only after a fall-back to clean workers."""

    def __init__(self, plan: PassPlan, twins: dict[str, str], start: Start) -> None:
        self._holders, self._start, self._is_asked_for = plan.holders, start, plan.verify
        self._make_fetcher = partial(_checking_fetcher, plan.batched, plan.skip_errors > 0, twins)
        self._witness: Aside | None = None

    def of_failure(self, failure: Failure) -> str:
        """Sentences to add to a clean worker's error, if the same samples may work here."""
        if self._start.is_forked or not failure.indices or _would_write(failure):
            return ""
        if self._writable_map:
            return ""
        if self._start.can_fork:
            try:
                is_random = in_a_fork(partial(_draws, self._fetcher, failure), self._start)
            except ForkTrouble:
                pass
            except WorkerError:  # It fails here too.
                return ""
            else:
                chance = " It draws random numbers, so that may be chance. If not:" * is_random
                return f"It fails in a worker, but works in the main process.{chance} {self._cures}"
        return f"If it works with num_workers=0: {self._cures}"

    def verify(self, task: Task, outcome: Outcome) -> None:
        """Raise if a worker's batch differs from this process's, where that is not random."""
        if any(map(_would_write, outcome.skipped)):
            return
        found = self._compare(task, outcome)
        if isinstance(found, str):
            if self._is_asked_for:
                message = f"verify cannot compare, as {found}"
                warnings.warn(message, SafeLoaderWarning, stacklevel=2)
        elif found:
            place, path, how = found[0]
            indices = task.indices if self._fetcher.batched else [task.indices]
            where = f"the batch of indices {show_indices(indices)}"
            if place is not None:
                where = describe_sample(self._fetcher.dataset, indices[place])
            raise SampleError(
                f"verify: a worker and the main process differ at {where}, in {path}: {how}. "
                + self._cures
            )

    def close(self) -> None:
        self._witness = None

    def _compare(self, task: Task, outcome: Outcome) -> list[Difference] | str:
        """The differences, or the end of a sentence that says why they cannot be found."""
        fetcher, theirs, states = self._fetcher, outcome.reading or {}, outcome.generator_states
        if self._writable_map:
            return f"it could write to {self._writable_map}. Open it read-only."
        compare = partial(_lasting_differences, fetcher, task, states, theirs)
        if self._start.can_fork or self._start.is_forked:
            try:
                return in_a_fork(compare, self._start)
            except ForkTrouble as trouble:
                if self._start.is_forked:
                    return f"the main process's fork failed: {trouble}"
        if search(self._holders).has_held_lock:
            return "the main process would wait for a lock that is held."
        read_twice = partial(_read_twice, self._make_fetcher)
        self._witness = self._witness or Aside(read_twice, self._holders, self._start)
        first, second = self._witness.call(task, states)
        if isinstance(first, str) or isinstance(second, str) or any(_differences(first, second)):
            return "a second reading of the batch fails or differs, so it may change the dataset."
        with attributes_restored(fetcher.dataset):
            found = compare()
        if isinstance(found, str) or self._is_asked_for:
            return found
        # What differs between two clean processes follows from the worker, as its user means it to.
        return _outside(found, _differences(theirs, first))

    @cached_property
    def _fetcher(self) -> Fetcher:
        return self._make_fetcher(**self._holders)

    @cached_property
    def _writable_map(self) -> str | None:
        return writable_map(self._fetcher.dataset, self._fetcher.collate_fn)

    @property
    def _cures(self) -> str:
        if self._start.is_forked:
            return _FORKED_CURES
        fork = ', or use start_method="auto".' if self._start.can_fork else "."
        has_fixed_hashes = os.environ.get("PYTHONHASHSEED", "").isdigit()
        return _CLEAN_CURES + fork + ("" if has_fixed_hashes else _HASH_CURE)


def _checking_fetcher(
    batched: bool, skips: bool, twins: dict[str, str], dataset: Any, collate_fn: Any
) -> Fetcher:
    """One that can be given a worker's generators, to read a batch as that worker did."""
    streams = Streams(search(holders_of(dataset, collate_fn)).generators, twins)
    return Fetcher(dataset, collate_fn, batched, streams, skips)


def _would_write(failure: Failure) -> bool:
    return isinstance(failure.error, PackedError) and failure.error.refused_a_write


def _draws(fetcher: Fetcher, failure: Failure) -> bool:
    """Read the samples that failed. Gives whether that drew random numbers."""
    assert fetcher.streams is not None
    before = summarize(fetcher.streams.export())
    items = fetcher.read_items(failure.indices)
    if failure.in_collator:
        fetcher.collate(items)
    return any(differences(before, summarize(fetcher.streams.export())))


def _read(fetcher: Fetcher, task: Task, states: dict[str, Any] | None) -> Reading | str:
    """The batch as a worker with those generators would read it, or why that fails."""
    streams, reading = fetcher.streams, Reading()
    assert streams is not None

    def read() -> Any:
        streams.seed(0)
        streams.load(states or {})
        return fetcher.make_batch(task, reading)

    try:
        outcome = Outcome.of(streams.call_and_restore(read))
    except Exception as error:  # Such as a generator that a worker_init_fn gave another type.
        outcome = Outcome(fatal=Failure("The worker's batch cannot be read again.", [], error))
    return outcome.fatal.summary() if outcome.fatal else {**reading, None: summarize(outcome.batch)}


def _read_twice(
    make_fetcher: Callable[..., Fetcher], task: Task, states: Any, **objects: Any
) -> list[Reading | str]:
    fetcher = make_fetcher(**objects)
    return [_read(fetcher, task, states) for _ in range(2)]


def _lasting_differences(
    fetcher: Fetcher, task: Task, states: dict[str, Any] | None, theirs: Reading
) -> list[Difference] | str:
    if isinstance(ours := _read(fetcher, task, states), str):
        return f"in the main process: {ours}"
    found, deadline = list(_differences(theirs, ours)), time.monotonic() + _READING_SECONDS
    for count in range(_MOST_READINGS):
        if not found or (count >= _LEAST_READINGS and time.monotonic() > deadline):
            break
        # A part that varies here too draws from a generator that we cannot set.
        if not isinstance(again := _read(fetcher, task, states), str):
            found = _outside(found, _differences(ours, again))
    return found


def _differences(a: Reading, b: Reading) -> Iterator[Difference]:
    """Each item's differences, by its place in the batch, and then the collated batch's."""
    failed = Summary("an error")
    for place in [*sorted(place for place in {*a, *b} if place is not None), None]:
        root = "batch" if place is None else "item"
        for path, how in differences(a.get(place, failed), b.get(place, failed), root):
            yield Difference(place, path, how)


def _outside(found: list[Difference], excused: Iterator[Difference]) -> list[Difference]:
    parts = {each.path for each in excused}
    inner = tuple(f"{part}{mark}" for part in parts for mark in "[.")
    return [each for each in found if each.path not in parts and not each.path.startswith(inner)]
