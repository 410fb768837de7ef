"""Refusing a cached result whose data has changed, where the step's id cannot show that.

A dataset class of the user's gets its files by a name, and only that name is in the id. So the
data files that a step names, or that its datasets hold, are recorded beside its result, and checked
before that is used. This holds for our steps, and for any that returns a dataset.
"""

import functools
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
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
from tango_safeloader._steps.arguments import leaves, steps_in
from tango_safeloader._steps.base import CheckedStep
from tango_safeloader._steps.hdf5.relocation import FileSource
from tango_safeloader._util import object_graph
from tango_safeloader._util.errors import HandleError, InputError, Refusal, printable
from tango_safeloader._util.patch import Patch

_ENDINGS = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".mat", ".npy", ".npz")
_LONG = 256  # A longer container is searched only if its first element holds a file.


class FilesRead:
    """The files that one run of a step reads, but for those that the run itself has made."""

    def __init__(self, step: Step[Any], workspace: Any) -> None:
        self._step, self._record, self._began = step, _record_of(step, workspace), time.time()
        self._paths: set[str] = set()

    def add(self, dataset: Any) -> None:
        for path in _paths_in(dataset) if self._record else ():
            # A time in the future is another machine's clock.
            if os.path.isfile(path) and not self._began <= os.path.getmtime(path) <= time.time():
                self._paths.add(os.path.abspath(path))

    def record(self) -> None:
        """Each is listed with the path that it would have in a copy of the project."""
        if not self._record:
            return
        self.add(list(_named_by(self._step)))
        files, budget = [], DigestBudget()
        for path in sorted(filter(os.path.isfile, self._paths)):
            in_copy = os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path
            files.append((in_copy, budget.with_digest(Stamp.of(path).stored()).as_json()))
        self._record.unlink(missing_ok=True)
        if files:
            (draft := self._record.with_suffix(".draft")).write_text(json.dumps(files))
            draft.replace(self._record)


def refuse_if_changed(step: Step[Any], workspace: Any) -> None:
    """A file that is gone is no change: the result is still the one that the config stands for."""
    record = _record_of(step, workspace)
    if not (record and record.exists() and step in workspace.step_cache):
        return
    for in_copy, stored in json.loads(record.read_text()):
        stamp = Stamp(**stored | ({"path": in_copy} if os.path.exists(in_copy) else {}))
        try:
            if os.path.exists(stamp.path):
                stamp.pinned()
        except HandleError:
            raise InputError(
                f'step "{step.name}" has a cached result that was made from '
                f"{printable(stamp.path, one_line=True)}, and that file has changed since. The "
                "step's id does not show that. To compute it again, give the file a new name, use "
                "a new workspace, or, if a step of yours opens the file, give its class a new "
                f"VERSION. To keep the result, delete {record}."
            ) from None


def guard_stock_steps() -> None:
    """For good: record the files of a result that is a dataset, and check any step's record."""

    def recording(stock: Any) -> Any:
        @functools.wraps(stock)
        def run(step: Step[Any], workspace: Any, *args: Any, **kwargs: Any) -> Any:
            files = FilesRead(step, workspace)
            result = stock(step, workspace, *args, **kwargs)
            is_dataset = issubclass(type(result), (Dataset, DatasetDictBase))
            if is_dataset and not isinstance(step, CheckedStep):
                files.add(result)
                files.record()
            return result

        return run

    def checking(stock: Any) -> Any:
        @functools.wraps(stock)
        def result(step: Step[Any], workspace: Any = None, *args: Any, **kwargs: Any) -> Any:
            refuse_if_changed(step, workspace)
            return stock(step, workspace, *args, **kwargs)

        return result

    Patch(Step, "_run_with_work_dir", recording).apply()
    Patch(Step, "result", checking).apply()
    Patch(Step, "ensure_result", checking).apply()


def _named_by(step: Step[Any]) -> Iterator[Any]:
    """The text among a step's arguments, and among those of the uncached steps before it."""
    for _, value in leaves(step.kwargs):
        if issubclass(type(value), (str, PurePath)):
            yield value
    for earlier in steps_in(step.kwargs):
        if not (earlier.cache_results or isinstance(earlier, FileSource)):
            yield from _named_by(earlier)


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
    if cls is np.ndarray:
        return [_parts(obj.ravel().tolist())] if obj.dtype.kind in "UO" else []
    if issubclass(cls, (list, tuple, set, dict)):
        values = dict.values(obj) if issubclass(cls, dict) else obj
        return list(values) if len(obj) <= _LONG or _paths_in([next(iter(values))]) else []
    if issubclass(cls, (Dataset, DatasetDictBase)) or not is_library(cls.__module__):
        return list(object_graph.instance_dict(obj).values())
    return []
