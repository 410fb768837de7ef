"""Ten times the rows: the same speed, and the same memory."""

import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks import data, reading
from benchmarks.measure import Effort, compare
from benchmarks.results import Row, Score
from benchmarks.throughput import Job

_SMALL, _LARGE = "a tenth of the rows", reading.OURS


def ten_times(folder: Path, effort: Effort) -> Iterator[Row]:
    sources = data.vectors(folder), data.vectors(folder, 10 * data.VECTORS)
    yield from _rows("2,000,000 contiguous rows", sources, effort)
    sources = data.images(folder, 64, 3_200), data.images(folder, 64, 32_000)
    options = dict(cache_bytes=reading.SMALL_CACHE // 2, blocks=True)
    yield from _rows("32,000 gzip images, block shuffle", sources, effort, **options)


def _rows(
    work: str, sources: tuple[data.Source, data.Source], effort: Effort, **options: Any
) -> Iterator[Row]:
    jobs = {_SMALL: Job(sources[0], effort), _LARGE: Job(sources[1], effort)}
    speeds = compare(
        {name: reading.ours(job, (0,), **options) for name, job in jobs.items()}, effort
    )
    yield Row(f"{work}: speed", "samples/s", speeds[_LARGE], speeds[_SMALL], 0.8, contest=False)
    # In new processes, since memory that this one has freed would hide any growth.
    with ProcessPoolExecutor(1, get_context("spawn")) as one:
        small = one.submit(_peak_megabytes, jobs[_SMALL], options)
        with ProcessPoolExecutor(1, get_context("spawn")) as other:
            large = Score(_LARGE, other.submit(_peak_megabytes, jobs[_LARGE], options).result())
    yield Row(f"{work}: memory", "MB", large, Score(_SMALL, small.result()), 0.9, contest=False)


def _peak_megabytes(job: Job, options: dict[str, Any]) -> float:
    """Mapped pages of the file do not count: they are page cache, which the kernel takes back."""
    peak = 0
    for number, _ in enumerate(reading.loader(job, 0, **options)):
        if number % 16 == 0:
            status = Path("/proc/self/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))))
    return peak * 1024 / 1e6
