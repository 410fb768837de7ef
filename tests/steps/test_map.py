"""safeloader::map."""

import pickle
import random
import shutil
import tracemalloc
from functools import partial

import h5py
import numpy as np
import pytest
import torch
import toy
from tango import Step
from tango.common import DatasetDict
from tango.common.exceptions import ConfigurationError
from tango.workspaces import LocalWorkspace, MemoryWorkspace

from tango_safeloader import PadCollator, SafeCollator, SafeDataLoader
from tests.steps.running import given

VALUES = {
    "array": lambda i: np.full((2, 3), i, "float32"),
    "tensor": lambda i: torch.full((3,), i, dtype=torch.int16),
    "int": lambda i: i,
    "float": lambda i: i / 7,
    "bool": lambda i: i % 2 == 0,
    "scalar": lambda i: np.float16(i),
    "no axis": lambda i: np.array(i),
    "no axis in torch": lambda i: torch.tensor(i / 3),
    "ragged": lambda i: np.arange(i % 4 * 2).reshape(-1, 2),
    "ragged tensor": lambda i: torch.arange(i % 4),
    "ragged on a later axis": lambda i: np.arange(i % 3 * 2.0).reshape(2, -1),
    "ragged on all": lambda i: torch.ones(i % 2 + 1, i % 3, 2) * i,
    "empty": lambda i: np.zeros((0, 3)),
    "empty rows": lambda i: np.zeros((i % 2, 0)),
    "big-endian": lambda i: np.arange(3, dtype=">i4")[::-1] + np.array(i, ">i4"),
    "tokens": lambda i: list(range(i // 5)),
    "no tokens": lambda i: [],
    "pair": lambda i: [i / 3, 1.0],
    "text": lambda i: "né\0\udc80" * (i % 3),
    "one text": lambda i: "same",
    "bytes": lambda i: bytes(i % 3),
    "a/b. %": lambda i: i,
    "": lambda i: i,
    "mixed": lambda i: i if i < 200 else i / 2,
    "mixed axes": lambda i: np.ones((2,) * (i % 3)),
    "huge": lambda i: 2**70 + i,
    "nested": lambda i: {"words": ["a"] * (i % 3), "none": None},
    "bfloat16": lambda i: torch.full((2,), i % 9, dtype=torch.bfloat16),
}
calls = []
fail_at = []


def every_kind(index):
    return {key: make(index) for key, make in VALUES.items()}


def step(transform, splits, **keys):
    data = given(DatasetDict(splits, {"classes": ["a"]}), str({k: len(k) for k in splits}))
    kind = Step.by_name("safeloader::map")
    return kind(step_name="map", dataset_dict=data, transform=transform, **keys)


def mapped(folder, transform, rows=range(300), **keys):
    return step(transform, {"train": rows}, **keys).result(LocalWorkspace(folder))["train"]


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, (dict, list)):
        assert len(got) == len(wanted)
        for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
            assert_same(got[key], wanted[key])
    elif isinstance(wanted, (np.ndarray, np.generic, torch.Tensor)):
        assert (got.dtype, got.shape, got.tolist()) == (wanted.dtype, wanted.shape, wanted.tolist())
    else:
        assert got == wanted


@pytest.mark.parametrize(("workers", "compression"), [(0, None), (2, "gzip"), (1, "lzf")])
@pytest.mark.slow
def test_items_come_back_as_the_transform_gave_them(tmp_path, workers, compression):
    first = mapped(tmp_path, every_kind, num_workers=workers, compression=compression)
    cached = mapped(tmp_path, every_kind, compression=compression)
    for dataset in (first, cached, pickle.loads(pickle.dumps(first))):
        assert_same([dataset[i] for i in range(len(dataset))], list(map(every_kind, range(300))))
    with h5py.File(first.path) as file:
        assert (file["array"].shape, file["array"].compression) == ((300, 2, 3), compression)


@pytest.mark.parametrize("key", [*list(VALUES)[:10], "tokens", "text"])
@pytest.mark.slow
def test_batches_are_those_of_the_items(tmp_path, key):
    name = key.replace(" ", "_")
    dataset = mapped(tmp_path, lambda index: {name: VALUES[key](index)}, range(20))
    is_ragged = key in ("ragged", "ragged tensor", "tokens")
    collate = PadCollator(name) if is_ragged else SafeCollator()
    batches = list(SafeDataLoader(dataset, 10, collate_fn=collate, num_workers=1))
    items = [{name: VALUES[key](index)} for index in range(20)]
    assert_same(batches, [collate(items[:10]), collate(items[10:])])


class OddWithNoise:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, sample):
        index, noise = sample(), random.random() + self.generator.random()
        return {"index": index, "noise": noise} if index % 2 else None


def note(index):
    calls.append(index)
    if index in fail_at:
        raise KeyboardInterrupt
    return index


SAMPLES = [partial(note, index) for index in range(600)]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


@pytest.mark.parametrize("rows", [SAMPLES, Stream()], ids=["indexed", "stream"])
@pytest.mark.slow
def test_a_stopped_run_goes_on_and_neither_that_nor_workers_change_the_items(tmp_path, rows):
    transform = OddWithNoise()
    whole = list(mapped(tmp_path / "whole", transform, rows, num_workers=2))
    assert [item["index"] for item in whole] == list(range(1, 600, 2))
    assert len({item["noise"] for item in whole}) == 300
    calls.clear()
    for stop in (0, 1, 150, 400):
        fail_at[:] = [stop]
        with pytest.raises(KeyboardInterrupt):
            mapped(tmp_path / "broken", transform, rows)
        (spool,) = tmp_path.glob("broken/**/*.spool")
        with open(spool, "ab") as file:
            file.write(b"\xff" * 40)  # As a kill within a write leaves it.
    fail_at.clear()
    assert list(mapped(tmp_path / "broken", transform, rows)) == whole
    assert len(calls) <= 600 + 4 * 16
    assert not list(tmp_path.glob("**/*.spool"))


def test_splits_and_metadata_stay_and_follow_a_moved_workspace(tmp_path):
    def result(workspace):
        splits = {"train": range(5), "a/b": range(5, 7), "dropped": [0], "empty": []}
        transforms = [lambda i: i or None, lambda i: {"twice": 2 * i}]
        return step(transforms, splits).result(workspace)

    result(LocalWorkspace(tmp_path / "old"))
    shutil.move(tmp_path / "old", tmp_path / "new")
    for data in (result(LocalWorkspace(tmp_path / "new")), result(memory := MemoryWorkspace())):
        assert data.metadata == {"classes": ["a"]}
        found = [(name, [item["twice"] for item in rows]) for name, rows in data.items()]
        assert found == [("train", [2, 4, 6, 8]), ("a/b", [10, 12]), ("dropped", []), ("empty", [])]
    del memory
    next(tmp_path.glob("new/**/0-train.h5")).unlink()
    with pytest.raises(FileNotFoundError, match="h5 is gone"):
        result(LocalWorkspace(tmp_path / "new"))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_transform_that_changes_its_item_leaves_the_source_as_it_was(tmp_path, workers):
    def double(item):
        item["x"] *= 2
        item["words"].append(1)
        return item

    rows = [{"x": np.ones(1), "words": []}] * 5
    found = mapped(tmp_path, double, rows, num_workers=workers)
    assert_same(list(found), [{"x": np.full(1, 2.0), "words": [1]}] * 5)
    assert_same(rows[0], {"x": np.ones(1), "words": []})


def test_the_id_follows_the_transform_and_not_the_workers():
    def id_of(scale, **keys):
        return step(lambda index: {"x": scale * index}, {}, **keys).unique_id

    assert id_of(2) == id_of(2, num_workers=3) != id_of(3)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_data(tmp_path):
    tracemalloc.start()
    try:
        dataset = mapped(tmp_path, lambda index: {"x": np.ones(1 << 15)}, range(400))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20  # Of 100 MiB.
    finally:
        tracemalloc.stop()
    assert len(dataset) == 400


@pytest.mark.parametrize(
    ("transform", "keys", "message"),
    [
        (lambda index: [index], {}, "must give a dict whose keys are text, or None; got .0"),
        (lambda index: {"a" if index < 9 else "b": 1}, {}, r"keys \['a'\] for one.*\['b'\]"),
        (None, {}, "transform is missing"),
        ("toy.jiter", {}, "cannot import"),
        (toy.jitter, {"compression": "gz"}, "Did you mean 'gzip'"),
        (toy.jitter, {"cache_results": False}, "would delete the files"),
    ],
)
def test_mistakes_are_named(tmp_path, transform, keys, message):
    with pytest.raises(ConfigurationError, match=message):
        mapped(tmp_path, transform, **keys)


def test_an_error_in_the_transform_names_the_sample(tmp_path):
    with pytest.raises(ZeroDivisionError) as raised:
        mapped(tmp_path, lambda index: {"x": 1 / (index - 77)}, num_workers=2)
    assert "index 77" in "".join([str(raised.value), *getattr(raised.value, "__notes__", ())])
