"""safeloader::train through the real command."""

import os
import shutil
import sys

import h5py
import pytest
import torch
from harness import free_port, ref, wait_until


@pytest.fixture
def train(project, rows_file):
    project.add("components.py")

    def command(space, workers, path="rows.h5", **keys):
        data = {
            "type": "safeloader::hdf5",
            "path": path,
            "fields": ["x", "y"],
            "splits": {"train": 0.8, "validation": 0.2},
            "transform": {"type": "toy.jitter", "scale": 5},
        }
        step = {
            "type": "safeloader::train",
            "num_workers": workers,
            "dataset_dict": ref("wrapped"),
            "train_dataloader": {"batch_size": 4, "shuffle": True},
            "validation_split": "validation",
            "model": {"type": "tango_safeloader.demo.Classifier", "classes": 2, "dropout": 0.5},
            "training_engine": {"optimizer": {"type": "torch::Adam", "lr": 0.01}},
            "train_epochs": 3,
            "checkpoint_every": 4,
            "callbacks": [{"type": "stall"}],
            **keys,
        }
        config = project.config(
            data=data, wrapped={"type": "with_lambda", "data": ref("data")}, train=step
        )
        return "tango", "run", config, "-i", "tango_safeloader", "-i", "components", "-w", space

    return command


def outcome(space):
    """The best weights, and the last weights and validation loss."""
    (work,) = space.glob("cache/SafeTrainStep-*/work")
    last = work / "checkpoint_state_latest"
    loss = torch.load(last / "worker0_trainer.pt")["val_loss"]
    return torch.load(work / "weights.pt"), torch.load(last / "worker0_model.pt"), loss


def assert_equal_outcomes(project, *spaces):
    torch.testing.assert_close(*(outcome(project.folder / s) for s in spaces), rtol=0, atol=0)


def test_only_the_data_decides_whether_to_train_again(project, train, rows_file):
    project.run(*train("none", 0))
    assert not project.pids()
    project.run(*train("two", 2), "-j", "2")
    assert len(project.pids()) > 1
    assert_equal_outcomes(project, "none", "two")

    shutil.move(shutil.copy(rows_file, project.folder / "copy.h5"), project.folder / "moved.h5")
    rows_file.unlink()
    assert 'Found output for step "train"' in project.run(*train("two", 4, "moved.h5"))
    with h5py.File(project.folder / "moved.h5", "r+") as file:
        file["x"][0, 0] = 1
    assert 'Starting step "train"' in project.run(*train("two", 0, "moved.h5"))


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_run_resumes_with_another_count_to_the_same_weights(project, train):
    process = project.start(*train("broken", 2), env={"STALL_AT": "14"})
    try:
        wait_until(lambda: (project.folder / "stalled").exists() or process.poll() is not None)
    finally:
        process.kill()
    project.finish(process, fails=True)
    assert "goes on after 12 steps" in project.run(*train("broken", 3))
    project.run(*train("whole", 0))
    assert_equal_outcomes(project, "broken", "whole")


@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo on loopback")
def test_ranks_get_the_steps_settings_and_split_the_data(project, train):
    model = {"type": "components.Fixed"}
    keys = {"model": model, "device_count": 2, "train_epochs": 2}
    output = project.run(*train("one", 1, distributed_port=free_port(), **keys))
    assert "Splitting 32 rows among 2 ranks" in output
    assert "8/8" in output
    assert "DistributedSampler is required" not in output
    assert len(project.pids()) > 1
    project.run(*train("none", 0, distributed_port=free_port(), **keys))
    assert_equal_outcomes(project, "none", "one")


@pytest.mark.skipif(sys.platform != "linux", reason="needs gloo on loopback")
def test_two_torchrun_nodes(project):
    script = project.add("torchrun_node.py")
    common = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", script)
    nodes = [project.start("torchrun", f"--node-rank={rank}", *common) for rank in range(2)]
    assert "Splitting 11 rows among 2 ranks" in "".join(map(project.finish, nodes))
    ranks = [torch.load(project.folder / f"rank{rank}.pt") for rank in range(2)]

    def rows(name, epoch):
        return [[index for index, _ in rank[name][epoch]] for rank in ranks]

    for name in ("shuffled", "unseeded", "blocks"):
        assert rows(name, 0) != rows(name, 1)
        for first, second in (rows(name, 0), rows(name, 1)):
            assert (len(first), len(second), set(first + second)) == (6, 6, set(range(11)))
    assert rows("in order", 1) == [[0, 2, 4, 6, 8, 10], [1, 3, 5, 7, 9, 0]]
    assert rows("own sampler", 0) == 2 * [list(range(11))]
    assert all(rank["shuffled"] == rank["no workers"] for rank in ranks)
    assert len({draw for rank in ranks for epoch in rank["shuffled"] for _, draw in epoch}) == 24
    from tango_safeloader._util.machine import usable_cpus

    assert [rank["auto"] for rank in ranks] == 2 * [usable_cpus()]  # Each node is a machine.
