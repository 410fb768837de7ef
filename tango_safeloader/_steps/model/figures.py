"""The figures of one pass over a split: means over its samples, and ``metrics``."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tango_safeloader._steps.model.metrics import MetricSpec, SplitMetric
from tango_safeloader._steps.model.whole_pass import Part
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located, refuse_unknown


class Measured(NamedTuple):
    """What one batch adds to the figures."""

    samples: int
    values: dict[str, Any]
    metric_inputs: dict[str, list[Any]]


class Figures:
    """Any rank measures a batch. Rank 0 adds them up in order, so that ranks change no rounding.

    :param names: Outputs of the model, each a mean over a batch's samples.
    :param aggregates: False if the model keeps the totals itself, so that its last output counts.
    :param optional: Those of ``names`` that the model need not give.
    """

    def __init__(
        self,
        names: Sequence[str],
        specs: Mapping[str, MetricSpec],
        aggregates: bool,
        optional: Sequence[str] = (),
    ) -> None:
        self._names, self._optional = [name for name in names if name not in specs], optional
        self._specs, self._aggregates = specs, aggregates
        self._metrics = {name: SplitMetric(name, spec) for name, spec in specs.items()}
        self._sums: dict[str, float] = {}
        self.samples = 0
        self.so_far: dict[str, Any] = {}

    def measure(self, part: Part, outputs: Any) -> Measured:
        if not isinstance(outputs, Mapping):
            raise InputError(f"the model must return a dict; got a {type(outputs).__name__}.")
        names = [name for name in self._names if name in outputs or name not in self._optional]
        refuse_unknown(names, {*outputs, *self._specs}, "metric")
        inputs = {}
        for name, spec in self._specs.items():
            with located(f"metric {name!r}"):
                inputs[name] = spec.pick(outputs, part.batch)
        return Measured(
            part.samples, {name: _number(name, outputs[name]) for name in names}, inputs
        )

    def add(self, measured: Measured) -> None:
        self.samples += measured.samples
        for name, value in measured.values.items():
            if self._aggregates:
                self._sums[name] = self._sums.get(name, 0.0) + float(value) * measured.samples
                value = self._sums[name] / self.samples
            self.so_far[name] = value
        for name, inputs in measured.metric_inputs.items():
            self._metrics[name].add(inputs, measured.samples)

    def result(self, split: str) -> dict[str, Any]:
        if not self.samples:
            raise InputError(f"the split {split!r} gave no sample, so it has no figures.")
        return self.so_far | {name: metric.compute() for name, metric in self._metrics.items()}


def shown(value: Any) -> str:
    """A figure in one short line."""
    if isinstance(value, Mapping):
        text = ", ".join(f"{key}: {shown(each)}" for key, each in value.items())
    elif isinstance(value, list):
        text = f"[{', '.join(map(shown, value[:12]))}{', ...' * (len(value) > 12)}]"
    else:
        text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 100 else f"{text[:96]} ..."


def _number(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        raise InputError(
            f"the metric {name!r} has the shape {tuple(value.shape)}. "
            "The model must give one number: the mean over the batch's samples."
        )
    return value.item() if isinstance(value, torch.Tensor) else value
