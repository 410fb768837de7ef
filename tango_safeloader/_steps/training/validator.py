"""Validation: the figures of the model in training, over a whole split."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from tango.integrations.torch import StopEarly, TrainingEngine
from torch.nn.parallel import DistributedDataParallel

from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._loader.samplers.ordered import row_sampler
from tango_safeloader._steps.model.figures import Figures, Measured, shown
from tango_safeloader._steps.model.metrics import MetricSpec
from tango_safeloader._steps.model.whole_pass import Part, WholePass
from tango_safeloader._steps.ranks.team import Team
from tango_safeloader._steps.training.callbacks import Callbacks
from tango_safeloader._steps.waiting import tell
from tango_safeloader._util.errors import InputError


class Validator:
    """Gives every rank the same figure.

    :param has_training_keys: Whether the loader was made from the training loader's keys.
    """

    def __init__(
        self,
        team: Team,
        engine: TrainingEngine,
        loader: Any,
        callbacks: Callbacks,
        inputs: Callable[[Any], Any],
        metrics: dict[str, MetricSpec],
        limit: int | None,
        has_training_keys: bool,
    ) -> None:
        self._team, self._engine, self._config = team, engine, engine.train_config
        self._loader, self._callbacks, self._inputs = loader, callbacks, inputs
        self._metrics, self._limit = metrics, limit
        batcher = loader.batch_sampler
        has_own_batcher = batcher is not None and row_sampler(batcher) is batcher
        self._checks_count = has_training_keys and has_own_batcher and limit is None
        self._whole: WholePass | None = None

    def run(self, step: int, epoch: int, number: int) -> float:
        """The figure of ``val_metric_name``. ``number`` counts the validations before this one."""
        config, engine, name = self._config, self._engine, self._config.val_metric_name
        figures = Figures([name], self._metrics, config.auto_aggregate_val_metric)
        whole, steps, stops = self._pass(number), itertools.count(), []

        def call(hook: str, *arguments: Any) -> None:
            try:
                self._callbacks.call_alone(hook, step, *arguments)
            except StopEarly:  # It is raised once the pass has ended on all ranks.
                stops.append(hook)

        def measure(part: Part) -> Measured:
            call("pre_val_batch", val_step := next(steps), epoch, part.batch)
            outputs = engine.forward_eval(self._inputs(part.batch))
            call("post_val_batch", val_step, epoch, outputs)
            return figures.measure(part, outputs)

        engine.model.eval()
        with _without_collectives(engine):
            for measured in whole.run(measure, "Validating", leave=False):
                figures.add(measured)
        engine.model.train()
        if self._team.agree(bool(stops), any):
            raise StopEarly
        return self._team.from_first(0 if self._team.rank else self._figure(figures, whole, step))

    def _pass(self, number: int) -> WholePass:
        # A user's hooks may have changed the loader since the last pass.
        if self._whole is None or self._callbacks.has_user_hooks:
            # Ranks of a sharded model take part in each other's batches, and a model that keeps
            # its own totals must see them all.
            is_plain = self._team.size == 1 or type(self._engine.model) is DistributedDataParallel
            lockstep = not (is_plain and self._config.auto_aggregate_val_metric)
            self._whole = WholePass(self._loader, self._team, self._limit, lockstep=lockstep)
        if isinstance(self._whole.loader, SafeDataLoader):
            self._whole.loader._epoch = number
        return self._whole

    def _figure(self, figures: Figures, whole: WholePass, step: int) -> float:
        config, name = self._config, self._config.val_metric_name
        result = figures.result(str(config.validation_split))
        read = figures.samples + len(whole.skipped)
        if self._checks_count and read != (rows := len(self._loader.dataset)):
            raise InputError(
                f"train_dataloader's batch_sampler gives {read:,} samples of the {rows:,} in "
                f"{config.validation_split!r}. Give the step a validation_dataloader."
            )
        if self._metrics:
            listed = ", ".join(f"{key} {shown(value)}" for key, value in result.items())
            tell(f'Step "{config.step_name}" validated after {step + 1:,} steps: {listed}')
        with suppress(TypeError):
            return float(result[name])
        raise InputError(
            f"val_metric_name must name one number; {name!r} is {shown(result[name])}."
        )


@contextmanager
def _without_collectives(engine: TrainingEngine) -> Iterator[None]:
    """Take the model out of DDP, whose ``forward()`` may wait for a rank that has no batch."""
    wrapper: Any = engine.model
    if type(wrapper) is DistributedDataParallel:
        with torch.no_grad():
            for buffer in wrapper.buffers() if wrapper.broadcast_buffers else ():
                dist.broadcast(buffer, 0)  # Rank 0's are those of the result.
        engine.model = wrapper.module
    try:
        yield
    finally:
        engine.model = wrapper
