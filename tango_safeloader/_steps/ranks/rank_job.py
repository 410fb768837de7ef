"""What a step gives its ranks to do, and how one rank does it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._steps.mixin import running
from tango_safeloader._steps.ranks.team import Team
from tango_safeloader._steps.waiting import log_waiting, tell
from tango_safeloader._util.errors import InputError


@dataclass
class RankJob:
    """Each rank calls ``work(team, **objects)``. The step's result is rank 0's."""

    work: Callable[..., Any]
    objects: dict[str, Any]
    """By the names that an error about pickling should use."""
    step: StepDefaults
    preemptible: bool = False
    """Whether ``work`` handles the signals to stop, which must then be passed on to the ranks."""

    def as_objects(self) -> dict[str, Any]:
        return {**self.objects, "the step": replace(self, objects={})}


def run_as_rank(team: Team, objects: dict[str, Any]) -> Any:
    """``objects`` are what ``as_objects`` gave."""
    job: RankJob = objects.pop("the step")
    started, step = time.perf_counter(), replace(job.step)
    if len(team.agree(team.device.type, set)) > 1:
        raise InputError("Some machines have a GPU for each of their ranks, and some do not.")
    if team.device.type == "cpu" and torch.cuda.is_available() and not team.rank:
        tell(f'Step "{step.step}" runs on CPUs, since there are fewer GPUs than ranks.')
    if team.device.type == "cuda":
        torch.cuda.set_device(team.device)
    with running(step):
        result = job.work(team, **objects)
    team.wait_for_all()
    if dist.is_available() and dist.is_initialized():  # A training engine never ends its group.
        dist.destroy_process_group()
    if not team.rank:
        log_waiting(step, time.perf_counter() - started)
    return result
