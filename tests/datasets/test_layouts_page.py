"""Each config in docs/layouts.md gives what the page says, on a file like the one above it."""

import json
import os
import re

import h5py
import numpy as np
import rjsonnet
from harness import ROOT
from tango import Step


def write_files():
    with h5py.File("digits.h5", "w") as file:
        file["images"], file["labels"] = np.ones((1000, 8, 8), "uint8"), np.arange(1000) % 10
    os.mkdir("scans")
    for subject, visit in np.ndindex(5, 2):
        with h5py.File(f"scans/{subject}_{visit}.h5", "w") as file:
            file.attrs.update(subject=subject, site="north")
            for name in ("raw", "label"):
                file.create_dataset(name, (90, 120, 120), "uint8", compression="gzip")
    with h5py.File("robot.h5", "w") as file:
        for number in range(10):
            group = file.create_group(f"data/demo_{number}")
            group["obs/state"], group["actions"] = np.ones((143, 9)), np.ones((143, 7))
            group.attrs["task"] = 1
    with h5py.File("texts.h5", "w") as file:
        file["tokens"], file["starts"] = np.ones(52000, "uint16"), 52 * np.arange(1001)
        file["topic"] = np.arange(1000) % 3
    with h5py.File("weather.nc", "w") as file:
        heat = file.create_dataset("t2m", (8760, 32, 64), "int16", chunks=(1, 32, 64))
        heat.attrs.update(scale_factor=0.01, add_offset=273.0, _FillValue=np.int16(-1))
    with h5py.File("events.h5", "w") as file:
        file["events"] = np.zeros(1000, [("energy", "f4"), ("kind", "S4")])


def test_every_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()
    page, seen = (ROOT / "docs" / "layouts.md").read_text("utf-8"), []
    for block in re.findall(r"^```jsonnet\n(.*?)^```", page, re.M | re.S):
        splits = Step.from_params(json.loads(rjsonnet.evaluate_snippet("block", block))).result()
        shapes = {key: np.shape(value) for key, value in splits["train"][0].items()}
        seen.append(({name: len(split) for name, split in splits.items()}, shapes))
    assert seen == [
        ({"train": 900, "test": 100}, {"x": (8, 8), "y": ()}),
        ({"train": 8, "test": 2}, {"image": (64, 64, 64), "mask": (64, 64, 64), "site": ()}),
        ({"train": 9 * 128, "test": 8}, {"state": (16, 9), "actions": (16, 7), "task": ()}),
        ({"train": 900, "test": 100}, {"tokens": (52,), "y": ()}),
        ({"train": 6109, "validation": 1291, "test": 1291}, {"heat": (24, 32, 64), "hour": ()}),
        ({"train": 1000}, {"x": (), "kind": ()}),
    ]
