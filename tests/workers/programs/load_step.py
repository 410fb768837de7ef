import json
import os
import pathlib
import random

import h5py
import numpy as np
import torch

from tango_safeloader import HDF5Dataset, SafeDataLoader, safeloader_step


def facts():
    linux = hasattr(os, "memfd_create") or hasattr(os, "sched_getaffinity")
    return {"pid": os.getpid(), "linux": linux}


def columns(batches):
    return {key: [v for batch in batches for v in batch[key].tolist()] for key in batches[0]}


def hdf5():
    images = np.random.default_rng(0).integers(256, size=(64, 256, 256), dtype="uint8")
    with h5py.File("scans.h5", "w") as file:
        file.create_dataset("images", data=images, chunks=(4, 256, 256), compression="gzip")
        file["rows"] = np.arange(64)

    def draw(item):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return {**item, **facts(), "noise": noise}

    dataset = HDF5Dataset("scans.h5", {"image": "images", "row": "rows"}, transform=draw)
    seen = {}
    for workers in (0, 2):
        loader = SafeDataLoader(
            dataset, 16, shuffle=True, seed=1, num_workers=workers, persistent_workers=True
        )
        seen[workers] = []
        for _ in range(2):
            batches = list(loader)  # A megabyte each, far more than a socket holds.
            for batch in batches:
                batch["right"] = (batch.pop("image").numpy() == images[batch["row"]]).all((1, 2))
            seen[workers].append(columns(batches))
    return {"epochs": seen, "method": loader._context.get_start_method()}


def handles():
    np.save("numbers.npy", np.arange(8))
    pathlib.Path("bytes.bin").write_bytes(bytes(range(8)))

    class Stores(torch.utils.data.Dataset):
        def __init__(self):
            self.rows, self.file = h5py.File("scans.h5")["rows"], open("bytes.bin", "rb")
            self.mapped, self.large = np.load("numbers.npy", mmap_mode="r"), np.arange(1 << 20)

        def __len__(self):
            return 8

        def __getitem__(self, i):
            self.file.seek(i)
            values = [self.rows[i], self.file.read(1)[0], self.mapped[i], self.large[i]]
            return {"values": np.array(values), **facts()}

    return columns(list(SafeDataLoader(Stores(), 2, num_workers=2)))


@safeloader_step()
def load():
    automatic = SafeDataLoader(range(4), num_workers="auto").num_workers
    seen = {"parent": facts(), "auto": automatic, "hdf5": hdf5(), "handles": handles()}
    pathlib.Path("seen.json").write_text(json.dumps(seen))
