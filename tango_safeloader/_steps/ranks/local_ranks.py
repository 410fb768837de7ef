"""Running a job in new processes on this machine."""

import multiprocessing
import os
import pickle
import signal
import time
import traceback
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from tango.common.aliases import EnvVarNames
from tango.common.logging import initialize_worker_logging
from tango.common.util import import_extra_module

from tango_safeloader._pickling.modules import extra_modules
from tango_safeloader._steps.ranks.rank_job import RankJob, run_as_rank
from tango_safeloader._steps.ranks.signals import STOP_SIGNALS, handling_stops, unhandled_signals
from tango_safeloader._steps.ranks.team import RankLost, Team, receive, send
from tango_safeloader._util.errors import SafeLoaderError, WorkerError
from tango_safeloader._workers.start import lifetime
from tango_safeloader._workers.start.clean.shared_pickle import ParentState

_SECONDS_TO_EXIT = 30


class _Ending(NamedTuple):
    """How a rank ended."""

    result: Any = None
    error: BaseException | None = None
    time: float = 0
    """Of the error. One rank's failure makes the others fail, so the earliest is the cause."""


def run_locally(job: RankJob, size: int) -> Any:
    spawn = multiprocessing.get_context("spawn")
    state = ParentState(job.as_objects(), job.step.step, for_rank=True)
    links, reports = [spawn.Pipe() for _ in range(1, size)], [spawn.Pipe() for _ in range(size)]
    ends: list[Any] = [[first for first, _ in links], *([other] for _, other in links)]
    handled = [number for number in STOP_SIGNALS if number not in unhandled_signals()]
    setup = state, extra_modules(), handled
    ranks = [
        spawn.Process(target=_rank_main, args=(Team(n, size, ends[n], n, size), end, *setup))
        for n, (_, end) in enumerate(reports)
    ]

    def pass_on(number: int, _: Any) -> None:
        for rank in ranks:
            if rank.is_alive() and rank.pid:
                os.kill(rank.pid, number)

    try:
        for rank in ranks:
            rank.start()
        for end in (*(end for link in links for end in link), *(end for _, end in reports)):
            end.close()
        with handling_stops(pass_on) if job.preemptible else nullcontext():
            result = _result(ranks, [end for end, _ in reports])
        for rank in ranks:  # So that they can flush what callbacks have written.
            rank.join(_SECONDS_TO_EXIT)
        return result
    finally:
        for rank in filter(BaseProcess.is_alive, ranks):
            rank.kill()
            rank.join()


def _result(ranks: Sequence[BaseProcess], reports: list[Any]) -> Any:
    endings: dict[int, _Ending] = {}
    failed = False
    while waiting := [end for number, end in enumerate(reports) if number not in endings]:
        if not (ready := wait(waiting, 0.2 if failed else None)):
            break
        for number in map(reports.index, ready):
            endings[number] = _ending_of(number, ranks[number], reports[number])
            failed = failed or endings[number].error is not None
    if errors := [
        (each.time, number, each.error) for number, each in endings.items() if each.error
    ]:
        raise min(errors)[2]
    return endings[0].result


def _ending_of(number: int, rank: BaseProcess, report: Connection) -> _Ending:
    try:
        return receive(report)
    except RankLost:
        rank.join(_SECONDS_TO_EXIT)
    code = rank.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return _Ending(error=WorkerError(f"Rank {number} {how}. Run the same command to go on."))


def _rank_main(
    team: Team, report: Connection, state: ParentState, packages: list[str], handled: list[int]
) -> None:
    lifetime.exit_with_parent()
    lifetime.leave_to_parent(handled)
    os.environ["LOCAL_WORLD_SIZE"] = str(team.size)  # The ranks divide the CPUs and the memory.
    try:
        if EnvVarNames.LOGGING_PORT.value in os.environ:  # Under tango run, the parent has the log.
            initialize_worker_logging(team.rank)
        for package in packages:
            import_extra_module(package)
        result = run_as_rank(team, state.unpack()[0])
        send(report, _Ending(None if team.rank else result))
    except BaseException as error:
        send(report, _Ending(time=time.time(), error=_for_the_parent(error, team.rank)))


def _for_the_parent(error: BaseException, rank: int) -> BaseException:
    """The error itself if it is complete without a traceback, which a pickle would lose."""
    if isinstance(error, (SafeLoaderError, SystemExit, KeyboardInterrupt)):
        with suppress(Exception):
            return pickle.loads(pickle.dumps(error))
    return WorkerError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}")
