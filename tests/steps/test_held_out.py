"""Held-out data from another step must mean what the training split meant, and be other rows."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from harness import ref
from tango import Step
from tango.step import StepIndexer
from tango.workspaces import LocalWorkspace

from tango_safeloader._util.errors import InputError

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]
CLASSES, NORMALIZED = {"name": "y", "classes": True}, {"name": "x", "normalize": True}
TRAINING = {
    "type": "safeloader::train",
    "train_dataloader": {"batch_size": 4},
    "model": {"type": "tango_safeloader.demo.Classifier", "classes": 3},
    "training_engine": {"optimizer": {"type": "torch::Adam"}},
    "train_steps": 1,
}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {"ours": "abc", "lacks_b": "ac", "lacks_c": "ab"}
    for number, (name, letters) in enumerate(labels.items()):
        with h5py.File(f"{name}.h5", "w") as file:
            file["x"], file["y"] = np.arange(12.0) + number, (list(letters) * 6)[:12]
            file["n"] = ["abc".index(each) for each in (letters * 6)[:12]]
            file["X"] = np.arange(24.0).reshape(12, 2) + number


def data(name, x="x", y=CLASSES, **keys):
    fields = {"x": x, "y": y}
    return Step.from_params(
        {"type": "safeloader::hdf5", "path": f"{name}.h5", "fields": fields, **keys}
    )


def trained(dataset_dict, **keys):
    return Step.from_params({**copy.deepcopy(TRAINING), "dataset_dict": dataset_dict, **keys})


def mapped(step):
    return Step.from_params({"type": "safeloader::map", "dataset_dict": step, "transform": dict})


def run(kind, ours, theirs, split="train"):
    """Use a split of ``theirs`` as held-out data."""
    if kind == "validation":
        both = {"train": StepIndexer(ours, "train"), "validation": StepIndexer(theirs, split)}
        step = trained({"splits": both}, validation_split="validation")
    else:
        keys = {"model": trained(ours), "dataset_dict": theirs, "dataloader": {"batch_size": 4}}
        keys["test_split" if kind == "eval" else "split"] = split
        step = Step.from_params({"type": f"safeloader::{kind}", **keys})
    return step.result(LocalWorkspace("workspace"))


def cure(key, *arguments):
    """What the refusal says to write."""
    with pytest.raises(InputError) as caught:
        run(*arguments)
    return json.JSONDecoder().raw_decode(str(caught.value).rpartition(f" {key}: ")[2])[0]


@pytest.mark.parametrize("kind", ["validation", "eval", "predict"])
@pytest.mark.parametrize("through", [lambda step: step, mapped], ids=["direct", "mapped"])
def test_classes_that_get_other_numbers(kind, through):
    ours = through(data("ours"))
    assert cure("classes", kind, ours, through(data("lacks_b"))) == ["a", "b", "c"]
    assert run(kind, ours, through(data("lacks_b", y={"name": "y", "classes": list("abc")})))
    assert run(kind, ours, through(data("lacks_c")))


def test_a_list_in_another_order_and_classes_on_one_side_only():
    with pytest.raises(InputError, match="the class 0 is 'c', but it was 'a' in training"):
        run("eval", data("ours"), data("lacks_b", y={"name": "y", "classes": list("cba")}))
    with pytest.raises(InputError, match=r"not in both.*leave out its classes"):
        run("eval", data("ours", y="n"), data("lacks_b", y={"name": "n", "classes": True}))
    assert run("eval", data("ours", y="n"), data("lacks_c", y={"name": "n", "classes": True}))


def test_a_class_that_training_lacks_is_named_and_can_be_left_out():
    with pytest.raises(InputError, match="Training has no 'b': to leave those out, use where"):
        run("eval", data("lacks_b"), data("ours"))
    listed, without = {"name": "y", "classes": list("acb")}, {"name": "y", "none_of": ["b"]}
    assert run("eval", data("lacks_b"), data("ours", y=listed, where=without))


def test_numbers_that_are_listed_as_text():
    def listed(classes):
        return data("ours", y={"name": "n", "classes": list(classes)})

    assert cure("classes", "eval", listed("210"), data("lacks_b", y="n")) == ["2", "1", "0"]
    assert run("eval", listed("012"), data("lacks_b", y="n"))


class Name(Step):
    def run(self, name: str) -> str:
        return name


@pytest.mark.parametrize("key", ["train_split", "validation_split", "test_split"])
def test_a_split_that_another_step_names(key):
    names = {"train_split": "a", "validation_split": "b", "test_split": "b"}
    names[key] = Name(name=names[key])
    splits = {"a": StepIndexer(data("ours"), "train"), "b": StepIndexer(data("lacks_b"), "train")}
    test_split = names.pop("test_split")
    if key == "test_split":
        model = trained({"splits": splits}, train_split="a")
        keys = {"model": model, "dataset_dict": {"splits": splits}, "dataloader": {"batch_size": 4}}
        step = Step.from_params({"type": "safeloader::eval", key: test_split, **keys})
    else:
        step = trained({"splits": splits}, **names)
    with pytest.raises(InputError, match="the class 1 is 'c', but it was 'b' in training"):
        step.result(LocalWorkspace("workspace"))


@pytest.mark.parametrize("kind", ["validation", "eval", "predict"])
def test_other_statistics(kind):
    ours = data("ours", NORMALIZED)
    figures = cure("normalize", kind, ours, data("lacks_c", NORMALIZED))
    assert figures == {"mean": 5.5, "std": pytest.approx(np.arange(12).std())}
    assert cure("normalize", kind, ours, data("lacks_c")) == figures
    assert run(kind, ours, data("lacks_c", {"name": "x", "normalize": figures}))


def test_statistics_along_an_axis_can_be_copied_from_the_error():
    ours = data("ours", field := {"name": "X", "normalize": {"axis": 0}})
    figures = cure("normalize", "eval", ours, data("lacks_c", field))
    assert run("eval", ours, data("lacks_c", {"name": "X", "normalize": figures}))


def test_the_same_genes_in_another_order():
    for name, genes in (("ours", "pq"), ("lacks_c", "qp")):
        with h5py.File(f"{name}.h5", "a") as file:
            file["var/names"] = list(genes)
            file["var"].attrs["_index"] = "names"
    with pytest.raises(InputError, match=r"'x'.* other variables.*ours.h5.*lacks_c.h5"):
        run("eval", data("ours", "X"), data("lacks_c", "X"))
    assert run("eval", data("ours", "X"), data("lacks_c", "X", transform=dict))


def test_a_model_is_not_evaluated_on_rows_that_it_was_trained_on():
    first, second = (data("ours", folds=2, fold=n, allow_overlap="false") for n in range(2))
    whole = data("ours"), "train"
    for theirs in ((second, "validation"), (mapped(second), "validation"), whole):
        with pytest.raises(InputError, match=r"have 6 rows in common.*different steps"):
            run("eval", first, *theirs)
    allowing = data("ours", folds=2, fold=1, allow_overlap=True)
    assert run("eval", first, allowing, "validation") == run("eval", first, first, "train")
    assert run("predict", first, second, "validation")


@pytest.mark.parametrize("kind", ["validation", "eval"])
def test_the_training_split_under_another_name(kind):
    def renamed(step):
        if kind == "validation":
            return run(kind, step, step)
        return run(kind, step, {"splits": {"test": StepIndexer(step, "train")}}, "test")

    with pytest.raises(InputError, match="is the training split under another name"):
        renamed(data("ours"))
    assert renamed(data("ours", allow_overlap=True))


def test_predictions_for_mapped_data_name_the_classes():
    with h5py.File(run("predict", data("ours"), mapped(data("ours")))) as file:
        assert json.loads(file.attrs["metadata"]) == {"classes": {"y": ["a", "b", "c"]}}


def refusal_of_check(other, **keys):
    """For a model that is trained on ours.h5, and evaluated on another file with the same keys."""

    def site(name):
        return {"type": "safeloader::hdf5", "path": str(Path(f"{name}.h5").absolute()), **keys}

    held_out = {"model": ref("train"), "test_split": "train", "dataloader": {"batch_size": 4}}
    steps = {"ours": site("ours"), "theirs": site(other)}
    steps["train"] = {**TRAINING, "dataset_dict": ref("ours")}
    steps["eval"] = {"type": "safeloader::eval", "dataset_dict": ref("theirs"), **held_out}
    Path("sites.json").write_text(json.dumps({"steps": steps}))
    command = [sys.executable, "-m", "tango_safeloader", "check", "sites.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1
    return done.stdout


def test_check_finds_it_before_any_training():
    output = refusal_of_check("lacks_b", fields={"x": "x", "y": CLASSES})
    assert "the class 1 is 'c', but it was 'b' in training" in output


def test_check_gives_the_figures_of_this_config_and_this_file():
    fields, fewer = {"x": NORMALIZED, "y": CLASSES}, {"name": "x", "max": 6}
    assert '{"mean": 5.5,' in refusal_of_check("lacks_c", fields=fields)
    assert '{"mean": 3.0,' in refusal_of_check("lacks_c", fields=fields, where=fewer)
    before = os.stat("ours.h5")
    with h5py.File("ours.h5", "a") as file:
        file["x"][:] += 1
    os.utime("ours.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert '{"mean": 6.5,' in refusal_of_check("lacks_c", fields=fields)
