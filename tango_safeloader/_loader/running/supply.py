"""Where a pass's results come from: this process, or a pool of workers that is kept supplied."""

import math
import os
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from tango_safeloader._loader import step_defaults
from tango_safeloader._loader.epoch.epoch import Epoch
from tango_safeloader._loader.plan import PassPlan
from tango_safeloader._loader.reading.task import Task
from tango_safeloader._util.errors import SafeLoaderWarning, WorkerError
from tango_safeloader._workers.pool import WorkerPool

_PINNED_AHEAD = 2


class Arrival(NamedTuple):
    """A task, and the call that gives its result."""

    reader: int
    task: Task
    result: Callable[[], Any]


class InProcess:
    """Makes each batch when it is asked for."""

    def __init__(self, epoch: Epoch, fetch: Callable[[Task], Any]) -> None:
        self._epoch = epoch
        self._fetch = (lambda task: pin_memory(fetch(task))) if _pins(epoch.plan) else fetch

    def take(self) -> Arrival | None:
        task = self._epoch.next_task(0)
        return task and Arrival(0, task, partial(self._fetch, task))

    def note_delivery(self) -> None:
        pass

    def note_error(self, error: BaseException) -> None:
        pass

    def close(self) -> None:
        pass


class IdleWorkers:
    """A loader's persistent workers between passes. A pass takes them, so no other disturbs it."""

    def __init__(self) -> None:
        self.pool: WorkerPool | None = None

    def take(self, size: int) -> WorkerPool | None:
        pool, self.pool = self.pool, None
        return pool if pool and pool.size == size and pool.is_healthy() else None


class FromWorkers:
    """Gives each worker ``prefetch_factor`` tasks, and one more for each result that it delivers.

    The pool goes to ``idle``, if there is one, once the pass needs it no longer. ``on_close`` is
    called then too.
    """

    def __init__(
        self, epoch: Epoch, pool: WorkerPool, idle: IdleWorkers | None, on_close: Callable[[], Any]
    ) -> None:
        plan = epoch.plan
        self._epoch, self._idle, self._on_close, self._owner = epoch, idle, on_close, os.getpid()
        self._pool: WorkerPool | None = pool
        self._in_order, self._timeout = plan.in_order, plan.timeout or math.inf
        self._waiting: deque[tuple[int, Task]] = deque()
        """Each worker and task whose result has not been taken, in the order of delivery."""
        self._taken: deque[Arrival] = deque()
        """Results that are being pinned, ahead of their delivery."""
        self._pinner = _pinning_thread() if _pins(plan) else None
        for turn in range(plan.prefetch_factor * pool.size):
            self._submit((epoch.first_reader + turn) % pool.size)

    def take(self) -> Arrival | None:
        """The next result, or ``None`` once there is none to come."""
        if not (self._taken or self._waiting or self._submit(0)):
            return None
        arrival = self._taken.popleft() if self._taken else self._receive(self._timeout)
        if arrival is None:
            assert self._pool is not None
            late = self._waiting[0][0]
            stack = self._pool.stack_of(late)
            where = f", innermost call first:{stack}" if stack else "."
            raise WorkerError(
                f"DataLoader timed out after {self._timeout:g} seconds. "
                f"Worker {late} is still busy{where}"
            )
        self._submit(arrival.reader)
        while self._pinner and self._waiting and len(self._taken) < _PINNED_AHEAD:
            try:
                ahead = self._receive(0)
            except WorkerError:  # The pool raises it again when that batch is due.
                break
            if ahead is None:
                break
            self._taken.append(ahead)
        return arrival

    def note_delivery(self) -> None:
        """Free persistent workers at the last batch, as a loop that counts never asks for more."""
        if self._idle and not (self._waiting or self._taken or self._epoch.may_repeat):
            self.close()

    def note_error(self, error: BaseException) -> None:
        self._idle = None  # A worker may be stuck, or be without what worker_init_fn sets up.
        if self._pool and not isinstance(error, Exception):
            self._pool.kill(WorkerError("This epoch was interrupted."))

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is None or os.getpid() != self._owner:
            return
        self._waiting.clear()
        self._taken.clear()
        self._on_close()
        if self._pinner:
            self._pinner.shutdown(wait=False)
        if self._idle and self._idle.pool is None:
            self._idle.pool = pool
        else:
            pool.close()

    __del__ = close

    def _submit(self, worker_id: int) -> bool:
        if self._pool is None or (task := self._epoch.next_task(worker_id)) is None:
            return False
        self._pool.submit(worker_id, tuple(task))  # A plain tuple is quicker to pickle.
        self._waiting.append((worker_id, task))
        return True

    def _receive(self, timeout: float) -> Arrival | None:
        assert self._pool is not None
        worker_id = self._pool.wait(self._waiting[0][0] if self._in_order else None, timeout)
        if worker_id is None:
            return None
        result = self._pool.take(worker_id)
        step_defaults.note_work(*self._pool.work_since_asked(worker_id))
        place = 0 if self._in_order else [each for each, _ in self._waiting].index(worker_id)
        task = self._waiting[place][1]
        del self._waiting[place]
        if self._pinner:
            return Arrival(worker_id, task, self._pinner.submit(pin_memory, result).result)
        return Arrival(worker_id, task, lambda: result)


def _pins(plan: PassPlan) -> bool:
    if plan.pin_memory and not _accelerator():
        message = "pin_memory does nothing, since there is no accelerator that can pin memory."
        warnings.warn(message, SafeLoaderWarning, stacklevel=2)
        return False
    return plan.pin_memory


def _accelerator() -> Any:
    """torch's module for the accelerator that is present, such as ``torch.cuda``."""
    if not hasattr(torch, "accelerator"):  # It came with torch 2.6.
        return torch.cuda if torch.cuda.is_available() else None
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if device is None or device.type == "mps" else torch.get_device_module(device)


def _pinning_thread() -> ThreadPoolExecutor:
    accelerator = _accelerator()
    device = accelerator.current_device()

    def prepare() -> None:
        torch.set_num_threads(1)  # For this thread, whose copies would otherwise take every CPU.
        accelerator.set_device(device)  # A new thread would open a context on device 0.

    return ThreadPoolExecutor(1, "pin_memory", prepare)
