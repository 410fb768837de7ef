"""Stores an object for each name of ours that a pickle or a step id can hold, and reads them back.

    every_name.py store    run by a released commit of format 2 or later, in an empty folder
    every_name.py load     run by today's code, in the same folder

Both write what they see to ``store.json`` or ``load.json``, and the two must be equal.
"""

import json
import pickle
import random
import sys
from io import BytesIO
from pathlib import Path

import h5py
import numpy as np
import torch
import toy
from tango import Step
from tango.common import Lazy
from tango.common.det_hash import det_hash
from tango.format import Format

import tango_safeloader
from tango_safeloader import (
    BalancedSampler,
    BlockShuffleSampler,
    BucketBatchSampler,
    PadCollator,
    SafeDataLoader,
    SafeLoaderStep,
    check,
    get_context,
    lazy,
    portable,
)

ERRORS = {
    "errors": "SafeLoaderError InputError MissingFileError OpenForWriting ReadOnlyError "
    "SampleError WorkerError",
    "storage.errors": "HandleError Refusal SafeLoaderWarning",
}
STEPS = ("hdf5", "train", "eval", "predict")
TEXTS = [{"tokens": [7] * (row % 5 + 1), "y": row % 3} for row in range(12)]


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class GivesItsArgument(SafeLoaderStep):
    CACHEABLE = False

    def run(self, loader: Lazy[SafeDataLoader]):
        return loader


class Counts(torch.utils.data.IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < 9:
            self.place += 1
            yield [self.place, random.random()]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def resumable():
    shared = {"batch_size": 2, "collate_fn": list, "seed": 1}
    return {
        "rows": SafeDataLoader(range(9), shuffle=True, **shared),
        "stream": SafeDataLoader(Counts(), **shared),
        "stream in workers": SafeDataLoader(Counts(), num_workers=2, **shared),
    }


def state_after_three_batches(loader):
    batches = iter(loader)
    next(batches), next(batches), next(batches)
    return loader.state_dict()


def resumed(states):
    for name, loader in resumable().items():
        loader.load_state_dict(states[name])
        yield list(loader)


def views():
    array = np.arange(8.0)
    return toy.Calls(abs, whole=array, part=array[2:], tensor=torch.from_numpy(array[4:]))


def in_a_group_of_two():
    """A loader that rank 1 of 2 made."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        return SafeDataLoader(range(9), 2, shuffle=True, seed=1)
    finally:
        torch.distributed.destroy_process_group()


def loaders():
    by_length = BucketBatchSampler(TEXTS, "tokens", 4, seed=1)
    second_half = BlockShuffleSampler(range(12), block_size=2, seed=1, num_replicas=2, rank=1)
    return {
        "balanced": SafeDataLoader(TEXTS, 4, sampler=BalancedSampler(TEXTS, "y"), seed=1),
        "bucket": SafeDataLoader(TEXTS, batch_sampler=by_length, collate_fn=PadCollator("tokens")),
        "second half": SafeDataLoader(range(12), 4, sampler=second_half),
        "workers": SafeDataLoader(range(9), 2, shuffle=True, seed=1, num_workers=1),
        "fork": SafeDataLoader(range(9), 2, num_workers=1, start_method="fork"),
        "forkserver": SafeDataLoader(range(9), 2, start_method="forkserver"),
        "context": SafeDataLoader(range(9), 2, multiprocessing_context=get_context()),
    }


def public_names():
    steps = {name: Step.by_name(f"safeloader::{name}") for name in STEPS}
    return steps | {name: getattr(tango_safeloader, name) for name in RELEASED_NAMES}


def error_classes():
    return [
        getattr(sys.modules[f"tango_safeloader.{module}"], name)
        for module, names in ERRORS.items()
        for name in names.split()
    ]


def objects():
    with h5py.File("rows.h5", "w") as file:
        file["x"] = [1, 2]
    return {
        "public": public_names(),
        "errors": error_classes(),
        "loaders": loaders(),
        "states": {name: state_after_three_batches(each) for name, each in resumable().items()},
        "rank's loader": in_a_group_of_two(),
        "lazy loader": GivesItsArgument(loader=Lazy(SafeDataLoader, shuffle=True)).result(),
        "format": Format.by_name("safeloader::file")(),
        "report": check([lazy(h5py.File, "rows.h5"), (row for row in ())]),
        "views": portable(views()),
        "forwarding": portable(toy.Calls(abs, held=Forwarding("text"))),
    }


class Noting(pickle.Unpickler):
    names = set()

    def find_class(self, module, name):
        self.names.add(f"{module}:{name}")
        return super().find_class(module, name)


def load_noting_names(data):
    """Also notes the names in the pickle that `portable()` keeps inside its own."""
    stock, pickle.loads = pickle.loads, lambda inner: Noting(BytesIO(inner)).load()
    try:
        return pickle.loads(data)
    finally:
        pickle.loads = stock


def seen_in(stored):
    stored["views"].whole[5] = -1
    return {
        "public": stored["public"] == public_names(),
        "errors": stored["errors"] == error_classes(),
        "loaders": {name: list(loader) for name, loader in stored["loaders"].items()},
        "resumed": list(resumed(stored["states"])),
        "rank's loader": list(stored["rank's loader"]),
        "lazy loader": list(stored["lazy loader"].construct(dataset=range(6))),
        "format": stored["format"].VERSION,
        "report": str(stored["report"]),
        "views": [stored["views"].part, stored["views"].tensor],
        "forwarding": stored["forwarding"].held.upper(),
    }


def ids():
    hashed = {**public_names(), **loaders(), "bare context": get_context()}
    hashed["format"] = type(Step.by_name("safeloader::predict").FORMAT)
    return {name: det_hash(value) for name, value in hashed.items()}


if __name__ == "__main__":
    action, path = sys.argv[1], Path("stored.pickle")
    if action == "store":
        Path("names.json").write_text(json.dumps(tango_safeloader.__all__))
    RELEASED_NAMES = json.loads(Path("names.json").read_text())
    if action == "store":
        path.write_bytes(pickle.dumps(objects()))
    seen = {"objects": seen_in(load_noting_names(path.read_bytes())), "ids": ids()}
    seen["names"] = sorted(name for name in Noting.names if name.startswith("tango_safeloader"))
    Path(f"{action}.json").write_text(json.dumps(seen, default=lambda array: array.tolist()))
