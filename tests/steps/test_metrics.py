"""The key ``metrics``, against scikit-learn over the whole split."""

import logging
import sys

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn
from tango.common.exceptions import ConfigurationError
from tango.integrations.torch import Model

from tango_safeloader._steps.model import metrics
from tests.steps.running import make_step, run_step

RANDOM = np.random.default_rng(0)
Y = RANDOM.random(101) < 0.2
X = (RANDOM.normal(size=101) + Y).astype("float32")
ROWS = [{"x": x, "y": int(y)} for x, y in zip(X, Y, strict=True)]


class Logits(Model):
    def forward(self, x):
        return {"logits": x}


def metric(name, **keys):
    return {"type": f"torchmetrics.classification.{name}", "inputs": ["logits", "y"], **keys}


def evaluate(folder, batch_size=8, **specs):
    loader = {"batch_size": batch_size}
    return run_step(
        folder, "eval", {"test": ROWS}, model=Logits(), dataloader=loader, metrics=specs
    )


@pytest.mark.parametrize("batch_size", [1, 7, 200])
@pytest.mark.parametrize("held", [200, 1 << 20])
@pytest.mark.slow
def test_figures_are_of_the_whole_split(tmp_path, monkeypatch, caplog, batch_size, held):
    monkeypatch.setattr(metrics, "_HELD_BYTES", held)
    specs = {
        "f1": metric("BinaryF1Score"),
        "auc": metric("AUROC", task="binary"),
        "confusion": metric("BinaryConfusionMatrix"),
    }
    with caplog.at_level(logging.INFO, "tango_safeloader"):
        figures = evaluate(tmp_path, batch_size, **specs)
    assert figures == {
        "f1": pytest.approx(sklearn.f1_score(Y, X > 0)),
        "auc": pytest.approx(sklearn.roc_auc_score(Y, X)),
        "confusion": sklearn.confusion_matrix(Y, X > 0).tolist(),
    }
    assert f"  f1         {figures['f1']:.6g}" in caplog.messages


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (metric("BinaryF1"), "Did you mean 'torchmetrics.classification.BinaryF1Score'"),
        (metric("MulticlassF1Score"), "num_classes"),
        (metric("BinaryF1Score", treshold=0.3), "treshold"),
        ({"type": "torchmetrics.MeanMetric"}, "needs a type and inputs"),
        ({"type": "builtins.dict", "inputs": "y"}, "subclass of torchmetrics.Metric"),
    ],
)
@pytest.mark.slow
def test_a_wrong_metric_is_refused_when_the_config_is_read(spec, message):
    with pytest.raises(ConfigurationError, match=f"metric 'm': .*{message}"):
        make_step("eval", {}, model=Logits(), dataloader={}, metrics={"m": spec})


def test_wrong_inputs_are_named(tmp_path):
    with pytest.raises(ConfigurationError, match=r"metric 'm': inputs: .*Did you mean 'logits'"):
        evaluate(tmp_path, m=metric("BinaryF1Score", inputs=["logit", "y"]))
    with pytest.raises(ConfigurationError, match=r"metric 'm', given inputs of the shapes"):
        evaluate(tmp_path, m=metric("BinaryF1Score", inputs=["y", "logits"]))


def test_without_the_library_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics", None)
    with pytest.raises(ConfigurationError, match=r"pip install 'tango-safeloader\[metrics\]'"):
        make_step("eval", {}, model=Logits(), dataloader={}, metrics={"m": metric("F1Score")})


def test_half_precision_is_measured_in_single():
    spec = metrics.MetricSpec.parse({"type": "torchmetrics.SumMetric", "inputs": "x"})
    assert spec.pick({"x": torch.ones(2).bfloat16()}, {})[0].dtype == torch.float32
