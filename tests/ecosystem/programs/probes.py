"""What the programs share. Each item tells which process read it."""

import os

import h5py
import torch
from tango.format import JsonFormat

from tango_safeloader import safeloader_step


def json_step(function):
    return safeloader_step(format=JsonFormat())(function)


class Rows(torch.utils.data.Dataset):
    """Holds an open file, and by default a lambda, which only the package's workers accept."""

    def __init__(self, path, with_lambda=True):
        self.file = h5py.File(path)
        self.convert = (lambda row: torch.tensor(row)) if with_lambda else torch.tensor

    def __len__(self):
        return len(self.file["x"])

    def __getitem__(self, index):
        x = self.convert(self.file["x"][index])
        return {"x": x, "index": index, "noise": torch.rand(()), "pid": os.getpid()}


class WithPid(torch.utils.data.Dataset):
    def __init__(self, dataset, read):
        self.dataset, self.read = dataset, read

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return {**self.read(self.dataset, index), "pid": os.getpid()}


def summary(batches):
    """Each key's values as one list, and under "workers" how many other processes read them."""
    columns = {}
    for batch in batches:
        for key, values in batch.items():
            columns.setdefault(key, []).extend(torch.as_tensor(values).tolist())
    columns["workers"] = len(set(columns.pop("pid")) - {os.getpid()})
    return columns
