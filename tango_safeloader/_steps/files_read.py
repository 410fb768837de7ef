"""Refusing a cached result whose data has changed, where the step's id cannot show that.

A dataset class of the user's gets its files by a name, and only that name is in the id. So the
files that a step's datasets hold are recorded beside its result, and checked before that is used.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from tango.common.dataset_dict import DatasetDictBase
from tango.step import Step
from tango.workspaces import LocalWorkspace
from torch.utils.data import Dataset

from tango_safeloader._dataset.dataset import HDF5Dataset
from tango_safeloader._handles import kind_table
from tango_safeloader._handles.proxy import is_proxy, recipe_of
from tango_safeloader._hdf5.io.identity import DigestBudget, Stamp
from tango_safeloader._hdf5.io.remote.credentials import is_url
from tango_safeloader._pickling.libraries import is_library
from tango_safeloader._pickling.portable import without_portable
from tango_safeloader._util import object_graph
from tango_safeloader._util.errors import HandleError, InputError, Refusal, printable

_ENDINGS = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".mat", ".npy", ".npz")
_LONG = 256  # A longer container is searched only if its first element holds a file.


class FilesRead:
    """The files of one run of a step, which were there before it began."""

    def __init__(self) -> None:
        self._began_ns = time.time_ns()
        self._paths: set[str] = set()

    def add(self, dataset: Any) -> None:
        self._paths.update(_paths_in(dataset))

    def record(self, step: Step[Any], workspace: Any) -> None:
        if not (record := _record_of(step, workspace)):
            return
        stamps, budget, here = [], DigestBudget(), Path.cwd()
        for path in sorted(filter(os.path.isfile, self._paths)):
            stamp = Stamp.of(path).stored()
            if (stamp.mtime_ns or 0) < self._began_ns:
                stamp = budget.with_digest(stamp)
                if Path(stamp.path).is_relative_to(here):  # So that a copied project has its own.
                    stamp = replace(stamp, path=os.path.relpath(stamp.path))
                stamps.append(stamp.as_json())
        record.unlink(missing_ok=True)
        if stamps:
            (draft := record.with_suffix(".draft")).write_text(json.dumps(stamps))
            draft.replace(record)


def refuse_if_changed(step: Step[Any], workspace: Any) -> None:
    """A file that is gone is no change: the result is still the one that the config stands for."""
    record = _record_of(step, workspace)
    if not (record and record.exists() and step in workspace.step_cache):
        return
    for stamp in (Stamp(**each) for each in json.loads(record.read_text())):
        try:
            if os.path.exists(stamp.path):
                stamp.pinned()
        except HandleError:
            raise InputError(
                f'step "{step.name}" has a cached result that was made from '
                f"{printable(stamp.path, one_line=True)}, and that file has changed since. The "
                "step's id does not show that. To compute it again, give the file a new name, or "
                "raise the VERSION of the step that opens it. To keep the result, delete "
                f"{record}."
            ) from None


def _record_of(step: Step[Any], workspace: Any) -> Path | None:
    is_kept = step.cache_results and isinstance(workspace, LocalWorkspace)
    return workspace.step_dir(step) / "files-read.json" if is_kept else None


def _paths_in(root: Any) -> set[str]:
    """The files that it holds open, and the data files that it names."""
    paths: set[str] = set()

    def children(obj: Any) -> Iterator[tuple[tuple[()], Any]]:
        paths.update(_files_of_handle(obj))
        for child in _parts(obj):
            if issubclass(type(child), (str, PurePath)):
                paths.update([str(child)] if str(child).lower().endswith(_ENDINGS) else ())
            else:
                yield (), without_portable(child)

    for _ in object_graph.walk(without_portable(root), children):
        pass
    return {path for path in paths if not is_url(path)}


def _files_of_handle(obj: Any) -> list[str]:
    """Not those with a writer, such as a database, which are expected to change."""
    if not is_proxy(obj):
        kind = kind_table.describer(type(obj))
        if not kind or kind.audience < kind_table.Audience.PROCESSES:
            return []
    with suppress(Refusal, OSError):
        if recipe := obj._proxy_slot.recipe if is_proxy(obj) else recipe_of(obj):
            own = [stamp.path for stamp in recipe.files if not stamp.changing]
            return own + [path for part in recipe.parts for path in _files_of_handle(part)]
    return []


def _parts(obj: Any) -> list[Any]:
    cls = type(obj)
    if issubclass(cls, HDF5Dataset):  # The id of the step that has made one follows its files.
        return [] if obj._hdf5.made_by else obj._hdf5.sources.files
    if cls in (list, tuple, dict):
        values = obj.values() if cls is dict else obj
        return list(values) if len(obj) <= _LONG or _paths_in([next(iter(values))]) else []
    if issubclass(cls, (Dataset, DatasetDictBase)) or not is_library(cls.__module__):
        return list(object_graph.instance_dict(obj).values())
    return []
