"""Models, datasets and steps for the configs that the commands are given."""

import os
import time

import numpy as np
import torch
import toy
from tango import Step
from tango.common import DatasetDict
from tango.integrations.torch import Model, TrainCallback


@Model.register("net")
class Net(Model):
    def __init__(self, width: int = 3):
        super().__init__()
        if width < 0:
            raise ValueError("a negative width")
        self.scale = torch.ones(1).numpy()  # This fails on the meta device.
        self.layer = torch.nn.Linear(width, 1)

    def forward(self, x, y):
        return {"loss": self.layer(x).mean(), "first": x[:, 0]}


@TrainCallback.register("rename")
class Rename(TrainCallback):
    def __init__(self, *args, **kwargs):
        self.old = kwargs.pop("old")
        super().__init__(*args, **kwargs)

    def pre_batch(self, step, epoch, batch):
        batch[0]["x"] = batch[0].pop(self.old)


def item_in_worker_only(index):
    return {"x": torch.ones(3), "y": len(os.environ["TEST_WORKER"])}


def in_worker_only():
    return toy.Calls(item_in_worker_only)


class Slow(torch.utils.data.Dataset):
    """Reading takes 1 ms for each sample, the transform 4 ms, and collation 2 ms."""

    def __init__(self):
        self.transform = lambda item: time.sleep(0.004) or item

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.001)
        return self.transform({"x": torch.ones(3), "y": index})


def collate_slowly(items):
    time.sleep(0.002 * len(items))
    return torch.utils.data.default_collate(items)


@Step.register("make")
class Make(Step):
    def run(self) -> int:
        return 50


@Step.register("open")
class Open(Step):
    CACHEABLE = False

    def run(self, rows: int) -> DatasetDict:
        return DatasetDict({"test": [], "train": torch.utils.data.Subset(Slow(), range(rows))})


def noisy_item(index):
    return {"x": np.random.default_rng().random(3, "float32"), "y": index}


def noisy():
    return toy.Calls(noisy_item)


class Layered(torch.utils.data.Dataset):
    def __init__(self):
        self.transforms = torch.nn.Sequential(torch.nn.ReLU())

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"x": self.transforms[0](torch.ones(3)), "y": index}
