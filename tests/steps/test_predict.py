"""safeloader::predict. Kills are in test_whole_run.py."""

import json
import os
import re
import shutil
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import toy
from tango import Step
from tango.common.exceptions import ConfigurationError
from tango.integrations.torch import Model
from tango.workspaces import LocalWorkspace, MemoryWorkspace

from tango_safeloader._steps.storing.row_writer import RowWriter
from tests.steps.running import make_step


class Calls(Model):
    def __init__(self, function=lambda x: {"twice": 2 * x, "loss": x.sum()}):
        super().__init__()
        self.function = function

    def forward(self, x):
        assert not self.training
        return self.function(x)


def numbers(length=10, **fields):
    def item(index):
        return {"x": float(index), **{key: make(index) for key, make in fields.items()}}

    return toy.Calls(item, length)


def step(dataset=None, model=None, loader=(), **keys):
    splits = {"test": numbers() if dataset is None else dataset}
    loader = {"batch_size": 4, **dict(loader)}
    return make_step("predict", splits, model=model or Calls(), dataloader=loader, **keys)


def contents(path):
    with h5py.File(path) as file:
        return {key: [np.asarray(row).tolist() for row in file[key][:]] for key in file}


def predict(folder, *arguments, **keys):
    return contents(step(*arguments, **keys).result(LocalWorkspace(folder)))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"x": float(index)} for index in range(10))


@pytest.mark.parametrize(
    "keys",
    [
        {"outputs": "twice"},
        {"num_workers": 2, "loader": {"shuffle": True, "drop_last": True, "in_order": False}},
        {"loader": {"type": "default", "shuffle": True}},
        {"dataset": Stream()},
    ],
)
@pytest.mark.slow
def test_each_sample_has_one_row_in_order(tmp_path, keys):
    assert predict(tmp_path, **keys) == {"twice": list(range(0, 20, 2))}


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_text_and_ragged_rows_are_stored(tmp_path, batch_size):
    lengths = [2, 2, 2, 2, 0, 3, 1, 1, 0, 0]  # So some batches are collated as one tensor.
    dataset = numbers(
        name=lambda i: f"né {i}",
        raw=lambda i: np.bytes_(b"row"),
        tokens=lambda i: np.arange(lengths[i], dtype="int16"),
        unused=str,
    )

    def forward(x):
        x.mul_(2)  # What is kept must not change with it.
        return {"half": x[:, None, None].bfloat16(), "even": x % 4 == 0, "word": ["a"] * len(x)}

    keys = {"keep": ["x", "name", "raw", "tokens"], "loader": {"batch_size": batch_size}}
    assert predict(tmp_path, dataset, Calls(forward), **keys) == {
        "x": list(range(10)),
        "name": [f"né {i}".encode() for i in range(10)],
        "raw": [b"row"] * 10,
        "tokens": [list(range(length)) for length in lengths],
        "half": [[[2 * i]] for i in range(10)],
        "even": [True, False] * 5,
        "word": [b"a"] * 10,
    }


def test_skipped_samples_have_no_row_and_are_listed(tmp_path):
    dataset = numbers(id=lambda i: i // (i not in (1, 4, 5, 6, 7)))
    path = step(dataset, keep="id", loader={"skip_errors": 5}).result(LocalWorkspace(tmp_path))
    assert contents(path) == {"id": [0, 2, 3, 8, 9], "twice": [0, 4, 6, 16, 18]}
    with h5py.File(path) as file:
        assert file.attrs["skipped"].tolist() == [1, 4, 5, 6, 7]


def odd_ones(items):
    return torch.utils.data.default_collate(items[1::2])


def returns(value):
    return {"model": Calls(lambda x: {"y": value(x)}), "outputs": "y"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"outputs": ["twise"]}, "outputs: unknown key 'twise'. Did you mean 'twice'"),
        ({"outputs": ["loss"]}, r"'loss': it has the shape \(\) in a batch of 4"),
        ({"outputs": 3}, "outputs must be a list of keys"),
        ({"keep": ["id"]}, "keep: unknown key 'id'"),
        ({"keep": "x", "outputs": "x"}, "'x' is in both"),
        ({"split": "tset"}, "Did you mean 'test'"),
        ({"device_count": 0}, "device_count must be"),
        ({"cache_results": False}, "Tango would delete the file"),
        ({"loader": {"sampler": "torch::RandomSampler"}}, "takes no sampler"),
        ({"dataset": Stream(), "loader": {"num_workers": 2}}, "num_workers must be 0 or 1"),
        ({"loader": {"collate_fn": f"{__name__}.odd_ones"}}, r"shape \(2,\) in a batch of 4"),
        ({"model": Calls(lambda x: {"b" if x[0] else "a": x})}, r"\['a'\], and another \['b'\]"),
        ({"dataset": []}, "nothing to store"),
        ({"dataset": [1.0]}, "a batch must be a dict"),
        ({"model": Calls(lambda x: x)}, "must return a dict; got a Tensor"),
        (returns(lambda x: x[:2]), r"'y': it has the shape \(2,\) in a batch of 4"),
        (returns(lambda x: {"z": x}), "'y': it holds a dict"),
        (returns(lambda x: ["a\0b"] * len(x)), "'y': .*NULL"),
        (returns(lambda x: torch.ones(len(x), len(x), 2)), r"'y': .*\(4, 2\).*\(2, 2\)"),
        (returns(lambda x: [torch.ones(int(n), 2) for n in x]), "'y': .*only if they have one"),
        (returns(lambda x: x if x[0] else x.long()), "'y': its type was int64, and now is float32"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_stored_is_named_and_leaves_no_file(tmp_path, keys, message):
    with pytest.raises(ConfigurationError, match=f'^step "predict": .*{message}'):
        predict(tmp_path, **keys)
    assert not list(tmp_path.rglob("*.h5"))


def test_the_result_leads_to_the_file_after_the_workspace_has_moved(tmp_path):
    def read(folder):
        predictions = step(model=Calls(lambda x: 1 / (folder == "old") and {"twice": 2 * x}))
        workspace = LocalWorkspace(tmp_path / folder)
        data = Step.by_name("safeloader::hdf5")(path=predictions, fields=["twice"])
        rows = [float(item["twice"]) for item in data.result(workspace)["train"]]
        assert rows == list(range(0, 20, 2))
        return Path(predictions.result(workspace))

    assert read("old").is_relative_to(tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "copy", symlinks=True)
    assert read("copy").is_relative_to(tmp_path / "copy")
    (tmp_path / "old").rename(tmp_path / "moved")
    os.remove(read("moved"))
    with pytest.raises(FileNotFoundError, match="h5 is gone"):
        read("moved")


def test_a_memory_workspace_keeps_the_file_while_it_lives():
    workspace = MemoryWorkspace()
    assert len(contents(step(outputs="twice", keep="x").result(workspace))["x"]) == 10


@pytest.mark.slow
def test_writing_holds_few_rows_in_memory(tmp_path):
    tracemalloc.start()
    try:
        with RowWriter(tmp_path / "rows.h5") as writer:
            for _ in range(128):
                writer.write("x", np.ones((16, 4096), "float32"))
            writer.write("x", np.ones((1, 3), "float32"))  # All is stored again, as ragged rows.
            writer.attributes["skipped"] = np.arange(10**4)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    with h5py.File(tmp_path / "rows.h5") as file:
        assert (len(file["x"]), len(file["x"][0]), len(file["x"][-1])) == (2049, 4096, 3)


def longest_first(items):
    items.sort(key=lambda item: -item["x"])
    return torch.utils.data.default_collate(items)


def with_places_and_noise(items):
    batch = torch.utils.data.default_collate([{"x": item.pop("x")} for item in items])
    return batch | {"place": torch.arange(len(items)), "noise": torch.rand(len(items))}


@pytest.mark.parametrize("keys", [{}, {"num_workers": 2}, {"dataset": Stream()}])
@pytest.mark.slow
def test_a_collator_that_sorts_is_refused_and_one_that_keeps_the_order_is_not(tmp_path, keys):
    with pytest.raises(ConfigurationError, match="changes the order"):
        predict(tmp_path, loader={"collate_fn": f"{__name__}.longest_first"}, **keys)
    kept = predict(tmp_path, loader={"collate_fn": f"{__name__}.with_places_and_noise"}, **keys)
    assert kept == {"twice": list(range(0, 20, 2))}


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.parametrize("kind", ["predict", "map"])
def test_a_full_disk_is_an_error_and_leaves_no_file(project, kind):
    process = project.start(sys.executable, project.add("full_disk.py"), kind)
    output = project.finish(process, fails=True)
    assert process.returncode == 1
    assert re.search(r"File too large: '.*work", output)
    assert not list(project.folder.glob("space/**/*.h5*"))


def test_ranks_store_what_one_process_does_and_share_the_limit_on_errors(project):
    project.script("predict_with_ranks.py")
    found = json.loads((project.folder / "found.json").read_text())
    assert found["one"] == found["more than the batches"]
    assert found["one"]["name"] == [f"b'row {index}'" for index in (1, 2, 3, 4, 6)]
    assert (len(set(found["one"]["twice"])), found["one"]["skipped"]) == (5, [0, 5])
    assert "skip_errors is 1, but 2 samples failed" in found["over the limit"]
