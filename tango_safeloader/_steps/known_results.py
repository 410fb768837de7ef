"""The results of steps that can be had without running any that does real work."""

from dataclasses import dataclass
from typing import Any

from tango.step import Step, StepIndexer
from tango.workspace import Workspace
from tango.workspaces import MemoryWorkspace

from tango_safeloader._steps.arguments import is_pending, leaves, steps_in
from tango_safeloader._steps.hdf5.hdf5_step import HDF5Step
from tango_safeloader._util.inputs import refuse_unknown


@dataclass
class Results:
    """The results of a config's steps that can be had without a run."""

    workspace: Workspace | None
    runs_uncached: bool = False
    """Whether to run the steps that Tango never stores. ``safeloader::hdf5`` is always run."""

    def missing(self, value: Any) -> list[Step[Any]]:
        """The steps that have to be run before ``value`` can be known."""
        found: list[Step[Any]] = []
        for step in steps_in(value):
            if isinstance(step, Unreadable):
                found.append(step)
            elif step.cache_results:
                stored = self.workspace is not None and step in self.workspace.step_cache
                found += [] if stored else [step]
            elif type(step) is HDF5Step or (self.runs_uncached and self.workspace is not None):
                found += self.missing(list(step._ordered_dependencies()))
            else:
                found.append(step)
        return found

    def fill_in(self, value: Any, needed_by: Step[Any]) -> Any:
        """``value`` with the results in place of its references, if all of them can be had."""
        if not is_pending(value) or self.missing(value):
            return value
        workspace = self.workspace or MemoryWorkspace()
        for _, leaf in leaves({"": value}, into_lazy=True):
            if type(leaf) is StepIndexer and type(leaf.step) is HDF5Step:
                refuse_unknown([leaf.key], leaf.step.result(workspace), "split")
        return needed_by._replace_steps_with_results(value, workspace)


class Unreadable(Step[Any]):
    """Stands for a step that is wrong, so that those after it can still be read."""

    def run(self) -> Any:  # type: ignore[override]
        raise NotImplementedError
