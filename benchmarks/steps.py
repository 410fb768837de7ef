"""The registered steps: resuming a training run, and writing predictions."""

import itertools
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np
import torch
from tango import Step
from tango.common import Params
from tango.integrations.torch import Model, TrainCallback
from tango.workspaces import LocalWorkspace

import tango_safeloader  # noqa: F401
from benchmarks.measure import Effort, interleave
from benchmarks.results import Row, Score

_ROWS, _WIDTH = 100_000, 64


@Model.register("benchmark::linear")
class _Linear(Model):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        y = self.layer(x)
        return {"loss": y.square().mean(), "y": y}


@TrainCallback.register("benchmark::stop")
class _Stop(TrainCallback):
    """Ends the run at the first step after a checkpoint, and notes when it got there."""

    reached: ClassVar[float] = 0

    def pre_batch(self, step: int, epoch: int, batch: Any) -> None:
        if step == self.train_config.checkpoint_every:
            _Stop.reached = time.perf_counter()
            raise KeyboardInterrupt


def resuming_a_run(folder: Path, effort: Effort) -> Iterator[Row]:
    """From the start of ``safeloader::train`` to its first new step, after a late or early stop."""
    path = _write_rows(folder)

    def run(stop: int) -> float:
        step = _step(
            "train",
            path,
            train_dataloader={"batch_size": 8, "shuffle": True},
            training_engine={"optimizer": {"type": "torch::SGD"}},
            train_steps=20_000,
            checkpoint_every=stop,
            log_every=20_000,
            callbacks=[{"type": "benchmark::stop"}],
        )
        started = time.perf_counter()
        with suppress(KeyboardInterrupt):
            step.result(LocalWorkspace(folder / "resuming"))
        return _Stop.reached - started

    trials = {f"At step {stop:,}": partial(run, stop) for stop in (10_000, 10)}
    interleave(trials, 1)  # These runs leave the checkpoints.
    times = interleave(trials, effort.repeats).items()
    late, early = (Score(name, 1000 * statistics.median(seconds)) for name, seconds in times)
    yield Row("Resuming safeloader::train", "ms", late, early, goal=1 / 1.5, contest=False)


def predicting(folder: Path, effort: Effort) -> Iterator[Row]:
    """Against a loop that reads slices with h5py, and writes into a dataset of the final size."""
    path, runs = _write_rows(folder), itertools.count()

    def ours() -> None:
        step = _step("predict", path, split="train", dataloader={"batch_size": 256}, outputs="y")
        step.result(LocalWorkspace(folder / f"predicting{next(runs)}"))

    @torch.inference_mode()
    def by_hand() -> None:
        model = _Linear().eval()
        with h5py.File(path) as source, h5py.File(folder / "by_hand.h5", "w") as result:
            x, y = source["x"], result.create_dataset("y", (_ROWS, _WIDTH), "float32")
            for start in range(0, _ROWS, 256):
                rows = slice(start, start + 256)
                y[rows] = model(torch.from_numpy(x[rows]))["y"].numpy()

    def rate(function: Any) -> float:
        started = time.perf_counter()
        function()
        return _ROWS / (time.perf_counter() - started)

    trials = {"safeloader::predict": partial(rate, ours), "A plain loop": partial(rate, by_hand)}
    rates = interleave(trials, effort.repeats).items()
    step, loop = (Score(name, statistics.median(values)) for name, values in rates)
    yield Row("Predicting with a one-layer model", "samples/s", step, loop)


def _write_rows(folder: Path) -> Path:
    if not (path := folder / "steps.h5").exists():
        with h5py.File(path, "w") as file:
            file["x"] = np.random.default_rng(0).random((_ROWS, _WIDTH), "float32")
    return path


def _step(kind: str, path: Path, **keys: Any) -> Step[Any]:
    data = Step.from_params({"type": "safeloader::hdf5", "path": str(path), "fields": ["x"]})
    keys |= {"model": {"type": "benchmark::linear"}, "dataset_dict": data}
    return Step.from_params(Params({"type": f"safeloader::{kind}", **keys}), step_name=kind)
