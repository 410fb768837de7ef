"""Ranks that never finish, in a job that ignores SIGINT, as one in a shell's background does."""

import os
import signal
import time
from pathlib import Path

import torch

from tango_safeloader._workers.start.clean.shared_pickle import RankArgument


def rank(number, dataset):
    (Path(os.environ["TEST_PIDS"]) / str(number)).touch()
    time.sleep(600)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Path(os.environ["TEST_PIDS"]).mkdir()
    sent = RankArgument.each({"dataset": range(3)}, "step")
    torch.multiprocessing.spawn(rank, (sent["dataset"],), 2)
