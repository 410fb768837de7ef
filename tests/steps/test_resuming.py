"""safeloader::train, stopped and started again in this process."""

import random
from fractions import Fraction

import pytest
import torch
from tango.common.exceptions import ConfigurationError
from tango.integrations.torch import Sampler, TrainCallback

from tests.steps.running import run_step

pytestmark = pytest.mark.slow

history = []
"""What was read and trained on, in order."""
stop_at = []


class Rows(torch.utils.data.Dataset):
    def __init__(self, name, length, damaged=()):
        self.name, self.length, self.damaged = name, length, damaged

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        history.append((self.name, index))
        if index in self.damaged:
            raise OSError("damaged")
        return {"x": torch.tensor([index, random.random()]), "y": index % 2}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return ({"x": torch.tensor([n, self.generator.random()]), "y": n % 2} for n in range(9))


class StatefulStream(torch.utils.data.IterableDataset):
    """Its state is of a type that torch.load refuses."""

    def __init__(self):
        self.count = Fraction(0)

    def __iter__(self):
        while True:
            history.append(("train", row := int(self.count)))
            self.count += 1
            yield {"x": torch.tensor([row, random.random()]), "y": row % 2}
            if self.count % 9 == 0:
                return

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@TrainCallback.register("tests::meddle")
class Meddle(TrainCallback):
    def pre_epoch(self, step, epoch):
        self.train_dataloader.set_epoch(10 * epoch + 5)


@Sampler.register("tests::rotating")
class Rotating(Sampler):
    """Each pass differs from the last, and nothing can save or set its state."""

    def __init__(self, data_source):
        self.indices = list(range(len(data_source)))

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.indices = self.indices[3:] + self.indices[:3]
        return iter(self.indices)


@TrainCallback.register("tests::record")
class Record(TrainCallback):
    def pre_epoch(self, step, epoch):
        history.append(("epoch", (step, epoch)))

    def pre_batch(self, step, epoch, batch):
        if step in stop_at:
            raise KeyboardInterrupt
        history.append(("step", (step, epoch, [part["x"].tolist() for part in batch])))

    def post_val_loop(self, step, epoch, val_metric, best_val_metric):
        history.append(("validated", (step, val_metric)))


def train(folder, stop=None, dataset=lambda: Rows("train", 10), loader=(), **keys):
    """The history of one run, and the final weights unless it was stopped."""
    history.clear()
    stop_at[:] = [stop]
    splits = {"train": dataset(), "validation": Rows("validation", 3)}
    keys = {
        "model": {"type": "tango_safeloader.demo.Classifier", "classes": 2, "hidden": 4},
        "training_engine": {"optimizer": {"type": "torch::SGD", "lr": 0.1, "momentum": 0.9}},
        "train_dataloader": {"batch_size": 2, "shuffle": True, **dict(loader)},
        "train_steps": 12,
        "checkpoint_every": 1,
        "callbacks": [{"type": "tests::record"}],
        **keys,
    }
    try:
        weights = run_step(folder, "train", splits, **keys).state_dict()
    except KeyboardInterrupt:
        weights = None
    return list(history), weights


def events(history, *kinds):
    return [value for kind, value in history if kind in kinds]


def damaged():
    return Rows("train", 10, damaged=(0, 1, 5))


SETTINGS = {
    "plain": {},
    "a short last step": {"grad_accum": 2},
    "a step for each epoch": {"grad_accum": 5},
    "validation at the border": {"validation_split": "validation", "grad_accum": 2},
    "validation in part": {"validation_split": "validation", "validate_every": 2},
    "a sampler with state": {"loader": {"shuffle": None, "sampler": "tests::rotating"}},
    "a stream with state": {
        "dataset": StatefulStream,
        "loader": {"shuffle": None},
        "grad_accum": 2,
    },
    "a callback that sets the epoch": {
        "callbacks": [{"type": "tests::record"}, {"type": "tests::meddle"}],
        "validation_split": "validation",
    },
    "skipped batches": {"dataset": damaged, "loader": {"shuffle": False, "skip_errors": 3}},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_run_that_is_stopped_again_and_again_reads_nothing_twice(tmp_path, name):
    keys = SETTINGS[name]
    whole, expected = train(tmp_path / "whole", **keys)
    trained = []
    for stop in (2, 3, 4, 5, 6, 10, None):  # Within epochs, and at each kind of border.
        part, weights = train(tmp_path / "broken", stop, **keys)
        trained += part
        if part_steps := events(part, "step"):
            first_rows = [int(row[0]) for batch in part_steps[0][2] for row in batch]
            read = events(part[: part.index(("step", part_steps[0]))], "train")
            assert [row for row in read if row in first_rows or "skip" not in name] == first_rows
    assert events(trained, "step", "validated") == events(whole, "step", "validated")
    assert sorted(set(events(trained, "epoch"))) == events(whole, "epoch")
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "keys", [{"dataset": Stream, "loader": {"shuffle": None}}, {"loader": {"type": "default"}}]
)
def test_a_loader_with_no_place_is_read_through_and_ends_with_the_same_weights(tmp_path, keys):
    train(tmp_path / "broken", 7, **keys)
    resumed, weights = train(tmp_path / "broken", **keys)
    whole, expected = train(tmp_path / "whole", **keys)
    assert events(resumed, "step") == events(whole, "step")[7:]
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_a_loader_with_no_batches_is_an_error(tmp_path):
    with pytest.raises(ConfigurationError, match=r"no batch in epoch 0.*drop_last"):
        train(tmp_path, loader={"batch_size": 11, "drop_last": True})
