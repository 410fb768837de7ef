"""Ranks load from a dataset that holds a module. Arguments: a file, and with or without."""

import sys

import h5py
import torch
import toy
from torch.utils.data import DataLoader, DistributedSampler

if sys.argv[2] == "with":
    import tango_safeloader  # noqa: F401


class Patches(torch.utils.data.Dataset):
    def __init__(self, path):
        self.h5py, self.path = h5py, path

    def __len__(self):
        return 8

    def __getitem__(self, index):
        toy.note_pid()
        with self.h5py.File(self.path) as file:
            return file["x"][index, 0]


def rank(number, path):
    first = DataLoader(Patches(path), batch_size=2, num_workers=1)
    second = DataLoader(
        first.dataset,
        batch_size=first.batch_size,
        num_workers=first.num_workers,
        pin_memory=first.pin_memory,
        sampler=DistributedSampler(first.dataset, 2, number, shuffle=False),
    )
    sys.stdout.write(f"rank {number} {torch.cat(list(second)).tolist()}\n")


if __name__ == "__main__":
    torch.multiprocessing.spawn(rank, (sys.argv[1],), nprocs=2)
