"""The main process reads what a worker has read, to see whether the two differ."""

import os
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from tango_safeloader._loader.reading.backup import samples_restored
from tango_safeloader._loader.reading.comparison import Summary, differences, summarize
from tango_safeloader._loader.reading.failures import Failure, PackedError
from tango_safeloader._loader.reading.fetcher import Fetcher, Outcome, Reading, Task
from tango_safeloader._loader.reading.writable import writable_file
from tango_safeloader._loader.seeds.streams import Streams
from tango_safeloader._loader.wrappers import attributes_restored, describe_sample, show_indices
from tango_safeloader._util.errors import SafeLoaderWarning, SampleError

# Readings that must all agree before a difference is put down to the worker and not to chance.
_LEAST_READINGS, _MOST_READINGS, _READING_SECONDS = 8, 200, 3

_CURES = (
    "Something that the main process has set up or holds has not reached the worker. Set it up in "
    "a module given to `tango run -i`, or in a worker_init_fn"
)
_FORK_CURE = ', or use start_method="fork".' if hasattr(os, "fork") else "."
_FORKED_CURES = (
    "A forked worker has none of the main process's threads, and shares its connections. Open what "
    'the item needs in a worker_init_fn, or use start_method="auto".'
)
_HASH_CURE = (
    " If the item depends on hash() or on the order of a set of strings, sort the set, or set "
    "PYTHONHASHSEED before Python starts: without it, each process hashes strings differently."
)


class Diagnosis:
    def __init__(self, make_fetcher: Callable[[], Fetcher], forked: bool) -> None:
        self._make_fetcher, self._forked = make_fetcher, forked

    def of_failure(self, failure: Failure) -> str:
        """Sentences to add to a worker's error, if the same samples work in this process."""
        if _would_write(failure) or self._writable_file:
            return ""
        fetcher = self._make_fetcher()
        streams: Any = fetcher.streams

        def draws() -> bool:
            streams.seed(0)
            before = summarize(streams.export())
            items = fetcher.read_items(failure.indices)
            if failure.in_collator:
                fetcher.collate(items)
            return any(differences(before, summarize(streams.export())))

        try:
            dataset = fetcher.dataset
            with attributes_restored(dataset), samples_restored(dataset, failure.indices):
                is_random = streams.call_and_restore(draws)
        except Exception:
            return ""
        chance = " It draws random numbers, so that may be chance. If not:" if is_random else ""
        return f"It fails in a worker, but works in the main process.{chance} {self._cures()}"

    def verify(self, task: Task, outcome: Outcome, batched: bool) -> None:
        """Raise if a worker's batch differs from this process's, where that is not random."""
        if any(map(_would_write, outcome.skipped)):
            return
        if path := self._writable_file:
            message = f"verify cannot compare, as it could write to {path}. Open it read-only."
            return warnings.warn(message, SafeLoaderWarning, stacklevel=2)
        fetcher, indices = self._make_fetcher(), task[1] if batched else [task[1]]
        with attributes_restored(fetcher.dataset):
            ours = _read(fetcher, task, indices, outcome)
            if isinstance(ours, Failure):
                message = f"verify cannot compare, as in the main process: {ours.summary()}"
                return warnings.warn(message, SafeLoaderWarning, stacklevel=2)
            found = list(_differences(outcome.reading or {}, ours))
            deadline = time.monotonic() + _READING_SECONDS
            for count in range(_MOST_READINGS):
                if not found or (count >= _LEAST_READINGS and time.monotonic() > deadline):
                    break
                # A part that varies here too draws from a generator that we cannot set.
                if not isinstance(again := _read(fetcher, task, indices, outcome), Failure):
                    varies = tuple({path for _, path, _ in _differences(ours, again)})
                    found = [each for each in found if not _is_within(each[1], varies)]
        if found:
            place, path, how = found[0]
            where = f"the batch of indices {show_indices(indices)}"
            if place is not None:
                where = describe_sample(fetcher.dataset, indices[place])
            raise SampleError(
                f"verify: a worker and the main process differ at {where}, in {path}: {how}. "
                + self._cures()
            )

    @cached_property
    def _writable_file(self) -> str | None:
        fetcher = self._make_fetcher()
        return writable_file(fetcher.dataset, fetcher.collate_fn)

    def _cures(self) -> str:
        if self._forked:
            return _FORKED_CURES
        fixed_hashes = os.environ.get("PYTHONHASHSEED", "").isdigit()
        return _CURES + _FORK_CURE + ("" if fixed_hashes else _HASH_CURE)


def _would_write(failure: Failure) -> bool:
    return isinstance(failure.error, PackedError) and failure.error.refused_a_write


def _read(fetcher: Fetcher, task: Task, indices: Any, theirs: Outcome) -> Reading | Failure:
    streams: Streams = fetcher.streams  # type: ignore[assignment]
    reading: Reading = {}

    def read() -> Any:
        streams.seed(0)
        streams.load(theirs.generator_states or {})
        return fetcher.make_batch(task, reading)

    with samples_restored(fetcher.dataset, indices):
        try:
            result = streams.call_and_restore(read)
        except Exception as error:  # Such as a generator that a worker_init_fn gave another type.
            return Failure("The worker's batch cannot be read again.", [], error)
        outcome = result if type(result) is Outcome else Outcome(result)
        return outcome.fatal or {**reading, None: summarize(outcome.batch)}


def _differences(a: Reading, b: Reading) -> Iterator[tuple[int | None, str, str]]:
    """Each item's differences, by its place in the batch, and then the collated batch's."""
    failed = Summary("an error")
    for place in [*sorted(place for place in {*a, *b} if place is not None), None]:
        root = "batch" if place is None else "item"
        for path, how in differences(a.get(place, failed), b.get(place, failed), root):
            yield place, path, how


def _is_within(path: str, parts: tuple[str, ...]) -> bool:
    return any(path == part or path.startswith((f"{part}[", f"{part}.")) for part in parts)
