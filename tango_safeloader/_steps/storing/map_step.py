"""The ``safeloader::map`` step."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dill
from tango.common import DatasetDict
from tango.common.dataset_dict import DatasetDictBase
from tango.format import Format
from tango.step import Step

from tango_safeloader._dataset.transforms import InTurn
from tango_safeloader._loader.seeds.seeding import derive
from tango_safeloader._steps.arguments import is_pending, with_datasets_built
from tango_safeloader._steps.hdf5 import transform_keys
from tango_safeloader._steps.mixin import DEFAULT_SEED, SafeLoaderStep
from tango_safeloader._steps.model.borrowing import borrowed_data
from tango_safeloader._steps.storing.mapped_dataset import MappedDataset
from tango_safeloader._steps.storing.mapped_layout import dataset_name
from tango_safeloader._steps.storing.mapping import spool_split
from tango_safeloader._steps.storing.spool import Spool
from tango_safeloader._steps.waiting import tell
from tango_safeloader._util.errors import InputError, MissingFileError
from tango_safeloader._util.inputs import Raw, located, refuse_unknown


@Format.register("safeloader::mapped")
class MappedFormat(Format[DatasetDict[Any]]):
    """Stores where the files are in the step's own folder, so that the workspace may be moved."""

    VERSION = "001"

    def write(self, artifact: DatasetDict[Any], dir: str | os.PathLike[str]) -> None:
        splits = {
            name: [Path(os.path.relpath(each.path, dir)).as_posix(), each.keys] if each else None  # type: ignore[attr-defined]
            for name, each in artifact.items()
        }
        Path(dir, "splits.json").write_text(json.dumps(splits), "utf-8")
        Path(dir, "split_metadata.dill").write_bytes(dill.dumps(artifact.metadata))

    def read(self, dir: str | os.PathLike[str]) -> DatasetDict[Any]:
        splits: dict[str, Any] = {}
        for name, stored in json.loads(Path(dir, "splits.json").read_text("utf-8")).items():
            if stored and not (path := Path(os.path.abspath(Path(dir, stored[0])))).is_file():
                raise MissingFileError(f"The result {path} is gone. Delete {dir} to make it again.")
            splits[name] = MappedDataset(path, stored[1]) if stored else []
        return DatasetDict(splits, dill.loads(Path(dir, "split_metadata.dill").read_bytes()))


@Step.register("safeloader::map")
class MapStep(SafeLoaderStep[DatasetDict[Any]]):
    """Applies a transform to every sample once, in workers, and caches the items as a dataset.

    The result has the same splits, in the same order. Items may differ in shape. A killed run goes
    on where it was. Until a split is finished, it takes twice its size on disk.

    :param dataset_dict: The splits to transform.
    :param transform: As in ``safeloader::hdf5``. It gives a dict, or ``None`` to drop the sample.
    :param compression: ``"gzip"`` or ``"lzf"``.
    """

    _MAY_FOLLOW_TORCH = False
    DETERMINISTIC = True
    CACHEABLE = True
    VERSION = "001"
    FORMAT: Format[DatasetDict[Any]] = MappedFormat()

    def run(  # type: ignore[override]
        self,
        dataset_dict: DatasetDictBase,  # type: ignore[type-arg]
        transform: Raw[Callable[[Any], Any] | list[Any]],
        compression: Raw[str | None] = None,
    ) -> DatasetDict[Any]:
        function: Any = transform_keys.build({"transform": transform, "splits": None})[None]
        if isinstance(function, InTurn):
            function = partial(_until_dropped, function.functions)
        splits = {}
        for number, (name, dataset) in enumerate(dataset_dict.items()):
            # With its number, for file systems that take "Test" and "test" for one name.
            path = self.work_dir.absolute() / f"{number}-{dataset_name(name)[:100]}.h5"
            with located(f"split {name!r}"), borrowed_data(dataset):
                splits[name] = self._map_split(name, dataset, function, path, compression)
        return DatasetDict(splits, dataset_dict.metadata)

    def _map_split(
        self, name: str, dataset: Any, transform: Any, path: Path, compression: str | None
    ) -> Any:
        done, spool = path.with_suffix(".json"), Spool(path.with_suffix(".spool"))
        if not done.exists():
            workers = self._step_keys(self.kwargs).num_workers
            options = {"seed": derive(DEFAULT_SEED, name), "num_workers": workers}
            layout = spool_split(dataset, transform, spool, options, f"Mapping {name}")
            if layout.items:
                layout.write((values for _, values in spool), path, compression)
            else:
                tell(f'Step "{self.name}" has no item left in the split {name!r}.')
            (new := path.with_suffix(".new")).write_text(json.dumps(layout.description()), "utf-8")
            new.replace(done)
        spool.path.unlink()
        keys = json.loads(done.read_text("utf-8"))
        return MappedDataset(path, keys) if keys else []

    def _normalised_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if arguments.get("cache_results") is False:
            raise InputError("cache_results cannot be false, since Tango would delete the files.")
        if arguments.get("transform") in (None, []):
            raise InputError("transform is missing.")
        arguments = arguments | {"transform": transform_keys.with_dicts(arguments["transform"])}
        transform_keys.check({"transform": arguments["transform"], "splits": None})
        if (compression := arguments.get("compression")) and not is_pending(compression):
            refuse_unknown([compression], ("gzip", "lzf"), "compression")
        return with_datasets_built(arguments)

    def _identity_of(self, given: dict[str, Any]) -> dict[str, Any]:
        return given | transform_keys.identity({"transform": given["transform"], "splits": None})


def _until_dropped(functions: list[Any], item: Any) -> Any:
    for function in functions:
        if (item := function(item)) is None:
            break
    return item
