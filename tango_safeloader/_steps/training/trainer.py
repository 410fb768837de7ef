"""The training loop."""

import math
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tango.common.tqdm import Tqdm
from tango.integrations.torch import StopEarly, TrainingEngine

from tango_safeloader._steps.model.settings import SCALARS, Settings
from tango_safeloader._steps.ranks.signals import handling_stops
from tango_safeloader._steps.ranks.team import Team
from tango_safeloader._steps.training.callbacks import Callbacks
from tango_safeloader._steps.training.checkpoints import Checkpoints
from tango_safeloader._steps.training.epoch_reader import EpochReader
from tango_safeloader._steps.training.run_state import (
    Progress,
    RunState,
    random_states,
    set_random_states,
)
from tango_safeloader._steps.training.validator import Validator
from tango_safeloader._steps.waiting import tell
from tango_safeloader._util.errors import InputError, RunEnded


class Trainer:
    """One rank's training. Callbacks are given Tango's numbers, in which the first step is 0."""

    def __init__(
        self,
        team: Team,
        engine: TrainingEngine,
        reader: EpochReader,
        callbacks: Callbacks,
        inputs: Callable[[Any], Any],
        validator: Validator | None,
    ) -> None:
        self._team, self._engine, self._config = team, engine, engine.train_config
        self._reader, self._callbacks, self._inputs = reader, callbacks, inputs
        self._validator, self._checkpoints = validator, Checkpoints(team, engine)
        self._device = self._config.worker_local_default_device
        self._progress, self._saved = Progress(), Progress()
        self._random_before_epoch: dict[str, Any] | None = None
        model: Any = (
            getattr(engine.model, "module", engine.model) if team.size > 1 else engine.model
        )
        self._model_settings = Settings.of_model(model)
        self._model_at_first = self._model_settings.read()
        self._signal = 0

    def run(self) -> None:
        with handling_stops(self._note_signal):
            self._engine.model.train()
            folder = self._checkpoints.latest()
            state = self._load(folder) if folder else None
            self._callbacks.call_alone("pre_train_loop")
            total, done = self._config.train_steps, self._progress.steps
            quiet = self._team.rank > 0
            with Tqdm.tqdm(desc="Training", initial=done, total=total, disable=quiet) as self._bar:
                try:
                    if folder and state:
                        self._resume(folder, state)
                    else:
                        self._begin_epoch(0)
                    while not self._progress.has_stopped and self._train_epoch():
                        self._begin_epoch(self._reader.epoch + 1)
                except StopEarly:
                    self._tell(f"stops early, after {self._progress.steps:,} steps.")
                    self._progress.has_stopped = True
                    self._save()
            self._leave_if_signalled()
        if math.isnan(self._progress.best_figure or 0):
            name = self._config.val_metric_name
            raise InputError(f"{name!r} was NaN in every validation, so no weights are the best.")
        self._callbacks.call_alone("post_train_loop", self._step, self._reader.epoch)
        self._checkpoints.write_best_weights()

    @property
    def _step(self) -> int:
        """The number of the step that was made last."""
        return max(0, self._progress.steps - 1)

    def _begin_epoch(self, epoch: int) -> None:
        self._progress.epoch_began_at = self._progress.steps
        self._random_before_epoch = random_states(self._device)
        self._reader.set_epoch(epoch)
        self._callbacks.call("pre_epoch", self._progress.steps, epoch)
        self._reader.begin()  # Only now, so that the workers get what the callbacks have set.
        self._callbacks.note_new_workers()

    def _train_epoch(self) -> bool:
        """Train to the end of the present epoch, and give whether another follows."""
        config, progress, reader = self._config, self._progress, self._reader
        every, is_last = (
            config.validate_every,
            reader.epoch + 1 >= (config.train_epochs or math.inf),
        )
        while not (is_over := self._has_all_steps(is_last)):
            if every and progress.steps % every == 0:
                self._validate()
            validates_next = self._validator and not every and reader.may_be_at_end
            if progress.steps % config.checkpoint_every == 0 and not validates_next:
                self._save()
            if not (batches := reader.take()):
                break
            self._callbacks.refuse_unseen_changes()
            self._train_step(batches)
            del batches  # Free them before the next ones are read.
        if progress.steps == progress.epoch_began_at:
            raise InputError(
                f"train_dataloader gave no batch in epoch {reader.epoch}. Is the split "
                f"{config.train_split!r} empty, or smaller than one batch with drop_last?"
            )
        is_over = is_over or is_last
        if is_over or not every:
            self._validate()
        if is_over or progress.steps % config.checkpoint_every == 0:
            self._save()
        self._callbacks.call("post_epoch", self._step if is_over else progress.steps, reader.epoch)
        return not is_over

    def _has_all_steps(self, is_last_epoch: bool) -> bool:
        config, progress = self._config, self._progress
        if progress.steps < (config.train_steps or 1):
            return False
        return not config.train_epochs or self._reader.has_overrun(is_last_epoch)

    def _train_step(self, batches: list[Any]) -> None:
        engine, call = self._engine, self._callbacks.call
        step, epoch = self._progress.steps, self._reader.epoch
        call("pre_batch", step, epoch, batches)
        own = len(batches) - self._reader.padding
        total, all_outputs = 0.0, []
        for number, batch in enumerate(batches):
            loss, outputs = engine.forward_train(self._inputs(batch), number, len(batches))
            if math.isnan(value := loss.item()):
                raise ValueError(f"nan loss encountered in step {step}, of epoch {epoch}.")
            total += value
            all_outputs.append({key: _detached(each) for key, each in outputs.items()})
            engine.backward(loss if number < own else loss * 0)
            del loss, outputs
        call("post_batch", step, epoch, total, all_outputs)
        engine.step()
        self._progress.steps += 1
        self._bar.update()
        if self._config.should_log_this_step(step):
            mean = self._team.agree(total, sum) / self._team.size
            call("log_batch", step, epoch, mean, all_outputs)
            self._show(mean)
        self._leave_if_signalled()

    def _validate(self) -> None:
        progress, epoch = self._progress, self._reader.epoch
        if self._validator is None or progress.validated_at == progress.steps:
            return
        figure = progress.figure = self._validator.run(self._step, epoch, progress.validations)
        progress.validated_at, progress.validations = progress.steps, progress.validations + 1
        best, sign = progress.best_figure, 1 if self._config.minimize_val_metric else -1
        if is_best := best is None or math.isnan(best) or sign * figure <= sign * best:
            progress.best_figure = figure
        if is_best and self._callbacks.has_user_hook("post_val_loop"):  # It may change the weights.
            self._checkpoints.save(self._step, self._state(), is_best=True, is_latest=False)
            is_best = False
        try:
            self._callbacks.call("post_val_loop", self._step, epoch, figure, progress.best_figure)
        except StopEarly:
            progress.has_stopped = True
            if is_best:
                self._save(is_best)
            raise
        self._engine.model.train()
        if is_best:
            self._save(is_best)

    def _save(self, is_best: bool = False) -> None:
        progress = self._progress
        if progress != self._saved and (
            progress.steps > progress.epoch_began_at or progress.has_stopped
        ):
            self._checkpoints.save(self._step, self._state(), is_best or not progress.validations)
            self._saved = replace(progress)

    def _state(self) -> dict[str, Any]:
        reader, callbacks = self._reader, self._callbacks
        return RunState(
            self._progress,
            reader.epoch,
            reader.taken,
            None if self._progress.has_stopped else reader.place(),
            random_states(self._device),
            self._random_before_epoch,
            callbacks.states(),
            callbacks.data_changes(),
            {
                path: _detached(value)
                for path, value in self._model_settings.changed_since(self._model_at_first).items()
                if type(value) in (*SCALARS, torch.Tensor)
            },
            [each.requires_grad for each in self._engine.model.parameters()],
        ).to_stored(self._config.val_metric_name)

    def _load(self, folder: Path) -> RunState:
        try:
            stored = self._engine.load_checkpoint(folder)
        except ValueError as error:
            raise InputError(
                f"cannot resume from {folder}: {error}. If a callback adds parameters to the "
                "optimizer, have them there from the start, and call requires_grad_() instead."
            ) from error
        state = RunState.from_stored(stored, self._reader.loader)
        self._progress, self._saved = state.progress, replace(state.progress)
        self._callbacks.load_states(state.callback_states)
        return state

    def _resume(self, folder: Path, state: RunState) -> None:
        """Begin the saved epoch as it was begun, then put all where the checkpoint has it."""
        reader, callbacks = self._reader, self._callbacks
        self._tell(f"goes on after {state.progress.steps:,} steps.")
        reader.epoch = state.epoch
        if state.progress.has_stopped:
            return
        reader.read_epochs_before(state.epoch)
        self._random_before_epoch = state.random_before_epoch
        set_random_states(state.random_before_epoch or state.random_now, self._device)
        reader.set_epoch(state.epoch)
        if callbacks.has_user_hooks:
            # Repeat pre_epoch for what no checkpoint holds. Loading undoes the rest.
            with suppress(StopEarly):
                callbacks.call("pre_epoch", state.progress.epoch_began_at, state.epoch)
            self._load(folder)
        callbacks.repeat_data_changes(state.data_changes)
        self._model_settings.write(state.model_changes)
        for each, needs in zip(self._engine.model.parameters(), state.requires_grad, strict=False):
            each.requires_grad = needs
        reader.go_on(state.batches_taken, state.loader_place)
        callbacks.note_new_workers()
        set_random_states(state.random_now, self._device)

    def _note_signal(self, number: int, _: Any) -> None:
        self._signal = number

    def _leave_if_signalled(self) -> None:
        if number := self._team.agree(self._signal, max):
            self._save()
            self._tell(
                f"got {signal.Signals(number).name}, and has saved a checkpoint after "
                f"{self._progress.steps:,} steps. Run the same command to go on."
            )
            raise RunEnded(128 + number)

    def _show(self, loss: float) -> None:
        progress, name = self._progress, self._config.val_metric_name
        figures = {f"val_{name}": progress.figure, f"best_val_{name}": progress.best_figure}
        shown = {"batch_loss": loss, **(figures if progress.validations else {})}
        self._bar.set_postfix(shown, refresh=False)

    def _tell(self, what: str) -> None:
        if not self._team.rank:
            tell(f'Step "{self._config.step_name}" {what}')


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value
