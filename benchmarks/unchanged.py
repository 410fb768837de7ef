"""Dataset classes written for plain h5py, timed as they are beside torch's forked workers.

Whole epochs are timed, with the start of their two workers, collation and transfer.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from torch.utils.data import DataLoader

from benchmarks.measure import Effort
from benchmarks.results import Row, Score
from tango_safeloader import SafeDataLoader
from tango_safeloader._hdf5.chunks import cache

_SENSORS = ("action", "reward", "state/arm", "state/hand", "state/view")
_EPISODES, _STEPS, _WINDOW = 200, 49, 10
_STARTS = _STEPS - _WINDOW + 1
_MOLECULES = 5_000
_ROWS = 20_000
_SIDE, _PATCH = 192, 64
_IMAGES = 3_000
_SIMULATIONS = 200


def _numbers(*shape: int, dtype: str = "f4") -> np.ndarray:
    """Whole numbers, so that sums are exact, with enough noise to be worth compressing."""
    return np.random.default_rng(1).integers(8, size=shape).cumsum(-1).astype(dtype)


def _write_rows(file: h5py.File) -> None:
    file.update(features=_numbers(_ROWS, 128), target=np.arange(_ROWS))


def _read_row(file: h5py.File, index: int) -> dict[str, Any]:
    return {"features": file["features"][index], "target": file["target"][index]}


def _write_episodes(file: h5py.File) -> None:
    values = _numbers(_STEPS, 16)
    file.update({f"episode{n}/{name}": values + n for n in range(_EPISODES) for name in _SENSORS})


def _read_window(file: h5py.File, index: int) -> dict[str, Any]:
    episode, step = index // _STARTS, index % _STARTS
    return {name: file[f"episode{episode}/{name}"][step : step + _WINDOW] for name in _SENSORS}


def _write_molecules(file: h5py.File) -> None:
    xyz, elements = _numbers(20, 3), _numbers(20)
    for number in range(_MOLECULES):
        file.create_group(str(number)).update(xyz=xyz, elements=elements, gap=float(number))


def _read_molecule(file: h5py.File, index: int) -> dict[str, Any]:
    molecule = file[str(index)]
    return {name: molecule[name][()] for name in ("xyz", "elements", "gap")}


def _write_volume(file: h5py.File) -> None:
    values = _numbers(_SIDE, _SIDE, _SIDE, dtype="i2")
    file.create_dataset("scan", data=values, chunks=(32, 32, 32), compression="gzip")


def _read_patch(file: h5py.File, index: int) -> dict[str, Any]:
    corner = [index * prime % (_SIDE - _PATCH) for prime in (17, 29, 43)]
    return {"scan": file["scan"][tuple(slice(at, at + _PATCH) for at in corner)]}


def _write_captions(file: h5py.File) -> None:
    file["caption"] = [f"A picture of number {number}" for number in range(_IMAGES)]


def _read_caption(file: h5py.File, index: int) -> dict[str, Any]:
    return {"letters": len(file["caption"][index])}


def _write_small_images(file: h5py.File) -> None:
    pixels = _numbers(3, 32, 32, dtype="u1")
    for number in range(_IMAGES):
        file.create_dataset(f"{number}/pixels", data=pixels, compression="gzip")


def _read_small_image(file: h5py.File, index: int) -> dict[str, Any]:
    return {"pixels": file[f"{index}/pixels"][()]}


def _write_simulations(file: h5py.File) -> None:
    values = _numbers(50, 64, 64, 2)
    for number in range(_SIMULATIONS):
        file.create_dataset(f"{number}/u", data=values + number, compression="lzf")


def _read_simulation(file: h5py.File, index: int) -> dict[str, Any]:
    return {"u": np.array(file[f"{index}/u"], "f4")}


class Layout(NamedTuple):
    write: Callable[[h5py.File], None]
    read: Callable[[h5py.File, int], dict[str, Any]]
    length: int
    batch_size: int = 64


ROWS = Layout(_write_rows, _read_row, _ROWS)
EPISODES = Layout(_write_episodes, _read_window, _EPISODES * _STARTS)
MOLECULES = Layout(_write_molecules, _read_molecule, _MOLECULES)
VOLUME = Layout(_write_volume, _read_patch, 600, batch_size=4)
CAPTIONS = Layout(_write_captions, _read_caption, _IMAGES)
SMALL_IMAGES = Layout(_write_small_images, _read_small_image, _IMAGES)
SIMULATIONS = Layout(_write_simulations, _read_simulation, _SIMULATIONS, batch_size=2)


class OpenedEachTime:
    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.read, self.length = str(path), layout.read, layout.length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        with h5py.File(self.path, "r") as file:
            return self.read(file, index)


class OpenedOnFirstUse(OpenedEachTime):
    file = None

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.file is None:
            self.file = h5py.File(self.path, "r")
        return self.read(self.file, index)


class Held(OpenedOnFirstUse):
    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(path, layout)
        self.file = h5py.File(path, "r")


def _epoch(loader: Iterable[dict[str, Any]]) -> tuple[float, float]:
    """The seconds that it takes, and a sum over what it read."""
    start, total = time.perf_counter(), 0.0
    for batch in loader:
        total += sum(values.numpy().sum(dtype="f8") for values in batch.values())
    return time.perf_counter() - start, total


def against_fork(
    work: str, make_dataset: Callable[[], Any], batch_size: int, effort: Effort, goal: float
) -> Iterator[Row]:
    """Later epochs, and the first. Nothing must have been learnt of the dataset's files yet."""
    options: dict[str, Any] = dict(batch_size=batch_size, shuffle=True, num_workers=2)
    stock = DataLoader(make_dataset(), multiprocessing_context="fork", **options)
    safe = SafeDataLoader(dataset := make_dataset(), **options)
    theirs, ours = [], []
    for turn in range(1 + effort.repeats):
        if turn < 3:  # These are slow, and much alike.
            seconds, wanted = _epoch(stock)
            theirs.append(len(dataset) / seconds)
        seconds, total = _epoch(safe)
        ours.append(len(dataset) / seconds)
        if total != wanted:
            raise RuntimeError(f"{work}: the values differ from h5py's.")
    against = Score("stock fork", statistics.median(theirs))
    yield Row(work, "samples/s", Score("ours", statistics.median(ours[1:])), against, goal)
    yield Row(f"{work}, first epoch", "samples/s", Score("ours", ours[0]), against, 1)


def _compare(
    folder: Path, effort: Effort, work: str, layout: Layout, opening: type, goal: float
) -> Iterator[Row]:
    with tempfile.NamedTemporaryFile(suffix=".h5", dir=folder) as own:
        with h5py.File(own.name, "w") as file:
            layout.write(file)
        make_dataset = partial(opening, Path(own.name), layout)
        yield from against_fork(work, make_dataset, layout.batch_size, effort, goal)


def rows(folder: Path, effort: Effort) -> Iterator[Row]:
    yield from _compare(folder, effort, "Rows, file held", ROWS, Held, 25)
    yield from _compare(folder, effort, "Rows, opened on first use", ROWS, OpenedOnFirstUse, 25)


def rows_reopened(folder: Path, effort: Effort) -> Iterator[Row]:
    yield from _compare(folder, effort, "Rows, opened for each item", ROWS, OpenedEachTime, 50)


def windows(folder: Path, effort: Effort) -> Iterator[Row]:
    yield from _compare(folder, effort, "Episode windows, file held", EPISODES, Held, 20)
    work = "Episode windows, opened for each item"
    yield from _compare(folder, effort, work, EPISODES, OpenedEachTime, 35)


def groups(folder: Path, effort: Effort) -> Iterator[Row]:
    yield from _compare(folder, effort, "A group for each sample", MOLECULES, Held, 20)


def patches(folder: Path, effort: Effort) -> Iterator[Row]:
    yield from _compare(folder, effort, "gzip patches", VOLUME, OpenedOnFirstUse, 6)


def left_to_h5py(folder: Path, effort: Effort) -> Iterator[Row]:
    work = "Variable-length text, opened for each item"
    yield from _compare(folder, effort, work, CAPTIONS, OpenedEachTime, 1)


def small_images(folder: Path, effort: Effort) -> Iterator[Row]:
    work = "A group with a 3 KB gzip image for each sample"
    yield from _compare(folder, effort, work, SMALL_IMAGES, Held, 1)


def lzf(folder: Path, effort: Effort) -> Iterator[Row]:
    work = "A 1.6 MB lzf dataset for each sample"
    yield from _compare(folder, effort, work, SIMULATIONS, OpenedEachTime, 1)


def larger_than_cache(folder: Path, effort: Effort) -> Iterator[Row]:
    # This loader's cache is otherwise a share of the machine's memory.
    small = cache.cache_for(_SIDE**3 * 2 // 10)
    assert small is not None
    cache.use(small)
    work = "gzip patches of a volume ten times the cache"
    yield from _compare(folder, effort, work, VOLUME, OpenedEachTime, 1)
    yield from _compare(folder, effort, f"{work}, file held", VOLUME, Held, 1)
