import json

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from harness import ref

from tango_safeloader._cli.main import main

QUICK = ("--workers", "0", "--seconds", "0.05")


def profile(*arguments, fails=False):
    result = CliRunner().invoke(main, ["profile", *map(str, arguments), *QUICK])
    assert result.exit_code == fails, result.output
    assert "\x1b]" not in result.output
    return result.output


def write_groups(path, names):
    with h5py.File(path, "w") as file:
        file["notes"] = np.arange(5)
        for number, name in enumerate(names):
            file[f"{name}/obs/image"] = np.zeros((10 + number, 6, 6), "uint8")
            file[f"{name}/action"] = np.zeros((10 + number, 2))
    return path


@pytest.mark.parametrize(
    ("names", "glob"),
    [
        (["data/demo_0", "data/demo_1", "data/demo_10"], "data/demo_*"),
        (["ann", "bob", "cy", "di", "ed"], "*"),
    ],
)
@pytest.mark.slow
def test_a_file_of_episodes_is_not_taken_for_a_table(tmp_path, names, glob):
    path = write_groups(tmp_path / "episodes.h5", names)
    assert f"--groups '{glob}'" in profile(path, fails=True)
    windows = sum(len(range(0, 10 + number - 3, 2)) for number in range(len(names)))
    title = profile(path, "--groups", glob, "--window", 4, "--stride", 2)
    assert all(part in title for part in (f" of {windows} ", "obs/image", "action"))
    assert f" of {len(names)} " in profile(path, "--groups", glob, "--window", "all", "-b", 1)
    cropped = ("--groups", glob, "-f", "obs/image", "--crop")
    assert "Recommended" in profile(path, *cropped, "6,3")
    assert "crop: " in profile(path, *cropped, "{shape: [7, 3]}", fails=True)
    assert "No group" in profile(path, "--groups", "none_*", fails=True)


def test_a_file_with_a_group_for_each_split_is_still_a_table(tmp_path):
    output = profile(write_groups(tmp_path / "splits\x1b]0;title\x07.h5", ["test", "train"]))
    assert all(part in output for part in ("train/action", "reading", "samples/s", "█", "Recomm"))


def test_a_field_may_be_an_object(tmp_path):
    with h5py.File(path := tmp_path / "text.h5", "w") as file:
        file["tokens"], file["starts"] = np.arange(9), [0, 2, 7, 9]
    assert " of 3 " in profile(path, "-f", "{ name: 'tokens', offsets: 'starts' }")
    assert "not valid jsonnet" in profile(path, "-f", "{ name", fails=True)
    assert "There is no file" in profile(tmp_path / "gone\x1b]0;title\x07.h5", fails=True)
    assert "need a config" in profile(path, "-w", tmp_path, fails=True)


def test_a_dataset_that_steps_made_is_timed_stage_by_stage(project):
    flags = ("-i", "tango_safeloader", "-i", project.add("parts.py").name, "-w", "space")
    train = {
        "type": "safeloader::train",
        "dataset_dict": ref("open"),
        "train_dataloader": {"batch_size": 5, "collate_fn": "parts.collate_slowly"},
        "model": {"type": "net"},
        "training_engine": {},
        "train_epochs": 1,
    }
    steps = {"make": {"type": "make"}, "open": {"type": "open", "rows": ref("make")}}
    config = project.config(**steps, train=train)
    command = ("tango-safeloader", "profile", config, *flags, "--seconds", "0.4")
    assert "-s make -w" in project.run(*command, fails=True)
    assert not (project.folder / "space").exists()
    project.run("tango", "run", config, *flags, "-s", "make")
    report = json.loads(project.run(*command, "--workers", "0,1", "--json", stderr=None))
    assert report["source"] == "step \"train\": train_dataloader over dataset_dict['train']"
    assert [result["num_workers"] for result in report["results"]] == [0, 1]
    assert all(0 < result["samples_per_second"] < 300 for result in report["results"])
    stages = report["seconds_per_sample"]
    least = {"reading": 0.001, "transform": 0.004, "collation": 0.002, "transfer": 0}
    assert list(stages) == list(least)
    assert all(stages[stage] > least[stage] for stage in least)
    assert not list(project.folder.glob("space/cache/SafeTrainStep*"))


def test_a_transform_that_cannot_be_timed_counts_as_reading(project):
    split = {"splits": {"test": {"type": "parts.Layered"}}}
    keys = {"dataset_dict": split, "dataloader": {}, "model": {"type": "net"}}
    config = project.config(score={"type": "safeloader::eval", **keys})
    command = ("tango-safeloader", "profile", config, "-i", project.add("parts.py").name)
    report = json.loads(project.run(*command, *QUICK, "--json", stderr=None))
    assert list(report["seconds_per_sample"]) == ["reading", "collation"]
