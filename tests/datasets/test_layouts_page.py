"""Each data step in the how-to pages gives what its page says, on a file like the one there."""

import io
import json
import os
import re
from pathlib import Path

import anndata
import h5py
import netCDF4
import numpy as np
import PIL.Image
import pytest
import rjsonnet
import scipy.sparse
from harness import ROOT
from tango import Step


def write_files():
    with h5py.File("digits.h5", "w") as file:
        file["images"], file["labels"] = np.ones((1000, 8, 8), "uint8"), np.arange(1000) % 10
        file["writer"] = np.arange(1000) // 50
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
            group.attrs["task"] = number
        file["mask/train"] = [f"demo_{number}" for number in range(8)]
    Path("held_out.txt").write_text("demo_8\ndemo_9\n")
    scans = [
        f"{name[:-3]},{'ab'[n % 2]},{10 + 2 * n}" for n, name in enumerate(os.listdir("scans"))
    ]
    Path("labels.csv").write_text("\n".join(["scan,diagnosis,age", *scans]))
    with h5py.File("texts.h5", "w") as file:
        file["tokens"], file["starts"] = np.ones(52000, "uint16"), 52 * np.arange(1001)
        file["topic"] = np.arange(1000) % 3
    os.mkdir("era"), os.mkdir("cells")
    for year in (2001, 2002):
        with netCDF4.Dataset(f"era/{year}.nc", "w") as file:
            axes = [file.createDimension(*axis).name for axis in (("t", 365), ("y", 32), ("x", 64))]
            heat = file.createVariable("t2m", "i2", axes, fill_value=-1)
            heat.scale_factor, heat.add_offset = 0.01, 273.0
            heat[:] = 273 + np.arange(64)
            file.createVariable("orography", "f4", axes[1:])[:] = 1
    for donor in range(5):
        obs = {
            "cell_type": list("TBTB"),
            "n_genes": [100, 300, 300, 300],
            "donor": [f"d{donor}"] * 4,
        }
        anndata.AnnData(scipy.sparse.eye(4, 6, format="csr"), obs).write_h5ad(f"cells/{donor}.h5ad")
    PIL.Image.new("RGB", (9, 7)).save(jpeg := io.BytesIO(), "JPEG")
    with h5py.File("photos.h5", "w") as file:
        file["jpeg"], file["label"] = np.array([jpeg.getvalue()] * 10, "S"), range(10)
    Path("augment.py").write_text(
        "def resize(item): return {**item, 'x': item['x'][:, :4, :4]}\n"
        "def flip(item, chance): return item\n"
    )
    with h5py.File("events.h5", "w") as file:
        file["events"] = np.zeros(1000, [("energy", "f4"), ("kind", "S4")])


@pytest.mark.slow
def test_every_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_files()
    pages = (ROOT / "docs" / "how-to" / name for name in ("layouts.md", "splits.md"))
    text, seen = "".join(page.read_text("utf-8") for page in pages), []
    for block in re.findall(r"^```jsonnet\n(?!//)(.*?)^```", text, re.M | re.S):
        splits = Step.from_params(json.loads(rjsonnet.evaluate_snippet("block", block))).result()
        shapes = {key: np.shape(value) for key, value in splits["train"][0].items()}
        seen.append(({name: len(split) for name, split in splits.items()}, shapes))
    assert seen == [
        ({"train": 900, "test": 100}, {"x": (8, 8), "y": ()}),
        ({"train": 8, "test": 2}, {"image": (64, 64, 64), "mask": (64, 64, 64), "site": ()}),
        ({"train": 9 * 128, "test": 8}, {"state": (16, 9), "actions": (16, 7), "task": ()}),
        ({"train": 900, "test": 100}, {"tokens": (52,), "y": ()}),
        (
            {"train": 502, "validation": 100, "test": 101},
            {"past": (7, 32, 64), "future": (32, 64), "land": (32, 64)},
        ),
        ({"train": 12, "test": 3}, {"x": (6,), "y": ()}),
        ({"train": 9, "test": 1}, {"x": (3, 4, 4), "y": ()}),
        ({"train": 8 * 16, "test": 2 * 8}, {"image": (64, 64, 64), "corner": (3,), "scan": ()}),
        ({"train": 6}, {"x": (90, 120, 120), "y": ()}),
        ({"train": 1000}, {"x": (), "kind": ()}),
        ({"train": 150, "validation": 200, "test": 200}, {"x": (8, 8), "y": ()}),
        ({"train": 7 * 143, "test": 2 * 143}, {"actions": (7,)}),
    ]
