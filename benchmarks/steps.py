"""The registered steps: training, resuming, predicting and mapping."""

import itertools
import os
import shutil
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np
import torch
from tango import Step
from tango.common import DatasetDict, Params
from tango.integrations.torch import Model, TrainCallback
from tango.workspaces import LocalWorkspace
from torch.utils.data import DataLoader

from benchmarks.measure import Effort, interleave
from benchmarks.results import Row, Score
from tango_safeloader import SafeDataLoader

_ROWS, _WIDTH = 100_000, 64
_STEPS, _PREDICTED, _MAPPED = 4_000, 2_000_000, 30_000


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


def training(folder: Path, effort: Effort) -> Iterator[Row]:
    """A tiny model, and Tango's own loader in both, so that only the loops differ."""
    rows, runs = [{"x": row} for row in torch.rand(1024, _WIDTH)], itertools.count()

    def train(kind: str) -> None:
        keys = {
            "type": kind,
            "model": {"type": "benchmark::linear"},
            "dataset_dict": _Given(make=lambda: DatasetDict({"train": rows})),
            "train_dataloader": {"type": "default", "batch_size": 8},
            "training_engine": {"optimizer": {"type": "torch::SGD"}},
            "train_steps": _STEPS,
            "checkpoint_every": _STEPS,
        }
        Step.from_params(Params(keys)).result(LocalWorkspace(folder / f"training{next(runs)}"))

    trials = {kind: partial(train, kind) for kind in ("safeloader::train", "torch::train")}
    yield Row("Training a one-layer model", "steps/s", *_rates(trials, _STEPS, effort), goal=1)


def predicting(folder: Path, effort: Effort) -> Iterator[Row]:
    """Against a loop that reads slices with h5py, and writes a full-size dataset to disk."""
    path = _write_rows(folder, _PREDICTED)

    def ours() -> None:
        step = _step("predict", path, split="train", dataloader={"batch_size": 256}, outputs="y")
        step.result(LocalWorkspace(folder / "predicting"))

    @torch.inference_mode()
    def by_hand() -> None:
        (folder / "predicting").mkdir()
        model, output = _Linear().eval(), folder / "predicting" / "by_hand.h5"
        with h5py.File(path) as source, h5py.File(output, "w") as result:
            x, y = source["x"], result.create_dataset("y", (_PREDICTED, _WIDTH), "float32")
            for start in range(0, _PREDICTED, 256):
                rows = slice(start, start + 256)
                y[rows] = model(torch.from_numpy(x[rows]))["y"].numpy()
            result.flush()
            os.fsync(result.id.get_vfd_handle())

    trials = {"safeloader::predict": ours, "A plain loop": by_hand}
    scores = _rates(trials, _PREDICTED, effort, folder / "predicting")
    yield Row("Predicting with a one-layer model", "samples/s", *scores, goal=0.9)


def spectrum(item: dict[str, Any]) -> dict[str, Any]:
    return {"x": np.abs(np.fft.rfft(item["x"], 510)).astype("float32"), "y": item["y"]}


def mapping(folder: Path, effort: Effort) -> Iterator[Row]:
    """Against Hugging Face's ``map`` with numpy's format. Each reads its own kind of file."""
    import datasets

    datasets.disable_progress_bars()
    columns = {"x": np.random.default_rng(0).random((_MAPPED, _WIDTH), "float32")}
    columns["y"] = np.arange(_MAPPED)
    with h5py.File(path := folder / "unmapped.h5", "w") as file:
        file.update(columns)
    datasets.Dataset.from_dict(columns).save_to_disk(folder / "unmapped")

    def ours(space: Path = folder / "mapping") -> Any:
        data = Step.by_name("safeloader::hdf5")(path=str(path), fields=["x", "y"])
        step = Step.by_name("safeloader::map")(dataset_dict=data, transform=spectrum, num_workers=2)
        return step.result(LocalWorkspace(space))["train"]

    def theirs(space: Path = folder / "mapping") -> Any:
        space.mkdir(exist_ok=True)
        source = datasets.load_from_disk(folder / "unmapped").with_format("numpy")
        return source.map(spectrum, num_proc=2, cache_file_name=str(space / "mapped.arrow"))

    trials = {"safeloader::map": ours, "datasets.map": theirs}
    scores = _rates(trials, _MAPPED, effort, folder / "mapping")
    yield Row("Mapping in 2 processes", "samples/s", *scores, goal=1)
    loaders = {
        "Its result": SafeDataLoader(ours(folder / "mapped"), 64, shuffle=True),
        "That of datasets.map": DataLoader(theirs(folder / "mapped"), 64, shuffle=True),
    }
    readers = {name: partial(deque, loader, 0) for name, loader in loaders.items()}
    scores = _rates(readers, _MAPPED, effort)
    yield Row("Shuffled batches of what was mapped", "samples/s", *scores, goal=5)


class _Given(Step[Any]):
    """Hands over an object without hashing it."""

    CACHEABLE = False
    SKIP_ID_ARGUMENTS = {"make"}

    def run(self, make: Callable[[], Any]) -> Any:  # type: ignore[override]
        return make()


def _rates(
    trials: Mapping[str, Callable[[], Any]], count: int, effort: Effort, output: Path | None = None
) -> list[Score]:
    """``output`` is a folder that each trial makes, and that is removed after it."""

    def rate(function: Callable[[], Any]) -> float:
        started = time.perf_counter()
        function()
        seconds = time.perf_counter() - started
        if output:
            shutil.rmtree(output)
        return count / seconds

    rates = interleave({name: partial(rate, each) for name, each in trials.items()}, effort.repeats)
    return [Score(name, statistics.median(values)) for name, values in rates.items()]


def _write_rows(folder: Path, rows: int = _ROWS) -> Path:
    if not (path := folder / f"steps{rows}.h5").exists():
        with h5py.File(path, "w") as file:
            file["x"] = np.random.default_rng(0).random((rows, _WIDTH), "float32")
    return path


def _step(kind: str, path: Path, **keys: Any) -> Step[Any]:
    data = Step.from_params({"type": "safeloader::hdf5", "path": str(path), "fields": ["x"]})
    keys |= {"model": {"type": "benchmark::linear"}, "dataset_dict": data}
    return Step.from_params(Params({"type": f"safeloader::{kind}", **keys}), step_name=kind)
