"""The ``safeloader::hdf5`` step."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tango.common import DatasetDict
from tango.step import Step
from tango.workspaces import LocalWorkspace

from tango_safeloader._dataset.choosing.text_files import full_path
from tango_safeloader._dataset.dataset import dataset_of
from tango_safeloader._dataset.dataset_spec import log_unused_rows
from tango_safeloader._dataset.files.paths import expand_paths, file_proxies, list_files
from tango_safeloader._dataset.files.sources import parse_cache_bytes
from tango_safeloader._dataset.showing import metadata_of
from tango_safeloader._dataset.splitting import time_order
from tango_safeloader._dataset.splitting.split_specs import path_of_split
from tango_safeloader._dataset.splitting.splits import keys_to_measure, measure, with_figures
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._hdf5.io.content_digest import remembered
from tango_safeloader._hdf5.io.remote.credentials import is_url, scrubbed
from tango_safeloader._steps.arguments import is_pending, leaves, steps_in
from tango_safeloader._steps.base import CheckedStep, with_defaults
from tango_safeloader._steps.hdf5 import relocation, transform_keys
from tango_safeloader._steps.hdf5.digests import content_digests, stat_digest
from tango_safeloader._steps.hdf5.hdf5_plan import HDF5Plan, with_text_files
from tango_safeloader._steps.hdf5.run_files import Pinned, RunFiles
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import Raw, located

_IDENTITIES = ("content", "stat")
_LISTS = ("transform", "where")
_FIRST_KEYS = ("fields", "path", "splits", "seed")
_LATER_KEYS = {
    **{"groups": None, "window": None, "stride": 1, "crop": None, "split_by": None},
    **dict.fromkeys(("where", "table", "concatenate", "stratify", "folds", "fold")),
}
"""These came after the first release, so each is a part of the id only when it is not at this."""


@Step.register("safeloader::hdf5")
class HDF5Step(CheckedStep[DatasetDict[Any]], relocation.FileSource):
    """Makes a ``DatasetDict`` of ``HDF5Dataset`` splits. Its id follows the files' content.

    The files are checked when the config is read, unless another step has yet to make them. It is
    not cached, since opening files is quick.

    :param path: A path, URL or glob, a list of those, or a reference to a step that gives one.
    :param splits: For each name, a fraction, a ``where``, a group or files, and the split's own
        ``limit``, ``transform``, ``crop`` or ``stride``. By default, all is ``train``.
    :param identity: ``"stat"`` makes the id of the files' paths, sizes and times, and reads none.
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
        transform: Raw[Callable[[dict[str, Any]], Any] | list[Any] | None] = None,
        cache_bytes: Raw[int | str] = "auto",
        identity: Raw[str | None] = "content",
        groups: Raw[str | list[str] | None] = None,
        window: Raw[int | str | None] = None,
        stride: Raw[int | str] = 1,
        crop: Raw[Mapping[str, Any] | None] = None,
        split_by: Raw[str | Mapping[str, Any] | None] = None,
        where: Raw[Mapping[str, Any] | list[Any] | None] = None,
        table: Raw[Mapping[str, Any] | None] = None,
        concatenate: Raw[bool | str | None] = None,
        stratify: Raw[str | Mapping[str, Any] | None] = None,
        folds: Raw[int | str | None] = None,
        fold: Raw[int | str | None] = None,
        allow_overlap: Raw[bool | str] = False,
        storage_options: Raw[Mapping[str, Any] | None] = None,
    ) -> DatasetDict[Any]:
        given = dict(locals())
        first, self._has_run = not self._has_run, True  # It runs again for each step downstream.
        with located(f'step "{self.name}"'):
            # Outside a workspace nothing is cached, so hashing the files would only cost time.
            step_id = self.unique_id if self._workspace else None
            if step_id and is_pending(_data_keys(self.kwargs)):
                self._files.require_same(_named_files(self.kwargs))
            pinned = self._pinned(given, self._workspace)
            # A step that is not cached may write its files anew for each step that needs them.
            if is_fixed := all(step.cache_results for step in steps_in(_data_keys(self.kwargs))):
                pinned.require_unchanged()
                if step_id:
                    pinned.agree_with_other_processes(step_id)
            tables, wholes = pinned.plan.open(parse_cache_bytes(cache_bytes), self._files.surveys)
            if pinned.statistics is None:
                pinned.statistics = _statistics(tables, step_id, pinned)
            transforms, datasets = transform_keys.build(given), {}
            for name, part in with_figures(tables, pinned.statistics).items():
                part = replace(part, made_by=(step_id, name) if step_id else None)
                if is_fixed:
                    part.sources.require_same_content(pinned.contents)
                own = transforms.get(name, transforms[None])
                datasets[name] = dataset_of(part, wholes[name], own)
                if first:
                    log_unused_rows(part, name)
            return DatasetDict(datasets, metadata_of(part))

    def _validate(self, name: str, kwargs: dict[str, Any]) -> None:
        self._files = RunFiles()
        self._recipes: dict[str, list[Recipe]] = {}
        kwargs.update(
            {
                key: transform_keys.with_dicts(kwargs[key])
                for key in kwargs.keys() & {*_LISTS, "splits"}
            }
        )
        given = with_defaults(type(self), kwargs)
        if given["identity"] not in _IDENTITIES:
            raise InputError(f"identity must be 'content' or 'stat'; got {given['identity']!r}.")
        if "fields" not in given:
            raise InputError("fields is missing.")
        transform_keys.check(given)
        parse_cache_bytes(0 if is_pending(given["cache_bytes"]) else given["cache_bytes"])
        keys = _data_keys(given)
        if not is_pending({**keys, "path": None}):
            plan = HDF5Plan(keys)
            if not is_pending(keys["path"]):
                plan.list_files()
                plan.open(0, self._files.surveys)
                self._note_files(plan)

    def _to_params(self) -> dict[str, Any]:
        """Tango writes a graph that was built in Python from the step's attributes, for ``-j``."""
        ours = ("_files", "_recipes", "_has_run")
        return {key: value for key, value in vars(self).items() if key not in ours}

    def _identity_of(self, given: Mapping[str, Any]) -> dict[str, Any]:
        by_content = given["identity"] == "content"
        if is_pending(_data_keys(given)):
            identity = _identity_by_keys(given, by_content)
            self._files.require_same(_named_files(given))
        else:
            pinned = self._pinned(given, None, by_content)
            self._note_files(pinned.plan)
            identity = {"data": pinned.identity()}
        return identity | transform_keys.identity(given)

    def _pinned(self, given: Mapping[str, Any], workspace: Any, by_content: bool = False) -> Pinned:
        """The files as they were when they were first asked for."""
        keys, written = _data_keys(given), _data_keys(self.kwargs)
        results = repr([keys[key] for key, value in written.items() if is_pending(value)])
        pinned = self._files.pinned.get(results)
        if pinned is None or (by_content and not pinned.contents):
            pinned = Pinned.of(self._plan_in(workspace, keys), self._files.surveys, by_content)
            self._files.pinned[results] = pinned
        return pinned

    def _plan_in(self, workspace: Any, keys: Mapping[str, Any]) -> HDF5Plan:
        """A cached step upstream may give a path into the workspace as it was before a move."""
        cache = workspace.step_cache if workspace and is_pending(_data_keys(self.kwargs)) else None
        place = partial(relocation.within, cache)
        (plan := HDF5Plan(with_text_files(keys, place))).list_files(place)
        return plan

    def _note_files(self, plan: HDF5Plan) -> None:
        """As recipes, since a proxy would keep its file open after the datasets are gone."""
        by_path: dict[int, list[Recipe]] = {}
        for name, path in plan.paths.items():
            if id(path) not in by_path:
                by_path[id(path)] = [file._proxy_slot.recipe for file in file_proxies(path)]
            self._recipes[name] = by_path[id(path)]

    def _recipes_when_read(self, split: str) -> list[Recipe] | None:
        return self._recipes.get(split)

    def _paths_in(self, workspace: LocalWorkspace, split: str) -> list[str]:
        given = self._replace_steps_with_results(_data_keys(self.kwargs), workspace)
        with located(f'step "{self.name}"'):
            return expand_paths(self._plan_in(workspace, given).paths[split])


def _data_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that say which samples there are. No transform is among them, not even a split's."""
    keys = {
        key: given[key] for key in (*_FIRST_KEYS, *_LATER_KEYS, "allow_overlap", "storage_options")
    }
    if isinstance(splits := keys["splits"], Mapping):
        keys["splits"] = {
            name: {**split, "transform": None} if name in transform_keys.own(given) else split
            for name, split in splits.items()
        }
    return keys | {"cache_bytes": 0}


def _identity_by_keys(given: Mapping[str, Any], by_content: bool) -> dict[str, Any]:
    """Where a key is another step's result: the keys as written, and the files that they name."""

    def digests(files: list[str]) -> list[str]:
        return content_digests(files) if by_content else list(map(stat_digest, files))

    keys = with_text_files(
        given, lambda path: path if is_pending(path) else digests([full_path(path)])
    )
    identity = {key: keys[key] for key in _FIRST_KEYS}
    if any(is_url(leaf) for _, leaf in leaves({"": keys["splits"]})):
        identity["splits"] = scrubbed(keys["splits"])
    identity |= {key: keys[key] for key, at in _LATER_KEYS.items() if keys[key] is not at}
    if identity.get("concatenate") is False:  # It cuts each file, as was done before it existed.
        del identity["concatenate"]
    if identity.get("split_by") == "order" and isinstance(splits := given["splits"], Mapping):
        identity |= {"in_time_order": True} if time_order.differs_from_format_2(splits) else {}
    if files := _hdf5_files(given):
        identity["path"] = keys["path"] if is_pending(keys["path"]) else None
        identity["files"] = list(map(os.path.basename, files)), digests(files)
    return identity


def _hdf5_files(given: Mapping[str, Any]) -> list[str]:
    """Those that the keys name, and that no other step has to make."""
    splits = given["splits"] if isinstance(given["splits"], Mapping) else {}
    paths = [given["path"], *(path_of_split(given["path"], each) for each in splits.values())]
    known = {id(path): path for path in paths if path is not None and not is_pending(path)}
    options = None if is_pending(given["storage_options"]) else given["storage_options"]
    return [
        file for path in known.values() for file in expand_paths(list_files(path, False, options))
    ]


def _named_files(given: Mapping[str, Any]) -> list[str]:
    """How those, and any table or list, are now."""
    files = _hdf5_files(given)
    with_text_files(given, lambda path: is_pending(path) or files.append(full_path(path)))  # type: ignore[func-returns-value]
    return list(map(stat_digest, files))


def _statistics(tables: dict[str, Any], step_id: str | None, pinned: Pinned) -> dict[str, Any]:
    """They are remembered between runs, which would otherwise each read all the training rows.

    The step's id alone does not say what they are of: ``check`` makes one up, and a config may.
    """
    if not (step_id and keys_to_measure(next(iter(tables.values())).sources.fields)):
        return measure(tables)
    local = [file for file in pinned.stats if not is_url(file)]
    question = f"statistics of {step_id} {pinned.identity()}"
    return remembered(question, local, partial(measure, tables))
