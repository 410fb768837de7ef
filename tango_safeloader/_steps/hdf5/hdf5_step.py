"""The ``safeloader::hdf5`` step."""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tango.common import DatasetDict, Lazy, RegistrableFunction
from tango.step import Step
from tango.workspaces import LocalWorkspace

from tango_safeloader._dataset.files.paths import expand_paths, file_proxies
from tango_safeloader._dataset.files.sources import Surveys, parse_cache_bytes
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._loader import components
from tango_safeloader._steps.arguments import is_pending
from tango_safeloader._steps.base import CheckedStep, with_defaults
from tango_safeloader._steps.hdf5 import relocation
from tango_safeloader._steps.hdf5.code_identity import code_identity
from tango_safeloader._steps.hdf5.digests import content_digests, stat_digest
from tango_safeloader._steps.hdf5.hdf5_plan import HDF5Plan
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import Raw, located

_IDENTITIES = ("content", "stat")
_DATA_KEYS = ("fields", "path", "splits", "seed")
_SAMPLE_KEYS = {"groups": None, "window": None, "stride": 1, "crop": None, "split_by": None}
"""These came after the first release, so each is a part of the id only when it is not at this."""


@Step.register("safeloader::hdf5")
class HDF5Step(CheckedStep[DatasetDict[Any]], relocation.FileSource):
    """Makes a ``DatasetDict`` of ``HDF5Dataset``s. Its id follows the files' content.

    It is not cached: opening files is quick, and a stored result would hold paths, which its id
    leaves out so that a copy of the data finds the same results downstream.
    """

    DETERMINISTIC = True
    CACHEABLE = False
    VERSION = "001"

    _has_run = False

    def run(  # type: ignore[override]
        self,
        fields: Raw[Mapping[str, Any] | list[Any] | str],
        path: Raw[str | os.PathLike[str] | list[str] | None] = None,
        splits: Raw[Mapping[str, Any] | None] = None,
        seed: Raw[int | str] = 0,
        transform: Raw[Callable[[dict[str, Any]], Any] | None] = None,
        cache_bytes: Raw[int | str] = "auto",
        identity: Raw[str | None] = "content",
        groups: Raw[str | list[str] | None] = None,
        window: Raw[int | str | None] = None,
        stride: Raw[int | str] = 1,
        crop: Raw[Mapping[str, Any] | None] = None,
        split_by: Raw[str | Mapping[str, Any] | None] = None,
    ) -> DatasetDict[Any]:
        given = dict(locals())
        first, self._has_run = not self._has_run, True  # It runs again for each step downstream.
        with located(f'step "{self.name}"'):
            plan = self._plan_in(self._workspace, given)
            # Outside a workspace nothing is cached, so hashing the files would only cost time.
            step_id = self.unique_id if self._workspace else None
            build = partial(components.build_callable, "transform")
            return DatasetDict(plan.open(build, self._surveys, step_id, log=first))

    @property
    def unique_id(self) -> str:
        if self.unique_id_cache is None:
            given = self.kwargs
            with located(f'step "{getattr(self, "name", self.class_name)}"'):
                self.kwargs = self._identity_of(given)
            try:
                return super().unique_id
            finally:
                self.kwargs = given
        return self.unique_id_cache

    def _validate(self, name: str, kwargs: dict[str, Any]) -> None:
        self._surveys: Surveys = {}
        self._recipes: dict[str, list[Recipe]] = {}
        given = with_defaults(type(self), kwargs)
        if given["identity"] not in _IDENTITIES:
            raise InputError(f"identity must be 'content' or 'stat'; got {given['identity']!r}.")
        if "fields" not in given:
            raise InputError("fields is missing.")
        _check_transform(given["transform"])
        for split, transform in _own_transforms(given).items():
            with located(f"split {split!r}"):
                _check_transform(transform)
        if is_pending(given["cache_bytes"]):
            given["cache_bytes"] = 0
        parse_cache_bytes(given["cache_bytes"])
        if not is_pending([given[key] for key in (*_DATA_KEYS, *_SAMPLE_KEYS) if key != "path"]):
            plan = HDF5Plan(given)
            if not is_pending(given["path"]):
                plan.open(lambda transform: None, self._surveys)
                self._note_files(plan)

    def _to_params(self) -> dict[str, Any]:
        """Tango writes a graph that was built in Python from the step's attributes, for ``-j``."""
        ours = ("_surveys", "_recipes", "_has_run")
        return {key: value for key, value in vars(self).items() if key not in ours}

    def _identity_of(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What the result depends on."""
        identity = {key: given[key] for key in _DATA_KEYS}
        identity |= {key: given[key] for key, at in _SAMPLE_KEYS.items() if given[key] is not at}
        if not is_pending(identity):
            plan, by_content = HDF5Plan(given), given["identity"] == "content"
            self._note_files(plan)
            digests = content_digests if by_content else lambda files: list(map(stat_digest, files))
            identity = {"data": plan.identity(digests, self._surveys)}
        identity["transform"] = _transform_identity(given["transform"])
        if own := sorted(_own_transforms(given).items()):
            identity["own_transforms"] = [(name, _transform_identity(each)) for name, each in own]
        return identity

    def _plan_in(self, workspace: Any, given: Mapping[str, Any]) -> HDF5Plan:
        """A cached step upstream may give a path into the workspace as it was before a move."""
        plan = HDF5Plan(given)
        if workspace and is_pending([self.kwargs["path"], self.kwargs["splits"]]):
            plan.move(partial(relocation.within, workspace.step_cache))
        return plan

    def _note_files(self, plan: HDF5Plan) -> None:
        """As recipes, since a proxy would keep its file open after the datasets are gone."""
        by_path: dict[int, list[Recipe]] = {}
        for name, split in plan.splits.items():
            if id(split.path) not in by_path:
                by_path[id(split.path)] = [f._proxy_slot.recipe for f in file_proxies(split.path)]
            self._recipes[name] = by_path[id(split.path)]

    def _recipes_when_read(self, split: str) -> list[Recipe] | None:
        return self._recipes.get(split)

    def _paths_in(self, workspace: LocalWorkspace, split: str) -> list[str]:
        given = self._replace_steps_with_results(self.kwargs, workspace)
        with located(f'step "{self.name}"'):
            return expand_paths(self._plan_in(workspace, given).splits[split].path)


def _own_transforms(given: Mapping[str, Any]) -> dict[str, Any]:
    splits = given["splits"] if isinstance(given["splits"], Mapping) else {}
    return {
        name: split["transform"]
        for name, split in splits.items()
        if isinstance(split, Mapping) and "transform" in split
    }


def _check_transform(transform: Any) -> None:
    if is_pending(transform):
        return
    if components.is_spec(transform):
        components.resolve("transform", transform, RegistrableFunction)
    elif not (transform is None or callable(transform) or isinstance(transform, Lazy)):
        raise InputError(f"transform must be a function, or name one; got {transform!r}.")


def _transform_identity(transform: Any) -> Any:
    if components.is_spec(transform) and not is_pending(transform):
        spec = {"type": transform} if isinstance(transform, str) else transform
        return json.dumps(spec, sort_keys=True, default=repr)
    return code_identity(transform)
