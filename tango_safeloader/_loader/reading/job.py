"""A loader's job in each worker: set up as torch's workers are, then make a batch for each task."""

import queue
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from tango_safeloader._hdf5.io import pace
from tango_safeloader._loader import datapipes
from tango_safeloader._loader.contents import Contents, holders_of, search
from tango_safeloader._loader.reading.comparison import summarize
from tango_safeloader._loader.reading.failures import Failure, PackedError, chain_of
from tango_safeloader._loader.reading.fetcher import Fetcher
from tango_safeloader._loader.reading.stream_reader import StreamOpening, StreamReader
from tango_safeloader._loader.reading.task import Outcome, Reading, Task
from tango_safeloader._loader.samplers.share import RankShare
from tango_safeloader._loader.seeds.seeding import Streams, cpu_by_default, derive, name_twins
from tango_safeloader._util.errors import explain
from tango_safeloader._util.library_errors import is_about_forking
from tango_safeloader._workers.start.choice import ForkTrouble, Start


@dataclass(frozen=True)
class Opening:
    """What a worker is told at the start of each pass."""

    stream: StreamOpening | None
    datapipe_seed: int | None


@dataclass
class LoaderProgram:
    """What all workers of a loader are told once, besides the dataset and the user's functions."""

    set_up_storage: Callable[[], None]
    base_seed: int
    num_workers: int
    share: RankShare
    batched: bool
    is_dealt: bool
    """Whether the loader deals a stream's batches out, so that the stream must not split itself."""
    twins: dict[str, str] | None
    """The names that stored generators are seeded by. ``None`` leaves them as they are."""
    seeds_batches: bool
    skips: bool
    verifies: bool
    keeps_bookmarks: bool
    loader_key: int
    contents: Contents | None
    """What the parent has found in the dataset, which only a fork can use."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "contents": None}

    def start(self, worker_id: int, start: Start, objects: dict[str, Any]) -> "LoaderService":
        return LoaderService(self, worker_id, start, **objects)


class LoaderService:
    """One worker of a loader. An error of the user's becomes an ``Outcome`` for the parent."""

    def __init__(
        self,
        program: LoaderProgram,
        worker_id: int,
        start: Start,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        worker_init_fn: Callable[[int], Any] | None,
    ) -> None:
        self._program, self._id, self._start = program, worker_id, start
        self._dataset, self._collate_fn, self._init_fn = dataset, collate_fn, worker_init_fn
        self._contents = program.contents
        self._is_set_up = self._verifies_next = self._identifies_next = False
        self._failure: Failure | None = None
        self._reader: StreamReader | None = None

    def begin(self, opening: Opening) -> None:
        self._failure, doing = None, "worker_init_fn"
        is_new_and_clean = self._start.has_fallen_back and not self._is_set_up
        self._verifies_next = self._program.verifies or is_new_and_clean
        self._identifies_next = self._start.may_fall_back
        try:
            datapipes.seed(self._dataset, opening.datapipe_seed)
            if not self._is_set_up:
                if self._start.follows_forks and not opening.stream:
                    # The forks' seed would repeat their draws. Only a stream must be read again.
                    self._program.base_seed = derive(self._program.base_seed, "again") >> 2
                self._set_up()
                self._fetcher = None if opening.stream else self._make_fetcher()
                self._is_set_up = True
            if opening.stream:
                doing = "The IterableDataset's __iter__"
                self._reader = StreamReader(self._dataset, self._collate_fn, opening.stream)
        except Exception as error:
            self._failure = self._packed(Failure(f"{doing} failed.", [], error))

    def answer(self, message: tuple[Any, ...], coming: Callable[[], list[Any]]) -> Any:
        if self._failure:
            return Outcome(fatal=self._failure)
        task = Task(*message)
        if self._fetcher is not None:
            tasks = [task, *(Task(*each) for each in (coming() if pace.slow else ()))]
            batches = [each.indices if self._program.batched else [each.indices] for each in tasks]
            self._fetcher.ahead.coming = batches[1:]
            self._fetcher.ahead.begin_batch(batches[0])
        if self._fetcher is None:
            result = self._read_stream(task)
        elif self._verifies_next:
            result = self._read_and_summarize(self._fetcher, task)
        else:
            result = self._fetcher.make_batch(task)
        if type(result) is Outcome:
            for failure in filter(None, (*result.skipped, result.fatal)):
                self._packed(failure)
        return result

    def _set_up(self) -> None:
        program, seed = self._program, self._program.base_seed + self._id
        cpu_by_default().__enter__()  # A fork has its parent's default device.
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if not self._start.is_forked:
            torch.manual_seed(seed)  # Also the accelerators', which are slow to ask.
        np.random.seed(torch_worker._generate_state(program.base_seed, self._id))
        self._be_worker(self._id, program.num_workers)
        if not program.is_dealt:
            datapipes.shard(self._dataset, program.share, self._id, program.num_workers)
        program.set_up_storage()
        if program.twins is not None and not program.seeds_batches:
            # Each worker has a copy of the same generators, and would repeat the same draws.
            self._streams(include_global=False).seed(derive(seed))
        if self._init_fn is not None:
            self._init_fn(self._id)
            self._contents = None  # It may have given the dataset other generators.
        if program.is_dealt:
            self._be_worker(0, 1)

    def _be_worker(self, worker_id: int, count: int) -> None:
        """Set what ``get_worker_info()`` gives."""
        seed = self._program.base_seed + self._id
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker_id, num_workers=count, seed=seed, dataset=self._dataset
        )

    def _make_fetcher(self) -> Fetcher:
        program, dataset, collate_fn = self._program, self._dataset, self._collate_fn
        streams = None
        if program.seeds_batches:
            streams = Streams.for_batches(*self._generators()).keep_for_good()
        return Fetcher(
            dataset, collate_fn, program.batched, streams, program.skips, program.loader_key
        )

    def _generators(self) -> tuple[Contents, dict[str, str]]:
        """What holds the stored generators, and their names."""
        if self._contents is None:
            self._contents = search(holders_of(self._dataset, self._collate_fn))
        self._program.twins = name_twins(self._contents.generators, self._program.twins or {})
        return self._contents, self._program.twins

    def _streams(self, include_global: bool = True) -> Streams:
        contents, names = self._generators()
        return Streams(contents.generators, names, include_global)

    def _read_stream(self, task: Task) -> Any:
        assert self._reader is not None
        result = self._reader.fetch(task)
        if self._identifies_next and type(result) is not Outcome:
            self._identifies_next = False
            result = Outcome(result, first_seen=self._reader.identify(result))
        if self._reader.has_state and self._program.keeps_bookmarks:
            result = Outcome.of(result)
            if not result.fatal:
                result.bookmark = self._reader.bookmark(with_generators=True)
        return result

    def _read_and_summarize(self, fetcher: Fetcher, task: Task) -> Outcome:
        self._verifies_next = False
        reading: Reading = {}
        states = None if self._program.seeds_batches else self._streams().export()
        outcome = Outcome.of(fetcher.make_batch(task, reading))
        outcome.reading = {**reading, None: summarize(outcome.batch)}
        outcome.generator_states = states
        return outcome

    def _packed(self, failure: Failure) -> Failure:
        """The failure, ready for its way to the parent, unless the fork is to blame for it."""
        error = failure.error
        assert isinstance(error, Exception)
        if self._start.may_fall_back and any(map(_comes_from_forking, chain_of(error))):
            raise ForkTrouble(f"A forked DataLoader worker raised {explain(error).rstrip('.')}.")
        failure.error = PackedError(error, self._id)
        return failure


def _comes_from_forking(error: BaseException) -> bool:
    """Whether it says so, or is the end of a wait for a thread in a process that has no other."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    waited = trace and trace.tb_frame.f_globals.get("__name__") in _WAITING_MODULES
    is_timeout = isinstance(error, queue.Empty) or type(error).__name__ == "TimeoutError"
    return is_about_forking(error) or bool(waited and is_timeout and threading.active_count() == 1)


_WAITING_MODULES = ("concurrent.futures._base", "queue", "multiprocessing.pool")
