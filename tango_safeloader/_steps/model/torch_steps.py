"""``safeloader::train`` and ``safeloader::eval``."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tango.common.dataset_dict import DatasetDictBase
from tango.common.lazy import Lazy
from tango.common.tqdm import Tqdm
from tango.integrations.torch import DataLoader, EvalCallback, Model, TorchEvalStep, TorchTrainStep
from tango.integrations.torch.util import move_to_device, resolve_device, set_seed_all
from tango.step import Step

from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._steps.arguments import with_datasets_built
from tango_safeloader._steps.mixin import SafeLoaderStep
from tango_safeloader._steps.model.counting import counted_batches, samples_kept
from tango_safeloader._steps.model.exact_resume import EPOCHS_PATCH, ExactResume
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import refuse_unknown
from tango_safeloader._workers.start.clean.shared_pickle import RankArgument

_FOR_RANKS = ("dataset_dict", "train_dataloader", "validation_dataloader")


@Step.register("safeloader::train")
class SafeTrainStep(SafeLoaderStep[Model], TorchTrainStep):
    """``torch::train``, which resumes at once and exactly, whatever the step's ``num_workers``."""

    _normalised_arguments = staticmethod(with_datasets_built)

    def _defaults_for(self, kwargs: Mapping[str, Any]) -> StepDefaults:
        defaults = super()._defaults_for(kwargs)
        defaults.splits_rows = kwargs.get("device_count", 1) != 1
        return defaults

    def _train(self, *args: Any, **kwargs: Any) -> Model:
        kwargs["callbacks"] = [*(kwargs.get("callbacks") or ()), Lazy(ExactResume)]
        if len(kwargs.get("devices") or ()) > 1:
            kwargs |= RankArgument.each({name: kwargs[name] for name in _FOR_RANKS}, self.name)
        with EPOCHS_PATCH:
            return super()._train(*args, **kwargs)


@Step.register("safeloader::eval")
class SafeEvalStep(SafeLoaderStep[dict[str, float]], TorchEvalStep):
    """``torch::eval``, whose metrics are means over samples, whatever the batch size."""

    VERSION = "002"  # Before, it gave the mean of the batches' means.

    _normalised_arguments = staticmethod(with_datasets_built)

    def run(  # type: ignore[override]
        self,
        model: Model,
        dataset_dict: DatasetDictBase,  # type: ignore[type-arg]
        dataloader: Lazy[DataLoader],
        test_split: str = "test",
        seed: int = 42,
        eval_steps: int | None = None,
        log_every: int = 1,
        metric_names: Sequence[str] = ("loss",),
        auto_aggregate_metrics: bool = True,
        callbacks: list[Lazy[EvalCallback]] | None = None,
    ) -> dict[str, float]:
        """The keys are ``torch::eval``'s. Each batch's metrics count by its number of samples."""
        set_seed_all(seed)
        refuse_unknown([test_split], dataset_dict, "split")
        device = resolve_device()
        model = model.eval().to(device)
        loader = dataloader.construct(dataset=dataset_dict[test_split])
        steps = eval_batches(loader, eval_steps)
        where = {"workspace": self.workspace, "step_id": self.unique_id, "work_dir": self.work_dir}
        hooks = [
            callback.construct(**where, model=model, dataset_dict=dataset_dict, dataloader=loader)
            for callback in callbacks or ()
        ]
        for hook in hooks:
            hook.pre_eval_loop()
        sums: dict[str, Any] = dict.fromkeys(metric_names, 0.0)
        metrics: dict[str, Any] = {}
        samples = 0
        batches = itertools.islice(counted_batches(loader), steps)
        with Tqdm.tqdm(batches, desc="Evaluating", total=steps) as bar:
            for step, (batch, given) in enumerate(bar):
                count = samples_kept(batch, given)
                for hook in hooks:
                    hook.pre_batch(step, batch)
                with torch.inference_mode():
                    outputs = model(**move_to_device(batch, device))
                for hook in hooks:
                    hook.post_batch(step, outputs)
                samples += count
                for name in sums:
                    value = _metric(outputs, name)
                    if not auto_aggregate_metrics:
                        metrics[name] = value
                    elif count:  # The mean of no samples is NaN.
                        sums[name] += float(value) * count
                        metrics[name] = sums[name] / samples
                if step % log_every == 0 or step == steps - 1:
                    bar.set_postfix(metrics)
                del batch, outputs  # Or they would stay in memory beside the next ones.
        for hook in hooks:
            hook.post_eval_loop(metrics)
        return metrics


def eval_batches(loader: Any, eval_steps: int | None) -> int:
    """The most batches that an evaluation reads."""
    try:
        return len(loader) if eval_steps is None else min(len(loader), eval_steps)
    except TypeError:
        if eval_steps is None:
            raise InputError("a dataset with no length needs eval_steps.") from None
        return eval_steps


def _metric(outputs: Any, name: str) -> Any:
    if isinstance(outputs, Mapping):
        refuse_unknown([name], outputs, "metric")
    value = outputs[name]
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        raise InputError(
            f"the metric {name!r} has the shape {tuple(value.shape)}. "
            "The model must give one number: the mean over the batch's samples."
        )
    return value.item() if isinstance(value, torch.Tensor) else value
