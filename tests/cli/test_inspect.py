"""`inspect` shows a file, drafts a step that reads it, and shows what a config's model gets."""

import io
import json
import sys

import anndata
import h5py
import netCDF4
import numpy as np
import PIL.Image
import pytest
import rjsonnet
import scipy.sparse
from click.testing import CliRunner
from tango import Step

from tango_safeloader import SafeDataLoader
from tango_safeloader._cli.main import main


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def inspect(*arguments, fails=False):
    result = CliRunner().invoke(main, ["inspect", *arguments], catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output if fails else result.stdout


def write(path, datasets, attrs=()):
    with h5py.File(path, "w") as file:
        file.update(datasets)
        for owner, values in dict(attrs).items():
            file[owner].attrs.update(values)


def table():
    write("a.h5", {"x": np.ones((10, 6, 6)), "in": [b"a"] * 10, "mean": np.ones(6), "version": 1})


def episodes():
    parts = {
        f"data/demo_{n}/{k}": np.ones((n + 3, 2)) for n in range(60) for k in ("act", "obs/pos")
    }
    write(
        "a.h5",
        parts | {"data/meta/x": [1], "data/demo_7/odd": [1]},
        {f"data/demo_{n}": {"task": n} for n in range(60)},
    )


def people():
    write(
        "a.h5",
        {f"{n}/{k}": v for n in "uvwxy" for k, v in (("scan", np.ones((5, 6, 7))), ("y", 1))},
    )


def published():
    write(
        "a.h5",
        {f"{split}/{k}": np.ones(n) for split, n in (("train", 6), ("test", 2)) for k in "xy"},
    )


def ragged():
    write("a.h5", {"tokens": np.arange(5, 35), "starts": np.arange(0, 31, 3), "y": np.ones(10)})


def pictures():
    PIL.Image.new("RGB", (9, 7)).save(png := io.BytesIO(), "PNG")
    write(
        "a.h5",
        {
            "png": np.array([png.getvalue()] * 5, "S"),
            "rows": np.zeros(5, [("e", "f4"), ("k", "S2")]),
        },
    )


def years():
    for year in "ab":
        with netCDF4.Dataset(f"{year}.h5", "w") as file:
            axes = [file.createDimension(*axis).name for axis in (("time", 10), ("x", 3))]
            file.createVariable("heat", "f4", axes)[:] = 1


def cells():
    anndata.AnnData(scipy.sparse.eye(10, 6, format="csr"), {"kind": list("ab" * 5)}).write_h5ad(
        "a.h5"
    )


def matlab():
    write("a.h5", {"x": np.ones((3, 10))}, {"x": {"MATLAB_class": np.bytes_("double")}})


@pytest.mark.parametrize(
    ("make", "samples", "shapes"),
    [
        (table, 10, {"x": (6, 6), "in": ()}),
        (episodes, 1950, {"act": (2,), "obs_pos": (2,), "task": ()}),
        (people, 5, {"scan": (5, 6, 7), "y": ()}),
        (published, 8, {"x": (), "y": ()}),
        (ragged, 10, {"tokens": (3,), "y": ()}),
        (pictures, 5, {"png": (3, 7, 9), "rows_e": (), "rows_k": ()}),
        (years, 20, {"heat": (3,)}),
        (cells, 10, {"x": (6,), "kind": ()}),
        (matlab, 10, {"x": (3,)}),
    ],
)
@pytest.mark.slow
def test_the_drafted_step_reads_the_file(make, samples, shapes):
    make()
    step, text = json.loads(inspect("*.h5", "--json"))["step"], inspect("*.h5", "--plot", "b.png")
    assert (
        json.loads(
            rjsonnet.evaluate_snippet("step", text[text.index("\n{") : text.rindex("}") + 1])
        )
        == step
    )
    splits = Step.from_params(step).result()
    assert sum(map(len, splits.values())) == samples and splits.keys() == {"train", "test"}
    assert {key: np.shape(value) for key, value in splits["train"][0].items()} == shapes
    assert next(iter(SafeDataLoader(splits["train"], 2))).keys() == shapes.keys()
    assert np.asarray(PIL.Image.open("b.png")).std() > 0


def test_like_groups_are_one_line():
    episodes()
    tree = inspect("a.h5").split("\n\n")[0]
    assert "demo_*/  60 groups that are alike" in tree and "act  (3 to 62, 2)  float64" in tree
    assert len(tree.splitlines()) < 12


@pytest.mark.slow
def test_names_stay_text_and_odd_links_stop_nothing():
    write(
        "a.h5",
        {
            "[red]\x1b[2J$x^$": np.ones((5, 2)),
            "lost": h5py.SoftLink("/no"),
            "g/up": h5py.SoftLink("/"),
        },
    )
    text = inspect("a.h5", "--plot", "b.png")
    assert "[red]\\x1b[2J" in text and "\x1b" not in text
    assert "a broken link" in text and "a link to a group above it" in text


def test_what_cannot_be_inspected(monkeypatch):
    write("a.h5", {})
    assert json.loads(inspect("a.h5", "--json"))["step"] is None
    assert "There is no file" in inspect("b.h5", fails=True)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install 'tango-safeloader[plot]'" in inspect("a.h5", "--plot", "b.png", fails=True)


@pytest.mark.slow
def test_a_config(project):
    x = np.arange(40.0).reshape(20, 2)
    write(project.folder / "a.h5", {"x": x, "y": [b"cat"] * 15 + [b"dog"] * 5, "site": [7] * 20})
    data = {"type": "safeloader::hdf5", "path": "a.h5", "splits": {"train": 0.8, "test": 0.2}}
    data |= {
        "fields": {"x": "x", "y": {"name": "y", "classes": True}, "site": "site"},
        "stratify": "y",
    }
    config = project.config(data=data)
    text = project.run("tango-safeloader", "inspect", config, "--plot", "b.png")
    assert "train  16 samples" in text and "y  cat: 12, dog: 4" in text and "site  7: 4" in text
    report = json.loads(project.run("tango-safeloader", "inspect", config, "--json"))
    assert report["steps"]["data"]["splits"]["test"]["classes"]["y"] == {"cat": 3, "dog": 1}
    assert report["batch"]["x"]["shape"] == [16, 2] and report["batch"]["y"]["max"] == 1
    assert (project.folder / "b.png").read_bytes().startswith(b"\x89PNG")
