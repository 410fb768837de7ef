"""The shipped configs."""

import json
import re
import shutil
import subprocess

import h5py
import pytest
import rjsonnet
import torch
from harness import ROOT

from tango_safeloader._util.errors import InputError
from tango_safeloader.demo import Classifier

VARIABLES = {"path": "digits.h5", "x": "/images", "y": "labels", "classes": "10"}


@pytest.fixture(autouse=True)
def copied(project):
    shutil.copytree(ROOT / "configs", project.folder / "configs")


def accuracy(output):
    return float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1])


def test_the_quickstart_learns_in_a_git_root_with_no_commit_or_origin(project):
    subprocess.run(["git", "init", "-q"], cwd=project.folder, check=True, timeout=30)
    output = project.tango("configs/quickstart.jsonnet")
    assert accuracy(output) > 90
    assert "Training: 100%" in output
    # Tango's own utcnow() and torch.load() draw those two in some versions.
    assert not re.search("Traceback|(?<!Deprecation)(?<!Future)Warning|ERROR", output)


def test_a_token_in_the_git_remote_is_not_stored(project):
    for command in (["init", "-q"], ["remote", "add", "origin", "http://me:t0ken@127.0.0.1/a.git"]):
        subprocess.run(["git", *command], cwd=project.folder, check=True, timeout=30)
    project.tango("configs/quickstart.jsonnet", "-w", "space")
    files = [path for path in (project.folder / "space").rglob("*") if path.is_file()]
    stored = b"".join(path.read_bytes() for path in files)
    assert b"http://127.0.0.1/a.git" in stored
    assert b"t0ken" not in stored


@pytest.mark.parametrize("layout", ["scans", "episodes", "ragged", "cross_validation"])
def test_each_layout_learns(project, layout):
    output = project.tango(f"configs/{layout}.jsonnet")
    assert accuracy(output) > 80  # Guessing gives a half at most.
    assert not re.search("Traceback|SafeLoaderWarning|ERROR", output)


def test_the_forecast_beats_expecting_no_change(project):
    output = project.tango("configs/forecast.jsonnet")
    found = re.search(r"Held-out error: ([\d.]+) \(no change gives ([\d.]+)", output)
    assert float(found[1]) < 0.2 * float(found[2])
    assert not re.search("Traceback|SafeLoaderWarning|ERROR", output)


def test_own_file_learns_handwritten_digits(project):
    from sklearn.datasets import load_digits

    digits = load_digits()
    with h5py.File(project.folder / "digits.h5", "w") as file:
        file.create_dataset("images", data=digits.images.astype("uint8"), compression="gzip")
        file["labels"] = digits.target
    variables = [f"-D{name}={value}" for name, value in VARIABLES.items()]
    assert accuracy(project.tango("configs/own_file.jsonnet", *variables, "-w", "space")) > 90


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (torch.tensor([0, 2]), "the label 2, but with classes=2"),
        (torch.tensor([-1, 0]), "the label -1,"),
        (torch.tensor([0.0, 0.5]), "the label 0.5,"),
        (torch.tensor([0.0, torch.nan]), "the label nan,"),
        (torch.eye(2), "one label in each row; it has 2"),
        ([b"cat", b"dog"], "y must name a dataset of numbers"),
    ],
)
def test_the_example_model_names_what_is_wrong_with_the_labels(labels, message):
    model, rows = Classifier(classes=2), torch.ones(2, 3)
    assert model(rows, torch.tensor([[-100.0], [1.0]]))["loss"] > 0
    with pytest.raises(InputError, match=message):
        model(rows, labels)


def test_a_step_of_ones_own(project):
    output = project.tango("configs/custom_step.jsonnet", "-i", "configs/custom_step.py")
    # Noise of 1.5 on a sine wave: sqrt(1.5 ** 2 + 0.5).
    spread = float(re.search(r"Mean spread of 1000 images: ([\d.]+)", output)[1])
    assert spread == pytest.approx(1.658, abs=0.02)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.jsonnet")), ids=lambda p: p.name)
def test_both_jsonnet_implementations_agree(path):
    reference = pytest.importorskip("_jsonnet")
    ours, theirs = (
        json.loads(module.evaluate_file(str(path), ext_vars=VARIABLES))
        for module in (rjsonnet, reference)
    )
    assert ours == theirs
    assert ours["steps"]
