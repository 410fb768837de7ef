"""Calling a run's callbacks, and noting what they do to the training data."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tango.integrations.torch import StopEarly, StopEarlyCallback, TrainCallback

from tango_safeloader._steps.model.settings import SCALARS, Settings
from tango_safeloader._steps.ranks.team import Team
from tango_safeloader._util.errors import InputError

_HOOKS = [name for name in vars(TrainCallback) if name.startswith(("pre_", "post_", "log_"))]


def is_tangos(method: Any) -> bool:
    return getattr(method, "__module__", "").startswith("tango.")


class Callbacks:
    """All ranks make the same calls, so that one which raises ``StopEarly`` stops them all."""

    def __init__(
        self, callbacks: Sequence[TrainCallback], team: Team, loader: Any, minimizes: bool
    ) -> None:
        self._callbacks, self._team, self._loader = callbacks, team, loader
        self._hooks = {name: _overriding(callbacks, name) for name in _HOOKS}
        self.has_user_hooks = any(map(self.has_user_hook, _HOOKS))
        """Whether any hook is the user's code, which may change the model or the data."""
        if minimizes:
            self._hooks["post_val_loop"] = list(map(_for_minimum, self._hooks["post_val_loop"]))
        self._data = Settings({})
        if self.has_user_hooks:
            self._data = Settings.of_data(loader.dataset, loader.collate_fn)
        self._changes: dict[str, Any] = {}
        self._unseen: list[str] = []  # What has changed since this epoch's workers started.

    def has_user_hook(self, name: str) -> bool:
        return not all(map(is_tangos, _overriding(self._callbacks, name)))

    def call(self, name: str, *arguments: Any) -> None:
        if not self._hooks[name]:
            return
        before, stops = self._data.read(), False
        try:
            self.call_alone(name, *arguments)
        except StopEarly:
            stops = True
        changes = self._data.changed_since(before)
        self._changes |= changes
        self._unseen += [path for path in changes if _is_setting(before.get(path), changes[path])]
        if self._team.agree(stops, any):
            raise StopEarly

    def call_alone(self, name: str, *arguments: Any) -> None:
        """For the hooks of a validation batch, of which ranks have different numbers."""
        for hook in self._hooks[name]:
            hook(*arguments)

    def note_new_workers(self) -> None:
        self._unseen.clear()

    def refuse_unseen_changes(self) -> None:
        if self._unseen and self._loader.num_workers:
            raise InputError(
                f"a callback has changed {self._unseen[0]} within an epoch, and the workers would "
                "go on with the old value. Change it in pre_epoch, or set num_workers: 0."
            )

    def states(self) -> list[dict[str, Any]]:
        return [callback.state_dict() for callback in self._callbacks]

    def load_states(self, states: Sequence[dict[str, Any]]) -> None:
        for callback, state in zip(self._callbacks, states, strict=False):
            callback.load_state_dict(state)

    def data_changes(self) -> dict[str, Any]:
        """By path. A function that a callback has made could hold anything, so it is ``...``."""
        return {path: ... if _is_bound(value) else value for path, value in self._changes.items()}

    def repeat_data_changes(self, changes: dict[str, Any]) -> None:
        for path, value in changes.items():
            if value is ... and path not in self._changes:
                raise InputError(
                    f"this run cannot be resumed: a callback had set {path} to a function that no "
                    "checkpoint can hold. Have its pre_epoch set that in every epoch."
                )
        saved = {path: value for path, value in changes.items() if value is not ...}
        self._changes |= saved
        self._data.write(saved)


def _is_setting(before: tuple[Any, int] | None, now: Any) -> bool:
    """False for what a dataset may open or load for itself when a callback reads a sample."""
    is_first_value = before is None or before[0] is None
    return not is_first_value or type(now) in SCALARS or callable(now)


def _is_bound(value: Any) -> bool:
    return inspect.ismethod(value) or (inspect.isfunction(value) and bool(value.__closure__))


def _overriding(callbacks: Sequence[TrainCallback], name: str) -> list[Callable[..., None]]:
    hooks, empty = (getattr(each, name) for each in callbacks), getattr(TrainCallback, name)
    return [hook for hook in hooks if getattr(hook, "__func__", None) is not empty]


def _for_minimum(hook: Any) -> Callable[..., None]:
    """``torch::stop_early`` takes a higher figure for a better one, even if it is a loss."""
    if getattr(hook, "__func__", None) is not StopEarlyCallback.post_val_loop:
        return hook
    return lambda step, epoch, figure, best: hook(step, epoch, -figure, -best)
