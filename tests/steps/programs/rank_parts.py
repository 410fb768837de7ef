"""Data, a model and callbacks for runs on several ranks."""

import multiprocessing
import os
import pathlib
import signal
import time

import torch
import torch.distributed as dist
from harness import wait_until
from tango import Step
from tango.common import DatasetDict
from tango.integrations.torch import Model, StopEarly, TrainCallback


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


@Model.register("normed")
class Normed(Model):
    """It has buffers, for which DDP's forward() waits for every rank, and it draws in eval too."""

    def __init__(self):
        super().__init__()
        self.norm, self.layer = torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2)

    def forward(self, x, y):
        if "NOTE_ROWS" in os.environ:
            with open(f"{'train' if self.training else 'val'}{rank()}.txt", "a") as file:
                print(*x[:, 0].int().tolist(), file=file)
        logits = self.layer(torch.nn.functional.dropout(self.norm(x), 0.2, self.training))
        loss = torch.nn.functional.cross_entropy(logits, y)
        return {"loss": loss, "logits": logits, "row": x[:, 0].mean(), "drawn": torch.rand(())}


@TrainCallback.register("mishap")
class Mishap(TrainCallback):
    """MISHAP is "what step rank"."""

    def pre_batch(self, step, epoch, batch):
        what, *where = os.environ.get("MISHAP", "none").split()
        if where != [str(step), str(rank())]:
            return
        if what == "stall":
            pathlib.Path("stalled").touch()
            time.sleep(600)
        elif what == "tell":  # As a scheduler that signals only the command.
            told, stock = [], signal.getsignal(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, lambda *arguments: told.append(stock(*arguments)))
            os.kill(multiprocessing.parent_process().pid, signal.SIGUSR1)
            wait_until(lambda: told, seconds=60)
        elif what in ("error", "stop"):
            raise StopEarly if what == "stop" else KeyError("of the user's")
        else:
            os.kill(os.getpid(), getattr(signal, what))


@TrainCallback.register("summing")
class Summing(TrainCallback):
    """It keeps the figure's total over all ranks itself."""

    total = 0

    def post_val_batch(self, step, val_step, epoch, outputs):
        dist.all_reduce(count := torch.tensor(len(outputs["logits"])))
        outputs["row"] = self.total = self.total + count.item() / dist.get_world_size()


class Uneven(torch.utils.data.IterableDataset):
    """Rank 0 gets the rows below 12, and rank 1 the four others."""

    def __init__(self, splits):
        self.splits = splits

    def __len__(self):
        return 16

    def __iter__(self):
        rows = (range(12), range(12, 16))[rank()] if self.splits else range(16)
        return ({"x": torch.full((3,), float(row)), "y": row % 2} for row in rows)


@Step.register("streams")
class Streams(Step):
    CACHEABLE = False

    def run(self) -> DatasetDict:
        return DatasetDict({"train": Uneven(True), "validation": Uneven(False)})


@Step.register("failing")
class Failing(Step):
    def run(self) -> None:
        assert "RANK" not in os.environ
        raise KeyError("of an ordinary step")
