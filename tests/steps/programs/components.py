"""Callbacks, steps and models for the configs that train."""

import os
import pathlib
import time

import torch
import toy
from tango import Step
from tango.common import DatasetDict
from tango.integrations.torch import Model, TrainCallback


@TrainCallback.register("stall")
class Stall(TrainCallback):
    def pre_batch(self, step, epoch, batch):
        if step == int(os.environ.get("STALL_AT", -1)):
            pathlib.Path("stalled").touch()
            time.sleep(600)


@Step.register("with_lambda")
class WithLambda(Step):
    CACHEABLE = False

    def run(self, data: DatasetDict) -> DatasetDict:
        def wrap(rows):
            return toy.Calls(lambda index: rows[index], len(rows))

        return DatasetDict({name: wrap(rows) for name, rows in data.items()})


class Fixed(Model):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, x, y):
        return {"loss": torch.nn.functional.cross_entropy(self.layer(x), y)}
