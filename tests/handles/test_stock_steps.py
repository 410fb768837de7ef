"""Level 1: stock steps and loaders, with nothing but `-i tango_safeloader`."""

import h5py
import pytest
import torch
from harness import free_port, ref

FAILURE = "h5py objects cannot be pickled"


@pytest.fixture(autouse=True)
def steps(project):
    project.add("steps.py")


def training(**keys):
    return {
        "type": "torch::train",
        "dataset_dict": ref("data"),
        "model": {"type": "linear"},
        "training_engine": {"optimizer": {"type": "torch::SGD", "lr": 0.01}},
        "train_epochs": 1,
        **keys,
    }


def test_workers_give_the_weights_of_no_workers(project):
    config = project.config(
        data={"type": "write_apart"},
        two=training(train_dataloader={"batch_size": 4, "shuffle": True, "num_workers": 2}),
        none=training(train_dataloader={"batch_size": 4, "shuffle": True}),
    )
    assert FAILURE in project.tango(config, "-i", "steps", "-s", "two", package=False, fails=True)
    project.tango(config, "-i", "steps", "-w", "space", "-n", "run")
    assert len(project.pids()) == 2
    two, none = (
        torch.load(project.folder / "space/runs/run" / name / "work/weights.pt")
        for name in ("two", "none")
    )
    torch.testing.assert_close(two, none, rtol=0, atol=0)


def test_a_file_returned_open_is_cached_and_read_from_another_folder(project):
    def config(*tags):
        totals = {tag: {"type": "total", "data": ref("data"), "tag": tag} for tag in tags}
        return project.config(data={"type": "write"}, **totals)

    space = project.folder / "space"
    without = project.tango(config(), "-i", "steps", "-w", "other", package=False, fails=True)
    assert FAILURE in without
    output = project.tango(config("a", "b"), "-i", "steps", "-w", space, "-j", "2")
    assert "a 1128.0 mm" in output
    assert "b 1128.0 mm" in output
    stored = (project.folder / "relative.h5").read_bytes()
    (elsewhere := project.folder / "elsewhere").mkdir()
    output = project.tango(config("c"), "-i", "steps", "-w", space, cwd=elsewhere)
    assert "c 1128.0 mm" in output
    assert "writing" not in output
    assert "SafeLoaderWarning" not in output
    assert (project.folder / "relative.h5").read_bytes() == stored


def test_distributed_ranks_and_their_workers(project):
    loader = {"batch_size": 4, "num_workers": 1, "sampler": {"type": "torch::DistributedSampler"}}
    config = project.config(
        data={"type": "write_again"},
        train=training(train_dataloader=loader, device_count=2, distributed_port=free_port()),
    )
    assert 'Finished step "train"' in project.tango(config, "-i", "steps")
    assert len(project.pids()) == 2
    assert FAILURE in project.tango(config, "-i", "steps", package=False, fails=True)


def test_an_argument_is_hashed_and_its_id_follows_the_file(project, rows_file):
    config = project.config(first={"type": "first_row", "rows": {"path": "rows.h5"}})
    arguments = (config, "-i", "steps", "-w", "space")
    assert FAILURE in project.tango(*arguments, package=False, fails=True)
    assert "computed [0.0, 0.0, 0.0]" in project.tango(*arguments)
    assert "computed" not in project.tango(*arguments)
    with h5py.File(rows_file, "r+") as file:
        file["x"][0] = 7
    assert "computed [7.0, 7.0, 7.0]" in project.tango(*arguments)


def test_a_lazy_argument_is_deep_copied(project, rows_file):
    loader = {"dataset": ref("rows"), "batch_size": 10}
    config = project.config(rows={"type": "open"}, count={"type": "count", "loader": loader})
    assert "total 2340.0" in project.tango(config, "-i", "steps")
    assert FAILURE in project.tango(config, "-i", "steps", package=False, fails=True)


def test_importing_changes_no_id_and_no_start_method(project):
    output = project.script("ids_before_and_after.py")
    assert "compared 12" in output
