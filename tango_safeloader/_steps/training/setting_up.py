"""Building one rank's engine, loaders and callbacks, in the order in which Tango does."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from tango.common.lazy import Lazy
from tango.integrations.torch import Model, TrainCallback, TrainConfig, TrainingEngine
from tango.integrations.torch.util import check_dataloader, set_seed_all
from tango.workspace import Workspace

from tango_safeloader._steps.model.calling import InputFilter
from tango_safeloader._steps.model.loader_keys import reading_each_once
from tango_safeloader._steps.model.metrics import MetricSpec, keys_read_by
from tango_safeloader._steps.model.whole_pass import length_of
from tango_safeloader._steps.ranks.team import Team
from tango_safeloader._steps.training.callbacks import Callbacks, is_tangos
from tango_safeloader._steps.training.epoch_reader import EpochReader
from tango_safeloader._steps.training.trainer import Trainer
from tango_safeloader._steps.training.validator import Validator
from tango_safeloader._util.errors import InputError


def train_on_rank(
    team: Team,
    workspace: Workspace,
    config: TrainConfig,
    model: Model | Lazy[Model],
    training_engine: Lazy[TrainingEngine],
    dataset_dict: Any,
    train_dataloader: Lazy[Any],
    validation_dataloader: Lazy[Any] | None,
    callbacks: Sequence[Lazy[TrainCallback]],
    metrics: dict[str, MetricSpec],
) -> Model | None:
    """Leaves the best weights in a file. A rank that is alone also gives its model."""
    config = _for_rank(config, team)
    set_seed_all(config.seed)
    engine = training_engine.construct(train_config=config, model=model)
    held_out, has_training_keys = None, validation_dataloader is None
    limit = config.validation_steps and config.validation_steps * team.size
    if config.validation_split is not None:
        lazy = reading_each_once(
            validation_dataloader or train_dataloader, bool(limit), has_training_keys
        )
        held_out = lazy.construct(dataset=dataset_dict[config.validation_split])
        config.validation_steps = config.validation_steps or length_of(held_out)
    loader = train_dataloader.construct(dataset=dataset_dict[config.train_split])
    if team.size > 1:
        check_dataloader(loader)
    if config.train_epochs:
        if (length := length_of(loader)) is None:
            raise InputError("a dataset with no length needs train_steps.")
        config.train_steps = config.train_epochs * team.agree(
            math.ceil(length / config.grad_accum), max
        )
    given = {"workspace": workspace, "train_config": config, "training_engine": engine}
    given |= {"train_dataloader": loader, "validation_dataloader": held_out}
    built = [callback.construct(**given, dataset_dict=dataset_dict) for callback in callbacks]
    hooks = Callbacks(built, team, loader, config.minimize_val_metric)
    inputs: Any = _as_it_is  # An engine of the user's may read any key.
    if is_tangos(engine.forward_train) and is_tangos(engine.forward_eval):
        used = keys_read_by(metrics)
        inputs = InputFilter(engine.model, team, str(config.step_name), used)
    validator = None
    if held_out is not None:
        validator = Validator(
            team, engine, held_out, hooks, inputs, metrics, limit, has_training_keys
        )
    reader = EpochReader(loader, team, config.grad_accum, hooks.has_user_hooks)
    Trainer(team, engine, reader, hooks, inputs, validator).run()
    return engine.model if team.size == 1 else None


def _for_rank(config: TrainConfig, team: Team) -> TrainConfig:
    device = team.device
    return dataclasses.replace(
        config,
        worker_id=team.rank,
        world_size=team.size,
        is_distributed=team.size > 1,
        distributed_address=team.address,
        # It is indexed by the rank among all machines, and each rank reads only its own entry.
        devices=[device.index if device.type == "cuda" else -1] * team.size,
    )


def _as_it_is(batch: Any) -> Any:
    return batch
