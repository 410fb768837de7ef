"""The work of ``safeloader::predict``: each rank writes a part, and the parts are joined."""

import inspect
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from tango.common.aliases import EnvVarNames
from tango.common.lazy import Lazy
from tango.common.logging import initialize_worker_logging
from tango.common.tqdm import Tqdm
from tango.integrations.torch import Model
from tango.integrations.torch.util import move_to_device, set_seed_all
from torch.utils.data import IterableDataset, SequentialSampler

from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._steps.mixin import DEFAULT_SEED, running
from tango_safeloader._steps.model.counting import counted_batches, is_indexed
from tango_safeloader._steps.model.row_writer import RowWriter
from tango_safeloader._steps.waiting import log_waiting, tell
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located, refuse_unknown

IN_ORDER = "predict reads every sample once, in the dataset's order"


@dataclass
class PredictJob:
    """What each rank is told, and the folder in which the parts are written."""

    step: str
    outputs: Sequence[str] | None
    keep: Sequence[str]
    ranks: int
    folder: Path

    def part(self, rank: int) -> Path:
        return self.folder / f"{rank}.h5"

    def predict(self, rank: int, model: Model, dataset: Any, dataloader: Lazy[Any]) -> None:
        """Write this rank's part: a run of whole batches, which are those that one rank makes."""
        set_seed_all(DEFAULT_SEED + rank)
        device = torch.device("cpu")
        if torch.cuda.device_count() >= self.ranks and torch.cuda.is_available():
            device = torch.device("cuda", rank if self.ranks > 1 else torch.cuda.current_device())
            torch.cuda.set_device(device)
        model = model.eval().to(device)
        loader = dataloader.construct(dataset=dataset)
        require_order(loader, self.ranks)
        if self.ranks == 1:
            share, batches = None, counted_batches(loader)
            total = None if isinstance(dataset, IterableDataset) else len(loader)
        else:
            first, end = (len(loader) * r // self.ranks for r in (rank, rank + 1))
            share = range(first * loader.batch_size, end * loader.batch_size)
            batches, total = _share_of_batches(loader, share), end - first
        taken = forward_keys(model)
        with RowWriter(self.part(rank)) as writer:
            bar = Tqdm.tqdm(batches, desc="Predicting", total=total, disable=rank > 0)
            for number, (batch, count) in enumerate(bar):
                inputs = self._inputs(batch, taken, first=not (number or rank))
                for key in self.keep:  # First, as the model may change its inputs in place.
                    writer.write(key, batch[key], count)
                with torch.inference_mode():
                    result = model(**move_to_device(inputs, device))
                for key in self._output_keys(result):
                    writer.write(key, result[key], count)
            skipped = [i for i in getattr(loader, "skipped", ()) if share is None or i in share]
            writer.file.attrs["skipped"] = np.array(sorted(skipped), "int64")
            if self.ranks > 1:
                writer.file.attrs["keys"] = list(writer.datasets)
                writer.file.attrs["skip_errors"] = loader.skip_errors

    def join_parts(self) -> Path:
        skipped: list[int] = []
        with RowWriter(whole := self.folder / "whole.h5") as writer:
            for path in map(self.part, range(self.ranks)):
                with h5py.File(path, "r") as part:
                    keys, allowed = list(part.attrs["keys"]), part.attrs["skip_errors"]
                    skipped += part.attrs["skipped"].tolist()
                writer.extend(path, keys)
                path.unlink()
            writer.file.attrs["skipped"] = np.array(skipped, "int64")
        if len(skipped) > allowed:
            raise InputError(
                f"skip_errors is {allowed}, but {len(skipped)} samples failed in all ranks "
                f"together: {skipped}."
            )
        return whole

    def _inputs(self, batch: Any, taken: set[str] | None, first: bool) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise InputError(f"a batch must be a dict; got a {type(batch).__name__}.")
        with located("keep"):
            refuse_unknown(self.keep, batch)
        inputs = {key: value for key, value in batch.items() if taken is None or key in taken}
        if first and (unused := [key for key in batch if key not in (*inputs, *self.keep)]):
            tell(f'Step "{self.step}" leaves out {unused}: neither forward() nor keep has them.')
        return inputs

    def _output_keys(self, result: Any) -> Sequence[str]:
        if not isinstance(result, Mapping):
            raise InputError(f"the model must return a dict; got a {type(result).__name__}.")
        if self.outputs is None:
            self.outputs = [key for key, value in result.items() if _has_rows(value)]
            refuse_shared_names(self.outputs, self.keep)
        with located("outputs"):
            refuse_unknown(self.outputs, result)
        return self.outputs


def run_rank(rank: int, job: PredictJob, *given: Any) -> None:
    """The ranks share no process group, so none can be left waiting for another."""
    os.environ["LOCAL_WORLD_SIZE"] = str(job.ranks)  # They divide the CPUs and the memory.
    if EnvVarNames.LOGGING_PORT.value in os.environ:  # The parent collects logs, as tango run does.
        initialize_worker_logging(rank)
    started, defaults = time.perf_counter(), StepDefaults(job.step, DEFAULT_SEED)
    with running(defaults):
        job.predict(rank, *given)
    if rank == 0:
        log_waiting(defaults, time.perf_counter() - started)


def _share_of_batches(loader: Any, share: range) -> Iterator[tuple[Any, int]]:
    if not share:
        return
    loader._resume_at(0, share.start // loader.batch_size)
    batches = iter(loader)
    for batch in batches:
        if int(batches.indices[0]) not in share:  # The share's last batch lost all its samples.
            return
        yield batch, len(batches.indices)
        if batches.indices[0] >= share.stop - loader.batch_size:
            return


def forward_keys(model: Any) -> set[str] | None:
    """The keyword arguments that a model takes, or ``None`` if it takes any."""
    parameters = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {parameter.name for parameter in parameters}


def require_order(loader: Any, ranks: int) -> None:
    if isinstance(loader.dataset, IterableDataset):
        if loader.num_workers > 1:
            raise InputError(f"{IN_ORDER}, so an IterableDataset's num_workers must be 0 or 1.")
    elif not isinstance(loader.sampler, SequentialSampler) or loader.drop_last:
        raise InputError(f"{IN_ORDER}, which this {type(loader).__name__} does not.")
    if ranks > 1 and not (is_indexed(loader) and loader.batch_size):
        raise InputError(
            "device_count above 1 needs a safe loader with a batch_size, over a map-style dataset."
        )


def refuse_shared_names(outputs: Sequence[str], keep: Sequence[str]) -> None:
    if shared := [key for key in outputs if key in keep]:
        raise InputError(f"{shared[0]!r} is in both outputs and keep. The file can hold only one.")


def _has_rows(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
