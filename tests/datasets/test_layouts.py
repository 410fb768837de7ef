"""Groups, windows, crops, fields and splits: their exact values, and each kind of bad input."""

import inspect
import itertools
import json
import logging
import pickle
import re
import traceback
import tracemalloc
import zlib
from pathlib import PurePosixPath
from typing import Protocol

import h5py
import numpy as np
import pytest
import torch
from tango.common.det_hash import det_hash

from tango_safeloader import BlockShuffleSampler, HDF5Dataset, SafeDataLoader
from tango_safeloader._util.errors import HandleError, InputError

WHERE = {"group": {"origin": "group"}, "row": {"origin": "row"}}
LENGTHS = {10: 6, 2: 4, 1: 2, 30: 10}


@pytest.fixture
def episodes(tmp_path):
    """In demo_N, step[i] is 100 * N + i."""
    with h5py.File(path := tmp_path / "episodes.h5", "w") as file:
        file["data/demo_count"], file["mean"] = len(LENGTHS), [0.5, 1.5]
        for number, rows in LENGTHS.items():
            group = file.create_group(f"data/demo_{number}")
            group["step"] = 100 * number + np.arange(rows)
            group["obs/image"] = np.arange(rows * 20).reshape(rows, 4, 5)
            group["tokens"], group["starts"] = np.arange(2 * rows), 2 * np.arange(rows + 1)
            group["name"], group["score"] = [b"a"] * rows, number / 2
            group["events"] = np.zeros(rows, [("energy", "f4"), ("charge", "i1")])
            group.attrs["task"] = number % 2
    return path


def open_episodes(path, fields="step", **options):
    return HDF5Dataset(path, fields, **{"groups": "data/demo_*", **options})


def values(dataset, key="step"):
    return [np.asarray(dataset[index][key]).tolist() for index in range(len(dataset))]


def test_sources_come_in_natural_order_and_datasets_beside_them_are_passed_over(episodes):
    def names(groups):
        found = values(open_episodes(episodes, WHERE, groups=groups, window="all"), "group")
        return [name.removeprefix("/data/demo_") for name in found]

    assert names("data/demo_*") == names("/*/*/") == names("**/demo_*") == ["1", "2", "10", "30"]
    assert names(["data/demo_30", "data/demo_?", "data/demo_1"]) == ["30", "1", "2"]
    assert names("data/demo_[13]0/obs") == ["10/obs", "30/obs"]


def test_windows_stay_inside_a_source_and_short_sources_are_counted(episodes, caplog):
    with caplog.at_level(logging.WARNING):
        dataset = open_episodes(episodes, window="5", stride=4)
    assert [window[0] for window in values(dataset)] == [1000, 3000, 3004]
    assert values(dataset)[-1] == [3004, 3005, 3006, 3007, 3008]
    (record,) = caplog.records
    assert "2 of 4 sources are shorter" in record.getMessage() and "demo_1'" in record.getMessage()
    assert dataset._describe_sample(-1) == f"rows 4 to 8 of group '/data/demo_30' of {episodes}"
    assert dataset._describe_sample(3) == "out of range"
    assert len(open_episodes(episodes, window=10**30)) == 0


def test_a_whole_source_has_scalars_and_names_from_the_root(episodes):
    item = open_episodes(episodes, ["score", "/mean", {"attr": "task"}, "step"], window="all")[0]
    assert {key: value.tolist() for key, value in item.items()} == {
        "score": 0.5,
        "/mean": [0.5, 1.5],
        "task": 1,
        "step": [100, 101],
    }


def test_a_crop_may_take_in_the_axis_of_the_rows(episodes):
    dataset = open_episodes(
        episodes, ["step", "obs/image"], window="all", crop={"shape": [2, 2, 3]}
    )
    assert len(dataset[3]["step"]) == 10
    wanted = np.arange(200).reshape(10, 4, 5)[4:6, 1:3, 1:4]
    assert np.array_equal(dataset[3]["obs/image"], wanted)
    assert values(open_episodes(episodes, window=6, stride=4, crop={"shape": [2]})) == [
        [1002, 1003],
        [3002, 3003],
        [3006, 3007],
    ]


def jitter(item):
    return {**item, "noise": torch.rand(())}


@pytest.mark.slow
@pytest.mark.parametrize("transform", [None, jitter])
def test_random_crops_follow_the_seed_and_not_the_workers(episodes, transform):
    crop = {"shape": [2, 2], "at": "random"}
    dataset = open_episodes(episodes, {"x": "obs/image"}, crop=crop, transform=transform)

    def corners(seed, workers):
        loader = SafeDataLoader(dataset, 5, seed=seed, num_workers=workers)
        return [[(b["x"][:, 0, 0] % 20).tolist() for b in loader] for _ in range(2)]

    first, second = corners(1, 0)
    assert corners(1, 2) == [first, second] and first != second and corners(2, 0)[0] != first
    torch.manual_seed(0)
    reached = {int(dataset[0]["x"][0, 0]) for _ in range(200)}
    assert reached == {5 * row + column for row in range(3) for column in range(4)}


def test_a_crop_reads_only_the_chunks_that_it_touches(tmp_path):
    volume = np.arange(30**3, dtype="int32").reshape(30, 30, 30)
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        stored = file.create_dataset("raw", volume.shape, "i4", chunks=(10,) * 3, compression=1)
        for corner in np.ndindex(3, 3, 3):
            stored.id.write_direct_chunk(tuple(10 * at for at in corner), b"not deflate")
        stored.id.write_direct_chunk(
            (10, 10, 10), zlib.compress(volume[10:20, 10:20, 10:20].copy())
        )
    dataset = HDF5Dataset(tmp_path / "scan.h5", "raw", window="all", crop={"shape": [8] * 3})
    assert np.array_equal(dataset[0]["raw"], volume[11:19, 11:19, 11:19])
    with pytest.raises(HandleError, match=r"scan\.h5"):
        HDF5Dataset(tmp_path / "scan.h5", "raw", window="all", crop={"shape": [12] * 3})[0]


def test_the_index_does_not_grow_with_the_samples(tmp_path):
    with h5py.File(tmp_path / "long.h5", "w") as file:
        for number in range(4):
            file.create_dataset(f"run{number}/x", (10**12,), "u1", chunks=(4096,), fillvalue=number)
    tracemalloc.start()
    dataset = HDF5Dataset(tmp_path / "long.h5", "x", groups="run*", window=3, cache_bytes=0)
    parts = [dataset.split({"train": 0.5, "test": 0.5}, by)["test"] for by in ("group", "order")]
    stored, peak = pickle.dumps(parts), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [len(part) for part in parts] == [2 * 10**12 - 4, 2 * 10**12 - 8]
    assert peak < 5e6 and len(stored) < 2000
    assert parts[1][-1]["x"].tolist() == [3, 3, 3]
    with pytest.raises(InputError, match="not enough memory to deal out 3,999,999,999,992 samples"):
        dataset.split({"train": 0.5, "test": 0.5}, "row")


def test_order_puts_train_first_and_no_window_crosses_a_border(episodes):
    dataset = open_episodes(episodes, groups="data/demo_30", window=2)
    splits = {"a": 0.2, "test": 0.2, "train": {"fraction": 0.4, "stride": 2}, "validation": 0.2}
    assert {name: values(part) for name, part in dataset.split(splits, "order").items()} == {
        "a": [[3008, 3009]],
        "test": [[3006, 3007]],
        "train": [[3000, 3001], [3002, 3003]],
        "validation": [[3004, 3005]],
    }


@pytest.mark.slow
def test_a_subject_stays_together_however_its_files_spell_it(tmp_path):
    spellings = (int, float, str, lambda n: np.bytes_(str(n)), lambda n: np.array([n], ">i2"))
    for subject, (visit, spell) in itertools.product(range(6), enumerate(spellings)):
        with h5py.File(tmp_path / f"{visit}-{subject}.h5", "w") as file:
            file["x"], file["id"], file.attrs["id"] = [subject], spell(subject), spell(subject)
    dataset = HDF5Dataset(tmp_path / "*.h5", "x")
    for by in ({"attr": "id"}, {"name": "id"}, "id"):
        parts = dataset.split({"train": 0.5, "test": 0.5}, by)
        train, test = (set(values(parts[name], "x")) for name in ("train", "test"))
        assert len(train) == len(test) == 3 and not train & test


def test_a_file_that_is_named_twice_is_read_once(tmp_path):
    for number in range(2):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["x"] = [number]
    dataset = HDF5Dataset([tmp_path / "*.h5"] * 3, "x")
    parts = dataset.split({"train": 0.5, "test": 0.5}, "file").values()
    assert sorted(values(part, "x") for part in parts) == [[0], [1]]


def test_a_split_has_its_own_transform_and_crop(episodes):
    dataset = open_episodes(episodes, {"x": "obs/image"}, transform=lambda item: item["x"].shape)
    own = {"fraction": 0.25, "transform": None, "crop": {"shape": [1, 2]}}
    parts = dataset.split({"train": 0.75, "test": own}, "group")
    assert parts["train"][0] == dataset[0] == (4, 5) and parts["test"][0]["x"].shape == (1, 2)


def test_a_sample_that_fails_is_named_through_its_split(episodes):
    def fussy(item):
        if item["step"] == 3007:
            raise ZeroDivisionError
        return item

    dataset = open_episodes(episodes, transform=fussy)
    for by in ("row", "order", "group"):
        splits = dataset.split({"train": 0.5, "test": 0.5}, by).values()
        with pytest.raises(ZeroDivisionError) as caught:
            [list(SafeDataLoader(split, 4)) for split in splits]
        shown = "".join(traceback.format_exception(caught.value))
        assert f"row 7 of group '/data/demo_30' of {episodes}" in shown


def test_blocks_follow_chunks_through_windows_and_splits(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(40), chunks=(8,))
    dataset = HDF5Dataset(tmp_path / "a.h5", "x", window=2, stride=3)
    test = dataset.split({"train": 0.3, "test": 0.7}, "order")["test"]
    assert [test[index]["x"][0] for index in test._block_starts()] == [12, 18, 24, 33]
    assert sorted(BlockShuffleSampler(test)) == list(range(len(test)))


def test_only_what_is_new_changes_the_stored_form(episodes):
    def stored(fields, **options):
        dataset = HDF5Dataset(episodes, fields, **options)
        return json.loads(dataset.__getstate__()["_hdf5"][0])["format"], det_hash(dataset)

    released = stored("mean")
    assert released[0] == 1
    assert stored({"mean": {"name": "mean", "axis": 0}}, stride="1", groups="/") == released
    new = [
        stored("mean", window=1),
        stored("mean", stride=2),
        stored([{"name": "mean", "dtype": "f4"}]),
    ]
    assert {number for number, _ in new} == {2} and len({*new, released}) == 4


def test_a_file_that_is_rewritten_in_place_is_looked_into_again(episodes):
    dataset = open_episodes(episodes, ["step", {"attr": "task"}], window=2)
    assert values(dataset)[0] == [100, 101]
    dataset.close()
    with h5py.File(episodes, "r+") as file:
        group = file["data/demo_1"]
        group.move("step", "old step")
        group["step"], group.attrs["task"] = [7, 8], 9
    assert values(dataset)[0] == [7, 8] and dataset[0]["task"] == 9
    dataset.close()
    with h5py.File(episodes, "r+") as file:
        del file["data/demo_2/step"]
    with pytest.raises(HandleError, match=r"demo_2.*no dataset 'step'.*Make the dataset again"):
        dataset[0]


def replace(name, value):
    def damage(group):
        del group[name]
        if value is not None:
            group[name] = value

    return damage


RAGGED = {"fields": {"t": {"name": "tokens", "offsets": "starts"}}}
IMAGE = {"fields": {"x": "obs/image", "y": "step"}}


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (
            replace("obs/image", None),
            IMAGE,
            "field 'x': .*no dataset 'obs/image'.*'starts', 'step'",
        ),
        (replace("step", [1]), IMAGE, "differ in .* rows: 'obs/image' has 6, 'step' has 1"),
        (replace("step", 3), IMAGE, "'step'.* is a scalar.*window 'all'"),
        (replace("step", h5py.SoftLink("/gone")), IMAGE, "leads nowhere"),
        (
            replace("obs/image", np.zeros((6, 4, 2))),
            IMAGE | {"crop": {"shape": [3, 3]}},
            r"crop: the shape \(3, 3\) does not fit .* 'x' .*\(4, 2\)",
        ),
        (
            replace("tokens", np.zeros(9)),
            {
                "fields": ["step", "tokens"],
                "window": "all",
                "groups": "data/demo_10",
                "crop": {"shape": [2]},
            },
            r"no region in common: 'step' has \(6,\), 'tokens' has \(9,\)",
        ),
        (
            replace("starts", [0, 5, 4, 6]),
            RAGGED,
            r"field 't'.*entry 2 \(4\) is less .*\[0, 5, 4, 6\]",
        ),
        (replace("starts", np.uint8([0, 5, 4])), RAGGED, "is less than the one before"),
        (
            replace("starts", [0, 5, 13]),
            RAGGED,
            r"\(13\) is past the end of 'tokens', which has 12",
        ),
        (replace("starts", [-1, 5]), RAGGED, "is negative"),
        (replace("starts", [0, 2.5]), RAGGED, "not a whole number"),
        (replace("starts", [[0, 2]]), RAGGED, r"shape \(1, 2\)"),
        (
            replace("starts", np.arange(6)),
            {"fields": {**RAGGED["fields"], "y": "step"}},
            r"'tokens' \(one row fewer than 'starts'\) has 5, 'step' has 6",
        ),
        (
            lambda group: group.attrs.create("tasks", group.attrs.pop("task")),
            {"fields": ["step", {"attr": "task"}]},
            "no attribute 'task'. Did you mean 'tasks'",
        ),
        (
            replace("events", np.zeros(6, [("enrgy", "f4")])),
            {"fields": [{"name": "events", "column": "energy"}]},
            "no column 'energy'. Did you mean 'enrgy'",
        ),
        (
            replace("obs/image", np.zeros(4)),
            {"fields": {"x": {"name": "obs/image", "axis": 1}}},
            r"no axis 1: its shape is \(4,\)",
        ),
        (
            replace("step", [b"a"] * 6),
            {"fields": {"y": {"name": "step", "dtype": "float32"}}},
            "float32 needs numbers, but it holds text",
        ),
    ],
)
@pytest.mark.slow
def test_one_bad_source_is_named(episodes, damage, options, message):
    with h5py.File(episodes, "r+") as file:
        damage(file["data/demo_10"])
    with pytest.raises(InputError, match=message) as caught:
        open_episodes(episodes, **options)
    assert f"group '/data/demo_10' of {episodes}" in str(caught.value)
    h5py.File(episodes, "r+").close()  # It was let go of.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"groups": "data/dem_*"},
            r"nothing in .*episodes\.h5 matches.*Did you mean.*'/data/demo_2'",
        ),
        ({"groups": ["data/demo_1", "data/demo_3"]}, "matches '/data/demo_3'"),
        ({"groups": "mean"}, "is a dataset, not a group"),
        ({"groups": []}, r"got \[\]"),
        ({"window": 0}, "window must be a whole number, 1 or more, or 'all'; got 0"),
        ({"window": "al"}, "got 'al'"),
        ({"window": True}, "got True"),
        ({"stride": 1.5}, "stride must be"),
        ({"stride": 2, "window": "all"}, "stride does not go with window 'all'"),
        ({"crop": [2]}, "crop must be an object"),
        ({"crop": {"shap": [2]}}, "crop: unknown key 'shap'. Did you mean 'shape'"),
        ({"crop": {"shape": [0]}}, "each length in shape"),
        ({"crop": {"shape": [2], "at": "centre"}}, "Did you mean 'center'"),
        ({"crop": {"shape": [2], "fields": ["stpe"]}}, "Did you mean 'step'"),
        ({"crop": {"shape": [2]}}, "no field has enough axes"),
        (RAGGED | {"crop": {"shape": [2], "fields": ["t"]}}, "'t' is ragged"),
        ({"fields": {"x": {"nmae": "step"}}}, "field 'x': unknown key 'nmae'. Did you mean 'name'"),
        ({"fields": {"x": {"dtype": "int8"}}}, "needs one of the keys name, attr"),
        ({"fields": {"x": {"name": "step", "dtype": "flaot"}}}, "got 'flaot'"),
        ({"fields": {"x": {"name": "step", "dtype": "str"}}}, "decodes text, but it holds .*int64"),
        ({"fields": {"x": {"name": "events", "dtype": "f4"}}}, "Choose a column: energy, charge"),
        ({"fields": {"x": {"name": "step", "unpack": True, "dtype": "i2"}}}, "int16 cannot hold"),
        ({"fields": {"x": {"attr": "task", "axis": 1}}}, "axis does not go with attr"),
        ({"fields": {"x": {"origin": "files"}}}, "Did you mean 'file'"),
        ({"fields": ["step", {"name": "step", "dtype": "f4"}]}, "two fields have this key"),
        ({"fields": [{"attr": "task"}]}, "No field names a dataset"),
    ],
)
def test_bad_options(episodes, options, message):
    with pytest.raises(InputError, match=message):
        open_episodes(episodes, **options)


@pytest.mark.parametrize(
    ("options", "split_by", "message"),
    [
        ({}, None, "need a split_by.*'group' or 'file'.*attr.*'order'.*'row'"),
        ({}, "gruop", "unknown choice 'gruop'. Did you mean 'group'"),
        ({}, "file", "split 'test' would be empty: 0.4 of 1 files"),
        ({}, {"attr": "subject"}, "split_by: .*demo_1' of .*no attribute 'subject'.*'task'"),
        ({}, {"name": "tokens"}, "'tokens' in .*has 4 rows, and the fields have 2"),
        ({"window": 5}, "order", "split 'test' would be empty: .* has 4, and the window is 5"),
        ({"window": "all"}, "order", "window 'all' keeps together"),
        ({"window": "all"}, {"name": "step"}, "needs one value, and has 2"),
    ],
)
def test_bad_splits(episodes, options, split_by, message):
    with pytest.raises(InputError, match=message):
        open_episodes(episodes, **options).split({"train": 0.6, "test": 0.4}, split_by)


def test_a_broken_link_among_the_groups_is_not_passed_over(episodes):
    with h5py.File(episodes, "r+") as file:
        file["data/demo_4"] = h5py.ExternalLink("lost.h5", "/")
    with pytest.raises(InputError, match=r"demo_4.*leads nowhere.*lost\.h5"):
        open_episodes(episodes)


@pytest.mark.parametrize("signature", [b"TREE", b"HEAP", b"SNOD", b"GCOL"])
@pytest.mark.slow
def test_a_damaged_file_is_named_wherever_the_damage_is(episodes, signature):
    intact = episodes.read_bytes()
    places = [match.start() for match in re.finditer(signature, intact)]
    assert places
    for number, place in enumerate(places):
        path = episodes.with_name(f"damaged{number}.h5")
        path.write_bytes(intact[:place] + b"????" + intact[place + 4 :])
        with pytest.raises((InputError, HandleError), match=path.name):
            open_episodes(path, ["obs/image", "name", {"attr": "task"}])[0]


def test_names_cannot_drive_the_terminal(tmp_path, caplog):
    escape = "\x1b]0;title\x07"
    with h5py.File(path := tmp_path / f"{escape}.h5", "w") as file:
        file[f"{escape}/{escape}"] = [1]
    dataset = HDF5Dataset(path, escape, groups="*")
    HDF5Dataset(path, escape, groups="*", window=2)
    with pytest.raises(InputError) as caught:
        HDF5Dataset(path, "other", groups="*")
    for text in (repr(dataset), dataset._describe_sample(0), caplog.text, str(caught.value)):
        assert "\x1b]" not in text and r"\x1b]0;title" in text


@pytest.mark.parametrize("kind", [str, PurePosixPath])
def test_a_url_is_shown_as_written(kind):
    with pytest.raises(ValueError, match=r"^Cannot open nosuch://bucket/a\*\.h5: "):
        HDF5Dataset(kind("nosuch://bucket/a*.h5"), "x")


def test_pickles_name_the_package():
    assert pickle.dumps(HDF5Dataset, 0).startswith(b"ctango_safeloader\nHDF5Dataset\n")


def test_a_subclass_may_follow_a_protocol(episodes):
    class Named(Protocol):
        name: str

    class Own(HDF5Dataset, Named):
        name = "own"

    assert inspect.getsourcefile(Own) == __file__
    assert values(Own(episodes, "mean"), "mean") == [0.5, 1.5]


@pytest.mark.parametrize(
    ("stored", "marker", "wanted"),
    [
        (np.int8([-15, 3]), np.int16(-9999), [-15, 3]),  # As an int8, the marker would be -15.
        (np.float32([1e20, 3]), 1e20, [np.nan, 3]),
        (np.array([-1, 3], ">i2"), [7, -1], [np.nan, 3]),
    ],
)
def test_a_missing_value_of_another_type(tmp_path, stored, marker, wanted):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("x", data=stored).attrs["missing_value"] = marker
    dataset = HDF5Dataset(tmp_path / "a.nc", [{"name": "x", "unpack": True}])
    np.testing.assert_array_equal(values(dataset, "x"), wanted)


def test_a_group_that_links_name_twice_is_in_one_split(episodes, tmp_path):
    with h5py.File(episodes, "r+") as file:
        file["data/demo_best"] = h5py.SoftLink("/data/demo_2")
        file["data/demo_first"] = file["data/demo_1"]
    with h5py.File(front := tmp_path / "front.h5", "w") as file:
        file["data/demo_last"] = h5py.ExternalLink(episodes.name, "data/demo_30")
    dataset = open_episodes([episodes, front])
    for seed in range(5):
        train, test = dataset.split({"train": 0.5, "test": 0.5}, "group", seed).values()
        numbers = [{step // 100 for step in values(part)} for part in (train, test)]
        assert len(numbers[0]) == len(numbers[1]) == 2 and not numbers[0] & numbers[1]


@pytest.mark.parametrize("shape, axis", [((-1, 1), 0), ((1, -1), -1), ((-1,), -1)])
@pytest.mark.parametrize("window", [None, 3, "all"])
def test_offsets_may_be_a_vector_with_two_axes_as_in_matlab(tmp_path, shape, axis, window):
    with h5py.File(path := tmp_path / "ragged.h5", "w") as file:
        file["tokens"] = np.arange(6.0).reshape(shape)
        file["starts"] = np.reshape([0.0, 2, 2, 6], shape)
    field = {"name": "tokens", "offsets": "starts", "axis": axis}
    dataset = HDF5Dataset(path, [field], window=window)
    rows = dataset[0]["tokens"] if window else [item["tokens"] for item in dataset]
    assert [row.ravel().tolist() for row in rows] == [[0, 1], [], [2, 3, 4, 5]]
    assert dataset._field_lengths("tokens").tolist() == ([3] if window else [2, 0, 4])


def test_variable_length_rows_in_another_byte_order_are_refused(tmp_path):
    with h5py.File(path := tmp_path / "ragged.h5", "w") as file:
        file.create_dataset("x", (2,), h5py.vlen_dtype(np.dtype("f4").newbyteorder()))
    with pytest.raises(InputError, match="'x' has variable-length rows in another byte"):
        HDF5Dataset(path, "x")
