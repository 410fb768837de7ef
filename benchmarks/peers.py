"""The other ways to load the same file, each with the settings that are worth trying."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import deflate
import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.datasets import Pickled, Recipe
from benchmarks.measure import Contender, Trial, isolated
from benchmarks.throughput import Epoch, Job, Order, peer, rate

_SLOTS = 100_003  # HDF5 asks for a prime, well above the number of chunks.
_inherited: list[Recipe] = []


def workers(count: int) -> str:
    return {0: "no workers", 1: "1 worker"}.get(count, f"{count} workers")


def stock(job: Job, make: Callable[[], Dataset[Any]], counts: tuple[int, ...]) -> Contender:
    return {workers(count): peer(job, partial(_torch, make, count)) for count in counts}


def recipe(job: Job) -> Contender:
    return stock(job, partial(Recipe, job.source.path, job.source.length, job.transform), (2,))


def others(job: Job, cache_bytes: int = 0) -> dict[str, Contender]:
    """Every peer but the recipe. Each process of theirs gets a chunk cache as large as ours."""
    cache = dict(rdcc_nbytes=cache_bytes, rdcc_nslots=_SLOTS, rdcc_w0=0)
    options: dict[str, Any] = cache if cache_bytes else {}
    arguments = (job.source.path, job.source.length, job.transform)
    make = partial(Recipe, *arguments, **options)
    modes = {"1 thread": (1, False), "2 processes": (2, True)}
    if not cache_bytes:  # Decoding holds h5py's lock, so there a second thread cannot help.
        modes["2 threads"] = (2, False)
    return {
        "h5py": stock(job, make, (0, 2) if cache_bytes else (0,)),
        "h5pickle": stock(job, partial(Pickled, *arguments, **options), (0, 2)),
        **{
            name: {label: peer(job, partial(start, make, *mode)) for label, mode in modes.items()}
            for name, start in (("torchdata", _torchdata), ("SPDL", _spdl))
        },
    }


def array_in_memory(job: Job) -> Contender:
    @contextmanager
    def setup() -> Iterator[Trial]:
        array = job.source.rows(np.arange(job.source.length))
        batches = np.array(list(Order(len(array))))

        def epoch() -> Iterator[dict[str, Any]]:
            return ({"x": torch.from_numpy(array[rows])} for rows in batches)

        yield partial(rate, job, epoch, job.effort.seconds)

    return {"": setup}


def raw_inflate(job: Job, cores: int) -> Contender:
    """Rows a second if every core did nothing but inflate each chunk once."""

    @contextmanager
    def setup() -> Iterator[Trial]:
        with h5py.File(job.source.path) as file:
            stored, origins = file["x"], []
            stored.id.chunk_iter(lambda chunk: origins.append(chunk.chunk_offset))
            sample = origins[: len(origins) // 4]
            chunks = [stored.id.read_direct_chunk(origin)[1] for origin in sample]
            size = int(np.prod(stored.chunks)) * stored.dtype.itemsize

        def trial() -> float:
            start = time.perf_counter()
            for chunk in chunks:
                deflate.zlib_decompress(chunk, size)
            rows = job.source.length * len(chunks) / len(origins)
            return cores * rows / (time.perf_counter() - start)

        yield trial

    return {f"one core times {cores}": partial(isolated, setup)}


@contextmanager
def _torch(make: Callable[[], Dataset[Any]], count: int, order: Order) -> Iterator[Epoch]:
    """Forked and persistent, so that starting workers costs torch nothing."""
    options: dict[str, Any] = dict(multiprocessing_context="fork", persistent_workers=True)
    loader = DataLoader(
        make(), batch_sampler=order, num_workers=count, **(options if count else {})
    )
    yield loader.__iter__


@contextmanager
def _torchdata(
    make: Callable[[], Recipe], count: int, processes: bool, order: Order
) -> Iterator[Epoch]:
    from torchdata import nodes

    # Its processes end with their epoch, so they are forked from one that holds the chunk cache.
    dataset = make()
    if processes and order.warms_cache:
        for indices in order:
            dataset.batch(indices)
    options: dict[str, Any] = dict(method="process", multiprocessing_context="fork")
    options = dict(options if processes else {}, in_order=False)

    def epoch() -> Iterator[Any]:
        # A new one each time: a second epoch would begin by waiting for the first one's threads.
        source = nodes.IterableWrapper(order)
        yield from nodes.Loader(nodes.ParallelMapper(source, dataset.batch, count, **options))

    yield epoch


@contextmanager
def _spdl(make: Callable[[], Recipe], count: int, processes: bool, order: Order) -> Iterator[Epoch]:
    from spdl.pipeline import PipelineBuilder

    _inherited.append(make())
    with ExitStack() as stack:
        pool = None
        if processes:
            fork = multiprocessing.get_context("fork")
            pool = stack.enter_context(ProcessPoolExecutor(count, fork))
            pool.submit(int).result()  # Fork before SPDL starts its threads.

        def epoch() -> Iterator[Any]:
            builder: Any = PipelineBuilder[Any, Any]().add_source(order)
            builder.pipe(_read_inherited, concurrency=2 * count if pool else count, executor=pool)
            pipeline = builder.add_sink(8).build(num_threads=count, use_thread_output_queue=True)
            with pipeline.auto_stop():
                yield from pipeline.get_iterator(timeout=120)

        yield epoch


def _read_inherited(indices: list[int]) -> dict[str, np.ndarray]:
    return _inherited[-1].batch(indices)
