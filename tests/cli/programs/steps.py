"""Steps that must never run, and a dataset that can be made with several faults."""

import os

import h5py
import toy
from tango import Step
from tango.common import FromParams, Lazy
from tango.integrations.torch import DataLoader

from tango_safeloader import SafeLoaderStep

print("noise from an import")


class Data(toy.Calls, FromParams):
    def __init__(self, kind: str):
        file = h5py.File("rows.h5")
        functions = {"pid": lambda i: os.getpid(), "rows": lambda i: {"x": file["x"][i]}}
        super().__init__(functions.get(kind, int), parts={"[red]key[/]": file["y"]})
        if kind == "lost":
            raise KeyError(kind)
        if kind == "bad":
            self.parts["[/]"] = (i for i in ())


@Step.register("stock")
class Stock(Step):
    def run(self, dataset: Data, loader: Lazy[DataLoader]) -> Data:
        raise AssertionError("a step ran")


@Step.register("safe")
class Safe(SafeLoaderStep, Stock):
    pass
