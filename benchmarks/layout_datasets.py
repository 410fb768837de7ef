"""A dataset class for each layout, as a competent user of h5py writes it.

Each worker opens a file once, and keeps its ``Dataset``s. Small arrays are held in memory.
"""

from typing import Any

import h5py
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset


class Windows(Dataset[Any]):
    def __init__(self, path: str, keys: list[str], window: int) -> None:
        self.path, self.keys, self.window = path, keys, window
        with h5py.File(path, "r") as file:
            names = sorted(file["data"], key=lambda name: int(name.split("_")[1]))
            lengths = {name: len(file["data"][name][keys[0]]) for name in names}
        self.index = [(n, row) for n, rows in lengths.items() for row in range(rows - window + 1)]
        self.file: Any = None
        self.kept: dict[str, dict[str, h5py.Dataset]] = {}

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: int) -> dict[str, Any]:
        name, row = self.index[index]
        if name not in self.kept:
            self.file = self.file or h5py.File(self.path, "r")
            self.kept[name] = {key: self.file["data"][name][key] for key in self.keys}
        return {key: stored[row : row + self.window] for key, stored in self.kept[name].items()}


class Texts(Dataset[Any]):
    def __init__(self, path: str) -> None:
        self.path = path
        with h5py.File(path, "r") as file:
            self.starts, self.labels = file["starts"][:].tolist(), file["y"][:].tolist()
        self.tokens: Any = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.tokens is None:
            self.tokens = h5py.File(self.path, "r")["tokens"]
        tokens = self.tokens[self.starts[index] : self.starts[index + 1]]
        return torch.from_numpy(tokens), self.labels[index]


def pad_texts(items: list[tuple[torch.Tensor, int]]) -> dict[str, torch.Tensor]:
    tokens, labels = zip(*items, strict=True)
    return {
        "tokens": pad_sequence(list(tokens), batch_first=True),
        "tokens_length": torch.tensor([len(row) for row in tokens]),
        "y": torch.tensor(labels),
    }


class Crops(Dataset[Any]):
    def __init__(self, paths: list[str], size: int, at_random: bool = True) -> None:
        self.paths, self.size, self.at_random = paths, size, at_random
        self.kept: dict[int, dict[str, h5py.Dataset]] = {}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index not in self.kept:
            file = h5py.File(self.paths[index], "r")
            self.kept[index] = {key: file[key] for key in ("image", "mask")}
        slack = np.subtract(self.kept[index]["image"].shape, self.size)
        corner = np.random.randint(slack + 1) if self.at_random else slack // 2
        region = tuple(slice(at, at + self.size) for at in corner)
        return {key: stored[region] for key, stored in self.kept[index].items()}
