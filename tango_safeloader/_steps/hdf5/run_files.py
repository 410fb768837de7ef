"""The files that a ``safeloader::hdf5`` step stands for, which hold for the whole of a run."""

import os
from dataclasses import dataclass, field
from typing import Any

from tango_safeloader._dataset.files.sources import Surveys
from tango_safeloader._steps.hdf5.digests import content_digests, stat_digest
from tango_safeloader._steps.hdf5.hdf5_plan import HDF5Plan
from tango_safeloader._util.errors import InputError, printable


@dataclass
class Pinned:
    """A plan with its globs and tables read, and how each of its files was then."""

    plan: HDF5Plan
    stats: dict[str, str]
    contents: dict[str, str]
    """Empty unless the step's id follows the files' content."""
    statistics: dict[str, Any] | None = None

    @classmethod
    def of(cls, plan: HDF5Plan, surveys: Surveys, by_content: bool) -> "Pinned":
        files = list({file: 0 for each in plan.readings(surveys).values() for file in each.files})
        stats = {file: stat_digest(file) for file in files}
        contents = dict(zip(files, content_digests(files), strict=True)) if by_content else {}
        return cls(plan, stats, contents)

    def require_unchanged(self) -> None:
        for file, stat in self.stats.items():
            if os.path.exists(file) and (
                content_digests([file]) == [self.contents[file]]
                if self.contents
                else stat_digest(file) == stat
            ):
                continue
            raise InputError(
                f"{printable(file, one_line=True)} has changed since this run began, so its steps "
                "would get different data under one id. Run it again."
            )


@dataclass
class RunFiles:
    """What all copies of one step know. Tango makes one for each reference in a config."""

    surveys: Surveys = field(default_factory=dict)
    pinned: dict[str, Pinned] = field(default_factory=dict)
    """By the results of other steps that the keys refer to, which differ between workspaces."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "RunFiles":
        return self
