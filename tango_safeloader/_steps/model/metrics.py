"""The key ``metrics``: figures such as F1, which are no means over samples."""

import difflib
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tango.common import Params
from tango.integrations.torch.util import move_to_device

from tango_safeloader._util.errors import InputError, explain
from tango_safeloader._util.inputs import import_extra, located, refuse_unknown

_HELD_BYTES = 32 << 20


@dataclass(frozen=True)
class MetricSpec:
    """A torchmetrics class, its arguments, and the keys whose values go to its ``update``."""

    cls: Any
    arguments: dict[str, Any]
    inputs: tuple[str, ...]

    @classmethod
    def parse(cls, spec: Any) -> "MetricSpec":
        if not isinstance(spec, (Mapping, Params)) or not {"type", "inputs"} <= set(spec):
            raise InputError(f"needs a type and inputs, such as ['logits', 'y']; got {spec!r}.")
        arguments = dict(spec.as_dict(quiet=True) if isinstance(spec, Params) else spec)
        target, inputs = _metric_class(arguments.pop("type")), arguments.pop("inputs")
        inputs = [inputs] if isinstance(inputs, str) else inputs
        if not (isinstance(inputs, Sequence) and inputs and all(type(k) is str for k in inputs)):
            raise InputError(f"inputs must be a list of keys; got {inputs!r}.")
        parsed = cls(target, arguments, tuple(inputs))
        parsed.build()
        return parsed

    def build(self) -> Any:
        try:
            metric = self.cls(**self.arguments)
        except Exception as error:
            raise InputError(explain(error)) from None
        for part in metric.modules():  # Rank 0 gets all the rows, so it must not wait for others.
            part.distributed_available_fn = lambda: False
        return metric

    def pick(self, outputs: Mapping[str, Any], batch: Mapping[str, Any]) -> list[Any]:
        with located("inputs"):
            refuse_unknown(self.inputs, {*outputs, *batch})
        return [_on_cpu(outputs[key] if key in outputs else batch[key]) for key in self.inputs]


def read_metrics(metrics: Any) -> dict[str, MetricSpec]:
    if not isinstance(metrics, (Mapping, Params, type(None))):
        raise InputError(f"metrics must be an object with a key for each; got {metrics!r}.")
    specs = {}
    for name, spec in (metrics or {}).items():
        with located(f"metric {name!r}"):
            specs[name] = MetricSpec.parse(spec)
    return specs


def keys_read_by(specs: Mapping[str, MetricSpec]) -> list[str]:
    return [key for spec in specs.values() for key in spec.inputs]


class SplitMetric:
    """One metric over one pass. It is given many batches at once, since that is far quicker, and
    since torchmetrics takes the logits of a small batch for probabilities if all lie in [0, 1]."""

    def __init__(self, name: str, spec: MetricSpec) -> None:
        self._name, self._metric = name, spec.build()
        self._held: list[list[torch.Tensor]] = []
        self._bytes, self._form = 0, None

    def add(self, inputs: list[Any], samples: int) -> None:
        if not all(torch.is_tensor(each) and each.shape[:1] == (samples,) for each in inputs):
            self._call(self._metric.update, *inputs)
            return
        form: Any = [(each.shape[1:], each.dtype) for each in inputs]
        if form != self._form:
            self._update(len(self._held))
        elif self._bytes > 2 * _HELD_BYTES:  # Half stays, so that the last update is not small.
            self._update((len(self._held) + 1) // 2)
        self._held.append(inputs)
        self._bytes, self._form = self._bytes + sum(each.nbytes for each in inputs), form

    def compute(self) -> Any:
        self._update(len(self._held))
        return _as_json(self._call(self._metric.compute))

    def _update(self, count: int) -> None:
        if count:
            joined = list(map(torch.cat, zip(*self._held[:count], strict=True)))
            del self._held[:count]
            self._bytes -= sum(each.nbytes for each in joined)
            self._call(self._metric.update, *joined)

    def _call(self, method: Any, *inputs: Any) -> Any:
        try:
            return method(*inputs)
        except (ValueError, RuntimeError, TypeError, IndexError) as error:
            shapes = [tuple(getattr(each, "shape", ())) for each in inputs]
            given = f", given inputs of the shapes {shapes}" if shapes else ""
            raise InputError(f"metric {self._name!r}{given}: {explain(error)}") from None


def _metric_class(given: Any) -> Any:
    torchmetrics = import_extra("torchmetrics", "metrics", "this key")
    target = given
    if isinstance(given, str):
        try:
            target = pkgutil.resolve_name(given)
        except (ImportError, AttributeError, ValueError) as error:
            near = difflib.get_close_matches(given.split(".")[-1], dir(torchmetrics.classification))
            hint = f" Did you mean 'torchmetrics.classification.{near[0]}'?" if near else ""
            raise InputError(f"cannot import {given!r}: {error}.{hint}") from None
    if not (isinstance(target, type) and issubclass(target, torchmetrics.Metric)):
        raise InputError(f"type must name a subclass of torchmetrics.Metric; got {given!r}.")
    return target


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):  # A copy, since a model may fill the same tensor again.
        is_short = value.is_floating_point() and value.element_size() < 4
        return value.detach().to("cpu", torch.float32 if is_short else value.dtype, copy=True)
    return move_to_device(value, torch.device("cpu"))


def _as_json(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_json(each) for key, each in value.items()}
    return list(map(_as_json, value)) if isinstance(value, (list, tuple)) else value
