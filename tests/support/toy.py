"""Datasets that the tests' programs import. This module does not import tango_safeloader."""

import os
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info


def note_pid():
    if get_worker_info() is not None and "TEST_PIDS" in os.environ:
        folder = Path(os.environ["TEST_PIDS"])
        folder.mkdir(exist_ok=True)
        (folder / str(os.getpid())).touch()


class Calls(Dataset):
    """Item i is function(i)."""

    def __init__(self, function, length=8, **attributes):
        self.function, self.length = function, length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        note_pid()
        return self.function(index)


class Rows(Dataset):
    """The usual hand-written dataset over an open HDF5 file."""

    def __init__(self, file):
        self.file, self.labels, self.attributes = file, file["y"], file.attrs

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        note_pid()
        return {"x": torch.as_tensor(self.file["x"][index]), "y": int(self.labels[index])}


class Noisy(Dataset):
    """Draws from every kind of generator."""

    shared_by_class = np.random.default_rng(5)

    def __init__(self, length=12):
        self.length = length
        self.nested = {"a": [np.random.default_rng(0)], "b": (np.random.RandomState(0),)}
        self.python, self.torch = random.Random(0), torch.Generator().manual_seed(0)
        self.other = np.random.Generator(np.random.Philox(0))
        self.bound = np.random.rand

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        draws = [
            random.random(),
            np.random.randn(),
            torch.rand(()).item(),
            self.bound(),
            self.nested["a"][0].random(),
            self.nested["b"][0].randn(),
            self.python.gauss(0, 1),
            torch.rand((), generator=self.torch, dtype=torch.float64).item(),
            self.other.random(),
            self.shared_by_class.random(),
            MODULE_GENERATOR.random(),
        ]
        return {"index": index, "draws": np.array(draws)}


MODULE_GENERATOR = np.random.default_rng(6)


def jitter(item, scale=0.1):
    note_pid()
    return {**item, "x": item["x"] + np.float32(scale * np.random.randn())}


def mark_worker(worker_id, prefix="worker"):
    os.environ["TEST_WORKER"] = f"{prefix} {worker_id}"
