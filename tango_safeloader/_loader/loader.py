"""``SafeDataLoader``: its options, and the methods that users call."""

import copy
import inspect
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from multiprocessing.context import BaseContext
from typing import Any, Generic, TypeVar

import torch
from tango.integrations.torch import DataCollator, DataLoader

from tango_safeloader._loader import step_defaults
from tango_safeloader._loader.collate import SafeCollator
from tango_safeloader._loader.components import ClassAlias, build_callable
from tango_safeloader._loader.epoch import checkpoint
from tango_safeloader._loader.epoch.epoch import Epoch
from tango_safeloader._loader.options import MAX_WORKERS, read_options
from tango_safeloader._loader.plan import PassPlan
from tango_safeloader._loader.running.batches import Batches
from tango_safeloader._loader.running.first_pass import FirstPass
from tango_safeloader._loader.running.passes import Passes
from tango_safeloader._loader.samplers.choosing import (
    batch_count,
    choose_sampler,
    refuse_unsplit_shuffle,
)
from tango_safeloader._loader.samplers.ordered import (
    SeededShare,
    is_ordered,
    row_sampler,
)
from tango_safeloader._loader.samplers.share import ALONE, RankShare
from tango_safeloader._loader.step_options import present_options, take_from_step
from tango_safeloader._loader.wrappers import has_set_epoch, with_set_epoch
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import Raw, located
from tango_safeloader._util.machine import usable_cpus
from tango_safeloader._workers.start.context import START_METHODS, SafeContext, read_start_method

Item = TypeVar("Item")

_TORCH_OPTIONS = inspect.signature(torch.utils.data.DataLoader).parameters

# Options that came after the first release. Unless one is used, it is in none of a loader's
# attributes, since those decide the id of a step that is given the loader.
_LATER_OPTIONS = {"verify": None, "fast_hdf5": None, "skip_errors": 0, "shard": None}


@DataLoader.register("safeloader")
class SafeDataLoader(DataLoader, Generic[Item]):
    """torch's ``DataLoader``, for any dataset and any number of workers.

    It takes torch's arguments in torch's order, and these. In a ``SafeLoaderStep``, those left at
    ``None`` come from the step. An error from the dataset keeps its class, and names the sample.

    :param num_workers: A count, or ``"auto"`` for this rank's share of the CPUs. With 0, the
        options that concern only workers are ignored.
    :param start_method: ``"auto"`` forks on Linux, and starts clean workers where a fork cannot
        work. ``"forkserver"`` and ``"spawn"`` always start clean, and ``"fork"`` always forks.
    :param seed: If set, the order and every random draw in the dataset and collator depend only on
        the seed, the epoch, the rank and the batch's position.
    :param verify: Raise if a worker's first batch differs from the main process's reading of it,
        beyond rounding and what is random. The default is false. A stream is not verified.
    :param fast_hdf5: False leaves all reading of HDF5 files in workers to h5py.
    :param skip_errors: How many samples may raise in an epoch, on each rank. They are left out and
        logged. It needs a map-style dataset.
    :param shard: Whether to split the data among ranks, and a stream's among workers too. By
        default, only a map-style dataset that is shuffled is split.

    >>> loader = SafeDataLoader(range(4), 2, num_workers=2, collate_fn=lambda rows: sum(rows))
    >>> list(loader)
    [1, 5]
    """

    verify, fast_hdf5, skip_errors = False, True, 0
    shard: bool | None = None
    _turn: RankShare | None = None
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
        persistent_workers: Raw[bool | None] = None,
        pin_memory_device: Raw[str | None] = "",
        in_order: Raw[bool | None] = True,
        start_method: Raw[str | None] = None,
        seed: Raw[int | None] = None,
        verify: Raw[bool | None] = None,
        fast_hdf5: Raw[bool | None] = None,
        skip_errors: Raw[int | None] = 0,
        shard: Raw[bool | None] = None,
    ) -> None:
        given = {key: value for key, value in locals().items() if key not in ("self", "__class__")}
        step = step_defaults.current()
        unused = {name for name in _LATER_OPTIONS if given[name] is _LATER_OPTIONS[name]}
        self._given = None if step else {key: given[key] for key in given if key not in unused}
        if self._given and persistent_workers is None:
            self._given["persistent_workers"] = False  # As it is in released ids.
        with located(f'step "{step.step}"' if step else None):
            options = read_options(given)
            if step is not None:
                take_from_step(options, step)
            self.seed: int | None = options.pop("seed")
            for name in _LATER_OPTIONS:
                if (value := options.pop(name)) not in (None, getattr(self, name)):
                    setattr(self, name, value)
            self._choose_workers(options, step.step if step else None)
            choose_sampler(options, self.seed, self.shard)
            batched = options["batch_size"] is not None or options["batch_sampler"] is not None
            collator = build_callable("collate_fn", collate_fn, DataCollator)
            options["collate_fn"] = SafeCollator() if collator is None and batched else collator
            options["worker_init_fn"] = build_callable("worker_init_fn", worker_init_fn)
            super().__init__(**_for_torch(options))
        if self.num_workers and isinstance(self._context, SafeContext):
            self._context.warm_up(self.dataset, self.collate_fn, self.worker_init_fn)
        self._passes = 0
        self._warned: set[str] = set()  # Unused, but step ids follow a loader's attributes.

    @property
    def sampler(self) -> Any:
        """Lightning and Tango look here for a sampler that splits the rows, and set its epoch."""
        batcher = vars(self).get("batch_sampler")
        return batcher if isinstance(batcher, SeededShare) else vars(self)["sampler"]

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        vars(self)["sampler"] = sampler

    @property
    def skipped(self) -> list[Any]:
        """The indices that ``skip_errors`` has left out of the latest pass."""
        return [] if self._running.latest is None else list(self._running.latest.skipped)

    @property
    def waited_seconds(self) -> float:
        """The time that callers have spent waiting for this loader's batches, in all passes."""
        return self._running.waited_seconds

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, also for the samplers, the dataset and those inside it.

        Without this, each pass is the epoch after the last.
        """
        self._leave_loaded_epoch(epoch := int(epoch))
        self._epoch, self._running.is_current = epoch, False
        samplers: Any = (self.batch_sampler, getattr(self.batch_sampler, "sampler", self.sampler))
        for part in (*filter(has_set_epoch, samplers), *with_set_epoch(self.dataset)):
            part.set_epoch(epoch)
        self._running.dataset_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, as plain data, in torchdata's protocol. Save each rank's own.

        After the last batch, the rest is empty. Once the loop has ended, it is the next epoch.
        """
        if self._loaded and self._loaded["started"] and self._loaded["epoch"] == self._epoch:
            return copy.deepcopy(self._loaded)
        passes = self._running
        epoch, number = passes.latest if passes.is_current else None, self._epoch
        # Lightning sets the sampler's epoch to that of a pass after it has begun the pass.
        if epoch and not epoch.finished and number - epoch.number in (0, 1):
            return self._state_of(epoch)
        epoch = checkpoint.new_epoch(self._plan(), number)
        state = checkpoint.save(epoch, False, passes.dataset_epoch)
        return state | ({"has_workers": True} if passes.idle.pool else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from there, unless ``set_epoch`` then names another epoch."""
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        state = checkpoint.checked(self._plan(), state_dict)
        vars(self).pop("_loaded", None)
        if state["set_epoch"] is not None:
            self.set_epoch(state["set_epoch"])
        if "dataset" in state:
            self.dataset.load_state_dict(state["dataset"])  # type: ignore[attr-defined]
        self._take_seeds(state)
        self._epoch, self._running.is_current = state["epoch"], False
        self._running._shutdown_workers()
        if not state["started"]:  # Now, so that the user can still set the sampler's epoch.
            checkpoint.new_epoch(self._plan(), state["epoch"]).load(state)
        self._loaded = state

    def __iter__(self) -> Any:
        if self._loaded is not None:
            return FirstPass(self._settle_first_pass, self.__len__, self.sampler)
        if self._running.latest is not None:
            return self._begin_pass()
        settle = partial(self._settle_first_pass, begun=self._begin_pass())
        return FirstPass(settle, self.__len__, self.sampler)

    def __len__(self) -> int:
        plan = self._plan()
        if plan.is_stream:
            rank, ranks = plan.share if self.shard else ALONE
            return len(range(rank, super().__len__(), ranks))
        return batch_count(plan.index_sampler, plan.share)

    def __bool__(self) -> bool:
        """False if it has no batches. Python would raise for a stream that has no length."""
        with suppress(TypeError):
            return len(self) > 0
        return True

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_iterator": None}
        state.pop("_running", None)
        if self._starts_automatically(state):  # Step ids have "auto" as the clean start's name.
            return _with_context(state, SafeContext("auto", None))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if self._starts_automatically(state):
            state = _with_context(state, SafeContext.for_loader("auto", None))
        # Interned as pickle does it: later instances may share these keys, and ids tell them apart.
        vars(self).update({sys.intern(key): value for key, value in state.items()})

    @staticmethod
    def _starts_automatically(state: Mapping[str, Any]) -> bool:
        given = state.get("_given")
        asked = given and (given["start_method"] or given["multiprocessing_context"] or "auto")
        return asked == "auto"

    def _plan(self) -> PassPlan:
        context = self.multiprocessing_context or self._context
        if not isinstance(context, SafeContext):  # Only its start method is taken.
            method = context.get_start_method()
            context = SafeContext(method if method in START_METHODS else "auto")
        ours = {name: getattr(self, name) for name in ("seed", *_LATER_OPTIONS)}
        return PassPlan.of(self, context, turn=self._turn, **ours)

    def _begin_pass(self) -> Batches:
        start, passes = time.perf_counter(), self._running
        # These two may have been set since the loader was made.
        read_options({"num_workers": self.num_workers, "prefetch_factor": self.prefetch_factor})
        if self._given and self._given["shuffle"] and self.shard is not False:
            refuse_unsplit_shuffle(self.sampler)
        self._leave_loaded_epoch(number := self._epoch)
        state = vars(self).pop("_loaded", None)
        epoch = checkpoint.new_epoch(self._plan(), number, state)
        self._epoch = number + 1
        had_workers = bool(state and state.get("has_workers") and self.persistent_workers)
        try:
            return passes.begin(epoch, self.__len__, had_workers)
        finally:
            self._iterator = passes if self.persistent_workers else None  # type: ignore[assignment]
            passes.note_wait(time.perf_counter() - start, self.num_workers)

    def _settle_first_pass(self, named: int | None, begun: Batches | None = None) -> Batches:
        """The pass that has ``begun``, unless the sampler alone has been told another epoch."""
        if begun is not None:
            is_current = self._running.is_current and self._running.latest is begun.epoch
            if named in (None, begun.epoch.number) or not is_current:
                return begun
            begun._shutdown_workers()
        if named is not None:
            self._epoch = named
        return self._begin_pass()

    def _state_of(self, epoch: Epoch) -> dict[str, Any]:
        """The state of that pass, even if ``set_epoch`` or another pass has come since."""
        return checkpoint.save(epoch, True, self._running.dataset_epoch)

    def _resume_at(self, epoch: int, position: int) -> None:
        """For a loader that has not run yet, and a checkpoint that holds no state of a loader's."""
        self._loaded = checkpoint.at_position(self._plan(), self._epoch, epoch, position)
        self._epoch = epoch

    def _leave_loaded_epoch(self, next_epoch: int) -> None:
        state = self._loaded
        if state and state["started"] and state["epoch"] != next_epoch:
            del self._loaded
            checkpoint.leave_sampler_as_saved(self._plan(), state)
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(next_epoch)

    def _take_seeds(self, state: Mapping[str, Any]) -> None:
        """The saved run goes on, whatever seed the loader was made with."""
        seed, sampler_seed = state["seeds"]
        if seed is not None or state["started"]:
            self.seed = seed
            sampler = checkpoint.own_sampler(self._plan())
            if sampler is not None and type(sampler).__name__ == state["layout"].get("sampler"):
                sampler.seed = sampler_seed

    def _for_current_step(self) -> "SafeDataLoader[Item]":
        """This loader, built again with the running step's defaults if it was made outside."""
        if self._given is None:
            return self
        loader = copy.copy(self)
        # Unmark it as built, since torch refuses a new sampler for a loader that is.
        del vars(loader)["_DataLoader__initialized"]
        SafeDataLoader.__init__(loader, **present_options(self, self._given, self._context))
        loader._epoch, loader._running.dataset_epoch = self._epoch, self._running.dataset_epoch
        loader._running.twins = copy.copy(self._running.twins)
        if self._loaded:
            loader._take_seeds(self._loaded)
        return loader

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
            method, context = context.start_method, None
        self._context: Any = context or SafeContext.for_loader(method or "auto", step)
        self.start_method = None if context else read_start_method(method or "auto")
        count = options["num_workers"] or 0
        options["num_workers"] = min(usable_cpus(), MAX_WORKERS) if count == "auto" else count
        if count:
            options["multiprocessing_context"] = self._context
        else:
            unused = ("multiprocessing_context", "prefetch_factor", "persistent_workers", "timeout")
            options.update(dict.fromkeys(unused))


def _with_context(state: dict[str, Any], context: SafeContext) -> dict[str, Any]:
    """A loader's attributes, with another context in the place of its own."""
    swapped = {
        key: context if value is state["_context"] else value for key, value in state.items()
    }
    return swapped | {"start_method": context.start_method}


def _for_torch(options: dict[str, Any]) -> dict[str, Any]:
    if "in_order" not in _TORCH_OPTIONS and options.pop("in_order") is False:
        raise InputError(f"in_order needs torch 2.6 or later; this is {torch.__version__}.")
    may_be_none = ("dataset", "batch_size", "collate_fn")
    return {key: value for key, value in options.items() if value is not None or key in may_be_none}
