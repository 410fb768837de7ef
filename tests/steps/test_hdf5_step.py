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

from tango_safeloader._steps.hdf5.hdf5_step import HDF5Step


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
    assert rows(data(splits=files)) == {"train": list(range(40)), "test": [0, 1]}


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


@pytest.mark.slow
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


@pytest.fixture
def episodes(tmp_path):
    """Six episodes of three subjects. In each, x[i] is four times 10 * episode + i."""
    with h5py.File(path := tmp_path / "episodes.h5", "w") as file:
        for number in range(6):
            group = file.create_group(f"{'seen' if number < 4 else 'held'}/demo_{number}")
            group["x"] = (10 * number + np.arange(5)).repeat(4).reshape(5, 4)
            group["y"], group["z"] = np.arange(5), np.arange(5)
            group.attrs["subject"] = group["y"].attrs["subject"] = number % 3
    return str(path)


def test_the_id_follows_every_key_about_samples(episodes):
    fractions, crop = {"train": 0.5, "test": 0.5}, {"shape": [2]}
    changes = [
        {},
        {"groups": "seen/*"},
        *({"window": window} for window in (1, 2, "all")),
        {"stride": 2},
        *({"crop": {**crop, **more}} for more in ({}, {"shape": [3]}, {"at": "random"})),
        *({"window": 2, "crop": {**crop, "fields": keys}} for keys in (["x"], ["y"])),
        *(
            {"fields": {"x": "x", "y": field}}
            for field in (
                "z",
                {"name": "y", "dtype": "float32"},
                {"name": "y", "unpack": True},
                {"name": "y", "axis": -1},
                {"name": "y", "attr": "subject"},
                {"attr": "subject"},
                {"origin": "row"},
                {"origin": "group"},
            )
        ),
        *(
            {"splits": fractions, "split_by": by}
            for by in ("row", "group", "order", {"attr": "subject"}, {"name": "z"})
        ),
        *(
            {"splits": {**fractions, name: {"fraction": 0.5, **own}}, "split_by": "row"}
            for name in fractions
            for own in ({"stride": 2}, {"crop": crop}, {"transform": "toy.jitter"})
        ),
    ]
    upstream = Step.from_params({"type": "tango_safeloader.demo.MakeEpisodes"})
    for path in (episodes, upstream):
        steps = [
            HDF5Step(**{"path": path, "fields": ["x", "y"], "groups": "*/*", **c}) for c in changes
        ]
        assert len({step.unique_id for step in steps}) == len(changes)


def test_a_key_at_its_default_leaves_the_id_as_it_was(rows_file):
    fractions = {"train": 0.5, "test": 0.5}
    defaults = {"groups": None, "window": None, "stride": "1", "crop": None, "split_by": "row"}
    spelled_out = data(
        path=str(rows_file),
        fields={"x": {"name": "x", "unpack": False}, "y": {"name": "y", "axis": 0}},
        splits={"train": {"fraction": 0.5}, "test": 0.5},
        **defaults,
    )
    short = data(path=str(rows_file), splits=fractions)
    assert spelled_out.unique_id == short.unique_id and rows(spelled_out) == rows(short)


def test_the_id_follows_names_and_linked_files_only_where_samples_hold_them(episodes, tmp_path):
    def step_id(path, field, **keys):
        return data(path=str(path), groups="*/*", window="all", fields=[field], **keys).unique_id

    renamed = shutil.copy(episodes, tmp_path / "renamed.h5")
    assert step_id(renamed, "x") == step_id(episodes, "x")
    assert step_id(renamed, {"origin": "file"}) != step_id(episodes, {"origin": "file"})
    with h5py.File(front := tmp_path / "front.h5", "w") as file:
        file["seen"] = h5py.ExternalLink("episodes.h5", "seen")
    by_subject = {"splits": {"a": 0.5, "b": 0.5}, "split_by": {"attr": "subject"}}
    cases = [("x", {}), ({"attr": "subject"}, {}), ({"origin": "group"}, by_subject)]
    before = [step_id(front, field, **keys) for field, keys in cases]
    with h5py.File(episodes, "r+") as file:
        file["seen/demo_3"].attrs["subject"] = 1
    assert not {step_id(front, field, **keys) for field, keys in cases} & set(before)


def test_splits_of_groups_each_with_options_of_their_own(episodes):
    splits = {
        "train": {"group": "seen", "stride": 4, "transform": {"type": "toy.jitter", "scale": 0}},
        "test": {"groups": ["held/demo_5"], "crop": {"shape": [2]}},
    }
    step = data(path=episodes, groups="demo_[01]", splits=splits)
    assert rows(step) == {"train": [0, 4, 10, 14], "test": [50, 51, 52, 53, 54]}
    assert [len(split[0]["x"]) for split in step.result(MemoryWorkspace()).values()] == [4, 2]
    one = data(
        path=episodes, fields={"x": "/x", "y": {"attr": "subject"}}, splits={"a": "held/demo_4"}
    )
    assert one.result(MemoryWorkspace())["a"][0]["y"] == 1


def test_short_sources_are_counted_once(episodes, caplog):
    with h5py.File(episodes, "r+") as file:
        file["seen/demo_9/x"], file["seen/demo_9/y"] = [[0]], [0]
    step = data(path=episodes, groups="*/*", window=5)
    for _ in range(2):
        assert len(step.result(MemoryWorkspace())["train"]) == 6
    assert caplog.text.count("1 of 7 sources are shorter") == 1


HALVES = {"a": 0.5, "b": 0.5}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"splits": HALVES}, "fractions need a split_by"),
        ({"split_by": "group"}, "split_by says what the fractions .* there are none"),
        ({"splits": HALVES, "split_by": {"atr": "subject"}}, "split_by: .*Did you mean 'attr'"),
        ({"splits": {"a": {"fracton": 0.5}}}, "split 'a': .*Did you mean 'fraction'"),
        ({"splits": {"a": {"fraction": 0.5, "group": "seen"}}}, "takes no group"),
        ({"splits": {"a": {"transform": "toy.jiter"}}}, "split 'a': transform: cannot import"),
        ({"splits": {"a": {"stride": 0}}}, "split 'a': stride must be"),
        (
            {"splits": {"a": {"crop": {"shape": [1], "fields": ["w"]}}}},
            "split 'a': crop: .*field 'w'",
        ),
        ({"fields": {"x": {"name": "x", "dtyp": "f4"}}}, "field 'x': .*Did you mean 'dtype'"),
        ({"windows": 2}, "Did you mean 'window'"),
    ],
)
def test_keys_are_checked_even_before_another_step_has_made_the_file(keys, message):
    upstream = Step.from_params({"type": "tango_safeloader.demo.MakeEpisodes"})
    with pytest.raises(ConfigurationError, match=f'^step "data": .*{message}'):
        HDF5Step(step_name="data", **{"path": upstream, "fields": "x", "groups": "*/*", **keys})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"window": 6}, "split 'train' would be empty: .* has 5, and the window is 6"),
        ({"crop": {"shape": [5]}}, "does not fit.*'x' in group '/held/demo_4'"),
        ({"splits": HALVES, "split_by": "file"}, "would be empty: 0.5 of 1 files"),
        ({"groups": "seen/episode_*"}, "nothing in .* matches.*'/seen/demo_0'"),
    ],
)
def test_the_files_are_checked_when_the_config_is_read(episodes, keys, message):
    with pytest.raises(ConfigurationError, match=f'^step "data": .*{message}'):
        data(**{"path": episodes, "groups": "*/*", **keys})


def test_a_step_holds_no_file_open_and_can_be_written_as_a_config(episodes):
    step = HDF5Step(step_name="data", path=episodes, fields="x", groups="*/*", window=2)
    assert len(step.result(MemoryWorkspace())["train"][0]["x"]) == 2
    h5py.File(episodes, "r+").close()
    again = StepGraph.from_params(StepGraph({"data": step}).to_config())["data"]
    assert again.unique_id == step.unique_id


@pytest.mark.parametrize("field", [{"attr": "subject"}, {"origin": "group"}])
def test_the_id_follows_a_file_that_only_lists_the_groups(episodes, tmp_path, field):
    with h5py.File(front := tmp_path / "front.h5", "w") as file:
        file["chosen"] = h5py.ExternalLink("list.h5", "/")
    ids = set()
    for number in range(2):
        with h5py.File(tmp_path / "list.h5", "a") as file:
            file[str(number)] = h5py.ExternalLink("episodes.h5", f"seen/demo_{number}")
        ids.add(data(path=str(front), groups="chosen/*", window="all", fields=[field]).unique_id)
    assert len(ids) == 2


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"splits": {"a": "seen/demo_*"}}, "For groups of the step's path, write {groups: ...}"),
        ({"splits": {"a": "nosuch://bucket/folder"}}, "Cannot open nosuch://bucket/folder"),
        ({"splits": {"a": "two\nlines.h5"}}, "two\\nlines.h5"),
    ],
)
def test_likely_mistakes_in_splits_are_explained(episodes, keys, message):
    with pytest.raises(ConfigurationError) as caught:
        data(path=episodes, **keys)
    assert message in str(caught.value)


@pytest.mark.filterwarnings("error:.*is packed")
@pytest.mark.parametrize("others", [{}, {"row": {"origin": "row"}}])
def test_unpack_false_holds_within_a_splits_group(episodes, others):
    with h5py.File(episodes, "r+") as file:
        file["seen/demo_1/x"].attrs["scale_factor"] = 0.5
    fields = {"x": {"name": "x", "unpack": False}, **others}
    step = data(path=episodes, fields=fields, splits={"train": "seen/demo_1"})
    assert rows(step) == {"train": [10, 11, 12, 13, 14]}
