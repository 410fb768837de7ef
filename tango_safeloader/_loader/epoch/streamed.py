"""One pass over an ``IterableDataset``."""

import copy
from collections.abc import Callable
from typing import Any

from tango_safeloader._loader.collate import reads_columns
from tango_safeloader._loader.epoch.duplicates import DuplicateCheck
from tango_safeloader._loader.epoch.epoch import NO_BATCH, Epoch
from tango_safeloader._loader.epoch.plain_data import from_plain, to_plain
from tango_safeloader._loader.epoch.sampler_state import OrderSources
from tango_safeloader._loader.plan import PassPlan
from tango_safeloader._loader.reading.ownership import owned
from tango_safeloader._loader.reading.stream_reader import (
    Deal,
    StreamOpening,
    StreamReader,
    is_stateful,
)
from tango_safeloader._loader.reading.task import Bookmark, Outcome, Task
from tango_safeloader._loader.seeds.seeding import PrivateStream, Streams, derive
from tango_safeloader._pickling.portable import without_portable


class StreamedEpoch(Epoch):
    """Each reader has a stream of its own, and they deliver in turn.

    A reader resumes from its stream's own state if that has one, and else reads up to its place.
    """

    def __init__(self, plan: PassPlan, number: int) -> None:
        super().__init__(plan, number)
        readers, dataset = plan.num_workers or 1, without_portable(plan.dataset)
        self._asked, self._delivered = [0] * readers, [0] * readers
        self._openings: dict[int, StreamOpening] = {}
        self._ended: set[int] = set()
        self._bookmarks: list[Bookmark | None] = [None] * readers
        self._sources = OrderSources(None if plan.is_plain else dataset, dataset, plan.generator)
        self._start = {**self._sources.save(), "global": Streams({}).export()}
        self._to_discard = 0
        self.may_be_at_end = False
        self._own_reader: StreamReader | None = None
        self._stream = None if self.key is None else PrivateStream(self.key)
        """Stands in for the global generators, if there are no workers."""
        may_repeat = plan.shard is None and readers > 1
        self._duplicates = DuplicateCheck(dataset, readers) if may_repeat else None

    def opening(self, reader: int, base_seed: int) -> StreamOpening:
        plan, deal = self.plan, None
        if plan.shard:
            rank, ranks = plan.share
            # Without a seed, ranks have nothing in common but the epoch's number.
            shared = plan.seed if plan.seed is not None else base_seed if ranks == 1 else 0
            seed = derive(shared, "stream", self.number)
            deal = Deal(reader * ranks + rank, len(self._asked) * ranks, seed)
        size = plan.batch_size if plan.batched else None
        opening = self._openings[reader] = StreamOpening(
            size, plan.drop_last, deal, self._bookmarks[reader], self.may_be_at_end
        )
        return opening

    def read_here(self, base_seed: int) -> Callable[[Task], Any]:
        """Open the stream in this process, and give the function that makes a task's batch."""
        plan = self.plan
        if plan.shard:  # The reader seeds the global generators, which must not be the trainer's.
            self._stream = self._stream or PrivateStream(0)
        reader = self.call_here(
            StreamReader, plan.dataset, plan.collate_fn, self.opening(0, base_seed)
        )
        self._own_reader, stacked = reader, plan.batched and reads_columns(plan.collate_fn)
        return lambda task: owned(self.call_here(reader.fetch, task), stacked)

    def start(self) -> None:
        self._asked = list(self._delivered)

    def next_task(self, reader: int) -> Task | None:
        if reader in self._ended:
            return None
        self._asked[reader] += 1
        return Task(self._asked[reader] - 1)

    def accept(self, reader: int, task: Task, result: Any) -> Any:
        if type(result) is Outcome:
            self._bookmarks[reader] = result.bookmark or self._bookmarks[reader]
            if result.first_seen:  # The pool sends the opening again if it starts clean workers.
                self._openings[reader].first_seen = result.first_seen
            if result.is_end:
                self._ended.add(reader)
                return NO_BATCH
            if result.fatal:
                raise result.fatal.exception()
            result = result.batch
        if self._duplicates:
            self._duplicates.see(reader, result)
        self.pass_over(reader, task)
        if self._to_discard:
            self._to_discard, self.position = self._to_discard - 1, self.position - 1
            return NO_BATCH
        return result

    def pass_over(self, reader: int, task: Task) -> None:
        self._delivered[reader] += 1
        self.position += 1
        self.first_reader = (reader + 1) % len(self._delivered)

    def finish(self) -> None:
        if self._duplicates:
            self._duplicates.conclude()
        super().finish()

    def save(self, started: bool) -> dict[str, Any]:
        state = {"snapshots": to_plain([self._start if started else self._sources.save()])}
        if started and not self._to_discard:
            state["first_reader"] = self.first_reader
            state["readers"] = [self._save_reader(n) for n in range(len(self._delivered))]
        return state

    def load(self, state: dict[str, Any]) -> None:
        self.position = self._to_discard = state["position"]
        # A state from the first releases has its one reader's keys at the top.
        readers = (
            [{"batches": self.position, **state}] if "stream" in state else state.get("readers")
        )
        if readers:
            self._to_discard, self.first_reader = 0, state.get("first_reader", 0)
            self._delivered = [reader["batches"] for reader in readers]
            self._bookmarks = list(map(_bookmark_in, readers))
        if "snapshots" in state:
            (self._start,) = from_plain(state["snapshots"])
            self._sources.restore(self._start)
            if state["started"] and self.key is None:
                self._draw_as_before()

    def _draw_as_before(self) -> None:
        """Without a seed, the first run drew from the global generators as they were saved."""
        mark = self._bookmarks[0]
        if self.plan.num_workers or mark is None or mark.generator_states:
            self._stream = PrivateStream(self._start["global"])
        # Otherwise the stream's own state has them, if it needs them.

    def _save_reader(self, reader: int) -> dict[str, Any]:
        mark, dataset = self._bookmarks[reader], self.plan.dataset
        if self._own_reader and self._own_reader.has_state:
            mark = self.call_here(self._own_reader.bookmark, self._stream is not None)
        elif mark is None and is_stateful(dataset):  # A worker that has yet to deliver.
            mark = Bookmark(0, dataset.state_dict(), None, False)
        saved: dict[str, Any] = {"batches": self._delivered[reader]}
        if mark:
            saved["read"], saved["exhausted"] = mark.batches_read, mark.exhausted
            saved["stream"], saved["iterator"] = mark.dataset_state, mark.iterator_state
            saved["generators"] = to_plain(mark.generator_states)
        return copy.deepcopy(saved)

    def call_here(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args) if self._stream is None else self._stream.call(function, *args)


def _bookmark_in(saved: dict[str, Any]) -> Bookmark | None:
    if "stream" not in saved:
        return None
    read, generators = saved.get("read", saved["batches"]), from_plain(saved["generators"])
    return Bookmark(read, saved["stream"], saved.get("iterator"), saved["exhausted"], generators)
