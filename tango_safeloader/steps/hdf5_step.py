"""The ``safeloader::hdf5`` step."""

import json
import os
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

from tango.common import DatasetDict, RegistrableFunction
from tango.step import Step
from torch.utils.data import Subset

from tango_safeloader.datasets.dataset import HDF5Dataset, parse_fields
from tango_safeloader.datasets.links import files_behind
from tango_safeloader.datasets.paths import expand_paths
from tango_safeloader.datasets.splits import Source, divide, read_splits
from tango_safeloader.errors import InputError
from tango_safeloader.inputs import Raw, integer, located
from tango_safeloader.loading import components
from tango_safeloader.steps.arguments import is_pending
from tango_safeloader.steps.base import CheckedStep, with_defaults
from tango_safeloader.steps.code_identity import code_identity
from tango_safeloader.steps.digests import content_digests, stat_digest

_IDENTITIES = ("content", "stat")


@Step.register("safeloader::hdf5")
class HDF5Step(CheckedStep[DatasetDict[Any]]):
    """Makes a ``DatasetDict`` of ``HDF5Dataset``s. Its id follows the files' content.

    It is not cached: opening files is quick, and a stored result would hold paths, which its id
    leaves out so that a copy of the data finds the same results downstream.
    """

    DETERMINISTIC = True
    CACHEABLE = False
    VERSION = "001"

    def run(  # type: ignore[override]
        self,
        fields: Raw[Mapping[str, str] | list[str] | str],
        path: Raw[str | os.PathLike[str] | list[str] | None] = None,
        splits: Raw[Mapping[str, Any] | None] = None,
        seed: Raw[int | str] = 0,
        transform: Raw[Callable[[dict[str, Any]], Any] | None] = None,
        cache_bytes: Raw[int | str] = "auto",
        identity: Raw[str | None] = "content",
    ) -> DatasetDict[Any]:
        with located(f'step "{self.name}"'):
            function = components.build_callable("transform", transform)
            return DatasetDict(_open_splits(fields, path, splits, seed, function, cache_bytes))

    @property
    def unique_id(self) -> str:
        if self.unique_id_cache is None:
            given = self.kwargs
            with located(f'step "{getattr(self, "name", self.class_name)}"'):
                self.kwargs = _identity_of(given)
            try:
                return super().unique_id
            finally:
                self.kwargs = given
        return self.unique_id_cache

    def _validate(self, name: str, kwargs: dict[str, Any]) -> None:
        given = with_defaults(type(self), kwargs)
        if given["identity"] not in _IDENTITIES:
            raise InputError(f"identity must be 'content' or 'stat'; got {given['identity']!r}.")
        if "fields" not in given:
            raise InputError("fields is missing.")
        if components.is_spec(given["transform"]) and not is_pending(given["transform"]):
            components.resolve("transform", given["transform"], RegistrableFunction)
        layout = {key: given[key] for key in ("fields", "path", "splits", "seed", "cache_bytes")}
        if not is_pending(layout):
            _open_splits(**layout, transform=None)


def _open_splits(
    fields: Any, path: Any, splits: Any, seed: Any, transform: Any, cache_bytes: Any
) -> dict[str, Any]:
    def open_source(source: Source) -> HDF5Dataset:
        named = _in_group(fields, source.group) if source.group else fields
        return HDF5Dataset(source.path, named, transform=transform, cache_bytes=cache_bytes)

    sources, fractions = read_splits(path, splits)
    seed = integer("seed", seed)
    if not fractions:
        return {name: open_source(source) for name, source in sources.items()}
    whole = open_source(Source(path))
    rows = divide(len(whole), fractions, seed)
    return {name: Subset(whole, rows[name]) for name in fractions}  # type: ignore[arg-type]


def _in_group(fields: Any, group: str) -> dict[str, str]:
    return {
        key: posixpath.join("/", group, name.lstrip("/"))
        for key, name in parse_fields(fields).items()
    }


def _identity_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """What the result depends on, spelled in one way only."""
    identity = {key: given[key] for key in ("fields", "path", "splits", "seed")}
    if not is_pending(identity):
        sources, fractions = read_splits(given["path"], given["splits"])
        data: dict[Any, Any] = {}
        for name, source in sources.items():
            names = _in_group(given["fields"], source.group)
            if not (fractions and data):
                paths = expand_paths(source.path)
                files = [
                    file for path in paths for file in files_behind(path, list(names.values()))
                ]
                by_content = given["identity"] == "content"
                digests = content_digests(files) if by_content else list(map(stat_digest, files))
            data[name] = {"files": digests, "fields": names, "fraction": fractions.get(name)}
        seed = integer("seed", given["seed"]) if fractions else None
        identity = {"data": json.dumps([data, seed], sort_keys=True)}
    return {**identity, "transform": _transform_identity(given["transform"])}


def _transform_identity(transform: Any) -> Any:
    if components.is_spec(transform) and not is_pending(transform):
        spec = {"type": transform} if isinstance(transform, str) else transform
        return json.dumps(spec, sort_keys=True, default=repr)
    return code_identity(transform)
