"""The files that are read. Each row carries its number, so any batch can be checked."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

BATCH = 64
VECTORS, IMAGES = 200_000, 12_800
IMAGE_SHAPE = (3, 64, 64)
_WRITTEN_AT_ONCE = 3_200


@cache
def _vectors() -> np.ndarray:
    return np.random.default_rng(0).random((20_000, 128), np.float32)


@cache
def _images() -> np.ndarray:
    """Gradients with noise, which gzip shrinks about as much as it does photographs."""
    noise = np.random.default_rng(0).integers(0, 8, (_WRITTEN_AT_ONCE, *IMAGE_SHAPE), np.uint8)
    return noise + np.linspace(0, 240, IMAGE_SHAPE[-1]).astype(np.uint8)


def numbers_of(rows: np.ndarray) -> np.ndarray:
    """The number that each row has in its first four bytes."""
    return rows.reshape(len(rows), -1).view(np.int32)[:, 0]


def augment(item: dict[str, Any]) -> dict[str, Any]:
    """Crop, flip and normalize an image, by choices that follow from its row number."""
    image = item["x"]
    row = int(numbers_of(image[None])[0])
    top, left = row % 9, row // 9 % 9
    crop = image[:, top : top + 56, left : left + 56][:, :, :: 1 if row % 2 else -1]
    values = crop.astype(np.float32, order="C")
    values -= values.mean()
    values /= values.std()
    return {"x": values, "row": row}


@dataclass(frozen=True)
class Source:
    path: str
    """The file that peers read."""
    length: int
    images: bool

    @property
    def our_path(self) -> str:
        """A copy, so that processes forked for peers inherit nothing that HDF5 holds for us."""
        return f"{self.path}.copy"

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        pool = _images() if self.images else _vectors()
        rows = pool[numbers % len(pool)]
        numbers_of(rows)[:] = numbers
        return rows

    def verify(self, batch: dict[str, Any], transform: Callable[..., Any] | None) -> np.ndarray:
        """Raise unless the batch has the right values. Return its row numbers."""
        values = np.asarray(batch["x"])
        numbers = np.asarray(batch["row"]) if transform else numbers_of(values).copy()
        wanted = self.rows(numbers)
        if transform:
            wanted = np.stack([transform({"x": row})["x"] for row in wanted])
        if values.dtype != wanted.dtype or values.tobytes() != wanted.tobytes():
            raise AssertionError(f"Wrong values for rows {numbers} of {self.path}.")
        return numbers


@cache
def vectors(folder: Path, length: int = VECTORS) -> Source:
    return _write(Source(str(folder / f"vectors-{length}.h5"), length, images=False))


@cache
def images(folder: Path, chunk_rows: int | str | None = None, length: int = IMAGES) -> Source:
    """Contiguous; or gzip, with so many rows a chunk or with the chunks that h5py picks."""
    source = Source(str(folder / f"images-{chunk_rows}-{length}.h5"), length, images=True)
    if chunk_rows is None:
        return _write(source)
    chunks = True if chunk_rows == "auto" else (chunk_rows, *IMAGE_SHAPE)
    return _write(source, chunks=chunks, compression="gzip", compression_opts=1)


def _write(source: Source, **storage: Any) -> Source:
    sample = source.rows(np.arange(1))
    with h5py.File(source.path, "w") as file:
        shape = (source.length, *sample.shape[1:])
        stored = file.create_dataset("x", shape, sample.dtype, **storage)
        for first in range(0, source.length, _WRITTEN_AT_ONCE):
            stop = min(first + _WRITTEN_AT_ONCE, source.length)
            stored[first:stop] = source.rows(np.arange(first, stop))
    shutil.copyfile(source.path, source.our_path)
    return source
