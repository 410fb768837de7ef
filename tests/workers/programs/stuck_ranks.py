"""Ranks that never finish, in a job that ignores SIGINT, as one in a shell's background does."""

import os
import signal
import time
from pathlib import Path

from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._steps.ranks.local_ranks import run_locally
from tango_safeloader._steps.ranks.rank_job import RankJob


def rank(team):
    (Path(os.environ["TEST_PIDS"]) / str(team.rank)).touch()
    time.sleep(600)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Path(os.environ["TEST_PIDS"]).mkdir()
    run_locally(RankJob(rank, {}, StepDefaults("step", 0)), 2)
