"""The iterator that a loader gives: it passes each result through the epoch, which keeps count."""

import traceback
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch

from tango_safeloader._loader.epoch.epoch import NO_BATCH, Epoch
from tango_safeloader._loader.reading.task import Task
from tango_safeloader._loader.running.supply import FromWorkers, InProcess

_profiling = getattr(torch.autograd, "_profiler_enabled", lambda: True)


class Batches(Iterator[Any]):
    """One pass. After an error in a batch, it goes on with the next."""

    def __init__(
        self,
        epoch: Epoch,
        supply: InProcess | FromWorkers,
        length: Callable[[], int],
        note_wait: Callable[[float, int], None],
    ) -> None:
        self.epoch, self._supply, self._length, self._note_wait = epoch, supply, length, note_wait
        self._failed: tuple[int, Task] | None = None

    @property
    def indices(self) -> Any:
        """The indices of the samples in the latest batch. ``None`` if it was not made from any."""
        return self.epoch.indices

    @property
    def is_repeat(self) -> bool:
        """Whether the latest batch only makes up for one that ``skip_errors`` emptied."""
        return self.epoch.is_repeat

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        start = perf_counter()
        try:
            if not _profiling():  # Marking a batch for the profiler costs as much as a fast read.
                return self._next_batch()
            with torch.autograd.profiler.record_function("enumerate(DataLoader)#Batches.__next__"):
                return self._next_batch()
        except StopIteration:
            raise
        except BaseException as error:
            self._supply.note_error(error)
            # The finished frames form a cycle with the error, which would keep the workers alive.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self._note_wait(perf_counter() - start, self.epoch.plan.num_workers)

    def __reduce__(self) -> Any:
        raise TypeError("A loader's iterator cannot be pickled. Save loader.state_dict().")

    def _shutdown_workers(self) -> None:
        """By the name that programs call on torch's iterator."""
        self._supply.note_error(StopIteration())
        self._supply.close()

    def _next_batch(self) -> Any:
        epoch = self.epoch
        if self._failed:
            epoch.pass_over(*self._failed)
            self._failed = None
        while arrival := self._supply.take():
            reader, task, result = arrival
            self._failed = reader, task
            batch = epoch.accept(reader, task, result())
            self._failed = None
            if batch is not NO_BATCH:
                self._supply.note_delivery()
                return batch
        self._supply.close()
        epoch.finish()
        raise StopIteration
