"""Parts of windows, normalizing, classes, pictures, many crops, and lists of transforms."""

import io
import pickle
import sys

import h5py
import numpy as np
import PIL.Image
import pytest
import toy
from harness import ref
from tango import Step, StepGraph

from tango_safeloader import BalancedSampler, BlockShuffleSampler, HDF5Dataset, SafeDataLoader
from tango_safeloader._dataset.reading import finishing
from tango_safeloader._util.errors import InputError

from .examples import column, columns, splits, step, write

pytestmark = pytest.mark.usefixtures("here")
HEAT = np.random.default_rng(0).normal(280, 10, (30, 2, 4)).astype("f4")
HALVES = {"train": 0.5, "test": 0.5}


@pytest.mark.parametrize("cuts", [[], [1, 12, 12, 14]])
def test_a_forecast(cuts):
    for year, rows in enumerate(np.split(np.arange(30), cuts)):
        write(
            f"{year}.h5",
            t2m=HEAT[rows],
            land=HEAT[0],
            day=[f"d{r}" for r in rows] or np.zeros(0, "S1"),
        )
    fields = {
        "x": {"name": "t2m", "rows": [0, 3], "normalize": {"axis": 1}},
        "y": {"name": "t2m", "row": -1, "normalize": {"axis": 0}},
        "land": {"name": "land", "whole": True},
        "days": {"name": "day", "rows": [3, 5], "dtype": "str"},
    }
    keys = {"window": 5, "concatenate": True, "split_by": "order", "splits": HALVES}
    data = splits(path="*.h5", fields=fields, **keys, crop={"shape": [2], "fields": ["x", "land"]})
    mean, std = HEAT[:15].mean((0, 2), dtype=float), HEAT[:15].std((0, 2), dtype=float)
    for figures in data.metadata["statistics"].values():
        np.testing.assert_allclose([figures["mean"], figures["std"]], [mean, std])
    scaled, test = (HEAT - mean[:, None]) / std[:, None], data["test"]
    np.testing.assert_allclose(
        column(test), [scaled[n : n + 3, :, 1:3] for n in range(15, 26)], atol=1e-5
    )
    np.testing.assert_allclose(column(test, "y"), scaled[19:], atol=1e-5)
    assert column(data["train"], "days") == [[f"d{n + 3}", f"d{n + 4}"] for n in range(11)]
    assert column(test, "land") == [HEAT[0, :, 1:3].tolist()] * 11
    assert "'x': float32 (3, 2, 2), 'y': float32 (2, 4)" in repr(test)


def test_statistics_come_from_the_training_rows_alone_and_leave_out_nan():
    x = 1e9 + np.arange(40.0)
    x[3] = np.nan
    write("a.h5", x=x, n=np.arange(40, dtype="u1"), border=np.column_stack([np.ones(40), x]))
    fields = {key: {"name": key, "normalize": True} for key in ("x", "n")}
    fields["border"] = {"name": "border", "normalize": {"axis": -1}, "dtype": "float32"}
    dataset = HDF5Dataset("a.h5", fields)
    assert dataset.metadata["statistics"]["n"]["mean"] == 19.5
    parts = dataset.split(HALVES)
    for key in ("x", "n"):
        train = column(parts["train"], key)
        assert (np.nanmean(train), np.nanstd(train)) == pytest.approx((0, 1), abs=1e-6)
    assert parts["test"].metadata == parts["train"].metadata != dataset.metadata
    assert {row[0] for row in column(parts["test"], "border")} == {0}
    assert [value.dtype.name for value in parts["test"][0].values()] == [
        "float64",
        "float32",
        "float32",
    ]
    given = {"name": "n", "normalize": parts["train"].metadata["statistics"]["n"]}
    assert set(column(parts["test"], "n")) < set(column(HDF5Dataset("a.h5", {"x": given})))


def test_statistics_are_computed_once_for_all_steps_and_runs(monkeypatch):
    calls, stock = [], finishing.statistics
    monkeypatch.setattr(finishing, "statistics", lambda *a: calls.append(a) or stock(*a))
    write("a.h5", x=range(10))
    for _ in range(2):
        data = step(path="a.h5", fields={"x": {"name": "x", "normalize": True}}, splits=HALVES)
        assert columns(data.result()) == columns(data.result())
    assert len(calls) == 1


def test_ragged_rows_and_windows_are_normalized_too():
    write("a.h5", x=[0.0, 2, 0, 2, 0, 2], starts=[0, 1, 4, 6])
    ragged = HDF5Dataset("a.h5", {"x": {"name": "x", "offsets": "starts", "normalize": True}})
    assert column(ragged) == [[-1], [1, -1, 1], [-1, 1]]
    by_step = HDF5Dataset("a.h5", {"x": {"name": "x", "normalize": {"axis": 0}}}, window=3)
    assert column(by_step)[0] == [-1, 1, -1]


def test_classes_are_those_of_all_files():
    write("a.h5", y=[b"dog", b"cat"], mask=[[0, 5], [5, 5]], attrs={"site": "north"})
    write("b.h5", y=[b"ant", b"dog"], mask=[[9, 0], [0, 0]], attrs={"site": "east"})
    fields = {key: {"name": key, "classes": True} for key in ("y", "mask")}
    fields["site"] = {"attr": "site", "classes": ["north", "south", "east"]}
    data = splits(fields=fields, splits={"train": "a.h5", "test": "b.h5"})
    assert columns(data, "y") == {"train": [2, 1], "test": [0, 2]}
    assert columns(data, "mask") == {"train": [[0, 1], [1, 1]], "test": [[2, 0], [0, 0]]}
    assert columns(data, "site") == {"train": [0, 0], "test": [2, 2]}
    assert data.metadata["classes"]["y"] == ["ant", "cat", "dog"]


@pytest.mark.parametrize(
    ("field", "more", "message"),
    [
        ({"name": "same", "normalize": True}, {}, "only '0.1', so no deviation"),
        ({"name": "text", "normalize": True}, {}, "needs numbers"),
        ({"name": "x", "normalize": {"axis": 0}}, {}, "no axis 0"),
        ({"name": "x", "normalize": True, "dtype": "int8"}, {}, "cannot hold"),
        ({"name": "x", "normalize": {"mean": 1}}, {}, "must both be numbers"),
        ({"name": "x", "normalize": True}, {"splits": {"a": 0.5, "b": 0.5}}, "training split"),
        ({"name": "text", "classes": ["a"]}, {}, "it has 'b', and its classes are 'a'"),
        ({"name": "gaps", "classes": True}, {}, "it has ''.*null"),
        ({"name": "x", "row": 1}, {}, "needs a window"),
        ({"name": "x", "row": 3}, {"window": 3}, "not within the window"),
        ({"name": "x", "rows": [1, 1]}, {"window": 3}, "not within the window"),
        ({"name": "x", "row": 0, "whole": True}, {"window": 3}, "does not go with"),
        ({"name": "x", "decode": "image"}, {}, "give no picture"),
        ({"origin": "crop"}, {}, "there is no crop"),
        ({"table": "age"}, {}, "needs the key table"),
        ("x", {"window": 2, "crop": {"shape": [2], "count": 2}}, "goes with at: 'random'"),
        ("x", {"window": 2, "crop": {"shape": [2], "at": "grid", "overlap": 2}}, "less than"),
        ("x", {"window": 3, "crop": {"shape": [2]}, "concatenate": True}, "cannot cut the rows"),
    ],
)
def test_bad_fields(field, more, message):
    write("a.h5", x=range(4), same=[0.1] * 4, text=list("abab"), gaps=[1, np.nan, 1, 2])
    with pytest.raises(InputError, match=message):
        splits(path="a.h5", fields={"x": "x", "y": field}, **more)["train"][0]


def encoded(picture, kind="PNG"):
    picture.save(stream := io.BytesIO(), kind)
    return np.frombuffer(stream.getvalue(), "u1")


def test_pictures(monkeypatch):
    rgb = PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 6, 3), dtype="u1"))
    stored = [
        encoded(rgb),
        encoded(rgb, "JPEG"),
        encoded(rgb.convert("P")),
        encoded(rgb.convert("L")),
    ]
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("rows", data=np.array(stored, object), dtype=h5py.vlen_dtype("u1"))
        file["bytes"] = np.array([each.tobytes() for each in stored], "S")
        file["flat"], file["starts"] = np.concatenate(stored), np.cumsum([0, *map(len, stored)])
    pictures = [PIL.Image.open(io.BytesIO(each.tobytes())) for each in stored]
    wanted = [np.moveaxis(np.asarray(each.convert("RGB")), 2, 0).tolist() for each in pictures[:3]]
    wanted.append([np.asarray(pictures[3]).tolist()])
    for field in ({"name": "rows"}, {"name": "bytes"}, {"name": "flat", "offsets": "starts"}):
        dataset = HDF5Dataset("a.h5", {"x": field | {"decode": "image"}})
        assert column(dataset) == wanted and dataset[0]["x"].dtype == np.uint8
    whole = HDF5Dataset("a.h5", {"x": {"name": "rows", "decode": "image"}}, window="all")
    assert [each.tolist() for each in whole[0]["x"]] == wanted
    with pytest.raises(InputError, match="cannot cut 'x', which is decoded"):
        HDF5Dataset("a.h5", {"x": {"name": "rows", "decode": "image"}}, crop={"shape": [2]})
    scaled = HDF5Dataset("a.h5", {"x": {"name": "rows", "decode": "image", "normalize": True}})
    assert np.concatenate(list(map(np.ravel, column(scaled)))).std() == pytest.approx(1)
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(InputError, match=r"pip install 'tango-safeloader\[images\]'"):
        step(path="a.h5", fields={"x": {"name": "rows", "decode": "image"}})


@pytest.fixture
def scans(here):
    shapes = [(4, 4), (9, 5), (6, 11), (7, 7)]
    arrays = [
        100.0 * n + np.arange(np.prod(shape)).reshape(shape) for n, shape in enumerate(shapes)
    ]
    for number, array in enumerate(arrays):
        write(f"{number}.h5", x=array, attrs={"n": number})
    return arrays


SCAN = {"x": "x", "at": {"origin": "crop"}, "n": {"attr": "n"}}


@pytest.mark.parametrize(
    ("overlap", "tiles"), [(0, 1 + 6 + 6 + 4), ([2, 0], 1 + 8 + 6 + 6), (0.5, 28)]
)
def test_tiles_cover_each_scan(scans, overlap, tiles):
    crop = {"shape": [4, 4], "at": "grid", "overlap": overlap}
    dataset = HDF5Dataset("*.h5", SCAN, window="all", crop=crop)
    stitched = [np.full_like(scan, -1) for scan in scans]
    for x, (top, left), number in zip(*(column(dataset, key) for key in SCAN), strict=True):
        stitched[number][top : top + 4, left : left + 4] = x
    np.testing.assert_equal(stitched, scans)
    assert len(dataset) == tiles and sorted(BlockShuffleSampler(dataset)) == list(range(tiles))


@pytest.mark.parametrize("split_by", ["file", "row"])
def test_the_crops_of_a_scan_stay_in_one_split_with_any_worker_count(scans, split_by):
    crops = {"train": {"at": "random", "count": 5}, "test": {"at": "grid"}}
    own = {
        name: {"fraction": 0.5, "crop": {"shape": [3, 3], **crop}} for name, crop in crops.items()
    }
    data = splits(path="*.h5", fields=SCAN, window="all", split_by=split_by, splits=own)
    numbers = columns(data, "n")
    assert len(numbers["train"]) == 10 and not set(numbers["train"]) & set(numbers["test"])
    alone, shared = (
        next(iter(SafeDataLoader(data["train"], 10, seed=1, num_workers=n))) for n in (0, 2)
    )
    assert alone["at"].tolist() == shared["at"].tolist() and len(alone["at"].unique(dim=0)) > 2
    for x, (top, left), number in zip(*shared.values(), strict=True):
        assert x.tolist() == scans[number][top : top + 3, left : left + 3].tolist()


def test_samplers_see_the_filtered_rows():
    write("a.h5", x=range(60), y=[b"a", b"a", b"b"] * 20)
    fields = {"x": "x", "y": {"name": "y", "classes": True}}
    dataset = HDF5Dataset("a.h5", fields, where={"name": "x", "min": 30})
    assert sum(dataset[index]["y"] for index in BalancedSampler(dataset, "y", seed=1)) == 15
    assert sorted(BlockShuffleSampler(dataset, seed=1)) == list(range(30))


def test_a_list_of_transforms_is_applied_in_order():
    write("a.h5", x=np.ones((2, 1)), y=[0, 1])
    both = HDF5Dataset("a.h5", "x", transform=[lambda item: item["x"] + 1, lambda x: 10 * x])
    assert both[0].tolist() == [20]
    named = [{"type": "toy.jitter", "scale": 0}, {"type": "operator.length_hint"}]
    train = splits(path="a.h5", fields=["x", "y"], transform=named)["train"]
    assert train[0] == 2 and train.transform.functions[0].func is toy.jitter
    assert b"tango_safeloader.transforms" in pickle.dumps(train)
    assert pickle.loads(pickle.dumps(train))[0] == 2


@Step.register("tests::number")
class Number(Step):
    def run(self, number: int) -> int:
        return number


def test_references_within_lists():
    write("a.h5", x=np.arange(3.0)[:, None], y=range(3))
    data = {"type": "safeloader::hdf5", "path": "a.h5", "fields": ["x", "y"]}
    data["where"] = [{"name": "y", "min": ref("one")}]
    data["splits"] = {"train": {"transform": [{"type": "toy.jitter", "scale": ref("zero")}]}}
    numbers = {
        name: {"type": "tests::number", "number": n} for n, name in enumerate(["zero", "one"])
    }
    train = StepGraph.from_params({"data": data, **numbers})["data"].result()["train"]
    assert [float(item["x"][0]) for item in train] == [1, 2]
