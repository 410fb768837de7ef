import functools
import os
import shutil

import h5py
import numpy as np
import pytest
import yaml
from tango import Step, StepGraph
from tango.common import Params
from tango.common.exceptions import ConfigurationError
from tango.workspaces import MemoryWorkspace


def data(**keys):
    config = {"type": "safeloader::hdf5", "fields": {"x": "x", "y": "y"}, **keys}
    return Step.from_params(Params(config), step_name="data")


def rows(step):
    splits = step.result(MemoryWorkspace())
    return {
        name: [int(split[i]["x"][0]) for i in range(len(split))] for name, split in splits.items()
    }


def test_fractions_are_a_seeded_partition(rows_file):
    fractions = {"train": 0.75, "validation": "0.25"}
    split = rows(data(path=str(rows_file), splits=fractions))
    assert (len(split["train"]), len(split["validation"])) == (30, 10)
    assert sorted(split["train"] + split["validation"]) == list(range(40))
    assert split["train"] != list(range(30))
    assert rows(data(path=str(rows_file), splits=dict(reversed(fractions.items())))) == split
    assert rows(data(path=str(rows_file), splits=fractions, seed=1)) != split
    assert rows(data(path=str(rows_file))) == {"train": list(range(40))}


def test_splits_by_group_and_by_file(rows_file, tmp_path):
    with h5py.File(grouped := str(tmp_path / "groups.h5"), "w") as file:
        for name, start in (("a", 0), ("b/c", 5)):
            file[f"{name}/x"], file[f"{name}/y"] = [[start], [start + 1]], [0, 1]
    by_group = data(path=grouped, splits={"train": "a", "test": {"group": "/b/c"}})
    assert rows(by_group) == {"train": [0, 1], "test": [5, 6]}
    files = {
        "train": [str(rows_file), str(tmp_path / "ro*.h5")],
        "test": {"path": grouped, "group": "a"},
    }
    assert rows(data(splits=files)) == {"train": 2 * list(range(40)), "test": [0, 1]}


def test_a_transform_is_named_or_given(rows_file):
    named = data(path=str(rows_file), transform={"type": "toy.jitter", "scale": 100})
    assert rows(named)["train"] != list(range(40))
    cls = Step.by_name("safeloader::hdf5")
    doubled, tripled = (
        cls(path=rows_file, fields="x", transform=transform)
        for transform in (lambda item: {"x": item["x"] * 2}, lambda item: {"x": item["x"] * 3})
    )
    assert rows(tripled)["train"][:3] == [0, 3, 6]
    assert doubled.unique_id != tripled.unique_id


def test_a_lambdas_id_follows_the_values_that_it_uses(rows_file):
    def ids(scale):
        transforms = (
            eval("lambda item: item / SCALE", {"SCALE": scale}),
            lambda item, *, by=scale: item / by,
            functools.partial(lambda item: item / scale),
        )
        cls = Step.by_name("safeloader::hdf5")
        return [cls(path=rows_file, fields="x", transform=each).unique_id for each in transforms]

    assert ids(1) == ids(1)
    assert len({*ids(1), *ids(255)}) == 6


def test_yaml_home_and_odd_paths(rows_file, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    shutil.copy(rows_file, tmp_path / "données [1] 日本.h5")
    step = {
        "type": "safeloader::hdf5",
        "path": "~/données [1] 日本.h5",
        "fields": {"x": "/x", "y": "y"},
    }
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump({"steps": {"data": step}}))
    found = StepGraph.from_file(config)["data"]
    assert rows(found) == {"train": list(range(40))}
    assert found.unique_id == data(path=str(rows_file)).unique_id


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "nowhere.h5"}, "There is no file .*nowhere.h5"),
        ({"fields": {"x": "images"}}, "'images'.*short.*x.*y"),
        ({"fields": ["x", "short"]}, "40.*3"),
        ({"splits": {"a": 0.8, "b": 0.3}}, "add up to 1.1"),
        ({"splits": {"a": -0.5}}, "split 'a'.*-0.5"),
        ({"splits": {"a": 0.999, "b": 0.001}}, "split 'b' would be empty"),
        ({"splits": {"a": 0.5, "b": "group"}}, "all fractions"),
        ({"splits": {"a": {"grup": "g"}}}, "Did you mean 'group'"),
        ({"path": None}, "path is missing"),
        ({"split": {}}, "Did you mean 'splits'"),
        ({"transform": "toy.jiter"}, "cannot import 'toy.jiter'"),
        ({"identity": "size"}, "got 'size'"),
    ],
)
def test_bad_input_names_the_step_and_the_value(rows_file, keys, message):
    with h5py.File(rows_file, "r+") as file:
        file["short"] = [1, 2, 3]
    with pytest.raises(ConfigurationError, match=f'(?s)^step "data": .*{message}'):
        data(**{"path": str(rows_file), **keys})


def test_the_id_follows_the_content(rows_file, tmp_path):
    def ids(path=rows_file):
        return [data(path=str(path), identity=how).unique_id for how in ("content", "stat")]

    content, stat = ids()
    assert ids() == [content, stat]
    assert ids(shutil.copy(rows_file, tmp_path / "copy.h5"))[0] == content
    os.utime(rows_file, (1e9, 1e9))
    assert ids()[0] == content
    assert ids()[1] != stat
    with h5py.File(rows_file, "r+") as file:
        file["x"][39, 2] = -1
    assert ids()[0] != content


def test_the_id_follows_a_linked_file(rows_file, tmp_path):
    with h5py.File(front := str(tmp_path / "front.h5"), "w") as file:
        file["x"], file["y"] = h5py.ExternalLink("rows.h5", "x"), np.zeros(40)
    before = data(path=front).unique_id
    with h5py.File(rows_file, "r+") as file:
        file["x"][0] = -1
    assert data(path=front).unique_id != before


def test_a_digest_is_remembered_privately(rows_file, capfd):
    os.utime(rows_file, (1e9, 1e9))
    shown = []
    for _ in range(2):
        assert data(path=str(rows_file)).unique_id
        shown.append("Hashing" in capfd.readouterr().err)
    assert shown == [True, False]
    if os.name == "posix":
        assert os.stat(os.environ["XDG_CACHE_HOME"] + "/tango_safeloader").st_mode & 0o077 == 0
