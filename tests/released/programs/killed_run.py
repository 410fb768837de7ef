"""Trains in the workspace WORKSPACE, and prints the weights. It is killed before step KILL_AT.

killed_run.py WORKSPACE [KILL_AT]
"""

import os
import signal
import sys

import numpy as np
import torch
from tango import Step
from tango.common import DatasetDict, Params
from tango.integrations.torch import TrainCallback
from tango.workspaces import LocalWorkspace

import tango_safeloader  # noqa: F401


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"x": torch.tensor([index, np.random.rand()]), "y": index % 2}


class Data(Step):
    CACHEABLE = False

    def run(self):
        return DatasetDict({"train": Noisy()})


@TrainCallback.register("kill")
class Kill(TrainCallback):
    def pre_batch(self, step, epoch, batch):
        print("step", step, flush=True)
        if sys.argv[2:] == [str(step)]:
            os.kill(os.getpid(), signal.SIGKILL)


config = {
    "type": "safeloader::train",
    "dataset_dict": Data(),
    "model": {"type": "tango_safeloader.demo.Classifier", "classes": 2, "hidden": 4},
    "training_engine": {"optimizer": {"type": "torch::SGD", "lr": 0.1, "momentum": 0.9}},
    "train_dataloader": {"batch_size": 2, "shuffle": True},
    "train_steps": 12,
    "checkpoint_every": 1,
    "callbacks": [{"type": "kill"}],
    "num_workers": 1,
}
model = Step.from_params(Params(config), step_name="train").result(LocalWorkspace(sys.argv[1]))
print("weights", [weights.tolist() for weights in model.state_dict().values()])
