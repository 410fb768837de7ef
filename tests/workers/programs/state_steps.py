import json
import sys
from pathlib import Path

import numpy as np
from shop import readers, settings

from tango_safeloader import SafeDataLoader, safeloader_step
from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._steps.ranks.local_ranks import run_locally
from tango_safeloader._steps.ranks.rank_job import RankJob


def look():
    return sys.plugins, settings.SCALE, np.geterr()["divide"]


def read(rank, dataset, config):
    [[item]] = SafeDataLoader(dataset, num_workers=1, collate_fn=list)
    Path(f"{rank}.json").write_text(json.dumps([*item, config is dataset.config]))


def read_as_rank(team, dataset, config):
    read(team.rank, dataset, config)


@safeloader_step()
def set_up_and_read():
    settings.SCALE = 3
    np.seterr(divide="raise")
    dataset = readers.One(look)
    dataset.config = settings.CONFIG
    read("step", dataset, settings.CONFIG)
    objects = {"dataset": dataset, "config": settings.CONFIG}
    run_locally(RankJob(read_as_rank, objects, StepDefaults("step", 0)), 1)
