"""torch's own iterators, given our tasks and fetcher, and quicker to clean up after a failure."""

import copy
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import _utils
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from tango_safeloader._loader.epoch.indexed import NO_BATCH, IndexedEpoch
from tango_safeloader._loader.epoch.streamed import StreamedEpoch
from tango_safeloader._loader.reading.comparison import ShardingCheck
from tango_safeloader._loader.reading.fetcher import Fetcher, StreamFetcher
from tango_safeloader._loader.seeds.streams import cpu_by_default
from tango_safeloader._util.errors import WorkerError
from tango_safeloader._util.library_errors import is_loader_timeout
from tango_safeloader._workers.pool import ResultQueue

_GRACE_SECONDS = 3  # For all workers together to exit. torch allows five for each in turn.

_profiling = getattr(torch.autograd, "_profiler_enabled", lambda: True)


class Settings(SimpleNamespace):
    """The loader as torch's iterator is to see it for one epoch."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


class _EpochIterator:
    """Passes each result of torch's iterator through the epoch, which keeps the count."""

    _stock_next: Callable[[], Any]
    _next_data: Callable[[], Any]
    _num_yielded: int
    _num_workers: int
    _task_info: dict[int, Any] = {}
    """The tasks whose results torch has yet to give. There are none without workers."""

    @property
    def indices(self) -> Any:
        """The indices of the samples in the latest batch. ``None`` if it was not made from any."""
        return self._epoch.indices

    @property
    def is_repeat(self) -> bool:
        """Whether the latest batch only makes up for one that ``skip_errors`` emptied."""
        return self._epoch.is_repeat

    def __next__(self) -> Any:
        start = perf_counter()
        try:
            return self._next_batch()
        finally:
            self._note_wait(perf_counter() - start, self._num_workers)

    def _begin(self, settings: Any) -> Any:
        """Take on an epoch. Gives the context in which torch can draw the workers' base seed."""
        self._epoch, self._note_wait = settings.epoch, settings.note_wait
        self._is_indexed, self._last_failed = type(self._epoch) is IndexedEpoch, False
        on_cpu = settings.generator is not None and settings.generator.device.type == "cpu"
        return cpu_by_default() if on_cpu else nullcontext()

    def _next_batch(self) -> Any:
        epoch, batch = self._epoch, NO_BATCH
        if self._last_failed:
            epoch.pass_over_failed(self._task_info)
        self._last_failed = True
        while batch is NO_BATCH:
            try:
                result = self._next_result()
            except StopIteration:
                self._last_failed = False
                epoch.finish()
                raise
            batch = epoch.accept(result, self._task_info)
        self._last_failed = False
        return batch

    def _next_result(self) -> Any:
        # torch marks each batch for its profiler, which costs as much as a fast read.
        if not self._is_indexed or _profiling():
            return self._stock_next()
        result = self._next_data()
        self._num_yielded += 1
        return result


class InProcessIterator(_EpochIterator, _SingleProcessDataLoaderIter):
    _stock_next = _SingleProcessDataLoaderIter.__next__

    def __init__(self, settings: Any, fetcher: Fetcher | None) -> None:
        """``fetcher`` is ``None`` for an ``IterableDataset``."""
        with self._begin(settings):
            self._call(_SingleProcessDataLoaderIter.__init__, self, settings)
        if fetcher is None:
            self._dataset_fetcher.ended = self._epoch.exhausted
        self._dataset_fetcher: Any = fetcher or StreamFetcher(self._dataset_fetcher, owns=True)

    def _next_result(self) -> Any:
        if self._is_indexed:
            return super()._next_result()
        result = self._call(super()._next_result)
        self._epoch.exhausted = self._dataset_fetcher.stock.ended
        return result

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        stream = None if self._is_indexed else self._epoch.stream
        return function(*args) if stream is None else stream.call(function, *args)


class WorkerIterator(_EpochIterator, _MultiProcessingDataLoaderIter):
    _stock_next = _MultiProcessingDataLoaderIter.__next__

    def __init__(self, settings: Any) -> None:
        # torch's __del__ expects these even when starting fails.
        self._workers, self._shutdown, self._owner = [], True, os.getpid()
        self._results: ResultQueue | None = None
        self._has_raised = False
        self._ended_by: BaseException | None = None
        may_repeat = type(settings.epoch) is StreamedEpoch and settings.num_workers > 1
        self._sharding = ShardingCheck(settings) if may_repeat else None
        try:
            with self._begin(settings):
                _MultiProcessingDataLoaderIter.__init__(self, settings)
        except BaseException:
            self.kill()
            raise
        actual = getattr(self._worker_result_queue, "actual", None)
        if isinstance(actual, ResultQueue):
            self._results = actual
            # Or torch's signal handler would raise a worker's death anywhere in the trainer.
            _utils.signal_handling._remove_worker_pids(id(self))
            self._worker_pids_set = False

    def _next_batch(self) -> Any:
        if self._ended_by is not None:  # torch would say that the epoch is complete.
            raise copy.copy(self._ended_by)
        try:
            batch = super()._next_batch()
        except StopIteration:
            if self._sharding:
                self._sharding.conclude()
            raise
        except BaseException as error:
            self._has_raised = True
            failure = self._results.failure if self._results else None
            if failure or not isinstance(error, Exception):
                self._ended_by = failure or WorkerError("This epoch was interrupted.")
                self.kill()
            # The finished frames form a cycle with the error, which would keep the workers alive.
            traceback.clear_frames(error.__traceback__)
            if failure:
                raise copy.copy(failure) from None
            raise
        if self._sharding:
            self._sharding.see(batch)
        return batch

    def _next_result(self) -> Any:
        if self._epoch.owed and not self._task_info and not self._shutdown:
            self._try_put_index()  # The epoch has run out of tasks before, but now has a repeat.
        try:
            return super()._next_result()
        except RuntimeError as error:
            if not is_loader_timeout(error):
                raise
            self._last_failed = False  # The batch may yet come.
            if self._results is None:
                raise
            late = self._results.channels[self._task_info[self._rcvd_idx][0]]
            raise WorkerError(f"{error}. {late.worker_traceback()}") from None

    def restart(self, settings: Any) -> bool:
        """Begin an epoch with the same workers, if all are alive and none has raised."""
        # After an error, a worker may be stuck, or be without what its worker_init_fn sets up.
        if self._shutdown or self._has_raised or not all(w.is_alive() for w in self._workers):
            return False
        self._index_sampler = settings._index_sampler
        try:
            with self._begin(settings):
                self._reset(settings)
        except Exception:
            if not (self._results and self._results.failure):
                raise
            return False
        return True

    def kill(self) -> None:
        """End the workers now, whatever they are doing."""
        for worker in self._workers:
            worker.kill()
        self._workers_status = [False] * len(self._workers)
        self._shutdown_workers()

    def _shutdown_workers(self) -> None:
        if self._shutdown or os.getpid() != self._owner:
            return
        try:
            if self._results is not None and not sys.is_finalizing():
                self._workers_done_event.set()
                self._results.dismiss(_GRACE_SECONDS)
            super()._shutdown_workers()
        finally:
            # Free the descriptors now, as the user may keep the iterator.
            if self._results is not None and not any(w.is_alive() for w in self._workers):
                self._results.close()
                for worker in self._workers:
                    worker._popen.close()  # type: ignore[attr-defined]
