"""The files that a ``safeloader::hdf5`` step stands for, which hold for the whole of a run."""

import functools
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tango.executors import MulticoreExecutor

from tango_safeloader._dataset.files.sources import Surveys
from tango_safeloader._hdf5.io.remote.credentials import is_url
from tango_safeloader._steps.files_read import refuse_if_changed
from tango_safeloader._steps.hdf5.digests import content_digests, stat_digest
from tango_safeloader._steps.hdf5.hdf5_plan import HDF5Plan, Reading
from tango_safeloader._util.errors import InputError, printable
from tango_safeloader._util.machine import STEPS_AT_ONCE
from tango_safeloader._util.patch import Patch

NO_RESULTS = repr([])
_RECORDS = "TANGO_SAFELOADER_RUN_RECORDS"
_SINCE = "since this run began, so its steps would get different data under one id. Run it again."


@dataclass
class Pinned:
    """A plan with its globs and tables read, and how each of its files was then."""

    plan: HDF5Plan
    readings: dict[str, Reading]
    stats: dict[str, str]
    contents: dict[str, str]
    """Empty unless the step's id follows the files' content."""
    statistics: dict[str, Any] | None = None

    @classmethod
    def of(cls, plan: HDF5Plan, surveys: Surveys, by_content: bool) -> "Pinned":
        readings = plan.readings(surveys)
        files = list(dict.fromkeys(file for each in readings.values() for file in each.files))
        stats = {file: stat_digest(file) for file in files}
        contents = dict(zip(files, content_digests(files), strict=True)) if by_content else {}
        return cls(plan, readings, stats, contents)

    def identity(self) -> str:
        return self.plan.identity(self.readings, self.contents or self.stats)

    def agree_with_other_processes(self, step_id: str) -> None:
        """Under ``tango run -j``, record these files, or compare them with the run's record."""
        if not os.path.isdir(folder := os.environ.get(_RECORDS, "")):
            return
        record, ours = Path(folder, step_id), self.plan.identity(self.readings, self.stats)
        (draft := Path(folder, str(os.getpid()))).write_text(ours)
        with suppress(FileExistsError):
            os.link(draft, record)  # The first process wins, and none sees half a record.
        draft.unlink()
        if record.read_text() != ours:
            raise InputError(f"A file or table has appeared or changed {_SINCE}")

    def require_unchanged(self) -> None:
        for file, stat in self.stats.items():
            if (is_url(file) or os.path.exists(file)) and (
                content_digests([file]) == [self.contents[file]]
                if self.contents
                else stat_digest(file) == stat
            ):
                continue
            raise InputError(f"{printable(file, one_line=True)} has changed {_SINCE}")


@dataclass
class RunFiles:
    """What all copies of one step know. Tango makes one for each reference in a config."""

    surveys: Surveys = field(default_factory=dict)
    pinned: dict[str, Pinned] = field(default_factory=dict)
    """By the results of other steps that the keys refer to, which differ between workspaces."""
    _named: list[str] | None = None

    def require_same(self, named: list[str]) -> None:
        """Where a key is a reference, the id has the files that the others named at first."""
        self._named = named if self._named is None else self._named
        if named != self._named:
            raise InputError(f"A file or table has appeared or changed {_SINCE}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "RunFiles":
        return self


def _with_records(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Tango reads the config again in each step's process, and tells it the ids from before.

    The processes are also told how many of them share the memory.
    """

    @functools.wraps(stock)
    def execute(executor: Any, step_graph: Any, *args: Any, **kwargs: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            os.environ[_RECORDS] = folder
            at_once = executor.parallelism if (executor.parallelism or 0) > 0 else os.cpu_count()
            os.environ[STEPS_AT_ONCE] = str(min(at_once or 1, len(step_graph)))
            try:
                for step in step_graph.values():
                    refuse_if_changed(step, executor.workspace)  # No process runs a cached step.
                    if isinstance(files := getattr(step, "_files", None), RunFiles):
                        step_id = step.unique_id  # This pins the files that the config names.
                        if pinned := files.pinned.get(NO_RESULTS):
                            pinned.agree_with_other_processes(step_id)
                return stock(executor, step_graph, *args, **kwargs)
            finally:
                del os.environ[_RECORDS], os.environ[STEPS_AT_ONCE]

    return execute


Patch(MulticoreExecutor, "execute_step_graph", _with_records).apply()
