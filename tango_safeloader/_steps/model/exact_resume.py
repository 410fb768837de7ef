"""Resuming Tango's training loop exactly, without reading again the batches that are done."""

import itertools
import math
import pickle
import random
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
from tango.integrations.torch import TrainCallback
from tango.integrations.torch import train as tango_train
from torch.utils.data import DistributedSampler

from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._loader.reading.stream_reader import is_stateful
from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._steps.model.counting import is_indexed
from tango_safeloader._steps.waiting import log_waiting
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.patch import Patch

_by_loader: "weakref.WeakValueDictionary[int, ExactResume]" = weakref.WeakValueDictionary()
"""The callback of each training run in this process, by the id of its training loader."""


class _Place(NamedTuple):
    """How far training has got in its data."""

    epoch: int
    loader_state: dict[str, Any]


class ExactResume(TrainCallback):
    """Adds to a checkpoint what Tango leaves out: the loaders' places and the random streams.

    It is also the only code of ours that runs in each rank, so it logs a rank's waiting time.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loaded: dict[str, Any] | None = None
        self._places: dict[int, _Place] = {}
        """The training loader's place after each step that is yet to be checkpointed."""
        self._step = -1
        self._pass = 0, 0
        """Tango's number for the latest epoch, and the loader's, which a callback may change."""
        self._started: float | None = None
        _by_loader[id(self.train_dataloader)] = self
        if self.train_config.is_distributed:
            EPOCHS_PATCH.apply()  # For good, as a rank's process ends with its training.
            _wait_for_all_ranks_after_saving(self.training_engine)

    def state_dict(self) -> dict[str, Any]:
        name, key, *rest = np.random.get_state()
        state: dict[str, Any] = {
            "random": random.getstate(),
            "numpy": (name, key.tolist(), *rest),  # type: ignore[attr-defined]
            "torch": torch.get_rng_state(),
            "place": None,
        }
        if place := self._places.pop(self._step, None):
            loader: Any = self.train_dataloader
            epoch, number = self._pass  # Looking ahead, Tango may have begun the next pass.
            state["next_pass"] = number if epoch > place.epoch else loader._epoch
            state["place"] = _as_tensor(place)
        device = self.train_config.worker_local_default_device
        if device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(device)
        if isinstance(self.validation_dataloader, SafeDataLoader):
            state["validation_epoch"] = self.validation_dataloader._epoch
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def pre_train_loop(self) -> None:
        self._started = time.perf_counter()
        # The streams are restored only now, as Tango may have read through the batches done.
        if (state := self._loaded) is None:
            return
        random.setstate(state["random"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        device = self.train_config.worker_local_default_device
        if device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], device)
        if isinstance(self.validation_dataloader, SafeDataLoader):
            self.validation_dataloader._epoch = state["validation_epoch"]

    def pre_batch(self, step: int, epoch: int, batch: list[dict[str, Any]]) -> None:
        self._step = step

    def post_train_loop(self, step: int, epoch: int) -> None:
        if self.train_config.is_distributed and self.is_local_main_process and self._started:
            total = StepDefaults(str(self.step_name), 0)
            for loader in (self.train_dataloader, self.validation_dataloader):
                if isinstance(loader, SafeDataLoader):
                    total.waited_seconds += loader.waited_seconds
                    total.most_workers = max(total.most_workers, loader.num_workers)
            log_waiting(total, time.perf_counter() - self._started)

    def steps(self) -> Iterator[tuple[int, list[Any]]]:
        """The epoch and the batches of every training step from the first, as Tango expects.

        On resuming, Tango takes and discards the steps that are done, then calls
        ``pre_train_loop``. Until then it gets empty steps, if the loader can start anywhere.
        """
        loader: Any = self.train_dataloader
        config, step, first_epoch, place = self.train_config, 0, 0, None
        if self._loaded is not None and self._can_jump(self._loaded):
            place = _from_tensor(self._loaded["place"]) if "place" in self._loaded else None
            steps_in_epoch = 1 if place else math.ceil(len(loader) / config.grad_accum)
            while self._started is None:
                yield place.epoch if place else step // steps_in_epoch, []
                step += 1
            if place:
                first_epoch = place.epoch
                loader.load_state_dict(place.loader_state)
            else:
                first_epoch, steps_done = divmod(step, steps_in_epoch)
                loader._resume_at(first_epoch, steps_done * config.grad_accum)
        for epoch in itertools.count(first_epoch):
            if config.is_distributed and isinstance(loader.sampler, DistributedSampler):
                loader.sampler.set_epoch(epoch)
            batches, steps_before = (
                loader._begin_pass() if _has_places(loader) else iter(loader),
                step,
            )
            if resumed := place is not None and epoch == first_epoch:
                loader._epoch = self._loaded["next_pass"]  # type: ignore[index]
            self._pass = epoch, batches.epoch.number if _has_places(loader) else epoch
            while chunk := list(itertools.islice(batches, config.grad_accum)):
                # Tango may look one step ahead before it saves, so the place is noted here.
                if config.should_checkpoint_this_step(step) and _has_places(loader):
                    self._places[step] = _Place(epoch, loader._state_of(batches.epoch))
                yield epoch, chunk
                step += 1
            if step == steps_before and not resumed:  # Tango would try new epochs for ever.
                raise InputError(
                    f"train_dataloader gave no batch in epoch {epoch}. Is the split "
                    f"{config.train_split!r} empty, or smaller than one batch with drop_last?"
                )

    def _can_jump(self, state: dict[str, Any]) -> bool:
        loader = self.train_dataloader
        if "place" in state:
            return state["place"] is not None and _has_places(loader)
        # A checkpoint of version 0.1 has no place, which then follows from the number of steps.
        with suppress(TypeError):
            return is_indexed(loader) and len(loader) > 0
        return False


def _has_places(loader: Any) -> bool:
    """Whether a loader can go on from a saved state without reading what came before."""
    if type(loader).__iter__ is not SafeDataLoader.__iter__:
        return False
    return is_indexed(loader) or is_stateful(loader.dataset)


def _as_tensor(place: _Place) -> torch.Tensor:
    """A user's sampler or dataset may have put objects in it that ``torch.load`` refuses."""
    return torch.frombuffer(bytearray(cloudpickle.dumps(tuple(place))), dtype=torch.uint8)


def _from_tensor(stored: torch.Tensor) -> _Place:
    return _Place(*pickle.loads(stored.numpy(force=True).tobytes()))


def _wait_for_all_ranks_after_saving(engine: Any) -> None:
    """Else rank 0 would delete the last checkpoint while another rank still writes the new one."""
    save = engine.save_checkpoint

    def save_checkpoint(*args: Any, **kwargs: Any) -> None:
        save(*args, **kwargs)
        dist.barrier()

    engine.save_checkpoint = save_checkpoint


def _through_the_callback(stock: Any) -> Any:
    def cycle_through_epochs(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        callback = _by_loader.get(id(dataloader))
        return callback.steps() if callback else stock(dataloader, *args, **kwargs)

    return cycle_through_epochs


EPOCHS_PATCH = Patch(tango_train, "_cycle_through_epochs", _through_the_callback)
