"""A stock step that loads from a file that it still has open for writing."""

import h5py
import torch
import toy
from tango import Step


class Squares(torch.utils.data.Dataset):
    def __init__(self, path):
        self.file = h5py.File(path, "w")
        self.file["x"] = [i * i for i in range(8)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        toy.note_pid()
        return self.file["x"][index]


@Step.register("load")
class Load(Step):
    def run(self) -> None:
        loader = torch.utils.data.DataLoader(Squares("squares.h5"), num_workers=2)
        print("read", [batch.item() for batch in loader])
