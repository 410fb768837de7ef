"""What safeloader::train trains on, validates on and returns, in this process."""

import math
import os
import random
import signal

import pytest
import torch
from tango import Step
from tango.common import DatasetDict, Params
from tango.common.exceptions import ConfigurationError
from tango.integrations.torch import (
    Model,
    Sampler,
    StopEarly,
    TorchTrainingEngine,
    TrainCallback,
    TrainingEngine,
)
from tango.workspaces import LocalWorkspace

from tests.steps.running import given, run_step

seen = {True: [], False: []}
"""The rows that a model got in training, and in validation."""
hooks = {}
"""For each of a callback's methods, what it does in the present test."""


@pytest.fixture(autouse=True)
def _fresh():
    for each in (*seen.values(), hooks):
        each.clear()


class Rows(torch.utils.data.Dataset):
    level = 0

    def __init__(self, length=10):
        self.length, self.noise = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {
            "x": float(index + 100 * self.level + (self.noise is None)),
            "y": index // 9,
            "unused": "text",
        }


class Yearly(Rows):
    def set_epoch(self, epoch):
        self.level = epoch


@Model.register("tests::climbing")
class Climbing(Model):
    """Each step adds 1 to the weight. The validation loss is its distance from ``best``."""

    def __init__(self, best: int = 1000):
        super().__init__()
        self.weight, self.best = torch.nn.Parameter(torch.zeros(())), best

    def forward(self, x):
        seen[self.training] += x.tolist()
        loss = -self.weight if self.training else (self.weight - self.best).abs()
        return {"loss": loss, "mean": x.float().mean(), "score": -loss, "logits": x - 8.5}


@TrainCallback.register("tests::hooks")
class Hooks(TrainCallback):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        for name, hook in hooks.items():
            setattr(self, name, hook.__get__(self))


def train(folder, rows=None, loader=(), best=1000, **keys):
    keys = {
        "model": {"type": "tests::climbing", "best": best},
        "training_engine": {"optimizer": {"type": "torch::SGD", "lr": 1}},
        "train_dataloader": {"batch_size": 4, **dict(loader)},
        **({} if "train_steps" in keys else {"train_epochs": 3}),
        **({"callbacks": [{"type": "tests::hooks"}]} if hooks else {}),
        **keys,
    }
    return run_step(folder, "train", {"train": rows or Rows(), "val": Rows()}, **keys)


def figures():
    found = []
    hooks["post_val_loop"] = lambda _, step, epoch, figure, best: found.append(figure)
    return found


@pytest.mark.parametrize(
    ("keys", "weight"),
    [
        ({}, 6),
        ({"validate_every": 5}, 5),
        ({"validate_every": 7, "checkpoint_every": 2}, 7),
        ({"val_metric_name": "score", "minimize_val_metric": False}, 6),
        ({"validation_split": None}, 15),
    ],
)
@pytest.mark.slow
def test_it_returns_the_weights_that_validated_best(tmp_path, keys, weight):
    keys = {"validation_split": "val", "train_epochs": 5} | keys
    assert train(tmp_path, best=6, **keys).weight == weight


@pytest.mark.slow
def test_a_callback_that_swaps_weights_for_validation_gets_those_returned(tmp_path):
    def swap(sign):
        return lambda self, step, number, *_: number or self.model.weight.data.add_(sign * 0.5)

    hooks.update(pre_val_batch=swap(1), post_val_loop=lambda self, *_: swap(-1)(self, 0, 0))
    assert train(tmp_path, validation_split="val").weight == 9.5


def test_a_figure_of_nan_is_never_the_best(tmp_path):
    def spoil(self, step, val_step, epoch, outputs):
        outputs["loss"] = outputs["loss"] if epoch == 1 else math.nan

    hooks["post_val_batch"] = spoil
    assert train(tmp_path / "a", validation_split="val").weight == 6
    with pytest.raises(ConfigurationError, match="NaN in every validation"):
        train(tmp_path / "b", validation_split="val", train_epochs=1)


@pytest.mark.parametrize(("minimize", "name"), [(True, "loss"), (False, "score")])
def test_early_stopping_waits_for_the_figure_to_stop_improving(tmp_path, minimize, name):
    keys = {"minimize_val_metric": minimize, "val_metric_name": name, "validation_split": "val"}
    stop = [{"type": "torch::stop_early", "patience": 4}]
    assert train(tmp_path, best=12, train_epochs=20, callbacks=stop, **keys).weight == 12
    assert len(seen[True]) == 6 * 10


def test_a_stop_without_validation_returns_the_last_weights(tmp_path):
    def stop(self, step, *_):
        if step == 5:
            raise StopEarly

    hooks["pre_batch"] = stop
    assert train(tmp_path, checkpoint_every=3).weight == 5


@pytest.mark.parametrize("grad_accum", [1, 2, 3, 7])
@pytest.mark.slow
def test_every_epoch_is_whole(tmp_path, grad_accum):
    assert train(tmp_path, grad_accum=grad_accum).weight == 3 * math.ceil(3 / grad_accum)
    assert seen[True] == 3 * list(range(10))


class Sized(torch.utils.data.IterableDataset):
    def __init__(self, is_endless):
        self.is_endless = is_endless

    def __len__(self):
        return 10

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        rows = range(10**9 if self.is_endless else 10)
        return ({"x": row} for row in (rows[worker.id :: 2] if worker else rows))


@pytest.mark.slow
def test_an_epoch_of_a_stream_is_all_of_it_unless_it_is_endless(tmp_path):
    train(tmp_path / "a", Sized(False), {"num_workers": 2})
    assert sorted(seen[True]) == sorted(3 * list(range(10)))
    assert train(tmp_path / "b", Sized(True)).weight == 9


@Sampler.register("tests::pairs")
class Pairs(Sampler):
    def __len__(self):
        return 2

    def __iter__(self):
        return iter([[0, 1], [2, 3]])


BALANCED = {"type": "safeloader::balanced", "field": "y"}
BUCKET = {"type": "safeloader::bucket", "field": "unused", "batch_size": 4, "drop_last": True}
BATCHER = {"type": "torch::BatchSampler", "sampler": BALANCED, "batch_size": 4, "drop_last": True}


@pytest.mark.parametrize("key", ["train_dataloader", "validation_dataloader"])
@pytest.mark.parametrize(
    "loader",
    [
        {"batch_size": 3, "shuffle": True},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 4, "drop_last": True, "type": "default"},
        {"batch_size": 7, "sampler": BALANCED},
        {"batch_sampler": BUCKET},
        {"batch_sampler": BATCHER},
    ],
)
@pytest.mark.slow
def test_validation_counts_each_sample_once(tmp_path, key, loader):
    found = figures()
    train(tmp_path, validation_split="val", val_metric_name="mean", train_epochs=1, **{key: loader})
    assert sorted(seen[False]) == list(range(10))
    assert found == [pytest.approx(4.5)]


def test_a_batch_sampler_that_misses_validation_rows_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match=r"gives 4 samples of the 10.*validation_datal"):
        train(tmp_path, validation_split="val", train_dataloader={"batch_sampler": "tests::pairs"})


def test_validation_can_follow_a_metric(tmp_path):
    f1 = {"type": "torchmetrics.classification.BinaryF1Score", "inputs": ["logits", "y"]}
    keys = {"validation_split": "val", "metrics": {"f1": f1}, "val_metric_name": "f1"}
    with pytest.raises(ConfigurationError, match="Set minimize_val_metric: false"):
        train(tmp_path, **keys)
    found = figures()
    train(tmp_path, minimize_val_metric=False, **keys)
    assert found == [1, 1, 1]


def set_level(self, step, epoch, *_):
    self.train_dataloader.dataset.level = epoch


@pytest.mark.parametrize("by", ["pre_epoch", "set_epoch"])
@pytest.mark.parametrize(
    "loader",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "persistent_workers": True, "type": "default"},
    ],
)
@pytest.mark.filterwarnings("ignore:The dataset has set_epoch")
@pytest.mark.slow
def test_workers_get_what_is_set_for_an_epoch_and_later_steps_do_not(tmp_path, by, loader):
    hooks.update({by: set_level} if by == "pre_epoch" else {})
    train(tmp_path, rows := Rows() if hooks else Yearly(), loader)
    assert seen[True] == [100 * epoch + row for epoch in range(3) for row in range(10)]
    assert rows.level == 0


def test_a_change_within_an_epoch_is_refused_only_if_workers_would_miss_it(tmp_path):
    hooks["post_batch"] = lambda self, step, *_: set_level(self, step, step + 1)
    train(tmp_path / "a", train_epochs=1)
    assert seen[True] == [0, 1, 2, 3, 104, 105, 106, 107, 208, 209]
    with pytest.raises(ConfigurationError, match=r"changed Rows.*level within an epoch"):
        train(tmp_path / "b", num_workers=2)


def test_callbacks_are_called_as_tango_calls_them(tmp_path):
    def calls(kind):
        log = []
        for name in (n for n in vars(TrainCallback) if n.startswith(("pre_", "post_", "log_"))):
            hooks[name] = lambda _, *given, name=name: log.append(
                (name, *(each for each in given if type(each) is int))
            )
        config = {
            "type": kind,
            "model": {"type": "tests::climbing"},
            "dataset_dict": given(
                DatasetDict(dict.fromkeys(("train", "v"), [{"x": 1.0}] * 5)), "d"
            ),
            "training_engine": {"optimizer": {"type": "torch::SGD", "lr": 1}},
            "train_dataloader": {"batch_size": 2},
            "validation_split": "v",
            "train_steps": 8,
            "log_every": 3,
            "callbacks": [{"type": "tests::hooks"}],
        }
        Step.from_params(Params(config)).result(LocalWorkspace(tmp_path))
        return log

    assert calls("safeloader::train") == calls("torch::train")


@TrainingEngine.register("tests::own")
class OwnEngine(TorchTrainingEngine):
    def forward_train(self, micro_batch, *more):
        return super().forward_train({"x": micro_batch["y"]}, *more)


def test_an_engine_of_the_users_gets_the_whole_batch(tmp_path):
    engine = {"type": "tests::own", "optimizer": {"type": "torch::SGD"}}
    train(tmp_path, training_engine=engine, train_epochs=1)
    assert seen[True] == 9 * [0] + [1]


class Hooked(Model):
    def __init__(self):
        super().__init__()
        self.layer, self.features = torch.nn.utils.weight_norm(torch.nn.Linear(1, 1)), []
        self.layer.register_forward_hook(lambda _, given, made: self.features.append(made))

    def forward(self, x):
        self.layer(x[:, None])
        return {"loss": self.features.pop().mean()}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_fine_tuning_leaves_the_given_model_as_it_was(tmp_path):
    base = Hooked()
    before = base.layer.bias.item()
    assert train(tmp_path, model=base).layer.bias.item() == pytest.approx(before - 9)
    assert (base.layer.bias.item(), base.features) == (before, [])


@Model.register("tests::noisy")
class Noisy(Model):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(1, 3), torch.nn.Linear(3, 1)
        self.scale, self.weights = 1.0, torch.ones(1)
        self.register_buffer("heat", torch.ones(()), persistent=False)

    def forward(self, x):
        hidden = torch.nn.functional.dropout(self.first(x[:, None] / 300), 0.3, self.training)
        self.heat.mul_(0.99 if self.training else 1)
        return {
            "loss": self.scale
            * self.weights
            * self.heat.item()
            * (self.second(hidden) - 1).square().mean()
        }


def stateless_changes(self, step, epoch):
    """It keeps no state of its own, and each of its changes builds on the last."""
    self.train_dataloader.dataset.level += random.choice([0, 1])
    self.model.scale *= 0.9
    self.model.weights = self.model.weights * 1.1
    self.training_engine.optimizer.param_groups[0]["lr"] *= 0.9
    if epoch == 1:
        self.model.first.requires_grad_(False)
        self.train_dataloader.dataset.noise = None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_run_that_is_stopped_at_random_ends_as_an_unbroken_one(tmp_path, seed):
    choose = random.Random(seed).choice
    keys = {
        "model": {"type": "tests::noisy"},
        "training_engine": {
            "optimizer": {"type": "torch::Adam", "lr": 0.1},
            "lr_scheduler": {"type": "torch::StepLR", "step_size": 3, "gamma": 0.9},
        },
        "loader": {"batch_size": 2, "shuffle": True, "type": choose(["safeloader", "default"])},
        "train_epochs": 6,
        "grad_accum": choose([1, 2, 3]),
        "checkpoint_every": choose([1, 2, 3]),
        "validation_split": "val",
        "validate_every": choose([None, 2]),
        "callbacks": [{"type": "tests::hooks"}, {"type": "torch::stop_early", "patience": 6}],
    }
    stops, log = [], {}

    def interrupt(self, *_):
        if stops and choose(range(9)) == 0:
            stops.pop()
            raise KeyboardInterrupt

    def halve(self, step, epoch, figure, best):
        interrupt(self)
        log[step] = figure, best
        self.training_engine.optimizer.param_groups[0]["lr"] /= 1.2

    hooks.update(dict.fromkeys(("pre_batch", "post_epoch", "pre_val_batch"), interrupt))
    hooks.update(pre_epoch=stateless_changes, post_val_loop=halve)
    unbroken, whole_log = train(tmp_path / "whole", **Params(keys).duplicate().as_dict()), dict(log)
    stops[:], weights = range(5), None
    log.clear()
    while weights is None:
        try:
            weights = train(tmp_path / "broken", **Params(keys).duplicate().as_dict()).state_dict()
        except KeyboardInterrupt:
            continue
    assert len(stops) < 5
    assert log == whole_log
    torch.testing.assert_close(weights, unbroken.state_dict(), rtol=0, atol=0)


def test_what_no_checkpoint_can_hold_stops_a_resume_by_name(tmp_path):
    def once(self, step, epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        if epoch == 0:
            self.train_dataloader.dataset.transform = lambda item: (self, item)

    hooks["pre_epoch"] = once
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, checkpoint_every=1)
    with pytest.raises(ConfigurationError, match=r"cannot be resumed.*transform"):
        train(tmp_path, checkpoint_every=1)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGUSR1")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@pytest.mark.slow
def test_a_signal_saves_a_checkpoint_unless_the_user_handles_it(tmp_path, name):
    number, handled = getattr(signal, name), []
    hooks["pre_batch"] = lambda _, step, *more: step == 4 and signal.raise_signal(number)
    with pytest.raises(SystemExit) as ended:
        train(tmp_path / "a", num_workers=2)
    assert (ended.value.code, signal.getsignal(number)) == (128 + number, signal.SIG_DFL)
    assert train(tmp_path / "a").weight == 9
    assert seen[True] == 3 * list(range(10))
    signal.signal(number, lambda *_: handled.append(name))
    try:
        assert train(tmp_path / "b").weight == 9
    finally:
        signal.signal(number, signal.SIG_DFL)
    assert handled == [name]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train_epochs": 0}, "train_epochs must be a whole number, 1 or more"),
        ({"train_epochs": None}, "either train_steps or train_epochs"),
        ({"validate_every": 2}, "needs a validation_split"),
        ({"validation_split": "vall"}, "Did you mean 'val'"),
        ({"validation_split": "val", "val_metric_name": "scores"}, "Did you mean 'score'"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, message):
    with pytest.raises(ConfigurationError, match=f'^step "train": .*{message}'):
        train(tmp_path, **keys)
