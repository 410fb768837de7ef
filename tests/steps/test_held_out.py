"""Held-out data from another step must mean what the training split meant, and be other rows."""

import h5py
import numpy as np
import pytest
from tango import Step
from tango.step import StepIndexer
from tango.workspaces import LocalWorkspace

from tango_safeloader._util.errors import InputError

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]
CLASSES, NORMALIZED = {"name": "y", "classes": True}, {"name": "x", "normalize": True}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {"ours": "abc", "lacks_b": "ac", "lacks_c": "ab"}
    for number, (name, letters) in enumerate(labels.items()):
        with h5py.File(f"{name}.h5", "w") as file:
            file["x"], file["y"] = np.arange(12.0) + number, (list(letters) * 6)[:12]


def data(name, x="x", y=CLASSES, **keys):
    fields = {"x": x, "y": y}
    return Step.from_params(
        {"type": "safeloader::hdf5", "path": f"{name}.h5", "fields": fields, **keys}
    )


def trained(dataset_dict, **keys):
    return Step.from_params(
        {
            "type": "safeloader::train",
            "dataset_dict": dataset_dict,
            "train_dataloader": {"batch_size": 4},
            "model": {"type": "tango_safeloader.demo.Classifier", "classes": 3},
            "training_engine": {"optimizer": {"type": "torch::Adam"}},
            "train_steps": 1,
            **keys,
        }
    )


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


@pytest.mark.parametrize("kind", ["validation", "eval", "predict"])
def test_classes_that_get_other_numbers(kind):
    with pytest.raises(InputError, match=r"'y'.* as 'a', 'c', but training .* 'a', 'b', 'c'"):
        run(kind, data("ours"), data("lacks_b"))
    assert run(kind, data("ours"), data("lacks_b", y={"name": "y", "classes": list("abc")}))
    assert run(kind, data("ours"), data("lacks_c"))


@pytest.mark.parametrize("kind", ["validation", "eval", "predict"])
def test_other_statistics(kind):
    with pytest.raises(InputError, match=r"'x'.* is normalized by other.*'mean': 5.5"):
        run(kind, data("ours", NORMALIZED), data("lacks_c", NORMALIZED))
    written = {"name": "x", "normalize": {"mean": 5.5, "std": 3.45}}
    assert run(kind, data("ours", NORMALIZED), data("lacks_c", written))


def test_the_same_genes_in_another_order():
    for name, genes in (("ours", "pq"), ("lacks_c", "qp")):
        with h5py.File(f"{name}.h5", "a") as file:
            file["X"], file["var/names"] = np.ones((12, 2)), list(genes)
            file["var"].attrs["_index"] = "names"
    with pytest.raises(InputError, match=r"'x'.* other variables.*ours.h5.*lacks_c.h5"):
        run("eval", data("ours", "X"), data("lacks_c", "X"))
    assert run("eval", data("ours", "X"), data("lacks_c", "X", transform=dict))


def test_a_model_is_not_evaluated_on_rows_that_it_was_trained_on():
    first, second = (data("ours", folds=2, fold=n) for n in range(2))
    with pytest.raises(InputError, match=r"have 6 rows in common.*different steps"):
        run("eval", first, second, "validation")
    allowing = data("ours", folds=2, fold=1, allow_overlap=True)
    assert run("eval", first, allowing, "validation") == run("eval", first, first, "train")
    assert run("eval", first, data("ours"), "train")["loss"] > 0
    assert run("predict", first, second, "validation")
