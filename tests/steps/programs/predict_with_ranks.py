"""Predicts from Python, with one process and with several, and prints what each stored."""

import json

import h5py
import torch
import toy
from tango import Step
from tango.common import DatasetDict, Lazy
from tango.integrations.torch import DataLoader, Model

import tango_safeloader  # noqa: F401


class Twice(Model):
    def forward(self, x):
        return {"twice": 2 * x}


def item(index):
    if index in (0, 5):
        raise OSError("damaged")
    return {"x": torch.rand(()), "name": f"row {index}", "tokens": torch.arange(index // 4).numpy()}


def predict(ranks, rows, skip_errors):
    step = Step.by_name("safeloader::predict")(
        model=Twice(),
        dataset_dict=DatasetDict({"test": toy.Calls(item, rows)}),
        dataloader=Lazy(DataLoader, batch_size=4, skip_errors=skip_errors),
        keep=["name", "tokens"],
        device_count=ranks,
    )
    with h5py.File(step.result()) as file:
        rows = {key: [str(row) for row in file[key][:]] for key in file}
        return {**rows, "skipped": file.attrs["skipped"].tolist()}


if __name__ == "__main__":
    found = {"one": predict(1, 7, 2), "more than the batches": predict(3, 7, 2)}
    try:
        predict(2, 8, 1)
    except ValueError as error:
        found["over the limit"] = str(error)
    with open("found.json", "w") as file:
        json.dump(found, file)
