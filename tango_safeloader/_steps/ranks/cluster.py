"""Ranks that torchrun has started. Rank 0 runs Tango, and the others wait for its jobs."""

import os
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tango.common.logging import log_exception
from tango.common.util import import_extra_module

from tango_safeloader._pickling.modules import extra_modules
from tango_safeloader._steps.ranks.rank_job import RankJob, run_as_rank
from tango_safeloader._steps.ranks.team import RankLost, Team, receive, send
from tango_safeloader._util.errors import InputError, RunEnded
from tango_safeloader._workers.start.clean.shared_pickle import StateForOtherMachines

_OF_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
_GRACE_SECONDS = 3  # For the main thread to meet the loss itself, and say what it was doing.


class Cluster:
    """This process's part in a run on several machines."""

    current: "Cluster | None" = None

    def __init__(self, team: Team) -> None:
        self.team = team
        # Remove torchrun's variables, by which Lightning in an ordinary step would wait for ranks.
        for name in [name for name in os.environ if name.startswith(_OF_TORCHRUN)]:
            del os.environ[name]
        self._environment = dict(os.environ)
        self._is_over = threading.Event()
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()

    def require_count(self, device_count: int) -> None:
        if device_count not in (1, self.team.size):
            raise InputError(
                f"device_count is {device_count}, but torchrun has started {self.team.size} "
                f"ranks. Make it {self.team.size}, or 1 to run the step on rank 0 alone."
            )

    @contextmanager
    def leading(self) -> Iterator[None]:
        """On rank 0, around the run. If that fails, the others end as their connections do."""
        Cluster.current = self
        try:
            yield
        finally:
            Cluster.current = None
            self._is_over.set()
        for connection in self.team.connections:
            send(connection, None)
        for connection in self.team.connections:
            with suppress(RankLost):
                receive(connection)

    def run(self, job: RankJob) -> Any:
        """On rank 0. A failure ends the run, since the others may be anywhere in the job."""
        state = StateForOtherMachines(job.as_objects(), job.step.step, for_rank=True)
        variables = dict(os.environ.items() - self._environment.items())
        try:
            for connection in self.team.connections:
                send(connection, (extra_modules(), variables))
                send(connection, state)
            del state
            return self._run(job.as_objects())
        except Exception as error:
            log_exception(error)
            raise RunEnded(1) from None

    def serve(self) -> None:
        """On the other ranks: do rank 0's jobs until its run has ended."""
        (leader,) = self.team.connections
        while setup := receive(leader):
            os.environ.update(setup[1])
            for package in setup[0]:
                import_extra_module(package)
            self._run(receive(leader).unpack()[0])
        self._is_over.set()
        send(leader, None)

    def _run(self, objects: dict[str, Any]) -> Any:
        os.environ["LOCAL_WORLD_SIZE"] = str(self.team.local_size)  # They divide the CPUs.
        try:
            return run_as_rank(self.team, objects)
        finally:
            del os.environ["LOCAL_WORLD_SIZE"]

    def _watch(self, agent: int) -> None:
        """End this process once a rank or torchrun is gone: it may be stuck in a collective."""
        poller, lost = select.poll(), None
        numbers = {each.fileno(): n for n, each in enumerate(self.team.connections, 1)}
        for descriptor in numbers:
            poller.register(descriptor, getattr(select, "POLLRDHUP", 0))
        while lost is None:
            if closed := poller.poll(500):
                lost = f"rank {0 if self.team.rank else numbers[closed[0][0]]} has ended"
            elif os.getppid() != agent:
                lost = "its torchrun has ended"
        if not self._is_over.wait(_GRACE_SECONDS):
            message = f"Rank {self.team.rank} stops, since {lost}. Run the same command to go on."
            print(message, file=sys.stderr, flush=True)
            os._exit(1)
