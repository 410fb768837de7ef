"""Beginning each pass over a loader, and what is remembered from one pass to the next."""

import warnings
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset, RandomSampler

from tango_safeloader._hdf5 import worker_setup
from tango_safeloader._loader import step_defaults
from tango_safeloader._loader.collate import reads_columns
from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._loader.epoch import checkpoint
from tango_safeloader._loader.epoch.indexed import IndexedEpoch
from tango_safeloader._loader.epoch.iterators import InProcessIterator, Settings, WorkerIterator
from tango_safeloader._loader.epoch.streamed import StreamedEpoch
from tango_safeloader._loader.options import read_options
from tango_safeloader._loader.reading.diagnosis import Diagnosis
from tango_safeloader._loader.reading.fetcher import Fetcher, holders
from tango_safeloader._loader.reading.job import WorkerFetcher
from tango_safeloader._loader.samplers.ordered import Shard, row_sampler
from tango_safeloader._loader.seeds.streams import Streams, Twins
from tango_safeloader._loader.wrappers import with_set_epoch
from tango_safeloader._util.errors import SafeLoaderWarning
from tango_safeloader._workers.start.context import SafeContext
from tango_safeloader._workers.start.shared_pickle import WorkerInit

PREFETCH = 2


class Passes:
    """A loader's running state, which is left out of its pickles and so out of step ids.

    It is given the loader at each call and keeps none: the cycle would keep workers alive.
    """

    def __init__(self) -> None:
        self.latest: IndexedEpoch | StreamedEpoch | None = None
        self.is_current = False  # Whether a saved state should go on with the latest pass.
        self.dataset_epoch: int | None = None  # What set_epoch last told the dataset.
        self.twins = Twins()
        self.waited_seconds = 0.0
        # Kept because it holds the caches that serve one epoch's workers after another's.
        self._set_up_storage: Callable[[], None] | None = None

    def note_wait(self, seconds: float, num_workers: int) -> None:
        self.waited_seconds += seconds
        step_defaults.note_wait(seconds, num_workers)

    def begin(self, loader: Any) -> InProcessIterator | WorkerIterator:
        # These two may have been set since the loader was made.
        read_options({"num_workers": loader.num_workers, "prefetch_factor": loader.prefetch_factor})
        settings = self._next_epoch(loader)
        if not loader.num_workers:
            seeded, indexed = settings.epoch.key is not None, type(settings.epoch) is IndexedEpoch
            make_fetcher = _fetcher_maker(settings, self.twins if seeded else None)
            return InProcessIterator(settings, make_fetcher() if indexed else None)
        self._add_workers(loader, settings)
        if settings.persistent_workers and isinstance(loader._iterator, WorkerIterator):
            if loader._iterator.restart(settings):
                return loader._iterator
            loader._iterator.kill()
        settings.worker_init_fn = WorkerInit(self._worker_fetcher(settings), loader.worker_init_fn)
        iterator = WorkerIterator(settings)
        loader._iterator = iterator if settings.persistent_workers else None
        return iterator

    def _next_epoch(self, loader: Any) -> Settings:
        """Move the loader on to its next epoch, and give what torch's iterator needs for it."""
        checkpoint.leave_loaded_epoch(loader, number := loader._epoch)
        streamed = isinstance(loader.dataset, IterableDataset)
        source = None if streamed else columnar_source(loader.dataset)
        as_arrays = bool(source) and reads_columns(loader.collate_fn) and not loader.num_workers
        epoch = checkpoint.new_epoch(loader, number, as_arrays)
        if (state := vars(loader).pop("_loaded", None)) and state["started"]:
            epoch.load(state, started=True)
        loader._epoch, self.latest, self.is_current = number + 1, epoch, True
        settings = Settings(loader=loader, epoch=epoch, source=source, note_wait=self.note_wait)
        settings.generator, settings.timeout = epoch.generator, 0
        if not streamed:
            settings._index_sampler = epoch
        sampler = row_sampler(loader._index_sampler)
        shuffled = isinstance(sampler, RandomSampler) or (
            type(sampler) is Shard and sampler.shuffle
        )
        if source and shuffled:
            _warn_once(loader, source.dataset._shuffle_advice(source.rows))
        return settings

    def _add_workers(self, loader: Any, settings: Settings) -> None:
        context = loader.multiprocessing_context or loader._context
        settings.multiprocessing_context, settings.timeout = context, loader.timeout
        settings.prefetch_factor = loader.prefetch_factor or PREFETCH
        settings.forked = context.get_start_method() == "fork"
        if loader.persistent_workers and with_set_epoch(loader.dataset):
            settings.persistent_workers = False
            _warn_once(
                loader,
                "The dataset has set_epoch(), which persistent workers would never see, "
                "so new workers are started for each epoch.",
            )
        if type(settings.epoch) is IndexedEpoch:
            make_fetcher = _fetcher_maker(settings, self.twins)
            settings.epoch.diagnosis = Diagnosis(make_fetcher, settings.forked)
        elif loader.verify:
            message = (
                "verify does nothing for an IterableDataset, whose batches depend on the worker."
            )
            _warn_once(loader, message)

    def _worker_fetcher(self, settings: Settings) -> WorkerFetcher:
        streamed = type(settings.epoch) is StreamedEpoch
        self._set_up_storage = worker_setup.for_workers(settings.fast_hdf5)
        # A dataset that held no generator is not searched again here. Its workers still search.
        if not streamed and self.twins.generators != {}:
            self.twins.update(holders(settings.dataset, settings.collate_fn))
        is_ours = isinstance(settings.multiprocessing_context, SafeContext)
        return WorkerFetcher(
            self._set_up_storage,
            settings.collate_fn,
            self.twins.names,
            streamed=streamed,
            seeded=settings.epoch.key is not None,
            skips=bool(settings.skip_errors),
            verifies=settings.verify,
            any_class=is_ours and not settings.forked,
        )


def _fetcher_maker(settings: Settings, twins: Twins | None) -> Callable[[], Fetcher]:
    """For the main process. Without ``twins``, the fetcher leaves the generators alone."""
    dataset, collate_fn, source = settings.dataset, settings.collate_fn, settings.source
    batched, skips = settings._auto_collation, bool(settings.skip_errors)

    def make() -> Fetcher:
        streams = None
        if twins is not None:
            streams = Streams(twins.update(holders(dataset, collate_fn)), twins.names)
        return Fetcher(dataset, collate_fn, batched, source, streams, skips)

    return make


def _warn_once(loader: Any, message: str | None) -> None:
    if message and message not in loader._warned:
        loader._warned.add(message)
        warnings.warn(message, SafeLoaderWarning, stacklevel=5)
