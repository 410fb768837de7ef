"""Calling a model on a batch."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from tango.integrations.torch.util import move_to_device

from tango_safeloader._loader.seeds.seeding import Streams, derive
from tango_safeloader._steps.model.counting import COUNT_KEY
from tango_safeloader._steps.model.whole_pass import Part
from tango_safeloader._steps.ranks.team import Team
from tango_safeloader._steps.waiting import tell
from tango_safeloader._util.errors import InputError


def forward_keys(model: Any) -> set[str] | None:
    """The keyword arguments that a model takes, or ``None`` if it may take any."""
    while isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper takes anything.
    if type(model).__call__ is not torch.nn.Module.__call__ or model._forward_pre_hooks_with_kwargs:
        return None
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except ValueError:  # TorchScript.
        return {argument.name for argument in model.forward.schema.arguments}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {parameter.name for parameter in parameters}


class InputFilter:
    """Gives the keys of a batch that ``forward()`` takes. Rank 0 logs once which are left out.

    ``used`` are keys that the step reads itself.
    """

    def __init__(self, model: Any, team: Team, step: str, used: Collection[str] = ()) -> None:
        self._taken, self._step, self._used = forward_keys(model), step, {*used, COUNT_KEY}
        self._has_told = team.rank > 0

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            raise InputError(f"a batch must be a dict; got a {type(batch).__name__}.")
        if self._taken is None or self._taken.issuperset(batch):
            return batch
        if not self._has_told:
            self._has_told = True
            if unused := [key for key in batch if key not in self._taken | self._used]:
                tell(f'Step "{self._step}" leaves out {unused}: forward() does not take them.')
        return {key: value for key, value in batch.items() if key in self._taken}


class Inference:
    """Calls a model without gradients. Its random draws depend on the batch, not on the rank."""

    def __init__(self, model: Any, loader: Any, team: Team, seed: int, inputs: InputFilter) -> None:
        # A loader with no seed of its own draws from the same generators, between the calls.
        self._restores = getattr(loader, "seed", None) is None
        self._model, self._device, self._inputs = model, team.device, inputs
        self._seed, self._streams = derive(seed, "model"), Streams({})

    def __call__(self, part: Part) -> Any:
        inputs = move_to_device(self._inputs(part.batch), self._device)
        states = self._streams.save() if self._restores else None
        self._streams.seed(key := derive(self._seed, part.number))
        if self._device.type == "cuda":
            torch.cuda.manual_seed(key)
        try:
            with torch.inference_mode():
                return self._model(**inputs)
        finally:
            if states:
                self._streams.restore(states)
