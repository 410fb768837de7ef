"""Trains in the workspace WORKSPACE, and prints the weights. It is killed before step KILL_AT.

killed_run.py WORKSPACE [KILL_AT]

The variable KEYS may hold more keys for the step, as JSON.
"""

import json
import os
import signal
import sys

import numpy as np
import torch
from tango import Step
from tango.common import DatasetDict, Params
from tango.integrations.torch import Model
from tango.workspaces import LocalWorkspace

from tango_safeloader.demo import Classifier


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"x": torch.tensor([index, np.random.rand()]), "y": index % 2}


class Data(Step):
    CACHEABLE = False

    def run(self):
        return DatasetDict({"train": Noisy(), "validation": Noisy()})


@Model.register("mortal")
class Mortal(Classifier):
    """It counts its steps in a buffer, so that a checkpoint has the count."""

    def __init__(self):
        super().__init__(classes=2, hidden=4)
        self.register_buffer("step", torch.tensor(0))

    def forward(self, x, y):
        if not self.training:  # Each validation is the best so far.
            return {"loss": -self.step.double()}
        print("step", step := self.step.item(), flush=True)
        if sys.argv[2:] == [str(step)]:
            os.kill(os.getpid(), signal.SIGKILL)
        self.step += 1
        return super().forward(x, y)


config = {
    "type": "safeloader::train",
    "dataset_dict": Data(),
    "model": {"type": "mortal"},
    "training_engine": {"optimizer": {"type": "torch::SGD", "lr": 0.1, "momentum": 0.9}},
    "train_dataloader": {"batch_size": 2, "shuffle": True},
    "train_steps": 12,
    "checkpoint_every": 1,
    "num_workers": 1,
    **json.loads(os.getenv("KEYS", "{}")),
}
model = Step.from_params(Params(config), step_name="train").result(LocalWorkspace(sys.argv[1]))
print("weights", [weights.tolist() for weights in model.state_dict().values()])
