"""Stores, and reads back, everything that a later release must keep as it is.

    pinned.py store CONFIGS FORMAT    run by a released commit, in an empty folder
    pinned.py load CONFIGS FORMAT     run by today's code, in the same folder

Both write what they see to ``store.json`` or ``load.json``, and the two must be equal.
"""

import copy
import json
import pickle
import sys
from pathlib import Path

import h5py
import handle_cases
import numpy as np
import torch
import toy
from handle_cases import CASES
from tango import Step, StepGraph
from tango.common import Lazy, Params
from tango.common.det_hash import det_hash
from tango.workspaces import LocalWorkspace

from tango_safeloader import (
    BlockShuffleSampler,
    HDF5Dataset,
    SafeCollator,
    SafeDataLoader,
    SafeLoaderStep,
    check,
    lazy,
    portable,
)

STORING, HAS_LAYOUTS = sys.argv[1] == "store", int(sys.argv[3]) >= 2
FIELDS = {"x": "x", "y": "y", "name": "name"}


def plain(value):
    return value.tolist() if isinstance(value, (np.ndarray, np.generic, torch.Tensor)) else value


def write_rows():
    for number, options in enumerate([{}, {"chunks": (4, 3), "compression": "gzip"}]):
        with h5py.File(f"rows{number}.h5", "w") as file:
            rows = np.arange(20 * number, 20 * number + 20)
            file.create_dataset("x", data=rows.repeat(3).reshape(20, 3).astype("f4"), **options)
            file["y"], file["name"] = rows % 2, [f"row {row}" for row in rows]
            file["held/x"], file["held/y"], file["held/name"] = file["x"], file["y"], file["name"]


def data_step(upgrade=(), **keys):
    """`upgrade` has the keys that the changelog says such a config now needs."""
    keys.update(() if STORING else upgrade)
    return Step.from_params({"type": "safeloader::hdf5", "fields": dict(FIELDS), **keys})


def layout_steps():
    fields = {"x": {"name": "x", "dtype": "float64"}, "row": {"origin": "row"}}
    splits = {"train": {"fraction": 0.5, "stride": 2}, "test": 0.5}
    common = {"path": "rows*.h5", "fields": fields, "groups": ["/", "held"], "splits": splits}
    return {
        "windows": data_step(
            {"concatenate": False}, **copy.deepcopy(common), window=3, split_by="order"
        ),
        "by file": data_step(**copy.deepcopy(common), split_by="file"),
    }


def data_steps():
    return (layout_steps() if HAS_LAYOUTS else {}) | {
        "whole": data_step(path="rows*.h5"),
        "fractions": data_step(
            {"split_by": "row"}, path="rows*.h5", splits={"train": 0.7, "test": 0.3}, seed=3
        ),
        "groups": data_step(
            {"allow_overlap": True}, path="rows0.h5", splits={"train": "/", "test": "held"}
        ),
        "files": data_step(splits={"train": "rows0.h5", "test": "rows1.h5"}),
        "stat": data_step(path="rows0.h5", identity="stat"),
        "transform": data_step(path="rows0.h5", transform={"type": "toy.jitter", "scale": 2}),
    }


class Handles(Step):
    def run(self):
        assert STORING, "The stored result was not found."
        names = CASES.keys() - {"temporary file"}  # That one is deleted when this process ends.
        handles = {name: handle_cases.make(name, name) for name in sorted(names)}
        check([handles[name] for name, case in CASES.items() if case.writer]).raise_if_failed()
        # portable() stores the recipes that plain pickle does not know.
        return {
            name: handle if CASES[name].store else portable(handle_cases.Cases({name: handle}))
            for name, handle in handles.items()
        }


class Values(Step):
    def run(self, data):
        assert STORING, "The stored result was not found."
        dataset, offset = HDF5Dataset("rows*.h5", FIELDS), 100
        sampler = BlockShuffleSampler(dataset, window=2, seed=1)
        return {
            "dataset": dataset,
            "split": data["test"],
            "lazy file": lazy(h5py.File, "rows1.h5"),
            "lazy call": lazy(np.load, "array.npy"),
            "portable": portable(toy.Calls(lambda index: index + offset)),
            "shuffled": SafeDataLoader(dataset, 4, shuffle=True, seed=2, num_workers=1),
            "by blocks": SafeDataLoader(dataset, 4, sampler=sampler),
            "report": check(dataset),
        }


class Draws(SafeLoaderStep):
    CACHEABLE = False

    def run(self, loader: Lazy[SafeDataLoader], seed: int = 7):
        loaders = [
            loader.construct(dataset=toy.Noisy()),
            self.dataloader(toy.Noisy(), shuffle=True),
        ]
        return [list(loader) for loader in loaders]


class Kept(Step):
    def run(self, data):
        assert STORING, "The stored result was not found."
        return dict(data)


def stored_results():
    workspace = LocalWorkspace("workspace")
    handles = Handles().result(workspace)
    values = Values(data=data_steps()["fractions"]).result(workspace)
    seen = {
        name: plain(CASES[name].read(value) if CASES[name].store else value[0][1])
        == CASES[name].expected
        for name, value in handles.items()
    }
    steps = layout_steps().values() if HAS_LAYOUTS else ()
    layouts = [split for step in steps for split in Kept(data=step).result(workspace).values()]
    return {
        "handles": seen,
        "layouts": [list(split) for split in layouts],
        "items": [list(values[name]) for name in ("dataset", "split")],
        "lazy": [values["lazy file"]["x"][:], values["lazy call"][:]],
        "portable": [values["portable"][index] for index in range(8)],
        "loaders": [list(values[name]) for name in ("shuffled", "by blocks")],
        "report": values["report"].ok,
    }


def step_ids(configs):
    sys.path.insert(0, str(configs))
    import custom_step  # noqa: F401

    variables = {"path": "rows0.h5", "x": "x", "y": "y", "classes": "2"}
    ids = {f"data/{name}": step.unique_id for name, step in data_steps().items()}
    for config in sorted(configs.glob("*.jsonnet")):
        graph = StepGraph.from_params(Params.from_file(config, ext_vars=variables).pop("steps"))
        ids |= {f"{config.stem}/{name}": step.unique_id for name, step in graph.items()}
    arguments = {
        "dataset": HDF5Dataset("rows*.h5", FIELDS),
        "file": h5py.File("rows0.h5"),
        "lazy": lazy(np.load, "array.npy"),
        "portable": portable(toy.Calls(abs)),
        "collator": SafeCollator(),
        "sampler": BlockShuffleSampler(range(9), block_size=2),
        "loader": SafeDataLoader(range(9), 2, shuffle=True, seed=1),
        "lazy loader": Lazy(SafeDataLoader, batch_size=2),
    }
    return ids | {f"argument/{name}": det_hash(value) for name, value in arguments.items()}


def streams():
    def two_epochs(dataset, **options):
        torch.manual_seed(0)
        loader = SafeDataLoader(dataset, batch_size=4, **options)
        return [list(loader), list(loader)]

    rows = HDF5Dataset("rows*.h5", FIELDS, transform=toy.jitter)
    random_rows = torch.utils.data.RandomSampler(range(12))
    splits = data_steps()["fractions"].result()
    return {
        "unseeded order": two_epochs(range(12), shuffle=True),
        "draws": two_epochs(toy.Noisy(), shuffle=True, seed=1),
        "draws in workers": two_epochs(toy.Noisy(), shuffle=True, seed=1, num_workers=2),
        "unseeded draws in workers": two_epochs(toy.Noisy(), num_workers=2),
        "sampler": two_epochs(range(12), sampler=random_rows, seed=1),
        "blocks": two_epochs(rows, sampler=BlockShuffleSampler(rows, window=2), seed=1),
        "splits": {name: [item["name"] for item in split] for name, split in splits.items()},
        "step": Draws(loader=Lazy(SafeDataLoader, batch_size=4, shuffle=True)).result(),
    }


def as_json(value):
    return value.decode() if isinstance(value, bytes) else value.tolist()


if __name__ == "__main__":
    if STORING:
        write_rows()
        np.save("array.npy", np.arange(5))
        Path("collator.pickle").write_bytes(pickle.dumps(SafeCollator()))
    with handle_cases.cleanup:
        seen = {"results": stored_results(), "ids": step_ids(Path(sys.argv[2]))}
    seen["results"]["collated"] = pickle.loads(Path("collator.pickle").read_bytes())([{"x": 1}])
    seen |= {"streams": streams(), "package": sys.modules["tango_safeloader"].__file__}
    Path(f"{sys.argv[1]}.json").write_text(json.dumps(seen, default=as_json))
