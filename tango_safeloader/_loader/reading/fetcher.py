"""From a task to a batch. The same code runs in a worker and, with no workers, in the parent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tango_safeloader._loader.collate import reads_columns
from tango_safeloader._loader.columnar import SUBSETS, columnar_source
from tango_safeloader._loader.reading.comparison import summarize
from tango_safeloader._loader.reading.failures import Failure, failing_alone, unlike_the_rest
from tango_safeloader._loader.reading.look_ahead import LookAhead
from tango_safeloader._loader.reading.ownership import owned
from tango_safeloader._loader.reading.task import Outcome, Reading, Task
from tango_safeloader._loader.seeds.seeding import Streams, derive
from tango_safeloader._loader.wrappers import describe_sample, show_indices
from tango_safeloader._pickling.portable import without_portable
from tango_safeloader._util.errors import InputError, WorkerError

_MOST_SEARCHED = 4096  # Items in a batch. Finding the odd one takes a few collations for each.
_NEVER_SKIPPED = (MemoryError, WorkerError)  # They say nothing about the sample.


class Fetcher:
    """Makes the batches of a map-style dataset. With ``streams``, it seeds each first."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        batched: bool,
        streams: Streams | None,
        skips: bool,
        loader_key: int = 1,
    ) -> None:
        self.ahead = LookAhead(dataset, loader_key)
        self.dataset, self.collate_fn, self.streams = dataset, collate_fn, streams
        self.batched, self._skips = batched, skips
        self._source = columnar_source(dataset) if batched and reads_columns(collate_fn) else None
        self._source_draws = self._source is not None and self._source.dataset._draws
        self._has_getitems = batched and _has_getitems(dataset)

    def fetch(self, task: Task) -> Any:
        """In the main process, whose generators must stay as they are."""
        self.ahead.begin_batch(task.indices if self.batched else [task.indices])
        if self._source and not self._source_draws and (batch := self._read_columns(task.indices)):
            return batch
        if self.streams is None:
            result = self.make_batch(task)
        else:
            result = self.streams.call_and_restore(self.make_batch, task)
        stacked = self.batched and reads_columns(self.collate_fn)
        if type(result) is not Outcome:
            return owned(result, stacked)
        result.batch = owned(result.batch, stacked)
        return result

    def make_batch(self, task: Task, reading: Reading | None = None) -> Any:
        """The batch, or an ``Outcome``. A summary of each item is put in ``reading``."""
        _, key, indices = task
        if self._source and not (self._skips and self._source_draws):
            if self._source_draws:
                self._seed(key)
            if batch := self._read_columns(indices):
                return batch
            if isinstance(indices, np.ndarray):
                indices = indices.tolist()
        indices = indices if self.batched else [indices]
        if self._skips:
            return self._without_failures(key, list(indices), reading)
        self._seed(key)
        items = self._read(indices)
        if type(items) is Outcome:
            return items
        if reading is not None and type(items) is list and len(items) == len(indices):
            reading.update(enumerate(map(summarize, items)))
        try:
            return self.collate(items)
        except Exception as error:
            self._seed(key)
            return Outcome(fatal=self._blame_collator(error, indices, self._read(indices)))

    def read_items(self, indices: Sequence[Any]) -> Any:
        if self._has_getitems:
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]

    def collate(self, items: Any) -> Any:
        return self.collate_fn(items if self.batched else items[0])

    def _seed(self, key: int | None, *parts: Any) -> None:
        if key is not None and self.streams is not None:
            self.streams.seed(derive(key, *parts) if parts else key)

    def _read_columns(self, indices: Any) -> Any:
        """The batch straight from a columnar dataset, or ``None`` to go item by item."""
        dataset, rows = self._source  # type: ignore[misc]
        try:
            wanted = np.asarray(indices)
            if wanted.dtype != np.int64 or wanted.ndim != 1:
                return None
            batch = dataset._read_batch(wanted if rows is None else rows[wanted])
            return batch and self.collate_fn._from_columns(batch)  # type: ignore[attr-defined]
        except Exception:  # Going item by item meets the error again, and finds the sample.
            return None

    def _read(self, indices: Sequence[Any]) -> Any:
        """The items, or an ``Outcome`` that names the first one to fail."""
        dataset = self.dataset
        if not self._has_getitems:
            items: list[Any] = []
            notes, recalled = self.ahead.pending
            try:
                with self.ahead:
                    for index in indices:
                        items.append(dataset[index])
                        if notes or recalled:
                            self.ahead.learn(indices, len(items) - 1)
            except Exception as error:
                return Outcome(fatal=self._blame_sample(error, index))
            return items
        try:
            return dataset.__getitems__(indices)
        except Exception as error:
            event = f"The dataset failed on the batch of indices {show_indices(indices)}."
            failure = Failure(event, indices, _as_error(error))
        for index in indices:
            try:
                dataset.__getitems__([index])
            except Exception as error:
                return Outcome(fatal=self._blame_sample(error, index))
        return Outcome(fatal=failure)

    def _without_failures(self, key: Any, indices: list[Any], reading: Reading | None) -> Any:
        outcome = Outcome()
        items = self._read_each(key, dict(enumerate(indices)), outcome)
        if reading is not None:
            reading.update({place: summarize(item) for place, item in items.items()})
        while items and not outcome.fatal:
            self._seed(key, "collate")
            try:
                outcome.batch = self.collate(list(items.values()))
                break
            except Exception as error:
                kept = {place: indices[place] for place in items}
                self._skip_uncollatable(error, key, kept, outcome)
                items = self._read_each(key, kept, outcome)
        outcome.kept = [indices[place] for place in items]
        return outcome if outcome.skipped or outcome.fatal else outcome.batch

    def _read_each(self, key: Any, indices: dict[int, Any], outcome: Outcome) -> dict[int, Any]:
        """The items that can be read, by their place. Each is seeded by that place alone."""
        items = {}
        for place, index in indices.items():
            self._seed(key, place)
            try:
                read = self.read_items([index])
            except _NEVER_SKIPPED as error:
                outcome.fatal = self._blame_sample(error, index)
                break
            except Exception as error:
                outcome.skipped.append(self._blame_sample(error, index))
                continue
            if not isinstance(read, (list, tuple)) or len(read) != 1:
                raise InputError("skip_errors needs __getitems__ to give a list of the items.")
            items[place] = read[0]
        return items

    def _skip_uncollatable(
        self, error: Exception, key: Any, kept: dict[int, Any], outcome: Outcome
    ) -> None:
        """Move samples that the collator refuses by themselves from ``kept`` to the skipped."""
        items = self._read_each(key, kept, Outcome())
        places = list(items)
        refused = failing_alone(list(items.values()), self.collate)
        for number, own_error in refused.items():
            index = kept.pop(places[number])
            event = f"collate_fn failed at {describe_sample(self.dataset, index)}."
            outcome.skipped.append(Failure(event, [index], _as_error(own_error), True))
        if not refused or isinstance(error, _NEVER_SKIPPED):
            indices = [kept[place] for place in places if place in kept]
            outcome.fatal = self._blame_collator(error, indices, list(items.values()))
            kept.clear()

    def _blame_sample(self, error: Exception, index: Any) -> Failure:
        event = f"The dataset failed at {describe_sample(self.dataset, index)}."
        return Failure(event, [index], _as_error(error))

    def _blame_collator(self, error: Exception, indices: Sequence[Any], items: Any) -> Failure:
        """``items`` were read again, since the collator may have changed the first ones."""
        odd: Any = [0] if len(indices) == 1 else []
        searchable = type(items) is list and 1 < len(items) == len(indices) <= _MOST_SEARCHED
        if searchable and not isinstance(error, _NEVER_SKIPPED):
            odd = list(failing_alone(items, self.collate)) or unlike_the_rest(items, self.collate)
        samples = ", ".join(describe_sample(self.dataset, indices[place]) for place in odd[:8])
        where = f"at {samples}, in" if samples else "on"
        event = f"collate_fn failed {where} the batch of indices {show_indices(indices)}."
        return Failure(event, indices, _as_error(error), in_collator=True)


def _has_getitems(dataset: Any) -> bool:
    """A ``Subset`` has it whether or not there is anything to gain."""
    while type(dataset := without_portable(dataset)) in SUBSETS:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def _as_error(error: Exception) -> Exception:
    """A loop would take a ``StopIteration`` for the end of the epoch."""
    if not isinstance(error, StopIteration):
        return error
    replacement = RuntimeError("The dataset or collate_fn raised StopIteration.")
    replacement.__cause__ = error
    return replacement
