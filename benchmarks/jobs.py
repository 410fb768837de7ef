"""Single cells, forecasts and chosen rows from a config's keys, and what splitting costs."""

import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from torch.utils.data import DataLoader

from benchmarks import peers
from benchmarks.data import BATCH
from benchmarks.layouts import (
    OURS,
    forked_loader,
    later_epochs,
    safe_loader,
    theirs_in_workers,
)
from benchmarks.measure import Contender, Effort, compare, interleave
from benchmarks.results import Row, Score
from tango_safeloader import HDF5Dataset, SafeDataLoader

_CELLS, _GENES, _EXPRESSED = 8_000, 2_000, 200
_YEARS, _DAYS, _GRID, _PAST, _LEAD = 4, 365, (16, 32), 7, 9
_SPLITS = {"train": 0.8, "validation": 0.1, "test": 0.1}


class BackedCells:
    """Opens the file once in each worker, and leaves the matrix on disk."""

    def __init__(self, path: str) -> None:
        self.path, self.matrix = path, None

    def __len__(self) -> int:
        return _CELLS

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.matrix is None:
            import anndata

            self.data = anndata.read_h5ad(self.path, backed="r")
            self.matrix, self.codes = self.data.X, self.data.obs["kind"].cat.codes.to_numpy("i8")
        return {"x": self.matrix[index].toarray()[0], "y": self.codes[index]}  # type: ignore[index]


class XarrayWindows:
    """Keeps each year open in each worker. It does without dask, which would be slower."""

    def __init__(self, paths: list[str], mean: float, std: float) -> None:
        self.paths, self.mean, self.std = paths, np.float32(mean), np.float32(std)
        self.years: list[Any] = []

    def __len__(self) -> int:
        return _YEARS * _DAYS - _LEAD

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not self.years:
            import xarray

            self.years = [xarray.open_dataset(path, cache=False)["t2m"] for path in self.paths]
        year, day = divmod(index, _DAYS)
        days = self.years[year][day : day + _LEAD + 1].values
        if len(days) <= _LEAD:
            days = np.concatenate([days, self.years[year + 1][: _LEAD + 1 - len(days)].values])
        days = (days - self.mean) / self.std
        return {"past": days[:_PAST], "future": days[_LEAD]}


def _in_two_workers(dataset: Any, effort: Effort) -> Contender:
    return {peers.workers(2): later_epochs(partial(safe_loader, dataset, BATCH, 2), effort)}


def _against(
    name: str, own: Callable[[], Any], dataset: Any, effort: Effort
) -> tuple[Score, Score]:
    """Our score and the class's, once both are seen to give the same batch."""
    indices = [[0, len(dataset) - 1, _DAYS - 3, 77]]
    (got,) = SafeDataLoader(dataset, batch_sampler=indices)
    (wanted,) = DataLoader(
        own(), batch_sampler=indices, num_workers=1, multiprocessing_context="fork"
    )
    for key, values in wanted.items():
        np.testing.assert_allclose(got[key], values, atol=1e-4)
    dataset.close()
    contenders = {
        name: theirs_in_workers(later_epochs(lambda: forked_loader(own(), BATCH), effort)),
        OURS: _in_two_workers(dataset, effort),
    }
    scores = compare(contenders, effort)
    return scores[OURS], scores[name]


def cells(folder: Path, effort: Effort) -> Iterator[Row]:
    import anndata
    import scipy.sparse

    generator, path = np.random.default_rng(0), str(folder / "cells.h5ad")
    shape, density = (_CELLS, _GENES), _EXPRESSED / _GENES
    counts = scipy.sparse.random(*shape, density, "csr", np.float32, generator)
    anndata.AnnData(counts, {"kind": generator.choice(list("ABCDEFGH"), _CELLS)}).write_h5ad(path)
    dataset = HDF5Dataset(path, {"x": "X", "y": {"name": "obs/kind", "classes": True}})
    scores = _against("backed AnnData", partial(BackedCells, path), dataset, effort)
    yield Row(f"CSR rows of {_GENES:,} genes, a tenth expressed", "samples/s", *scores, 10)


def forecast(folder: Path, effort: Effort) -> Iterator[Row]:
    import netCDF4

    generator = np.random.default_rng(0)
    paths = [str(folder / f"heat_{2001 + year}.nc") for year in range(_YEARS)]
    for path in paths:
        with netCDF4.Dataset(path, "w") as file:
            for name, length in zip(("time", "y", "x"), (_DAYS, *_GRID), strict=True):
                file.createDimension(name, length)
            heat = file.createVariable("t2m", "i2", ("time", "y", "x"), fill_value=-32767)
            heat.scale_factor, heat.add_offset = np.float32(0.01), np.float32(280)
            heat[:] = generator.normal(280, 10, (_DAYS, *_GRID))
    fields = {
        "past": {"name": "t2m", "rows": [0, _PAST], "normalize": True},
        "future": {"name": "t2m", "row": _LEAD, "normalize": True},
    }
    dataset = HDF5Dataset(paths, fields, window=_LEAD + 1, concatenate=True)
    own = partial(XarrayWindows, paths, **dataset.metadata["statistics"]["past"])
    work = f"Forecast windows of {_GRID[0]}×{_GRID[1]} from yearly netCDF files, normalized"  # noqa: RUF001
    yield Row(work, "samples/s", *_against("xarray", own, dataset, effort), 10)


def _write_rows(path: Path, rows: int, width: int) -> str:
    generator = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["x"] = generator.random((rows, width), np.float32)
        file["quality"], file["id"] = generator.random(rows), np.arange(rows)
        file["y"] = np.arange(rows) % 7
    return str(path)


def chosen_rows(folder: Path, effort: Effort) -> Iterator[Row]:
    path, table = _write_rows(folder / "chosen.h5", 200_000, 128), folder / "labels.csv"
    table.write_text("id,y\n" + "".join(f"{row},{row % 7}\n" for row in range(200_000)))
    chosen = HDF5Dataset(
        path,
        {"x": {"name": "x", "normalize": True}, "y": {"table": "y"}},
        where={"name": "quality", "min": 0.1},
        table={"path": table, "key": "id", "match": "id"},
    )
    datasets = {"without them": HDF5Dataset(path, ["x", "y"]), OURS: chosen}
    scores = compare(
        {name: _in_two_workers(each, effort) for name, each in datasets.items()}, effort
    )
    work = "128 float32 with `where`, `table` and `normalize`"
    yield Row(work, "samples/s", scores[OURS], scores["without them"], 0.7, contest=False)


def splitting(folder: Path, effort: Effort) -> Iterator[Row]:
    def split(path: str) -> float:
        """The nanoseconds for each row."""
        start = time.perf_counter()
        dataset = HDF5Dataset(path, "x", where={"name": "quality", "min": 0.1})
        kept = sum(map(len, dataset.split(_SPLITS, stratify="y").values()))
        return (time.perf_counter() - start) / (kept / 0.9) * 1e9

    few, many = (_write_rows(folder / f"{rows}.h5", rows, 1) for rows in (10**6, 10**7))
    times = interleave({few: partial(split, few), many: partial(split, many)}, effort.repeats)
    ours, tenth = (statistics.median(times[path]) for path in (many, few))
    work = "Filtering and splitting 10 million rows, stratified"
    against = Score("a tenth of the rows", tenth)
    yield Row(f"{work}: time for each", "ns", Score(OURS, ours), against, 0.7, contest=False)
    tracemalloc.start()
    split(many)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield Row(f"{work}: peak memory for each", "bytes", Score(OURS, peak / 10**7), goal=16)


def inspecting(folder: Path, effort: Effort) -> Iterator[Row]:
    def seconds(groups: int) -> float:
        with h5py.File(path := folder / "inspected.h5", "w") as file:
            for number in range(groups):
                file[f"data/demo_{number}/x"] = np.zeros(4)
        start = time.perf_counter()
        command = [Path(sys.executable).with_name("tango-safeloader"), "inspect", path]
        if f"{groups:,} groups" not in subprocess.check_output(command, text=True):
            raise AssertionError("inspect has not counted the groups.")
        return time.perf_counter() - start

    yield Row(
        "`inspect` of 100,000 groups, with Python's start",
        "s",
        Score(OURS, seconds(100_000)),
        goal=10,
    )
