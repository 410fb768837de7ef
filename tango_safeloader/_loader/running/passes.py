"""Beginning each pass over a loader, and what is remembered from one pass to the next."""

import secrets
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch.utils.data import RandomSampler

from tango_safeloader._handles.kinds import hdf5_files
from tango_safeloader._hdf5 import worker_setup
from tango_safeloader._hdf5.io import pace
from tango_safeloader._loader import datapipes, step_defaults
from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._loader.contents import Contents, search
from tango_safeloader._loader.epoch.epoch import Epoch
from tango_safeloader._loader.epoch.indexed import IndexedEpoch
from tango_safeloader._loader.epoch.streamed import StreamedEpoch
from tango_safeloader._loader.plan import PassPlan
from tango_safeloader._loader.reading.diagnosis import Diagnosis
from tango_safeloader._loader.reading.fetcher import Fetcher
from tango_safeloader._loader.reading.job import LoaderProgram, Opening
from tango_safeloader._loader.reading.task import Task
from tango_safeloader._loader.running.batches import Batches
from tango_safeloader._loader.running.supply import FromWorkers, IdleWorkers, InProcess
from tango_safeloader._loader.samplers.ordered import Shard, row_sampler
from tango_safeloader._loader.samplers.share import share_of_this_rank
from tango_safeloader._loader.seeds.seeding import Streams, Twins, cpu_by_default, derive, draw_seed
from tango_safeloader._loader.wrappers import with_set_epoch
from tango_safeloader._util.errors import SafeLoaderWarning
from tango_safeloader._workers.loop import Job
from tango_safeloader._workers.pool import WorkerPool
from tango_safeloader._workers.start.choice import Start


class Passes:
    """A loader's running state, which is left out of its pickles and so out of step ids.

    It must not refer to the loader, which refers to it: the cycle would keep workers alive.
    """

    def __init__(self) -> None:
        self.latest: Epoch | None = None
        self.is_current = False  # Whether a saved state should go on with the latest pass.
        self.dataset_epoch: int | None = None  # What set_epoch last told the dataset.
        self.twins = Twins()
        self.waited_seconds = 0.0
        self.idle = IdleWorkers()
        self._base_seed = 0
        self._key = secrets.randbits(63) | 1  # Under which one epoch notes its reads for the next.
        self._warned: set[str] = set()
        # Kept because it holds the caches that serve one epoch's workers after another's.
        self._set_up_storage: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A plain loader keeps it where torch keeps its iterator.

    def _shutdown_workers(self) -> None:
        """By the name that programs call on torch's ``loader._iterator``."""
        self.idle = IdleWorkers()

    def note_wait(self, seconds: float, num_workers: int) -> None:
        self.waited_seconds += seconds
        step_defaults.note_wait(seconds, num_workers)

    def begin(self, epoch: Epoch, length: Callable[[], int], had_workers: bool = False) -> Batches:
        """``had_workers`` says that this pass resumes a run whose persistent workers were alive."""
        was_cut_short = self.latest is not None and not self.latest.finished
        plan, self.latest, self.is_current = epoch.plan, epoch, True
        if not plan.is_plain:
            self._warn_of_options(plan)
        persists = plan.persistent_workers and (plan.is_plain or not with_set_epoch(plan.dataset))
        # Workers that were left at different places in a dealt stream might go on from there.
        if not persists or (was_cut_short and plan.is_stream and plan.shard):
            self.idle.pool = None
        pool = self.idle.take(plan.num_workers)
        datapipe_seed = epoch.call_here(self._draw_seeds, epoch, bool(pool) or had_workers)
        supply: InProcess | FromWorkers
        if plan.num_workers:
            supply = self._from_workers(epoch, pool, datapipe_seed, persists)
        else:
            supply = self._in_process(epoch, datapipe_seed)
        return Batches(
            epoch, supply, length, (lambda *_: None) if plan.is_plain else self.note_wait
        )

    def _draw_seeds(self, epoch: Epoch, as_if_persisting: bool) -> int | None:
        """Start the sampler and draw, in the order of torch's loader, and as often as it does."""
        plan, generator = epoch.plan, epoch.generator
        with cpu_by_default() if generator and generator.device.type == "cpu" else nullcontext():
            datapipe_seed = datapipes.draw_shared_seed(plan.dataset, generator)
            epoch.start()
            if as_if_persisting:  # Workers that start all the same get seeds that are new.
                self._base_seed = derive(self._base_seed, epoch.key, epoch.number) >> 1
                return datapipe_seed
            self._base_seed = draw_seed(generator)
            if plan.num_workers:
                epoch.start()
                datapipes.draw_shared_seed(plan.dataset, generator)
        return datapipe_seed

    def _in_process(self, epoch: Epoch, datapipe_seed: int | None) -> InProcess:
        plan = epoch.plan
        datapipes.seed(plan.dataset, datapipe_seed)
        if not (plan.is_stream and plan.shard):
            datapipes.shard(plan.dataset, share_of_this_rank())
        if isinstance(epoch, StreamedEpoch):
            return InProcess(epoch, epoch.read_here(self._base_seed))
        streams = None
        if epoch.key is not None:
            contents = search(plan.holders)
            streams = Streams.for_batches(contents, self.twins.update(contents.generators))
        skips = plan.skip_errors > 0
        fetcher = Fetcher(plan.dataset, plan.collate_fn, plan.batched, streams, skips, self._key)
        assert isinstance(epoch, IndexedEpoch)

        def fetch(task: Task) -> Any:
            fetcher.ahead.coming = epoch.next_indices() if pace.slow else ()
            waited = pace.Pace.waited_seconds
            result = fetcher.fetch(task)
            if waited != pace.Pace.waited_seconds:
                step_defaults.note_work(0, pace.Pace.waited_seconds - waited)
            return result

        return InProcess(epoch, fetch)

    def _from_workers(
        self, epoch: Epoch, pool: WorkerPool | None, datapipe_seed: int | None, persists: bool
    ) -> FromWorkers:
        pool = pool or self._new_pool(epoch)
        streams: list[Any] = [None] * pool.size
        on_close: Callable[[], Any] = tuple
        if isinstance(epoch, StreamedEpoch):
            streams = [epoch.opening(reader, self._base_seed) for reader in range(pool.size)]
        elif isinstance(epoch, IndexedEpoch):
            epoch.diagnosis = Diagnosis(epoch.plan, self.twins.names, pool.start)
            on_close = epoch.diagnosis.close
        pool.begin([Opening(stream, datapipe_seed) for stream in streams])
        return FromWorkers(epoch, pool, self.idle if persists else None, on_close)

    def _new_pool(self, epoch: Epoch) -> WorkerPool:
        plan = epoch.plan
        contents = search(plan.holders)
        # Apart, since the generators that only it uses are not the loader's to seed.
        init = (
            search({"worker_init_fn": plan.worker_init_fn}) if plan.worker_init_fn else Contents()
        )
        hazard = contents.fork_hazard or init.fork_hazard
        for writer in hdf5_files.flush_writers():
            if writer.swmr_mode:  # In a fork, HDF5 would give a reader the writer's stale copy.
                hazard = hazard or f"{writer.filename} is being written for SWMR readers"
        start = Start(plan.context, hazard, contents.code ^ init.code)
        for dataset in contents.columnar:
            dataset._prepare_for_workers()
        self._set_up_storage = worker_setup.for_workers(plan.fast_hdf5)
        seeds_stored = not (plan.is_plain or plan.is_stream)
        program = LoaderProgram(
            self._set_up_storage,
            self._base_seed,
            plan.num_workers,
            share_of_this_rank(),
            batched=plan.batched,
            is_dealt=plan.is_stream and bool(plan.shard),
            twins=self.twins.update(contents.generators) if seeds_stored else None,
            seeds_batches=seeds_stored and epoch.key is not None,
            skips=bool(plan.skip_errors),
            verifies=plan.verify,
            keeps_bookmarks=not plan.is_plain,
            loader_key=self._key,
            contents=contents,
        )
        job = Job(program, {**plan.holders, "worker_init_fn": plan.worker_init_fn})
        return WorkerPool(job, plan.num_workers, start)

    def _warn_of_options(self, plan: PassPlan) -> None:
        sampler = row_sampler(plan.index_sampler)
        shuffles = isinstance(sampler, RandomSampler) or (
            type(sampler) is Shard and sampler.shuffle
        )
        if shuffles and (source := columnar_source(plan.dataset)):
            self._warn_once(source.dataset._shuffle_advice(source.rows))
        if plan.num_workers and plan.persistent_workers and with_set_epoch(plan.dataset):
            self._warn_once(
                "The dataset has set_epoch(), which persistent workers would never see, "
                "so new workers are started for each epoch."
            )
        if plan.num_workers and plan.verify and plan.is_stream:
            self._warn_once(
                "verify does nothing for an IterableDataset, whose batches depend on the worker."
            )

    def _warn_once(self, message: str | None) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, SafeLoaderWarning, stacklevel=6)
