"""Callbacks, steps and models for the configs that train."""

import os
import pathlib
import time

import h5py
import torch
import toy
from tango import Step
from tango.common import DatasetDict
from tango.integrations.torch import Model, TrainCallback


def stall():
    pathlib.Path("stalled").touch()
    time.sleep(600)


@TrainCallback.register("stall")
class Stall(TrainCallback):
    def pre_batch(self, step, epoch, batch):
        if str(step) == os.environ.get("STALL_AT"):
            stall()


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


class Embedder(Model):
    """It has dropout, so that its weights depend on the random streams being restored too."""

    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)

    def forward(self, x, y):
        if not self.training and os.environ.get("STALL_AT") == "predict" and x[0, 0] > 10:
            stall()
        embedding = self.body(x)
        logits = self.head(torch.nn.functional.dropout(embedding, 0.3, self.training))
        loss = torch.nn.functional.cross_entropy(logits, y)
        return {"loss": loss, "embedding": embedding, "mean_y": y.double().mean()}


def noted(item):
    """Writes down each row that is read, and adds noise to all but its first number."""
    toy.note_pid()
    with open(f"read-{os.getpid()}.txt", "a") as file:
        print(item["id"], file=file)
    noise = torch.rand(3).numpy() * [0, 1, 1]
    return {"x": (item["x"] + noise).astype("float32"), "y": item["y"]}


@Step.register("summary")
class Summary(Step):
    CACHEABLE = False

    def run(self, model: Model, metrics: dict, rows: DatasetDict, path: str) -> None:
        items = [{key: torch.tensor(value) for key, value in row.items()} for row in rows["train"]]
        columns = torch.utils.data.default_collate(items)
        with h5py.File(path) as file:
            skipped = file.attrs["skipped"].tolist()
        torch.save([model.state_dict(), metrics, columns, skipped], "summary.pt")
