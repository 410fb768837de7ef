"""Windows, ragged rows and crops from a config's keys, against a class written for each."""

import shutil
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from benchmarks import peers
from benchmarks.data import BATCH
from benchmarks.layout_datasets import Crops, Texts, Windows, pad_texts
from benchmarks.measure import Contender, Effort, Setup, Trial, compare, isolated
from benchmarks.results import Row, Score
from tango_safeloader import HDF5Dataset, SafeDataLoader

OURS, THEIRS = "ours", "own class"
_EPISODES, _WINDOW = 200, 16
_STEP_SHAPES = {
    "obs/state": (32,),
    "obs/velocity": (7,),
    "actions": (7,),
    "rewards": (),
    "dones": (),
}
_TEXTS = 50_000
_VOLUMES, _SIDE, _CHUNK, _CROP, _CROP_BATCH = 32, 192, 32, 64, 4
_CROPS_OF_EACH = 32

MakeLoader = Callable[[], Iterable[Any]]


def _rate(loader: Any, seconds: float = 0) -> float:
    """Samples a second over whole epochs, until the last batch of each."""
    count, took = 0, 0.0
    while not count or took < seconds:
        start = end = time.perf_counter()
        for batch in loader:
            count, end = count + len(next(iter(batch.values()))), time.perf_counter()
        took += end - start
    if count % len(loader.dataset):
        raise AssertionError("An epoch has the wrong number of samples.")
    return count / took


def later_epochs(make: MakeLoader, effort: Effort, warming: int = 1) -> Setup:
    @contextmanager
    def setup() -> Iterator[Trial]:
        loader = make()
        for _ in range(warming):
            _rate(loader)
        yield partial(_rate, loader, effort.seconds)

    return setup


def _ours(setup: Callable[[int], Setup]) -> Contender:
    return {peers.workers(count): setup(count) for count in (0, 2)}


def theirs_in_workers(setup: Setup) -> Contender:
    return {peers.workers(2): partial(isolated, setup)}


def forked_loader(dataset: Any, batch_size: int, persistent: bool = True, **options: Any) -> Any:
    options |= dict(num_workers=2, multiprocessing_context="fork", persistent_workers=persistent)
    return DataLoader(dataset, batch_size, shuffle="sampler" not in options, **options)


def safe_loader(dataset: Any, batch_size: int, workers: int, **options: Any) -> SafeDataLoader:
    options |= dict(num_workers=workers, persistent_workers=True)
    return SafeDataLoader(dataset, batch_size, shuffle="sampler" not in options, **options)


def _require_equal(
    ours: Any, theirs: Any, size: int, collate: tuple[Any, Any] = (None, None)
) -> None:
    """Both give the same batch for the same indices."""
    indices = [np.random.default_rng(0).integers(len(theirs), size=size).tolist()]
    (got,) = SafeDataLoader(ours, batch_sampler=indices, collate_fn=collate[0])
    (wanted,) = DataLoader(theirs, batch_sampler=indices, collate_fn=collate[1])
    same = got.keys() == wanted.keys() and all(torch.equal(got[key], wanted[key]) for key in got)
    if not same or len(ours) != len(theirs):
        raise AssertionError("The two datasets differ.")
    ours.close()


def _write_episodes(path: Path, lengths: Iterable[int], shapes: dict[str, Any]) -> str:
    generator = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number, length in enumerate(lengths):
            group = file.create_group(f"data/demo_{number}")
            for key, shape in shapes.items():
                group[key] = generator.random((length, *shape), np.float32)
    return str(path)


def windows(folder: Path, effort: Effort) -> Iterator[Row]:
    lengths = np.random.default_rng(0).integers(60, 200, _EPISODES)
    path, keys = _write_episodes(folder / "episodes.h5", lengths, _STEP_SHAPES), list(_STEP_SHAPES)
    dataset = HDF5Dataset(path, keys, groups="data/demo_*", window=_WINDOW)
    own = partial(Windows, path, keys, _WINDOW)
    _require_equal(dataset, own(), BATCH)
    contenders = {
        THEIRS: theirs_in_workers(later_epochs(lambda: forked_loader(own(), BATCH), effort)),
        OURS: _ours(
            lambda count: later_epochs(partial(safe_loader, dataset, BATCH, count), effort)
        ),
    }
    scores = compare(contenders, effort)
    work = f"Windows of {_WINDOW} steps from {_EPISODES} episodes, {len(keys)} fields"
    yield Row(work, "samples/s", scores[OURS], scores[THEIRS], 20)


def ragged(folder: Path, effort: Effort) -> Iterator[Row]:
    generator, path = np.random.default_rng(0), str(folder / "texts.h5")
    with h5py.File(path, "w") as file:
        file["starts"] = starts = np.append(0, generator.integers(10, 200, _TEXTS).cumsum())
        file["tokens"] = generator.integers(1, 50_000, starts[-1], np.int32)
        file["y"] = generator.integers(5, size=_TEXTS)
    dataset = HDF5Dataset(path, {"tokens": {"name": "tokens", "offsets": "starts"}, "y": "y"})
    pad = {"type": "safeloader::pad", "fields": ["tokens"]}
    _require_equal(dataset, Texts(path), BATCH, (pad, pad_texts))
    safe = partial(safe_loader, dataset, BATCH, collate_fn=pad)
    contenders = {
        THEIRS: theirs_in_workers(
            later_epochs(lambda: forked_loader(Texts(path), BATCH, collate_fn=pad_texts), effort)
        ),
        OURS: _ours(lambda count: later_epochs(partial(safe, count), effort)),
    }
    scores = compare(contenders, effort)
    yield Row(
        "Ragged rows of 10 to 200 tokens, padded", "samples/s", scores[OURS], scores[THEIRS], 10
    )


def _write_volumes(folder: Path) -> list[str]:
    """Copies of one scan: smooth 16-bit values with noise, and a mask of two regions."""
    folder.mkdir()
    waves = np.sin(np.indices((_SIDE,) * 3) / 15).sum(0)
    image = (300 * waves + np.random.default_rng(0).normal(0, 8, waves.shape)).astype(np.int16)
    with h5py.File(first := folder / "scan", "w") as file:
        for key, values in (("image", image), ("mask", (waves > 0.5).astype(np.uint8))):
            file.create_dataset(key, data=values, chunks=(_CHUNK,) * 3, compression="gzip")
    return [str(shutil.copy(first, folder / f"{number}.h5")) for number in range(_VOLUMES)]


def crops(folder: Path, effort: Effort) -> Iterator[Row]:
    """Their forked workers start anew for each epoch, as torch's do by default."""
    scans = _write_volumes(folder / "scans")

    def dataset(paths: list[str], at: str = "random") -> HDF5Dataset:
        crop = {"shape": [_CROP] * 3, "at": at}
        return HDF5Dataset(paths, ["image", "mask"], window="all", crop=crop, cache_bytes=1 << 30)

    def sampler(paths: list[str], each: int) -> RandomSampler:
        return RandomSampler(paths, num_samples=each * len(paths))

    def safe(paths: list[str], each: int, count: int) -> SafeDataLoader:
        return safe_loader(dataset(paths), _CROP_BATCH, count, sampler=sampler(paths, each))

    def first_epoch(paths: list[str], each: int, count: int) -> Setup:
        @contextmanager
        def setup() -> Iterator[Trial]:
            _rate(safe(paths[:1], 1, count))  # Starts the fork server.
            yield lambda: _rate(safe(paths, each, count))

        return setup

    def own(paths: list[str], each: int, persistent: bool = False) -> Contender:
        make = partial(
            forked_loader,
            Crops(paths, _CROP),
            _CROP_BATCH,
            persistent,
            sampler=sampler(paths, each),
        )
        return theirs_in_workers(later_epochs(make, effort, int(persistent)))

    _require_equal(dataset(scans, "center"), Crops(scans, _CROP, at_random=False), _CROP_BATCH)
    work = f"{_CROP}³ crops from gzip volumes"
    scores = compare({THEIRS: own(scans, 1), OURS: _ours(partial(first_epoch, scans, 1))}, effort)
    name = f"{work}, 1 of each: first epoch"
    yield Row(name, "samples/s", scores[OURS], scores[THEIRS], 3, floor=1)
    few, kept = scans[: _VOLUMES // 8], f"{THEIRS}, persistent"
    contenders = {
        THEIRS: own(few, _CROPS_OF_EACH),
        kept: own(few, _CROPS_OF_EACH, persistent=True),
        "first": _ours(partial(first_epoch, few, _CROPS_OF_EACH)),
        OURS: _ours(lambda count: later_epochs(partial(safe, few, _CROPS_OF_EACH, count), effort)),
    }
    scores, work = compare(contenders, effort), f"{work}, {_CROPS_OF_EACH} of each"
    first = replace(scores["first"], name=OURS)
    yield Row(f"{work}: first epoch", "samples/s", first, scores[THEIRS], 3)
    yield Row(f"{work}: later epochs", "samples/s", scores[OURS], scores[THEIRS], 8, [scores[kept]])


def _opening(folder: Path, unit: str, few: int) -> Row:
    """Few and ten times as many sources, each opened once: afterwards they would be remembered."""
    scores = []
    for count in (1, few, 10 * few):  # The first only warms up.
        groups, files = (count, 1) if unit == "groups" else (1, count)
        (place := folder / f"{count} {unit}").mkdir()
        model = _write_episodes(place / "model", [8] * groups, {"state": (4,)})
        for number in range(files):
            shutil.copyfile(model, place / f"{number}.h5")
        time.sleep(0.1)  # A file that has only just been written is waited for.
        start = time.perf_counter()
        HDF5Dataset(place / "*.h5", "state", groups="data/demo_*", window=4)
        scores.append(Score(f"{count:,} {unit}", (time.perf_counter() - start) / count * 1e6))
    _, tenth, many = scores
    work = f"Opening {many.name}: time for each"
    return Row(work, "µs", replace(many, name=OURS), tenth, 0.8, contest=False)


def many_groups(folder: Path, effort: Effort) -> Iterator[Row]:
    yield _opening(folder, "groups", 2_000)


def many_files(folder: Path, effort: Effort) -> Iterator[Row]:
    yield _opening(folder, "files", 300)


def index_memory(folder: Path, effort: Effort) -> Iterator[Row]:
    def kilobytes(steps: int) -> float:
        path = _write_episodes(folder / f"{steps} steps.h5", [steps] * _EPISODES, {"state": (4,)})
        tracemalloc.start()
        dataset = HDF5Dataset(path, "state", groups="data/demo_*", window=4)
        dataset.split({"train": 0.8, "test": 0.2}, "group")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / 1e3

    kilobytes(5)  # Warms up.
    tenth, many = Score("a tenth of the windows", kilobytes(500)), Score(OURS, kilobytes(5_000))
    yield Row(
        "Opening and splitting a million windows: memory", "KB", many, tenth, 0.9, contest=False
    )
