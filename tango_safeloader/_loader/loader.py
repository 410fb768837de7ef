"""``SafeDataLoader``: its options, and the methods that users call."""

import copy
import inspect
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from multiprocessing.context import BaseContext
from typing import Any, Generic, TypeVar

import torch
from tango.common.logging import cli_logger
from tango.integrations.torch import DataCollator, DataLoader
from torch.utils.data import BatchSampler, IterableDataset

from tango_safeloader._loader import step_defaults
from tango_safeloader._loader.collate import SafeCollator
from tango_safeloader._loader.components import ClassAlias, build_callable, build_sampler
from tango_safeloader._loader.epoch import checkpoint
from tango_safeloader._loader.options import MAX_WORKERS, read_options
from tango_safeloader._loader.passes import PREFETCH, Passes
from tango_safeloader._loader.samplers.ordered import (
    Shard,
    Shuffle,
    is_ordered,
    row_sampler,
    shuffle_by_generator,
)
from tango_safeloader._loader.seeds.streams import derive
from tango_safeloader._loader.wrappers import has_set_epoch, with_set_epoch
from tango_safeloader._util.errors import InputError, SafeLoaderWarning
from tango_safeloader._util.inputs import Raw, located
from tango_safeloader._util.machine import rank_and_world_size, usable_cpus
from tango_safeloader._workers.start.context import SafeContext, resolve_start_method

Item = TypeVar("Item")

logger = logging.getLogger("tango_safeloader")

_TORCH_OPTIONS = inspect.signature(torch.utils.data.DataLoader).parameters

# Options that came after the first release. Unless one is used, it is in none of a loader's
# attributes, since those decide the id of a step that is given the loader.
_LATER_OPTIONS = {"verify": None, "fast_hdf5": None, "skip_errors": 0}


@DataLoader.register("safeloader")
class SafeDataLoader(DataLoader, Generic[Item]):
    """torch's ``DataLoader``, for any dataset and any number of workers.

    It takes torch's arguments in torch's order, and:

    :param num_workers: A count, or ``"auto"`` for this rank's share of the CPUs. With 0, the
        options that concern only workers are ignored.
    :param start_method: ``"auto"``, ``"forkserver"``, ``"spawn"`` or ``"fork"``.
    :param seed: If set, the order and every random draw in the dataset and collator depend only on
        the seed, the epoch, the rank and the batch's position.
    :param verify: Compare each worker's first batch with the main process's own reading of it.
    :param fast_hdf5: False leaves all reading of HDF5 files in workers to h5py.
    :param skip_errors: How many samples an epoch may raise. They are left out and logged.

    In a ``SafeLoaderStep``, options left at ``None`` come from the step.
    """

    verify, fast_hdf5, skip_errors = False, True, 0
    _loaded: dict[str, Any] | None = None
    """What ``load_state_dict`` was given, until the next pass begins."""

    __class_getitem__ = classmethod(ClassAlias)  # type: ignore[var-annotated]

    def __init__(
        self,
        dataset: Raw[Any | None],
        batch_size: Raw[int | None] = 1,
        shuffle: Raw[bool | None] = None,
        sampler: Raw[Iterable[Any] | None] = None,
        batch_sampler: Raw[Iterable[Any] | None] = None,
        num_workers: Raw[int | str | None] = None,
        collate_fn: Raw[Callable[[Any], Any] | None] = None,
        pin_memory: Raw[bool | None] = None,
        drop_last: Raw[bool | None] = False,
        timeout: Raw[float | None] = None,
        worker_init_fn: Raw[Callable[[int], Any] | None] = None,
        multiprocessing_context: Raw[BaseContext | str | None] = None,
        generator: Raw[torch.Generator | int | None] = None,
        *,
        prefetch_factor: Raw[int | None] = None,
        persistent_workers: Raw[bool | None] = False,
        pin_memory_device: Raw[str | None] = "",
        in_order: Raw[bool | None] = True,
        start_method: Raw[str | None] = None,
        seed: Raw[int | None] = None,
        verify: Raw[bool | None] = None,
        fast_hdf5: Raw[bool | None] = None,
        skip_errors: Raw[int | None] = 0,
    ) -> None:
        given = {key: value for key, value in locals().items() if key not in ("self", "__class__")}
        step = step_defaults.current()
        unused = {name for name in _LATER_OPTIONS if given[name] is _LATER_OPTIONS[name]}
        self._given = None if step else {key: given[key] for key in given if key not in unused}
        with located(f'step "{step.step}"' if step else None):
            options = read_options(given)
            if step is not None:
                _take_from_step(options, step)
            self.seed: int | None = options.pop("seed")
            for name in _LATER_OPTIONS:
                if (value := options.pop(name)) not in (None, getattr(self, name)):
                    setattr(self, name, value)
            self._choose_workers(options, step.step if step else None)
            _choose_sampler(options, self.seed)
            batched = options["batch_size"] is not None or options["batch_sampler"] is not None
            collator = build_callable("collate_fn", collate_fn, DataCollator)
            options["collate_fn"] = SafeCollator() if collator is None and batched else collator
            options["worker_init_fn"] = build_callable("worker_init_fn", worker_init_fn)
            super().__init__(**_for_torch(options))
        if self.num_workers and isinstance(self._context, SafeContext):
            self._context.warm_up(self.dataset, self.collate_fn, self.worker_init_fn)
        self._passes = 0
        self._warned: set[str] = set()

    @property
    def skipped(self) -> list[Any]:
        """The indices that ``skip_errors`` has left out of the latest pass."""
        return [] if self._running.latest is None else list(self._running.latest.skipped)

    @property
    def waited_seconds(self) -> float:
        """The time that callers have spent waiting for this loader's batches, in all passes."""
        return self._running.waited_seconds

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, for the samplers and the dataset too.

        Without this, each pass is the epoch after the last.
        """
        checkpoint.leave_loaded_epoch(self, epoch := int(epoch))
        self._epoch, self._running.is_current = epoch, False
        samplers: Any = (self.batch_sampler, getattr(self.batch_sampler, "sampler", self.sampler))
        for part in (*filter(has_set_epoch, samplers), *with_set_epoch(self.dataset)):
            part.set_epoch(epoch)
        self._running.dataset_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, as plain data for a checkpoint. It may be called at any time."""
        if self._loaded and self._loaded["started"] and self._loaded["epoch"] == self._epoch:
            return copy.deepcopy(self._loaded)
        passes = self._running
        epoch, number = passes.latest if passes.is_current else None, self._epoch
        # Lightning sets the sampler's epoch to that of a pass after it has begun the pass.
        if epoch is None or epoch.finished or number - epoch.number not in (0, 1):
            epoch = None
        elif checkpoint.lightning_has_ended(self, epoch):
            number, epoch = epoch.number + 1, None
        return checkpoint.save(self, number if epoch is None else epoch, passes.dataset_epoch)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from there, unless ``set_epoch`` then names another epoch."""
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        state = checkpoint.checked(self, state_dict)
        vars(self).pop("_loaded", None)
        if state["set_epoch"] is not None:
            self.set_epoch(state["set_epoch"])
        if "dataset" in state:
            self.dataset.load_state_dict(state["dataset"])  # type: ignore[attr-defined]
        checkpoint.take_seeds(self, state)
        self._epoch, self._running.is_current, self._iterator = state["epoch"], False, None
        if not state["started"]:  # Now, so that the user can still set the sampler's epoch.
            checkpoint.new_epoch(self, state["epoch"]).load(state, started=False)
        self._loaded = state

    def __iter__(self) -> Any:
        start = time.perf_counter()
        try:
            return self._running.begin(self)
        finally:
            self._running.note_wait(time.perf_counter() - start, self.num_workers)

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_iterator": None}
        state.pop("_running", None)
        return state

    def _state_of(self, iterator: Any) -> dict[str, Any]:
        """The state of that pass, even if ``set_epoch`` or another pass has come since."""
        return checkpoint.save(self, iterator._epoch, self._running.dataset_epoch)

    def _resume_at(self, epoch: int, position: int) -> None:
        """For a loader that has not run yet, and a checkpoint that holds no state of a loader's."""
        self._loaded = checkpoint.at_position(self, epoch, position)

    def _for_current_step(self) -> "SafeDataLoader[Item]":
        """This loader, built again with the running step's defaults if it was made outside."""
        if self._given is None:
            return self
        loader = copy.copy(self)
        del vars(loader)["_DataLoader__initialized"]  # Or torch refuses a new sampler.
        SafeDataLoader.__init__(loader, **self._present_options())
        loader._epoch, loader._running.dataset_epoch = self._epoch, self._running.dataset_epoch
        loader._running.twins = copy.copy(self._running.twins)
        if self._loaded:
            checkpoint.take_seeds(loader, self._loaded)
        return loader

    def _present_options(self) -> dict[str, Any]:
        """The arguments that it was made with, and over them what has been set on it since."""
        options = dict(self._given or {})
        for name in ("collate_fn", "worker_init_fn", "generator", "in_order", "skip_errors"):
            options[name] = getattr(self, name, True)  # torch has had in_order since 2.6.
        for name in ("sampler", "batch_sampler"):  # As built, since they may have state by now.
            options[name] = None if options[name] is None else getattr(self, name)
        if options["batch_sampler"] is None and self.batch_sampler is not None:
            options |= _options_of_batching(self.batch_sampler, self.sampler)
        # What has its default value, and was not given, is for the step to decide.
        for name in ("num_workers", "pin_memory", "seed", "verify"):
            value = getattr(self, name)
            if value or name == "seed" or options.get(name) is not None:
                options[name] = value
        changed = {
            "fast_hdf5": not self.fast_hdf5 or "fast_hdf5" in options,
            "timeout": self.timeout,
            "prefetch_factor": self.prefetch_factor not in (None, PREFETCH),
            "multiprocessing_context": self.multiprocessing_context not in (None, self._context),
        }
        options |= {name: getattr(self, name) for name in changed if changed[name]}
        return options | ({"start_method": None} if changed["multiprocessing_context"] else {})

    @cached_property
    def _running(self) -> Passes:
        return Passes()

    @property
    def _epoch(self) -> int:
        """The next epoch. A sampler of ours keeps it, as Tango and Lightning set it there."""
        sampler = row_sampler(self._index_sampler)
        return sampler.epoch if is_ordered(sampler) else self._passes

    @_epoch.setter
    def _epoch(self, epoch: int) -> None:
        self._passes = epoch
        if is_ordered(sampler := row_sampler(self._index_sampler)):
            sampler.epoch = epoch

    def _choose_workers(self, options: dict[str, Any], step: str | None) -> None:
        context, method = options["multiprocessing_context"], options.pop("start_method")
        if isinstance(context, SafeContext):  # Made anew, so that its errors name this step.
            method = context.get_start_method()
            context = None
        self._context: Any = context or SafeContext(method or "auto", step)
        self.start_method = None if context else resolve_start_method(method or "auto")
        count = options["num_workers"] or 0
        options["num_workers"] = min(usable_cpus(), MAX_WORKERS) if count == "auto" else count
        if count:
            options["multiprocessing_context"] = self._context
        else:
            unused = ("multiprocessing_context", "prefetch_factor", "persistent_workers", "timeout")
            options.update(dict.fromkeys(unused))


def _take_from_step(options: dict[str, Any], step: step_defaults.StepDefaults) -> None:
    defaults = dict(step.worker_options)
    if options["multiprocessing_context"] is not None:
        defaults.pop("start_method", None)
    if not isinstance(options["dataset"], IterableDataset):
        defaults["num_workers"] = step.num_workers
    elif step.num_workers and options["num_workers"] is None:
        warnings.warn(
            f'step "{step.step}": an IterableDataset does not take the step\'s num_workers, since '
            "its batches depend on the count. Set num_workers on its loader.",
            SafeLoaderWarning,
            stacklevel=3,
        )
    if options["seed"] is None:
        defaults["seed"] = step.next_seed()
    options.update({name: value for name, value in defaults.items() if options[name] is None})


def _options_of_batching(batcher: Any, sampler: Any) -> dict[str, Any]:
    """torch forbids setting a loader's batch size or sampler, so people change its batcher."""
    if type(batcher) is not BatchSampler:
        unset = {"batch_size": 1, "shuffle": None, "sampler": None, "drop_last": False}
        return {"batch_sampler": batcher, **unset}
    swapped = {} if batcher.sampler is sampler else {"sampler": batcher.sampler, "shuffle": None}
    return {"batch_size": batcher.batch_size, "drop_last": batcher.drop_last, **swapped}


def _choose_sampler(options: dict[str, Any], seed: int | None) -> None:
    dataset = options["dataset"]
    for name in ("sampler", "batch_sampler"):
        options[name] = build_sampler(name, options[name], dataset)
    has_own = options["sampler"] is not None or options["batch_sampler"] is not None
    if has_own or isinstance(dataset, IterableDataset):
        return
    step_defaults.require_length(dataset)
    rank, world_size = rank_and_world_size()
    shuffle = bool(options["shuffle"])
    if world_size > 1 and not _accelerate_shards():
        shared_seed = 0 if seed is None else derive(seed, "order") >> 1
        options.update(sampler=Shard(dataset, world_size, rank, shuffle, shared_seed), shuffle=None)
        if rank == 0:
            log = logger if cli_logger.disabled or not cli_logger.handlers else cli_logger
            log.info("Splitting %d rows among %d ranks", len(dataset), world_size)
    elif shuffle and (seed is not None or options["generator"] is None):
        if options["generator"] is not None:
            seed = derive(seed, options["generator"].initial_seed())
        options.update(sampler=Shuffle(dataset, seed), shuffle=None)
    elif shuffle and (sampler := shuffle_by_generator(dataset, options["generator"])) is not None:
        options.update(sampler=sampler, shuffle=None)


def _accelerate_shards() -> bool:
    """Under accelerate, ``prepare()`` splits the batches. A second split would lose rows."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    return bool(getattr(state, "_shared_state", None))


def _for_torch(options: dict[str, Any]) -> dict[str, Any]:
    if "in_order" not in _TORCH_OPTIONS and options.pop("in_order") is False:
        raise InputError(f"in_order needs torch 2.6 or later; this is {torch.__version__}.")
    may_be_none = ("dataset", "batch_size", "collate_fn")
    return {key: value for key, value in options.items() if value is not None or key in may_be_none}
