"""A whole experiment under the real command: damaged samples, two kills, and every step of ours."""

import contextlib
import os
import re

import h5py
import numpy as np
import psutil
import pytest
import torch
from harness import free_port, ref, wait_until

ROWS, DAMAGED = 43, [5, 16, 17, 18, 19, 42]  # In order, one batch of four loses every sample.
SOUND = [row for row in range(ROWS) if row not in DAMAGED]


def write_damaged_file(path):
    with h5py.File(path, "w") as file:
        values = np.arange(ROWS, dtype="float32").repeat(3).reshape(ROWS, 3)
        x = file.create_dataset("x", data=values, chunks=(1, 3), compression="gzip")
        file["y"], file["id"] = np.arange(ROWS) % 2, np.arange(ROWS)
        for row in DAMAGED:
            x.id.write_direct_chunk((row, 0), b"This is not gzip.")


def experiment(ranks, workers):
    data = {"type": "safeloader::hdf5", "path": "rows.h5", "fields": ["x", "y", "id"]}
    loader = {"batch_size": 4, "skip_errors": len(DAMAGED)}
    common = {"model": ref("train"), "dataset_dict": ref("data"), "num_workers": workers}
    return {
        "noisy": {**data, "transform": "components.noted"},
        "data": data,
        "train": {
            "type": "safeloader::train",
            "num_workers": workers,
            "dataset_dict": ref("noisy"),
            "train_dataloader": {**loader, "shuffle": True},
            "model": {"type": "components.Embedder"},
            "training_engine": {"optimizer": {"type": "torch::SGD", "lr": 1e-3, "momentum": 0.9}},
            "train_steps": 24 // ranks // 2,
            "grad_accum": 2,
            "checkpoint_every": 5,
            "callbacks": [{"type": "stall"}],
            "device_count": ranks,
            "distributed_port": free_port(),
        },
        "score": {
            **common,
            "type": "safeloader::eval",
            "dataset_dict": ref("noisy"),
            "test_split": "train",
            "dataloader": {**loader, "batch_size": 50},
            "metric_names": ["mean_y"],
        },
        "predict": {
            **common,
            "type": "safeloader::predict",
            "split": "train",
            "dataloader": loader,
            "outputs": ["embedding"],
            "keep": ["id", "x"],
            "device_count": ranks,
        },
        "rows": {**data, "path": ref("predict"), "fields": ["embedding", "id", "x"]},
        "summary": {
            "type": "summary",
            "model": ref("train"),
            "metrics": ref("score"),
            "rows": ref("rows"),
            "path": ref("predict"),
        },
    }


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL, and gloo on loopback")
@pytest.mark.parametrize("ranks", [1, 2])
def test_train_kill_resume_evaluate_predict_and_read_the_predictions(project, ranks):
    folder = project.folder
    project.add("components.py")
    write_damaged_file(folder / "rows.h5")

    def command(space, workers, *more):
        config = project.config(**experiment(ranks, workers))
        return (
            "tango",
            "run",
            config,
            "-i",
            "tango_safeloader",
            "-i",
            "components",
            "-w",
            space,
            *more,
        )

    def run_until_killed(stall_at):
        process = project.start(*command("broken", 2), env={"STALL_AT": stall_at})
        try:
            wait_until(lambda: (folder / "stalled").exists() or process.poll() is not None)
        finally:
            for each in project.processes():  # As a scheduler ends a job.
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        output = project.finish(process, fails=True)
        assert (folder / "stalled").exists(), output
        (folder / "stalled").unlink()
        return output

    def rows_read():
        notes = list(folder.glob("read-*.txt"))
        count = sum(len(note.read_text().split()) for note in notes)
        for note in notes:
            note.unlink()
        return count

    run_until_killed(stall_at="5")
    assert len(project.pids()) >= 2 * ranks
    rows_read()
    output = run_until_killed(stall_at="predict")
    assert len(re.findall(r'Step "train" spent \d+% of', output)) == 1
    resumed = rows_read()
    assert not list(folder.glob("broken/**/predictions.h5"))
    output = project.run(*command("broken", 2))
    assert len(re.findall(r'Step "predict" spent \d+% of', output)) == 1
    (work,) = folder.glob("broken/cache/PredictStep-*/work")
    assert os.listdir(work) == ["predictions.h5"]

    weights, metrics, columns, skipped = torch.load(folder / "summary.pt")
    assert metrics == {"mean_y": pytest.approx(np.mean(np.array(SOUND) % 2))}
    assert (columns["id"].tolist(), columns["x"][:, 0].tolist(), skipped) == (SOUND, SOUND, DAMAGED)
    embeddings = columns["x"] @ weights["body.weight"].T + weights["body.bias"]
    torch.testing.assert_close(columns["embedding"], embeddings)

    rows_read()
    project.run(*command("whole", 0, "-s", "score"))
    assert resumed < rows_read()
    (path,) = folder.glob("whole/cache/SafeTrainStep-*/work/weights.pt")
    torch.testing.assert_close(weights, torch.load(path), rtol=0, atol=0)
