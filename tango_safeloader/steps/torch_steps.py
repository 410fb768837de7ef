"""Tango's own training and evaluation steps, with the mixin."""

import random
from typing import Any

import numpy as np
import torch
from tango.common.lazy import Lazy
from tango.integrations.torch import Model, TorchEvalStep, TorchTrainStep, TrainCallback
from tango.step import Step

from tango_safeloader.loading.loader import SafeDataLoader
from tango_safeloader.steps.mixin import SafeLoaderStep
from tango_safeloader.workers.shared_pickle import RankArgument

_FOR_RANKS = ("dataset_dict", "train_dataloader", "validation_dataloader")


@Step.register("safeloader::train")
class SafeTrainStep(SafeLoaderStep[Model], TorchTrainStep):
    """``torch::train``, whose result and id do not depend on the step's ``num_workers``."""

    def _train(self, *args: Any, **kwargs: Any) -> Model:
        kwargs["callbacks"] = [*(kwargs.get("callbacks") or ()), Lazy(_ExactResume)]
        if len(kwargs.get("devices") or ()) > 1:
            kwargs |= {name: RankArgument(name, kwargs[name], self.name) for name in _FOR_RANKS}
        return super()._train(*args, **kwargs)


@Step.register("safeloader::eval")
class SafeEvalStep(SafeLoaderStep[dict[str, float]], TorchEvalStep):
    """``torch::eval``, whose result and id do not depend on the step's ``num_workers``."""


class _ExactResume(TrainCallback):
    """Adds to a checkpoint what Tango leaves out: dropout's stream, and the validation epoch."""

    _state: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        name, key, *rest = np.random.get_state()
        state: dict[str, Any] = {
            "random": random.getstate(),
            "numpy": (name, key.tolist(), *rest),  # type: ignore[attr-defined]
            "torch": torch.get_rng_state(),
        }
        device = self.train_config.worker_local_default_device
        if device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(device)
        if isinstance(self.validation_dataloader, SafeDataLoader):
            state["validation_epoch"] = self.validation_dataloader._epoch
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict

    def pre_train_loop(self) -> None:
        # The streams are restored only now, as Tango has just read through the batches done.
        if (state := self._state) is None:
            return
        random.setstate(state["random"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        device = self.train_config.worker_local_default_device
        if device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], device)
        if isinstance(self.validation_dataloader, SafeDataLoader):
            self.validation_dataloader._epoch = state["validation_epoch"]
