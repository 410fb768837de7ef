"""Runs predict or map with room for a fraction of the result."""

import resource
import sys

import torch
import toy
from tango import Step
from tango.common import DatasetDict, Lazy
from tango.integrations.torch import DataLoader, Model
from tango.workspaces import LocalWorkspace

import tango_safeloader  # noqa: F401


class Wide(Model):
    def forward(self, x):
        return {"wide": torch.ones(len(x), 2000)}


keys = {
    "predict": {"model": Wide(), "dataloader": Lazy(DataLoader, batch_size=32)},
    "map": {"transform": lambda item: {"wide": torch.ones(2000)}},
}[sys.argv[1]]
data = DatasetDict({"test": toy.Calls(lambda index: {"x": index}, 1500)})
step = Step.by_name(f"safeloader::{sys.argv[1]}")(dataset_dict=data, **keys)
resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))
step.result(LocalWorkspace("space"))
