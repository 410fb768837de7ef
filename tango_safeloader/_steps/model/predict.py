"""The ``safeloader::predict`` step."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tango.common import Params
from tango.common.dataset_dict import DatasetDictBase
from tango.common.lazy import Lazy
from tango.format import Format
from tango.integrations.torch import DataLoader, Model
from tango.step import Step

from tango_safeloader._dataset.dataset import HDF5Dataset
from tango_safeloader._dataset.showing import metadata_of
from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._steps.arguments import (
    is_lazy_loader,
    is_pending,
    lazy_keys,
)
from tango_safeloader._steps.known_results import Results
from tango_safeloader._steps.model.borrowing import borrowed_data
from tango_safeloader._steps.model.held_out_split import check_held_out
from tango_safeloader._steps.model.model_step import ModelStep
from tango_safeloader._steps.model.prediction import IN_ORDER, Prediction, refuse_shared_names
from tango_safeloader._steps.storing.mapped_dataset import MappedDataset
from tango_safeloader._util.errors import InputError, MissingFileError
from tango_safeloader._util.inputs import Raw, refuse_unknown

_IGNORED_OPTIONS = ("shuffle", "drop_last", "in_order", "shard")  # So that train's keys serve.
_METADATA = ("classes", "statistics")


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
class PredictStep(ModelStep[str]):
    """Writes a model's outputs to an HDF5 file in the workspace, and gives the file's path.

    The file has a dataset for each key, and a row for each sample, in order. Rows of one axis may
    differ in length. Its attribute ``skipped`` lists what ``skip_errors`` left out, and
    ``metadata`` has the data's classes and statistics, as JSON. ``shuffle`` is ignored. A sampler,
    or a collator that sorts or drops samples, is refused. ``model``, ``dataset_dict`` and
    ``dataloader`` are as in ``safeloader::eval``.

    :param split: The split to read.
    :param outputs: Keys of the model's output. By default, all but single numbers, like a loss.
    :param keep: Keys of the batch to copy, such as labels or ids.
    :param device_count: The number of ranks. Several need a map-style dataset.
    """

    _MAY_FOLLOW_TORCH = False
    DETERMINISTIC = True
    CACHEABLE = True
    VERSION = "001"
    FORMAT: Format[str] = FileFormat()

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
        refuse_unknown([split], dataset_dict, "split")
        ranks: Any = device_count
        dataset, path = dataset_dict[split], self.work_dir / "predictions.h5"
        check_held_out(self, Results(self.workspace), dataset_dict)
        source = (columnar_source(dataset) or [None])[0]
        metadata = metadata_of(source._hdf5) if isinstance(source, HDF5Dataset) else {}
        if isinstance(source, MappedDataset):
            metadata = {k: v for k, v in dataset_dict.metadata.items() if k in _METADATA}
        job = Prediction(self.name, outputs, keep or (), path, json.dumps(metadata, default=str))
        with borrowed_data(dataset):
            self._on_ranks(ranks, job.run, model=model, dataset=dataset, dataloader=dataloader)
        return os.path.abspath(job.path)

    def _normalised_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = super()._normalised_arguments(arguments)
        if arguments.get("cache_results") is False:
            raise InputError("cache_results cannot be false, since Tango would delete the file.")
        known = {key for key, value in arguments.items() if not is_pending(value)}
        for key in known & {"outputs", "keep"}:
            if arguments[key] is not None:
                arguments[key] = _names(key, arguments[key])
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
