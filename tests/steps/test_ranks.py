"""Train, eval and predict on two ranks: of one machine, and of two torchrun agents."""

import json
import random
import sys

import h5py
import pytest
import torch
from harness import free_port, ref, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs gloo on loopback")

ACCURACY = {"type": "torchmetrics.classification.MulticlassAUROC", "num_classes": 2}


def experiment(device_count=2, **keys):
    common = {"dataset_dict": ref("data"), "device_count": device_count, "num_workers": 1}
    after = {**common, "model": ref("train"), "dataloader": {"batch_size": 3}}
    metrics = {"auc": ACCURACY | {"inputs": ["logits", "y"]}}
    return {
        "data": {
            "type": "safeloader::hdf5",
            "path": "rows.h5",
            "fields": ["x", "y"],
            "splits": {"train": 0.8, "validation": 0.2},
            "transform": "toy.jitter",
        },
        "train": {
            **common,
            "type": "safeloader::train",
            "model": {"type": "normed"},
            "train_dataloader": {"batch_size": 3, "shuffle": True, "drop_last": True},
            "training_engine": {
                "optimizer": {"type": "torch::Adam", "lr": 0.1},
                "lr_scheduler": {"type": "torch::StepLR", "step_size": 2, "gamma": 0.9},
            },
            "validation_split": "validation",
            "metrics": metrics,
            "train_epochs": 5,
            "grad_accum": 2,
            "checkpoint_every": 2,
            "callbacks": [{"type": "mishap"}, {"type": "torch::stop_early", "patience": 9}],
            **keys,
        },
        "score": {
            **after,
            "type": "safeloader::eval",
            "test_split": "train",
            "metric_names": ["loss", "drawn"],
            "metrics": metrics,
        },
        "predict": {**after, "type": "safeloader::predict", "split": "train", "keep": "x"},
    }


@pytest.fixture
def flags(project, rows_file):
    project.add("rank_parts.py")
    return lambda space, steps: (project.config(**steps), "-i", "rank_parts", "-w", space)


def results(space):
    """Each step's id, and what it has stored."""
    found = {}
    for path in space.glob("cache/*/work/weights.pt"):
        found[path.parts[-3]] = {key: each.tolist() for key, each in torch.load(path).items()}
    for path in space.glob("cache/SafeEval*/data.json"):
        found[path.parts[-2]] = json.loads(path.read_text())
    for path in space.glob("cache/*/work/predictions.h5"):
        with h5py.File(path) as file:
            found[path.parts[-3]] = {key: file[key][:].tolist() for key in file}
    return found


def agents(project, *arguments, env=()):
    """``arguments`` are those of both agents, or a list for each."""
    common = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    lists = arguments if type(arguments[0]) is list else [arguments] * 2
    return [
        project.start(
            "torchrun", f"--node-rank={n}", *common, "-m", "tango_safeloader", "run", *own, env=env
        )
        for n, own in enumerate(lists)
    ]


def test_stopped_runs_and_two_machines_end_as_an_unbroken_run_on_one(project, flags):
    steps, folder = experiment(), project.folder
    assert "  auc    0." in project.run("tango-safeloader", "run", *flags("whole", steps))
    assert len(whole := results(folder / "whole")) == 3

    kill, tell = sorted(random.Random(0).sample(range(2, 11), 2))
    output = project.tango(*flags("broken", steps), env={"MISHAP": f"SIGKILL {kill} 1"}, fails=True)
    assert "Rank 1 was killed by SIGKILL" in output
    output = project.tango(*flags("broken", steps), env={"MISHAP": f"tell {tell} 1"}, fails=True)
    assert f"has saved a checkpoint after {tell + 1} steps" in " ".join(output.split())
    assert "Traceback" not in output
    steps["score"]["device_count"] = 1
    assert f"goes on after {tell + 1} steps" in project.tango(*flags("broken", steps))
    assert results(folder / "broken") == whole

    first, second = agents(project, *flags("shared", experiment()), env={"MISHAP": "stall 7 1"})
    wait_until(lambda: (folder / "stalled").exists() or first.poll() is not None)
    second.kill()
    project.finish(first, fails=True)
    assert "its torchrun has ended" in project.finish(second, fails=True)
    output = "".join(map(project.finish, agents(project, *flags("shared", experiment()))))
    assert "goes on after 6 steps" in output
    assert results(folder / "shared") == whole


def test_streams_give_each_row_once_whether_or_not_they_split_themselves(project, flags):
    keys = {"train_dataloader": {"batch_size": 4}, "train_epochs": 1, "val_metric_name": "row"}
    train = experiment(**keys, metrics=None, num_workers=0)["train"]
    steps = {"data": {"type": "streams"}, "train": train}
    steps["again"] = train | {"validation_split": "train", "train_epochs": 2}
    project.tango(*flags("space", steps), env={"NOTE_ROWS": "1"})

    def rows(name):
        texts = [path.read_text() for path in project.folder.glob(f"{name}?.txt")]
        return sorted(int(row) for text in texts for row in text.split())

    assert rows("val") == sorted(3 * list(range(16)))
    assert set(rows("train")) == set(range(16))
    saved = project.folder.glob("space/cache/*/work/checkpoint_state_latest/worker?_trainer.pt")
    assert [torch.load(path)["val_row"] for path in saved] == 4 * [7.5]


def test_a_callback_may_wait_for_the_other_ranks_in_each_validation_batch(project, flags):
    keys = {"auto_aggregate_val_metric": False, "val_metric_name": "row", "train_epochs": 1}
    steps = experiment(**keys, metrics=None, callbacks=[{"type": "summing"}])
    project.tango(*flags("space", steps), "-s", "train")
    (path,) = project.folder.glob("space/cache/*/work/checkpoint_state_latest/worker0_trainer.pt")
    assert torch.load(path)["val_row"] == 8


def test_one_rank_stops_or_fails_them_all(project, flags):
    steps = {name: experiment(metrics=None)[name] for name in ("data", "train")}
    output = project.tango(*flags("space", steps), env={"MISHAP": "error 3 1"}, fails=True)
    assert "Rank 1 failed" in output
    assert "of the user's" in output
    output = project.tango(*flags("space", steps), env={"MISHAP": "stop 4 1"})
    assert "stops early, after 4 steps" in output


@pytest.mark.parametrize(
    ("steps", "spaces", "message"),
    [
        (experiment(3), "aa", "device_count is 3, but torchrun has started 2 ranks"),
        (experiment(), "ab", "All machines must see one workspace"),
        ({"step": {"type": "failing"}}, "aa", "of an ordinary step"),
    ],
    ids=["count", "workspace", "step"],
)
def test_a_refusal_or_a_failure_on_rank_0_ends_every_machine(
    project, flags, steps, spaces, message
):
    started = agents(project, *(list(flags(space, steps)) for space in spaces))
    first, _ = (" ".join(project.finish(agent, fails=True).split()) for agent in started)
    assert message in first
    assert ("Starting step" in first) == ("step" in steps)
