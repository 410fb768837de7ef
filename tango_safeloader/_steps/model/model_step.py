"""What train, eval and predict share as steps."""

from collections.abc import Callable
from typing import Any, TypeVar

from tango.step import StepResources

from tango_safeloader._steps.arguments import is_pending, with_datasets_built
from tango_safeloader._steps.mixin import SafeLoaderStep
from tango_safeloader._steps.model.metrics import read_metrics
from tango_safeloader._steps.ranks.cluster import Cluster
from tango_safeloader._steps.ranks.local_ranks import run_locally
from tango_safeloader._steps.ranks.rank_job import RankJob
from tango_safeloader._steps.ranks.team import Team
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import integer

T = TypeVar("T")

_LEAST = {
    "seed": 0,
    **dict.fromkeys(("train_steps", "train_epochs", "validation_steps", "eval_steps"), 1),
    **dict.fromkeys(("log_every", "validate_every", "checkpoint_every"), 1),
    **dict.fromkeys(("grad_accum", "device_count"), 1),
}


class ModelStep(SafeLoaderStep[T]):
    """A step that runs a model over a dataset, on ``device_count`` ranks."""

    @property
    def resources(self) -> StepResources:
        return self.step_resources or StepResources(gpu_count=self.kwargs.get("device_count", 1))

    def _normalised_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = with_numbers_read(with_datasets_built(arguments))
        if Cluster.current and type(count := arguments.get("device_count")) is int:
            Cluster.current.require_count(count)
        if not is_pending(metrics := arguments.get("metrics")):
            read_metrics(metrics)
        return arguments

    def _on_ranks(
        self, count: int, work: Callable[..., Any], preemptible: bool = False, **objects: Any
    ) -> Any:
        """Call ``work(team, **objects)`` on each rank, and give rank 0's result."""
        if count == 1:
            return work(Team(), **objects)
        job = RankJob(work, objects, self._defaults or self._defaults_for(self.kwargs), preemptible)
        return Cluster.current.run(job) if Cluster.current else run_locally(job, count)


def with_numbers_read(arguments: dict[str, Any]) -> dict[str, Any]:
    read = {
        key: integer(key, value, _LEAST[key])
        for key, value in arguments.items()
        if key in _LEAST and value is not None and not is_pending(value)
    }
    if read.get("seed", 0) >= 2**32:
        raise InputError(f"seed must be less than 2**32, as numpy requires; got {read['seed']}.")
    return arguments | read
