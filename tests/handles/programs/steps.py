"""Stock steps that hold open HDF5 files, and do not import tango_safeloader."""

import h5py
import numpy as np
import torch
import toy
from tango import Step
from tango.common import DatasetDict, FromParams, Lazy
from tango.integrations.torch import DataLoader, Model


@Model.register("linear")
class Linear(Model):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, x, y):
        return {"loss": torch.nn.functional.cross_entropy(self.layer(x), y)}


def written(path):
    file = h5py.File(path, "w", libver="latest")
    file["x"] = np.arange(48, dtype="float32").reshape(16, 3)
    file["y"] = np.arange(16) % 2
    file.attrs["unit"] = "mm"
    return DatasetDict({"train": toy.Rows(file)})


@Step.register("write")
class Write(Step):
    def run(self) -> DatasetDict:
        print("writing")
        return written("relative.h5")


@Step.register("write_again")
class WriteAgain(Write):
    CACHEABLE = False


@Step.register("write_apart")
class WriteApart(WriteAgain):
    def run(self) -> DatasetDict:
        return written(self.work_dir.parent / self.work_dir.name.replace(".", "_"))


@Step.register("total")
class Total(Step):
    def run(self, data: DatasetDict, tag: str) -> None:
        rows = data["train"]
        print(tag, sum(rows[i]["x"].sum().item() for i in range(16)), rows.attributes["unit"])


class Opened(toy.Rows, FromParams):
    def __init__(self, path: str):
        super().__init__(h5py.File(path))


@Step.register("first_row")
class FirstRow(Step):
    def run(self, rows: Opened) -> list:
        print("computed", rows[0]["x"].tolist())
        return rows[0]["x"].tolist()


@Step.register("open")
class Open(Step):
    CACHEABLE = False

    def run(self) -> toy.Rows:
        return toy.Rows(h5py.File("rows.h5"))


@Step.register("count")
class Count(Step):
    def run(self, loader: Lazy[DataLoader]) -> None:
        print("total", sum(batch["x"].sum().item() for batch in loader.construct()))
