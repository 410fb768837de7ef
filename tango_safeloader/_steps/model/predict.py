"""The ``safeloader::predict`` step."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import torch
from tango.common import Params
from tango.common.dataset_dict import DatasetDictBase
from tango.common.lazy import Lazy
from tango.format import Format
from tango.integrations.torch import DataLoader, Model
from tango.step import Step, StepResources

from tango_safeloader._steps.arguments import (
    is_lazy_loader,
    is_pending,
    lazy_keys,
    with_datasets_built,
)
from tango_safeloader._steps.mixin import SafeLoaderStep
from tango_safeloader._steps.model.predict_job import (
    IN_ORDER,
    PredictJob,
    refuse_shared_names,
    run_rank,
)
from tango_safeloader._steps.model.row_writer import publish
from tango_safeloader._steps.waiting import tell
from tango_safeloader._util.errors import InputError, MissingFileError
from tango_safeloader._util.inputs import Raw, integer, refuse_unknown
from tango_safeloader._workers.start.clean.shared_pickle import RankArgument

_IGNORED_OPTIONS = ("shuffle", "drop_last", "in_order", "shard")  # So that train's keys serve.
_UNFINISHED = "unfinished-"


@Format.register("safeloader::file")
class FileFormat(Format[str]):
    """Stores the path of a file in the step's own folder, so that the workspace may be moved."""

    VERSION = "001"

    def write(self, artifact: str, dir: str | os.PathLike[str]) -> None:
        Path(dir, "path.txt").write_text(Path(os.path.relpath(artifact, dir)).as_posix(), "utf-8")

    def read(self, dir: str | os.PathLike[str]) -> str:
        path = os.path.abspath(Path(dir, Path(dir, "path.txt").read_text("utf-8")))
        if not os.path.isfile(path):
            raise MissingFileError(f"The result {path} is gone. Delete {dir} to make it again.")
        return path


@Step.register("safeloader::predict")
class PredictStep(SafeLoaderStep[str]):
    """Writes a model's outputs to an HDF5 file in the workspace, and returns the file's path."""

    _MAY_FOLLOW_TORCH = False  # It seeds each rank differently, and their batches must not differ.
    DETERMINISTIC = True
    CACHEABLE = True
    VERSION = "001"
    FORMAT: Format[str] = FileFormat()

    @property
    def resources(self) -> StepResources:
        return self.step_resources or StepResources(gpu_count=self.kwargs["device_count"])

    def run(  # type: ignore[override]
        self,
        model: Model,
        dataset_dict: DatasetDictBase,  # type: ignore[type-arg]
        dataloader: Lazy[DataLoader],
        split: str = "test",
        outputs: Raw[Sequence[str] | str | None] = None,
        keep: Raw[Sequence[str] | str | None] = (),
        device_count: Raw[int | str] = 1,
    ) -> str:
        """The file has one dataset for each key, and one row for each sample, in order.

        :param outputs: Keys of the model's output. Default: all but single numbers, like a loss.
        :param keep: Keys of the batch to copy, such as labels or ids.
        :param device_count: The number of processes. Each has a GPU, if there are that many.
        """
        refuse_unknown([split], dataset_dict, "split")
        for leftover in self.work_dir.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        ranks: Any = device_count
        # A new folder each time, as the ranks of a killed run may still be writing to theirs.
        with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=self.work_dir) as folder:
            job = PredictJob(self.name, outputs, keep or (), ranks, Path(folder))
            given = {"model": model, "dataset": dataset_dict[split], "dataloader": dataloader}
            if ranks == 1:
                job.predict(0, *given.values())
                whole = job.part(0)
            else:
                model.cpu()
                sent = RankArgument.each(given, self.name).values()
                torch.multiprocessing.spawn(run_rank, (job, *sent), ranks)
                whole = job.join_parts()
            _report(whole, self.name, split)
            publish(whole, path := self.work_dir / "predictions.h5")
        return os.path.abspath(path)

    def _normalised_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(with_datasets_built(arguments))
        if arguments.get("cache_results") is False:
            raise InputError("cache_results cannot be false, since Tango would delete the file.")
        known = {key for key, value in arguments.items() if not is_pending(value)}
        for key in known & {"outputs", "keep"}:
            if arguments[key] is not None:
                arguments[key] = _names(key, arguments[key])
        if "device_count" in known:
            arguments["device_count"] = integer("device_count", arguments["device_count"], 1)
        if known >= {"outputs", "keep"}:
            refuse_shared_names(arguments["outputs"] or (), arguments["keep"] or ())
        if type(lazy := arguments.get("dataloader")) is Lazy and is_lazy_loader(lazy):
            arguments["dataloader"] = _in_order(lazy)
        return arguments


def _in_order(lazy: Lazy[Any]) -> Lazy[Any]:
    keys, extras = (
        {key: value for key, value in given.items() if key not in _IGNORED_OPTIONS}
        for given in (lazy_keys(lazy), lazy._constructor_extras)
    )
    for key in ("sampler", "batch_sampler"):
        if (keys | extras).get(key) is not None:
            raise InputError(f"dataloader: {IN_ORDER}, so it takes no {key}.")
    return Lazy(lazy._constructor, Params(keys), extras)


def _names(key: str, given: Any) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, (list, tuple)) or not all(isinstance(n, str) and n for n in names):
        raise InputError(f"{key} must be a list of keys; got {given!r}.")
    return tuple(dict.fromkeys(names))


def _report(path: Path, step: str, split: str) -> None:
    with h5py.File(path, "r") as file:
        if not len(file):
            raise InputError(f"there is nothing to store: no key, or no sample in {split!r}.")
        if skipped := len(file.attrs["skipped"]):
            tell(f'Step "{step}" has no row for {skipped:,} samples: see the attribute "skipped".')
