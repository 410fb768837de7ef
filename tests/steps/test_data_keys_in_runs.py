"""The data step's keys under the real command: with ranks, and with a process for each step."""

import h5py
import numpy as np
import pytest
from harness import ref

pytestmark = pytest.mark.slow


@pytest.fixture
def data(project):
    for number in range(4):
        with h5py.File(project.folder / f"part{number}.h5", "w") as file:
            file["id"] = ids = 10 * number + np.arange(10)
            file["x"] = np.column_stack([ids, ids % 2]).astype("f4")
    project.write("labels.csv", "id,kind\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(60)))
    return {
        "type": "safeloader::hdf5",
        "path": "part*.h5",
        "table": {"path": "labels.csv", "key": "id"},
        "where": {"name": "id", "min": 4},
        "fields": {
            "x": {"name": "x", "normalize": {"axis": 0}},
            "y": {"table": "kind", "classes": True},
        },
        "split_by": "row",
        "stratify": "y",
        "splits": {"train": 0.75, "test": 0.25},
    }


def test_two_ranks_learn_from_chosen_and_joined_rows(project, data):
    model = {"type": "tango_safeloader.demo.Classifier", "classes": 2}
    project.write(
        "toy_model.py",
        """
        import torch
        from tango_safeloader.demo import Classifier

        class Built(Classifier):
            def __init__(self, classes: int):
                super().__init__(classes)
                self.layers(torch.zeros(1, 2))
    """,
    )
    train = {
        "type": "safeloader::train",
        "dataset_dict": ref("data"),
        "device_count": 2,
        "num_workers": 1,
    }
    train |= {
        "model": model | {"type": "toy_model.Built"},
        "train_dataloader": {"batch_size": 4, "shuffle": True},
    }
    train |= {
        "training_engine": {"optimizer": {"type": "torch::Adam", "lr": 0.01}},
        "train_epochs": 5,
    }
    evaluate = {"type": "safeloader::eval", "model": ref("train"), "dataset_dict": ref("data")}
    evaluate |= {"dataloader": {"batch_size": 4}, "metric_names": ["accuracy"]}
    report = {"type": "tango_safeloader.demo.Report", "metrics": ref("evaluate"), "classes": 2}
    config = project.config(data=data, train=train, evaluate=evaluate, report=report)
    assert "Held-out accuracy: 100.0%" in project.tango(config, "-i", "toy_model")


@pytest.mark.parametrize("path", ["part*.h5", ref("glob")], ids=["written", "reference"])
def test_a_file_that_arrives_while_steps_run_in_their_own_processes(project, data, path):
    project.write(
        "readers.py",
        """
        import shutil, time
        from tango import Step

        @Step.register("glob")
        class Glob(Step):
            def run(self):
                time.sleep(3)  # So that a step which starts too early finds this one running.
                return "part*.h5"

        @Step.register("read")
        class Read(Step):
            def run(self, data, split: str, after=None):
                shutil.copy("part3.h5", "part4.h5")
                print("read", split, len(data[split]))
                return split
    """,
    )
    train = {"type": "read", "data": ref("data"), "split": "train"}
    config = project.config(
        glob={"type": "glob"},
        data=data | {"path": path},
        train=train,
        test=train | {"split": "test", "after": ref("train")},
    )
    output = project.tango(config, "-i", "readers", "-j", "2", "-w", "space", fails=True)
    assert "read train 27" in output and "read test" not in output
    assert "since this run began" in output
    assert output.count('Starting step "glob"') == 1  # Not also in a process that needs it.
