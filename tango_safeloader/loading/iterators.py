"""torch's own iterators, given our tasks and fetcher, and quicker to clean up after a failure."""

import copy
import io
import os
import pickle
import sys
import traceback
import warnings
from types import SimpleNamespace
from typing import Any

import torch
import xxhash
from torch.utils.data import _utils
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from tango_safeloader.errors import SafeLoaderWarning, WorkerError
from tango_safeloader.library_errors import is_loader_timeout
from tango_safeloader.loading.fetching import Fetcher, Tasks
from tango_safeloader.loading.seeding import PrivateStream
from tango_safeloader.workers.channels import ResultQueue

_GRACE_SECONDS = 3  # For all workers together to exit. torch allows five for each in turn.
_ROUNDS = 3  # Batches compared from each worker. One could be equal by chance.

_profiling = getattr(torch.autograd, "_profiler_enabled", lambda: True)


class Settings(SimpleNamespace):
    """The loader as torch's iterator is to see it for one epoch."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


def _next(iterator: Any, stock_next: Any) -> Any:
    # torch marks each batch for its profiler, which costs as much as a fast read.
    if type(iterator._index_sampler) is not Tasks or _profiling():
        return stock_next(iterator)
    batch = iterator._next_data()
    iterator._num_yielded += 1
    return batch


class InProcessIterator(_SingleProcessDataLoaderIter):
    def __init__(self, settings: Any, stream_key: int | None) -> None:
        self._stream = None
        if isinstance(settings._index_sampler, Tasks):
            super().__init__(settings)
            stock, seeded = self._dataset_fetcher, stream_key is not None
            self._dataset_fetcher = Fetcher(stock, settings.source, seeded, in_worker=False)
        elif stream_key is None:
            super().__init__(settings)
        else:
            self._stream = PrivateStream(stream_key)
            self._stream.call(super().__init__, settings)

    def __next__(self) -> Any:
        if self._stream is not None:
            return self._stream.call(super().__next__)
        return _next(self, _SingleProcessDataLoaderIter.__next__)


class WorkerIterator(_MultiProcessingDataLoaderIter):
    def __init__(self, settings: Any) -> None:
        # torch's __del__ expects these even when starting fails.
        self._workers, self._shutdown, self._owner = [], True, os.getpid()
        self._results: ResultQueue | None = None
        self._has_raised = False
        self._ended_by: BaseException | None = None
        streamed = not isinstance(settings._index_sampler, Tasks)
        self._sharding = ShardingCheck(settings) if streamed and settings.num_workers > 1 else None
        try:
            super().__init__(settings)
        except BaseException:
            self.kill()
            raise
        actual = getattr(self._worker_result_queue, "actual", None)
        if isinstance(actual, ResultQueue):
            self._results = actual
            # Or torch's signal handler would raise a worker's death anywhere in the trainer.
            _utils.signal_handling._remove_worker_pids(id(self))
            self._worker_pids_set = False

    def __next__(self) -> Any:
        if self._ended_by is not None:  # torch would say that the epoch is complete.
            raise copy.copy(self._ended_by)
        try:
            batch = _next(self, _MultiProcessingDataLoaderIter.__next__)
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
            if self._results and is_loader_timeout(error):
                late = self._results.channels[self._task_info[self._rcvd_idx][0]]
                raise WorkerError(f"{error}. {late.worker_traceback()}") from None
            raise
        if self._sharding:
            self._sharding.see(batch)
        return batch

    def restart(self, settings: Any) -> bool:
        """Begin an epoch with the same workers, if all are alive and none has raised."""
        # After an error, a worker may be stuck, or be without what its worker_init_fn sets up.
        if self._shutdown or self._has_raised or not all(w.is_alive() for w in self._workers):
            return False
        self._index_sampler = settings._index_sampler
        try:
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


class ShardingCheck:
    """Warns if an ``IterableDataset`` gives every worker the same first batches."""

    def __init__(self, loader: Any) -> None:
        self._workers, self._name = loader.num_workers, loader.dataset.__class__.__name__
        # Only batches in order are known to come from each worker in turn.
        self._digests: list[int] | None = [] if getattr(loader, "in_order", True) else None

    def see(self, batch: Any) -> None:
        try:
            if self._digests is not None:
                self._digests.append(_digest(batch))
        except Exception:  # A batch that cannot be pickled cannot be compared.
            self._digests = None
        if len(self._digests or ()) == _ROUNDS * self._workers:
            self.conclude()

    def conclude(self) -> None:
        digests, self._digests = self._digests or [], None
        streams = {tuple(digests[worker :: self._workers]) for worker in range(self._workers)}
        if digests and len(streams) == 1:
            warnings.warn(
                f"{self._name} gives each of its {self._workers} workers the same rows, so every "
                f"row is seen {self._workers} times. Shard it in __iter__: with worker = "
                "torch.utils.data.get_worker_info(), yield only "
                "itertools.islice(rows, worker.id, None, worker.num_workers).",
                SafeLoaderWarning,
                stacklevel=4,
            )


class _ByValue(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):  # torch's pickle contains the storage's address.
            return bytes, (obj.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy(),)
        return NotImplemented


def _digest(batch: Any) -> int:
    stream = io.BytesIO()
    _ByValue(stream, pickle.HIGHEST_PROTOCOL).dump(batch)
    return xxhash.xxh3_64_intdigest(stream.getbuffer())
