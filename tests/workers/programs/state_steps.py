import json
import sys
from pathlib import Path

import numpy as np
import torch.multiprocessing
from shop import readers, settings

from tango_safeloader import SafeDataLoader, safeloader_step
from tango_safeloader._workers.start.clean.shared_pickle import RankArgument


def look():
    return sys.plugins, settings.SCALE, np.geterr()["divide"]


def read(rank, dataset, config):
    [[item]] = SafeDataLoader(dataset, num_workers=1, collate_fn=list)
    Path(f"{rank}.json").write_text(json.dumps([*item, config is dataset.config]))


@safeloader_step()
def set_up_and_read():
    settings.SCALE = 3
    np.seterr(divide="raise")
    dataset = readers.One(look)
    dataset.config = settings.CONFIG
    read("step", dataset, settings.CONFIG)
    arguments = RankArgument.each({"dataset": dataset, "config": settings.CONFIG}, "step")
    torch.multiprocessing.spawn(read, tuple(arguments.values()))
