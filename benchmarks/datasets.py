"""Datasets as people write them. Stock workers import this, so it leaves our package out."""

import os
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

Transform = Callable[[dict[str, Any]], dict[str, Any]]


class Recipe(Dataset[Any]):
    """The usual advice: each worker opens the file on first use, and keeps the Dataset."""

    def __init__(
        self, path: str, length: int, transform: Transform | None = None, **options: Any
    ) -> None:
        self.path, self.length, self.transform, self.options = path, length, transform, options
        self.kept: Any = None

    def __len__(self) -> int:
        return self.length

    def stored(self) -> h5py.Dataset:
        if self.kept is None:
            self.kept = h5py.File(self.path, "r", **self.options)["x"]
        return self.kept

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = {"x": self.stored()[index]}
        return self.transform(item) if self.transform else item

    def batch(self, indices: list[int]) -> dict[str, np.ndarray]:
        """The fastest that h5py gets, for loaders that take a function of a whole batch."""
        stored, indices = self.stored(), sorted(indices)
        rows = [stored[index] for index in indices] if stored.chunks else stored[indices]
        if self.transform is None:
            return {"x": np.asarray(rows)}
        items = [self.transform({"x": row}) for row in rows]
        return {key: np.array([item[key] for item in items]) for key in items[0]}


class Pickled(Recipe):
    """The same with h5pickle, whose Dataset can be sent to workers."""

    def __init__(self, *args: Any, **options: Any) -> None:
        import h5pickle

        super().__init__(*args, **options)
        self.kept = h5pickle.File(self.path, "r", **self.options)["x"]


class Unchanged(Dataset[Any]):
    """What people write first."""

    def __init__(self, path: str) -> None:
        self.f = h5py.File(path, "r")

    def __len__(self) -> int:
        return len(self.f["x"])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": self.f["x"][index]}


class InMemory(Dataset[Any]):
    def __init__(self, array: np.ndarray, names: list[str] | None = None) -> None:
        self.array, self.names = array, names

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": self.array[index]}


class Blank(Dataset[Any]):
    """An item is a whole batch that costs nothing to make. It has its number at both ends."""

    def __init__(self, length: int, size: int) -> None:
        self.length, self.size = length, size

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        values = np.empty(self.size // 8, np.int64)
        values[0] = values[-1] = index
        return torch.from_numpy(values)


def only_item(items: list[Any]) -> Any:
    return items[0]


def collate_with_process(items: list[Any]) -> tuple[Any, int]:
    return default_collate(items), os.getpid()
