"""Samples a second from HDF5 files."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import data, peers, throughput
from benchmarks.datasets import Unchanged
from benchmarks.measure import Contender, Effort, compare
from benchmarks.results import Row, Score
from benchmarks.throughput import Job
from tango_safeloader import BlockShuffleSampler, HDF5Dataset, SafeDataLoader
from tango_safeloader._util.machine import usable_cpus

OURS = "ours"
_ROOMY_CACHE = 256 << 20
SMALL_CACHE = 32 << 20
_WINDOW = 16


def loader(job: Job, workers: int, cache_bytes: int = 0, blocks: bool = False) -> SafeDataLoader:
    path = job.source.our_path
    dataset = HDF5Dataset(path, "x", transform=job.transform, cache_bytes=cache_bytes)
    options: dict[str, Any] = dict(num_workers=workers, persistent_workers=not job.first_epoch)
    sampler = BlockShuffleSampler(dataset, window=_WINDOW) if blocks else None
    return SafeDataLoader(dataset, data.BATCH, shuffle=not blocks, sampler=sampler, **options)


def ours(job: Job, counts: tuple[int, ...] = (0, 2), **options: Any) -> Contender:
    return {
        peers.workers(count): throughput.ours(job, partial(loader, job, count, **options))
        for count in counts
    }


def _row(work: str, scores: dict[str, Score], goal: float | None, against: str = "recipe") -> Row:
    rivals = [scores[name] for name in ("h5py", "h5pickle", "torchdata", "SPDL") if name != against]
    limit = scores.get("array in memory") or scores.get("raw inflate")
    return Row(work, "samples/s", scores[OURS], scores[against], goal, rivals, limit)


def _contiguous(job: Job, work: str, goal: float, goal_with_workers: float) -> list[Row]:
    scores = compare(
        {
            OURS: ours(job, (0,)),
            "two": ours(job, (2,)),
            "recipe": peers.recipe(job),
            **peers.others(job),
            "array in memory": peers.array_in_memory(job),
        },
        job.effort,
    )
    row, two = _row(work, scores, goal), replace(scores["two"], name=OURS)
    return [
        replace(row, ours=row.best([row.ours, two])),
        replace(row, work=f"{work}, through 2 workers", ours=two, goal=goal_with_workers),
    ]


def vectors(folder: Path, effort: Effort) -> Iterator[Row]:
    yield from _contiguous(Job(data.vectors(folder), effort), "Contiguous 128 float32", 60, 12)


def images(folder: Path, effort: Effort) -> Iterator[Row]:
    best, two = _contiguous(Job(data.images(folder), effort), "Contiguous images", 20, 10)
    yield from (best, two)
    work = "Contiguous images, beside memory"
    yield Row(work, best.unit, best.ours, best.limit, 0.7, contest=False)


def gzip_rows(folder: Path, effort: Effort) -> Iterator[Row]:
    job = Job(data.images(folder, 1), effort)
    contenders = {OURS: ours(job), "recipe": peers.recipe(job), **peers.others(job)}
    contenders["raw inflate"] = peers.raw_inflate(job, usable_cpus())
    yield _row("gzip, 1 row a chunk, no cache", compare(contenders, effort), 4)


def _cached(job: Job, work: str, goal: float) -> Iterator[Row]:
    first, later = replace(job, first_epoch=True), replace(job, warm_cache=True)
    contenders = {
        OURS: ours(first, cache_bytes=_ROOMY_CACHE),
        "recipe": peers.recipe(job),  # Its cache is too small for one epoch to differ from another.
        **peers.others(first, _ROOMY_CACHE),
        "raw inflate": peers.raw_inflate(job, usable_cpus()),
    }
    yield _row(f"{work}, first epoch", compare(contenders, job.effort), goal)
    contenders = {
        OURS: ours(later, cache_bytes=_ROOMY_CACHE),
        **peers.others(later, _ROOMY_CACHE),
        "array in memory": peers.array_in_memory(job),
    }
    yield _row(f"{work}, later epochs", compare(contenders, job.effort), 5, against="h5py")


def gzip_bands(folder: Path, effort: Effort) -> Iterator[Row]:
    return _cached(Job(data.images(folder, 64), effort), "gzip, 64 rows a chunk", 90)


def gzip_tiles(folder: Path, effort: Effort) -> Iterator[Row]:
    return _cached(Job(data.images(folder, "auto"), effort), "gzip, `chunks=True`", 1_000)


def larger_than_cache(folder: Path, effort: Effort) -> Iterator[Row]:
    job = Job(data.images(folder, 64), effort)
    contenders = {
        OURS: ours(job, cache_bytes=SMALL_CACHE, blocks=True),
        "recipe": peers.recipe(job),
        **peers.others(job, SMALL_CACHE),
        "raw inflate": peers.raw_inflate(job, usable_cpus()),
    }
    work = "gzip, 64 rows a chunk, 5 times the cache: block shuffle against a full one"
    yield _row(work, compare(contenders, effort), None)


def transform(folder: Path, effort: Effort) -> Iterator[Row]:
    job = Job(data.images(folder), effort, transform=data.augment)
    contenders = {OURS: ours(job), "recipe": peers.recipe(job), **peers.others(job)}
    yield _row("Contiguous images, each cropped and normalized", compare(contenders, effort), None)


def unchanged(folder: Path, effort: Effort) -> Iterator[Row]:
    job = Job(data.vectors(folder, 32_000), effort)

    def safe() -> SafeDataLoader:
        dataset = Unchanged(job.source.our_path)
        return SafeDataLoader(dataset, data.BATCH, True, num_workers=2, persistent_workers=True)

    contenders: dict[str, Contender] = {
        OURS: {"2 workers": throughput.ours(job, safe)},
        "stock fork": peers.stock(job, partial(Unchanged, job.source.path), (2,)),
        "recipe": peers.recipe(job),
    }
    scores = compare(contenders, effort)
    work = 'An unchanged `self.f["x"][i]` dataset'
    yield Row(work, "samples/s", scores[OURS], scores["stock fork"], 4, [scores["recipe"]])
