"""safeloader::eval, datasets written inline, and the line about waiting."""

import gc
import inspect
import itertools
import logging
import re
import time

import pytest
import torch
import toy
from harness import ref
from tango import Step, StepGraph
from tango.common import Params
from tango.common.exceptions import ConfigurationError
from tango.integrations.torch import EvalCallback, Model, TorchEvalStep, TorchTrainStep
from tango.workspaces import LocalWorkspace

from tango_safeloader import SafeDataLoader
from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._steps import waiting
from tango_safeloader._steps.mixin import running
from tests.steps.running import make_step, run_step

NUMBERS = [{"x": float(x)} for x in range(101)]


@Model.register("tests::mean")
class Mean(Model):
    def __init__(self, seconds: float = 0):
        super().__init__()
        self.seconds = seconds

    def forward(self, x, **others):
        time.sleep(self.seconds)
        return {"loss": x.mean(), "each": x, "count": x.numel()}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Endless(torch.utils.data.IterableDataset):
    def __len__(self):
        return 4

    def __iter__(self):
        return itertools.cycle(NUMBERS)


class Halves(torch.utils.data.IterableDataset):
    """With two workers, each ends with a short batch, so there are more than len() says."""

    def __len__(self):
        return len(NUMBERS)

    def __iter__(self):
        return iter(NUMBERS[:33] if torch.utils.data.get_worker_info().id else NUMBERS[33:])


def with_square_mask(items):
    return time_major(items) | {"mask": torch.ones(2, 2)}


def below_101(items):
    return {"x": torch.tensor([[item["x"] for item in items if item["x"] < 101]] * 2)}


def ready(**more):
    parts = torch.arange(101.0).split(32)
    return [{"x": x, **{key: make(x) for key, make in more.items()}} for x in parts]


def time_major(items):
    return {"x": torch.tensor([[item["x"] for item in items]] * 2)}


def packed(items):
    return {"x": torch.tensor([[item["x"] for item in items] * 3])}


def without_none(items):
    return {"x": torch.tensor([item["x"] for item in items if item])}


def evaluate(folder, dataset=NUMBERS, model=None, **keys):
    return run_step(folder, "eval", {"test": dataset}, model=model or Mean(), **keys)


@pytest.mark.parametrize("batch_size", [1, 7, 32, 100, 500])
@pytest.mark.parametrize("kind", ["safeloader", "default"])
@pytest.mark.slow
def test_the_mean_is_over_samples(tmp_path, kind, batch_size):
    assert evaluate(tmp_path, dataloader={"type": kind, "batch_size": batch_size}) == {"loss": 50}


@pytest.mark.parametrize(
    ("dataset", "loader", "keys", "mean"),
    [
        (NUMBERS, {"shuffle": True}, {"num_workers": 2}, 50),
        (NUMBERS, {"collate_fn": f"{__name__}.time_major"}, {}, 50),
        (NUMBERS, {"collate_fn": f"{__name__}.packed"}, {}, 50),
        (NUMBERS, {}, {"eval_steps": 2}, 31.5),
        ([None] * 60 + NUMBERS, {"collate_fn": f"{__name__}.without_none"}, {}, 50),
        (Stream(NUMBERS), {"collate_fn": f"{__name__}.time_major"}, {"eval_steps": 9}, 50),
        (toy.Calls(lambda i: {"x": 1 / (i > 39) * i}, 101), {"skip_errors": 40}, {}, 70),
        (ready(), {"batch_size": None}, {}, 50),
        (ready(steps=lambda x: x.expand(7, -1)), {"batch_size": None}, {}, 50),
        (ready(w=lambda x: torch.ones(3), sample_count=len), {"batch_size": None}, {}, 50),
        (NUMBERS, {"collate_fn": f"{__name__}.with_square_mask"}, {}, 50),
        ([{"x": 200.0}] * 9 + NUMBERS, {"collate_fn": f"{__name__}.below_101"}, {}, 50),
        (Stream(NUMBERS), {}, {}, 50),
        (Halves(), {"num_workers": 2}, {}, 50),
        (NUMBERS, {"drop_last": True}, {}, 50),
        (NUMBERS, {"sampler": {"type": "torch::RandomSampler", "replacement": True}}, {}, 50),
        (NUMBERS, {"sampler": {"type": "torch::SubsetRandomSampler", "indices": [1, 5]}}, {}, 3),
    ],
)
@pytest.mark.slow
def test_each_batch_counts_by_the_samples_really_in_it(tmp_path, dataset, loader, keys, mean):
    metrics = evaluate(tmp_path, dataset, dataloader={"batch_size": 32, **loader}, **keys)
    assert metrics == {"loss": pytest.approx(mean)}


def test_batches_whose_size_cannot_be_told_are_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="under 'sample_count'"):
        evaluate(tmp_path, ready(w=lambda x: torch.ones(3)), dataloader={"batch_size": None})


def test_only_a_loader_that_missed_rows_has_a_new_id():
    def stems(**loader):
        step = make_step("eval", {}, model={"type": "tests::mean"}, dataloader=loader)
        return step._identity_of(step.kwargs).keys() - step.kwargs.keys()

    assert not stems(shuffle=True, drop_last=False)
    assert stems(drop_last=True)
    assert stems(sampler={"type": "safeloader::balanced", "field": "y"})


class Counting(Model):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += x.sum()
        return {"loss": self.total.clone()}


@pytest.mark.parametrize("aggregates", [True, False])
def test_the_model_is_left_as_it_was(tmp_path, aggregates):
    model = Counting()
    evaluate(tmp_path, model=model, dataloader={}, auto_aggregate_metrics=aggregates)
    assert (model.training, model.calls, model.total.item()) == (True, 0, 0)


@EvalCallback.register("tests::doubling")
class Doubling(EvalCallback):
    def pre_eval_loop(self):
        self.steps = []

    def pre_batch(self, step, batch):
        batch["x"] = batch["x"] + 1
        self.steps.append(step)

    def post_batch(self, step, batch_outputs):
        batch_outputs["loss"] = batch_outputs["loss"] * 2

    def post_eval_loop(self, aggregated_metrics):
        aggregated_metrics["seen"] = [aggregated_metrics["loss"], self.steps, len(self.dataloader)]


def test_callbacks_and_keys_are_tangos(tmp_path):
    keys = {"dataloader": {"batch_size": 64}, "callbacks": [{"type": "tests::doubling"}]}
    assert evaluate(tmp_path, **keys) == {"loss": 102, "seen": [102, [0, 1], 2]}
    last = evaluate(tmp_path, **keys, auto_aggregate_metrics=False, metric_names=["count", "loss"])
    assert (last["count"], last["loss"]) == (37, 166)

    def defaults(cls):
        return [(key.name, key.default) for key in inspect.signature(cls.run).parameters.values()]

    assert defaults(Step.by_name("safeloader::eval"))[:-2] == defaults(TorchEvalStep)
    assert defaults(Step.by_name("safeloader::train"))[:-1] == defaults(TorchTrainStep)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"metric_names": ["los"]}, "unknown metric 'los'. Did you mean 'loss'"),
        ({"metric_names": ["each"]}, r"'each' has the shape \(4,\)"),
        ({"test_split": "tset"}, "Did you mean 'test'"),
        ({"dataset": []}, "gave no sample"),
        ({"dataset": Endless()}, "far beyond the 1 batches"),
    ],
)
@pytest.mark.slow
def test_mistakes_are_named(tmp_path, keys, message):
    with pytest.raises(ConfigurationError, match=f'^step "eval": .*{message}'):
        evaluate(tmp_path, dataloader={"batch_size": 4}, **keys)


def halve(item):
    return {"x": item["x"] / 2}


@Step.register("tests::text")
class Text(Step):
    def run(self, text: str) -> str:
        return text


def inline(split, **steps):
    step = {"type": "safeloader::eval", "model": {"type": "tests::mean"}, "dataloader": {}}
    steps["score"] = {**step, "dataset_dict": {"splits": {"test": split}}}
    return StepGraph.from_params(Params(steps))["score"]


@pytest.mark.slow
def test_a_dataset_that_is_written_inline_is_built(tmp_path, rows_file):
    workspace = LocalWorkspace(tmp_path / "space")
    split = {"type": "tango_safeloader.HDF5Dataset", "paths": str(rows_file), "fields": ["x"]}
    first = inline(split)
    assert first.result(workspace) == {"loss": 19.5}
    assert inline(split).unique_id == first.unique_id
    assert inline({**split, "transform": f"{__name__}.halve"}).result(workspace) == {"loss": 9.75}
    path = {"type": "tests::text", "text": str(rows_file)}
    assert inline({**split, "paths": ref("path")}, path=path).result(workspace) == {"loss": 19.5}
    own = {"type": f"{__name__}.Stream", "items": []}
    assert type(inline(own).kwargs["dataset_dict"]["test"]) is Stream
    with pytest.raises(ConfigurationError, match=r"dataset_dict\['test'\].*Did you mean 'paths'"):
        inline({**split, "path": "a.h5"})
    with pytest.raises(ConfigurationError, match="missing a required argument: 'items'"):
        inline({"type": own["type"]})


def slowly(index):
    time.sleep(0.02)
    return NUMBERS[index]


@pytest.mark.slow
def test_one_line_gives_the_share_of_time_spent_waiting(tmp_path, caplog):
    def line(name, dataset, model):
        caplog.clear()
        with caplog.at_level(logging.INFO, "tango_safeloader"):
            evaluate(tmp_path / name, dataset, model, dataloader={"batch_size": 2})
        (text,) = [message for message in caplog.messages if "waiting" in message]
        return int(re.match(r'Step "eval" spent (\d+)% of [\d.]+ s waiting for', text)[1]), text

    share, text = line("slow data", toy.Calls(slowly, 20), Mean())
    assert share > 50
    assert text.endswith("batches.")  # It lasted only moments.
    gc.collect()  # A full collection while a batch is fetched would count as waiting.
    share, text = line("slow model", NUMBERS[:10], Mean(seconds=0.1))
    assert share < 25
    assert text.endswith("batches.")


@pytest.mark.parametrize(
    ("workers", "worked", "advice"),
    [
        (0, 0, "Try num_workers: 4 (now 0)"),
        (2, 100, "Try num_workers: 4 (now 2)"),
        (2, 1, "fewer workers would be faster: try num_workers: 0"),
        (4, 200, "uses every CPU"),
        (9, 400, "fewer workers would be faster: 9 share 4 CPUs"),
    ],
)
def test_the_advice_follows_where_the_time_went(monkeypatch, caplog, workers, worked, advice):
    monkeypatch.setattr(waiting, "usable_cpus", lambda: 4)
    step = StepDefaults("a", 0, waited_seconds=50, worked_seconds=worked, most_workers=workers)
    with caplog.at_level(logging.INFO, "tango_safeloader"):
        waiting.log_waiting(step, 60)
    assert advice in caplog.text


def test_workers_report_how_long_they_worked():
    with running(step := StepDefaults("a", 0)):
        list(SafeDataLoader(toy.Calls(slowly, 10), num_workers=2))
    assert step.worked_seconds >= 10 * 0.02


def test_the_source_of_each_step_can_be_shown():
    steps = [Step.by_name(name) for name in Step.list_available() if "safeloader::" in name]
    assert len(steps) == 5
    for public in steps:
        assert re.search(rf"(class|def) {public.__name__}\b", inspect.getsource(public))
