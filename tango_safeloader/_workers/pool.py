"""The pool: it starts workers, sends each its tasks, and takes each one's results in order.

It keeps every task until its result has been taken. So when forked workers hang, die or use a
connection of the parent's, it can start clean ones and give them the same tasks.
"""

import copy
import math
import pickle
import selectors
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing import util
from typing import Any

from tango_safeloader._pickling.check.problems import Cures
from tango_safeloader._util.errors import WorkerError
from tango_safeloader._workers import relay
from tango_safeloader._workers.batch_buffer import Work
from tango_safeloader._workers.loop import Forked, Job, Pickled
from tango_safeloader._workers.message_socket import Selector, Topic
from tango_safeloader._workers.start.choice import ForkTrouble, Start
from tango_safeloader._workers.start.clean.shared_pickle import (
    ParentState,
    SharedPickle,
    with_culprits_named,
)
from tango_safeloader._workers.start.fork import hangs
from tango_safeloader._workers.start.fork.descriptors import Inheritance
from tango_safeloader._workers.transfer import Codec
from tango_safeloader._workers.worker import Worker

_GRACE_SECONDS = 3.0  # For all workers together to finish their present tasks and exit.
_LOOK_EVERY = 0.25  # Seconds between two looks at forked workers, for a hang.


@dataclass
class _Crew:
    """The processes of one start. Apart from the pool, so that its finalizer can end them."""

    workers: list[Worker] = field(default_factory=list)
    inheritance: Inheritance | None = None

    def end(self, grace: float) -> None:
        workers, self.workers = self.workers, []
        deadline = time.monotonic() + grace
        for worker in workers:
            worker.dismiss()
        for worker in workers:
            worker.close(deadline)
        if self.inheritance:
            self.inheritance.close()
            self.inheritance = None


class WorkerPool:
    """``size`` workers that run one job. They end when the pool is closed or dropped.

    After a failure that loses a result, they are killed, and every later ``wait`` raises it again.
    """

    def __init__(self, job: Job, size: int, start: Start) -> None:
        self.size, self.start, self._job = size, start, job
        self._openings: Sequence[Any] = ()
        self._tasks: list[deque[Any]] = [deque() for _ in range(size)]
        """For each worker, the tasks whose results have not been taken."""
        self._unwanted = [0] * size
        """For each worker, how many results are still to come from an earlier run of tasks."""
        self._failure: BaseException | None = None
        self._crew, self._has_given = _Crew(), False
        # With a priority, it also runs at exit, before multiprocessing waits for its children.
        self.close = util.Finalize(self, self._crew.end, (_GRACE_SECONDS,), exitpriority=10)
        self._launch()

    def begin(self, openings: Sequence[Any]) -> None:
        """Start a new run of tasks, with an opening for each worker. Earlier tasks are dropped."""
        self._openings = openings
        for worker, tasks in zip(self._crew.workers, self._tasks, strict=True):
            self._unwanted[worker.id] += len(tasks)
            tasks.clear()
            self._drop_unwanted(worker)
            self._send(worker, Topic.OPENING, openings[worker.id])

    def submit(self, worker_id: int, task: Any) -> None:
        if self._crew.workers:
            self._send(self._crew.workers[worker_id], Topic.DATA, task)
        self._tasks[worker_id].append(task)

    def wait(self, worker_id: int | None, timeout: float = math.inf) -> int | None:
        """A worker with a result to take: that one, or any for ``None``. ``None`` on a timeout."""
        deadline, has_read = time.monotonic() + timeout, False
        while True:
            may_restart = self.start.may_fall_back and not self.start.is_aside
            if isinstance(self._failure, ForkTrouble) and may_restart:
                self._start_clean(self._failure)
                deadline = time.monotonic() + timeout
            workers = self._crew.workers
            for worker in workers if worker_id is None else workers[worker_id : worker_id + 1]:
                if worker.results and not isinstance(self._failure, ForkTrouble):
                    return worker.id
            if self._failure is not None:
                self.kill()
                # A copy, since a traceback on the stored error would keep the loader alive.
                raise copy.copy(self._failure)
            if (left := deadline - time.monotonic()) <= 0 and has_read:
                return None
            has_read = True
            self._read_for(min(left, _LOOK_EVERY))

    def take(self, worker_id: int) -> Any:
        """That worker's oldest result, once ``wait`` has named it."""
        worker = self._crew.workers[worker_id]
        self._tasks[worker_id].popleft()
        self._has_given = True
        try:
            return self._codec.decode(worker.results.popleft(), worker.batch_buffer)
        except Exception as error:
            message = f"A batch from DataLoader worker {worker_id} cannot be unpickled: {error!r}"
            self.kill(WorkerError(message))
            raise WorkerError(message) from error

    def work_since_asked(self, worker_id: int) -> Work:
        """What a worker has spent on tasks since the last call."""
        return self._crew.workers[worker_id].batch_buffer.new_work()

    def stack_of(self, worker_id: int) -> str:
        return self._crew.workers[worker_id].stack()

    def is_healthy(self) -> bool:
        workers = self._crew.workers
        return bool(workers) and self._failure is None and all(w.is_alive() for w in workers)

    def kill(self, failure: BaseException | None = None) -> None:
        """End the workers now, whatever they are doing."""
        self._failure = self._failure or failure
        self._crew.end(0)

    def _launch(self) -> None:
        crew, start, job = self._crew, self.start, self._job
        parcel: Forked | Pickled
        if start.is_forked:
            crew.inheritance = Inheritance(strict=start.is_automatic)
            parcel, libraries, self._codec = Forked(job, crew.inheritance), [], Codec(None)
        else:
            state = ParentState(job.objects, start.step)
            parcel = Pickled(SharedPickle({"program": job.program}), state)
            libraries, self._codec = state.libraries, Codec(state.classes)
        self._selector, self._next_look = Selector(), time.monotonic() + _LOOK_EVERY
        try:
            for worker_id in range(self.size):
                crew.workers.append(worker := Worker(worker_id, start, parcel, libraries))
                self._selector.register(worker.messages.socket, selectors.EVENT_READ, worker)
        except BaseException:
            self.kill()
            raise
        if start.may_fall_back and not hangs.can_see(worker.pid) and worker.is_alive():
            self._failure = ForkTrouble("This system does not show whether a forked worker hangs.")

    def _start_clean(self, trouble: ForkTrouble) -> None:
        self.kill()
        self.start.fall_back(trouble)
        self.start.follows_forks = self._has_given
        self._unwanted = [0] * self.size
        self._failure = WorkerError(f"{trouble} Clean workers could not be started instead.")
        self._launch()
        for worker in self._crew.workers:
            self._send(worker, Topic.OPENING, self._openings[worker.id])
            for task in self._tasks[worker.id]:
                self._send(worker, Topic.DATA, task)
        self._failure = None

    def _send(self, worker: Worker, topic: Topic, message: Any) -> None:
        try:
            body = self._codec.encode(message)
        except Exception as error:
            objects = {"the sampler's index": message}
            raise with_culprits_named(error, objects, self.start.step, Cures.NONE) from None
        worker.messages.send(topic, body)

    def _read_for(self, seconds: float) -> None:
        """Read the sockets that are ready within that time, and note any failure."""
        for key, _ in self._selector.select(seconds):
            self._read(key.data)
        if (inheritance := self._crew.inheritance) is None:
            return
        if inheritance.connection_was_used():  # Whatever else went wrong may follow from this.
            self._fork_failed(
                ForkTrouble("A forked DataLoader worker used a connection of the main process's.")
            )
        elif (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_EVERY
            for worker in self._crew.workers:
                if self._failure is None and worker.hang_watch.is_hung():
                    self._fork_failed(worker.hang_error())

    def _fork_failed(self, trouble: ForkTrouble) -> None:
        cure = ' Open it in each worker, or use start_method "auto".'
        self._failure = trouble if self.start.may_fall_back else ForkTrouble(f"{trouble}{cure}")

    def _read(self, worker: Worker) -> None:
        if (messages := worker.messages.receive()) is None:
            self._selector.unregister(worker.messages.socket)
            self._failure = self._failure or worker.exit_error()
        for topic, body in messages or ():
            if topic == Topic.DATA:
                worker.results.append(body)
                worker.hang_watch.note_progress()
            elif topic == Topic.FAILURE:
                self._failure = self._failure or pickle.loads(body)
            else:
                try:
                    relay.replay(body, worker.id)
                except Warning as error:  # The user's warning filter made it an error.
                    self._failure = self._failure or error.with_traceback(None)
        self._drop_unwanted(worker)

    def _drop_unwanted(self, worker: Worker) -> None:
        while self._unwanted[worker.id] and worker.results:
            self._unwanted[worker.id] -= 1
            self._codec.discard(worker.results.popleft(), worker.batch_buffer)
