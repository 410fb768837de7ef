"""Steps whose dataset has no __len__."""

import h5py
import torch
from tango import Step

from tango_safeloader import SafeLoaderStep


class Bare(torch.utils.data.Dataset):
    def __init__(self, path):
        self.file = h5py.File(path, "w")

    def __getitem__(self, index):
        return None


@Step.register("plain")
class Plain(SafeLoaderStep):
    def run(self) -> None:
        list(torch.utils.data.DataLoader(Bare("a.h5"), num_workers=2))


@Step.register("safe")
class Safe(SafeLoaderStep):
    def run(self) -> None:
        list(self.dataloader(Bare("b.h5"), num_workers=2))
