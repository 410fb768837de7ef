"""A step of one's own, whose dataset holds an open file and a lambda."""

from collections.abc import Callable

import h5py
import numpy as np
import torch
from tango import Step

from tango_safeloader import SafeLoaderStep


class Scans(torch.utils.data.Dataset):
    def __init__(self, file: h5py.File, transform: Callable[[np.ndarray], np.ndarray]) -> None:
        self.file = file
        self.transform = transform

    def __len__(self) -> int:
        return len(self.file["images"])

    def __getitem__(self, index: int) -> np.ndarray:
        return self.transform(self.file["images"][index])


@Step.register("pixel_spread")
class PixelSpread(SafeLoaderStep[float]):
    def run(self, path: str) -> float:
        with h5py.File(path) as file:
            scans = Scans(file, transform=lambda image: image - image.mean())
            spreads = [batch.std(dim=(1, 2)) for batch in self.dataloader(scans, batch_size=64)]
        spread = torch.cat(spreads).mean().item()
        print(f"Mean spread of {sum(map(len, spreads))} images: {spread:.3f}")
        return spread
