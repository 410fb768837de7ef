import os
from pathlib import Path

import h5py
import numpy as np
import torch
from probes import Rows, json_step, summary
from tango import step
from tango.format import JsonFormat
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split
from torchvision.datasets import PCAM
from torchvision.transforms import v2

from tango_safeloader import HDF5Dataset, SafeDataLoader


def small_pcam(**options):
    """Sixteen patches in PCAM's layout. Every pixel of patch i is 10 * i."""
    folder = Path("pcam")
    if not folder.exists():
        folder.mkdir()
        with h5py.File(folder / "camelyonpatch_level_2_split_train_x.h5", "w") as file:
            file["x"] = np.arange(0, 160, 10, "uint8").repeat(96 * 96 * 3).reshape(16, 96, 96, 3)
        with h5py.File(folder / "camelyonpatch_level_2_split_train_y.h5", "w") as file:
            file["y"] = (np.arange(16, dtype="uint8") % 2).reshape(16, 1, 1, 1)
    dataset = PCAM(".", **options)
    dataset.h5py = h5py  # As older releases of torchvision do.
    return dataset


def pcam_batch(items):
    images, labels = zip(*items, strict=True)
    values = [int(np.asarray(image).mean()) for image in images]
    return {"value": values, "label": labels, "pid": [os.getpid()]}


@step(format=JsonFormat())
def pcam_unchanged():
    return summary(DataLoader(small_pcam(), 4, num_workers=2, collate_fn=pcam_batch))


@json_step
def pcam_with_lambdas():
    dataset = small_pcam(
        transform=v2.Compose([v2.PILToTensor(), v2.RandomCrop(8), v2.Lambda(lambda x: x + 1)]),
        target_transform=lambda label: -label,
    )
    return summary(SafeDataLoader(dataset, 4, collate_fn=pcam_batch))


@json_step
def augmented(workers: int):
    with h5py.File(f"images{workers}.h5", "w") as file:
        file["images"] = np.arange(64, dtype="uint8").reshape(1, 1, 8, 8).repeat(16, 0)
    augment = v2.Compose([torch.tensor, v2.ToImage(), v2.RandomCrop(4), v2.RandomHorizontalFlip()])
    dataset = HDF5Dataset(
        f"images{workers}.h5",
        {"image": "images"},
        transform=lambda item: {"image": augment(item["image"]), "pid": os.getpid()},
    )
    return summary(SafeDataLoader(dataset, 4, num_workers=workers))


@json_step
def composed(path: str):
    both = ConcatDataset([Subset(Rows(path), range(16)), Subset(Rows(path), range(16, 32))])
    parts = random_split(both, [24, 8], torch.Generator().manual_seed(0))
    return [{**summary(SafeDataLoader(part, 4)), "wanted": list(part.indices)} for part in parts]
