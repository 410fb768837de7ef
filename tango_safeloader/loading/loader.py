"""``SafeDataLoader``: it reads its options, and sets up each epoch for torch's iterators."""

import copy
import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any

import torch
from tango.common.logging import cli_logger
from tango.integrations.torch import DataCollator, DataLoader
from torch.utils.data import IterableDataset, RandomSampler

from tango_safeloader.errors import InputError, SafeLoaderWarning
from tango_safeloader.inputs import Raw, located
from tango_safeloader.loading import step_defaults
from tango_safeloader.loading.collate import SafeCollator
from tango_safeloader.loading.columnar import columnar_source
from tango_safeloader.loading.components import build_callable, build_sampler
from tango_safeloader.loading.fetching import Tasks, WorkerSetup, reads_batches, row_sampler
from tango_safeloader.loading.iterators import InProcessIterator, Settings, WorkerIterator
from tango_safeloader.loading.options import read_options
from tango_safeloader.loading.samplers import Shard, Shuffle, is_ordered
from tango_safeloader.loading.seeding import derive
from tango_safeloader.machine import rank_and_world_size, usable_cpus
from tango_safeloader.workers.context import SafeContext, resolve_start_method
from tango_safeloader.workers.shared_pickle import WorkerInit

logger = logging.getLogger("tango_safeloader")

_TORCH_OPTIONS = inspect.signature(torch.utils.data.DataLoader).parameters
_PREFETCH = 2


@DataLoader.register("safeloader")
class SafeDataLoader(DataLoader):
    """torch's ``DataLoader``, for any dataset and any number of workers.

    It takes torch's arguments in torch's order, and:

    :param num_workers: A count, or ``"auto"`` for this rank's share of the CPUs. With 0, the
        options that concern only workers are ignored.
    :param start_method: ``"auto"``, ``"forkserver"``, ``"spawn"`` or ``"fork"``.
    :param seed: If set, the order and every random draw in the dataset and collator depend only on
        the seed, the epoch, the rank and the batch's position.

    In a ``SafeLoaderStep``, options left at ``None`` come from the step.
    """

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
    ) -> None:
        given = {key: value for key, value in locals().items() if key not in ("self", "__class__")}
        step = step_defaults.current()
        self._given = None if step else given
        with located(f'step "{step.step}"' if step else None):
            options = read_options(given)
            if step is not None:
                _take_from_step(options, step)
            self.seed: int | None = options.pop("seed")
            self._choose_workers(options, step.step if step else None)
            _choose_sampler(options, self.seed)
            batched = options["batch_size"] is not None or options["batch_sampler"] is not None
            collator = build_callable("collate_fn", collate_fn, DataCollator)
            options["collate_fn"] = SafeCollator() if collator is None and batched else collator
            options["worker_init_fn"] = build_callable("worker_init_fn", worker_init_fn)
            super().__init__(**_for_torch(options))
        self._passes = 0
        self._warned: set[str] = set()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, for the samplers and the dataset too.

        Without this, each pass is the epoch after the last.
        """
        self._epoch = epoch = int(epoch)
        samplers: Any = (self.batch_sampler, getattr(self.batch_sampler, "sampler", self.sampler))
        for holder in (*samplers, self.dataset):
            for part in _with_set_epoch(holder):
                part.set_epoch(epoch)

    def __iter__(self) -> Any:
        settings, key = self._next_epoch()
        if not self.num_workers:
            return InProcessIterator(settings, key)
        if not settings.persistent_workers:
            return WorkerIterator(settings)
        if isinstance(self._iterator, WorkerIterator):
            if self._iterator.restart(settings):
                return self._iterator
            self._iterator.kill()
        self._iterator = WorkerIterator(settings)
        return self._iterator

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def _for_current_step(self) -> "SafeDataLoader":
        """This loader, built again with the running step's defaults if it was made outside."""
        if self._given is None:
            return self
        loader = copy.copy(self)
        del vars(loader)["_DataLoader__initialized"]  # Or torch refuses a new sampler.
        SafeDataLoader.__init__(loader, **self._given)
        return loader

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
        options["num_workers"] = usable_cpus() if count == "auto" else count
        if count:
            options["multiprocessing_context"] = self._context
            if isinstance(self._context, SafeContext):
                self._context.warm_up()
        else:
            unused = ("multiprocessing_context", "prefetch_factor", "persistent_workers", "timeout")
            options.update(dict.fromkeys(unused))

    def _next_epoch(self) -> tuple[Settings, int | None]:
        """What torch's iterator needs for the next pass, and the seed of that pass."""
        sampler, epoch = row_sampler(self._index_sampler), self._epoch
        self._epoch = epoch + 1
        settings = Settings(loader=self, timeout=self.timeout if self.num_workers else 0)
        key = None if self.seed is None else derive(self.seed, rank_and_world_size()[0], epoch)
        if key is not None:  # Or torch would draw the workers' base seed from the trainer's stream.
            settings.generator = torch.Generator().manual_seed(key)
        if self.num_workers:
            settings.multiprocessing_context = self.multiprocessing_context or self._context
            settings.prefetch_factor = self.prefetch_factor or _PREFETCH
        if self.persistent_workers and any(True for _ in _with_set_epoch(self.dataset)):
            settings.persistent_workers = False
            self._warn_once(
                "The dataset has set_epoch(), which persistent workers would never see, "
                "so new workers are started for each epoch."
            )
        if not isinstance(self.dataset, IterableDataset):
            source = settings.source = columnar_source(self.dataset)
            as_arrays = bool(source) and reads_batches(self.collate_fn) and not self.num_workers
            settings._index_sampler = Tasks(self._index_sampler, self.seed, epoch, as_arrays)
            setup = WorkerSetup(key is not None, self.collate_fn)
            settings.worker_init_fn = WorkerInit(setup, self.worker_init_fn)
            shuffled = isinstance(sampler, RandomSampler) or (
                type(sampler) is Shard and sampler.shuffle
            )
            if shuffled and source:
                self._warn_once(source.dataset._shuffle_advice(source.rows))
        return settings, key

    def _warn_once(self, message: str | None) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, SafeLoaderWarning, stacklevel=4)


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


def _accelerate_shards() -> bool:
    """Under accelerate, ``prepare()`` splits the batches. A second split would lose rows."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    return bool(getattr(state, "_shared_state", None))


def _for_torch(options: dict[str, Any]) -> dict[str, Any]:
    if "in_order" not in _TORCH_OPTIONS and options.pop("in_order") is False:
        raise InputError(f"in_order needs torch 2.6 or later; this is {torch.__version__}.")
    may_be_none = ("dataset", "batch_size", "collate_fn")
    return {key: value for key, value in options.items() if value is not None or key in may_be_none}


def _with_set_epoch(dataset: Any) -> Iterator[Any]:
    """The dataset if it has ``set_epoch``, else those in it that do, as in a ``Subset``."""
    if hasattr(dataset.__class__, "set_epoch"):
        yield dataset
    elif isinstance(dataset, torch.utils.data.Subset):
        yield from _with_set_epoch(dataset.dataset)
    elif isinstance(dataset, (torch.utils.data.ConcatDataset, torch.utils.data.ChainDataset)):
        for part in dataset.datasets:
            yield from _with_set_epoch(part)
