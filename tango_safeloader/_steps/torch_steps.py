"""The steps ``safeloader::train`` and ``safeloader::eval``."""

import dataclasses
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from tango.common.dataset_dict import DatasetDictBase
from tango.common.lazy import Lazy
from tango.integrations.torch import (
    DataLoader,
    EvalCallback,
    Model,
    TorchEvalStep,
    TorchTrainStep,
    TrainCallback,
    TrainConfig,
    TrainingEngine,
)
from tango.step import Step

from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._steps.arguments import is_pending
from tango_safeloader._steps.base import with_defaults
from tango_safeloader._steps.known_results import Results
from tango_safeloader._steps.model.borrowing import borrowed_data, own_copy
from tango_safeloader._steps.model.evaluation import Evaluation, show_table
from tango_safeloader._steps.model.held_out_split import check_held_out
from tango_safeloader._steps.model.loader_keys import misses_or_repeats_rows, reading_each_once
from tango_safeloader._steps.model.metrics import read_metrics
from tango_safeloader._steps.model.model_step import ModelStep
from tango_safeloader._steps.training.setting_up import train_on_rank
from tango_safeloader._steps.waiting import tell
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import Raw, refuse_unknown

_CONFIG_KEYS = {field.name for field in dataclasses.fields(TrainConfig)}
_DEFAULT_PORT = 54761


@Step.register("safeloader::train")
class SafeTrainStep(ModelStep[Model], TorchTrainStep):
    """Trains a model, and gives the weights that validated best, or else the last ones.

    It takes the keys, engines and callbacks of Tango's ``torch::train``. Each epoch begins with
    ``set_epoch`` on the dataset and the sampler, then ``pre_epoch``, and only then do workers
    start. Change a dataset there: later is an error.

    :param model: A model, or a reference to one, which is left as it was. ``forward()`` gets the
        keys of a batch that it takes, and returns a dict with ``loss``.
    :param training_engine: Tango's, with an ``optimizer`` and perhaps an ``lr_scheduler``.
    :param dataset_dict: A reference, or ``{splits: {...}}`` of references or dataset classes.
    :param train_dataloader: The options of a ``SafeDataLoader``.
    :param validation_split: It is validated as in ``safeloader::eval``, and also at the last step.
    :param validation_dataloader: By default, the training loader's options less its sampler.
    :param train_epochs: Whole passes over the data. Or give ``train_steps``.
    :param grad_accum: Batches in a step. An epoch's last step may have fewer.
    :param validate_every: Steps between validations. By default, an epoch.
    :param validation_steps: The most batches to validate on each rank.
    :param checkpoint_every: Steps between checkpoints. The best and the last are also saved.
    :param device_count: The number of ranks.
    :param metrics: As in ``safeloader::eval``.
    :param val_metric_name: An output of the model, or a name in ``metrics``.
    :param minimize_val_metric: Whether less is better. ``torch::stop_early`` follows it.
    """

    SKIP_DEFAULT_ARGUMENTS = {"metrics": None}

    def run(  # type: ignore[override]
        self,
        model: Lazy[Model] | Model,
        training_engine: Lazy[TrainingEngine],
        dataset_dict: DatasetDictBase,  # type: ignore[type-arg]
        train_dataloader: Lazy[DataLoader],
        *,
        train_split: str = "train",
        validation_split: str | None = None,
        validation_dataloader: Lazy[DataLoader] | None = None,
        seed: int = 42,
        train_steps: int | None = None,
        train_epochs: int | None = None,
        validation_steps: int | None = None,
        grad_accum: int = 1,
        log_every: int = 10,
        checkpoint_every: int = 100,
        validate_every: int | None = None,
        device_count: int = 1,
        distributed_port: int = _DEFAULT_PORT,
        val_metric_name: str = "loss",
        minimize_val_metric: bool = True,
        auto_aggregate_val_metric: bool = True,
        callbacks: list[Lazy[TrainCallback]] | None = None,
        remove_stale_checkpoints: bool = True,
        metrics: Raw[Mapping[str, Any] | None] = None,
    ) -> Model:
        keys = {key: value for key, value in locals().items() if key in _CONFIG_KEYS}
        config = TrainConfig(self.unique_id, self.work_dir, self.name, **keys)
        if device_count > 1 and distributed_port == _DEFAULT_PORT:  # Another run may have that.
            config.distributed_port = _free_port()
        splits = [train_split, *filter(None, [validation_split])]
        refuse_unknown(splits, dataset_dict, "split")
        check_held_out(self, Results(self.workspace), dataset_dict)
        with ExitStack() as restoring:
            for split in splits:
                restoring.enter_context(borrowed_data(dataset_dict[split]))
            trained = self._on_ranks(
                device_count,
                train_on_rank,
                preemptible=True,
                workspace=self.workspace,
                config=config,
                model=own_copy(model),
                training_engine=training_engine,
                dataset_dict=dataset_dict,
                train_dataloader=train_dataloader,
                validation_dataloader=validation_dataloader,
                callbacks=callbacks or (),
                metrics=read_metrics(metrics),
            )
        if trained is None:
            trained = own_copy(model).construct() if isinstance(model, Lazy) else own_copy(model)
        weights = torch.load(config.final_weights_path, map_location="cpu")
        # Not strict, since an engine may have saved tied weights only once.
        trained.cpu().load_state_dict(weights, strict=False)
        return trained

    def _normalised_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = super()._normalised_arguments(arguments)
        check_training_keys(with_defaults(type(self), arguments))
        return arguments

    def _identity_of(self, given: dict[str, Any]) -> dict[str, Any]:
        # Format 2 ran Tango's loop, which gives other weights with any of these.
        is_plain = given.get("validation_split") is None and not given.get("callbacks")
        return given if is_plain and given.get("grad_accum", 1) == 1 else given | {"loop": 2}

    def _defaults_for(self, kwargs: Mapping[str, Any]) -> StepDefaults:
        defaults = super()._defaults_for(kwargs)
        defaults.splits_rows = kwargs.get("device_count", 1) != 1
        return defaults


@Step.register("safeloader::eval")
class SafeEvalStep(ModelStep[dict[str, float]], TorchEvalStep):
    """Prints and gives a model's figures, which depend neither on the batch size nor on the ranks.

    It takes the keys and callbacks of Tango's ``torch::eval``.

    :param test_split: The split to read.
    :param metric_names: Outputs of the model, each a mean over the batch's samples.
    :param metrics: Figures over the whole split. For each name: a torchmetrics class as ``type``,
        its arguments, and ``inputs``, which are keys of the model's output or else of the batch.
    :param eval_steps: The most batches to read. An endless stream needs it.
    :param device_count: The number of ranks, which is no part of the id. With ``callbacks``, or
        without ``auto_aggregate_metrics``, one is used.
    """

    VERSION = "002"
    SKIP_ID_ARGUMENTS = {"log_every", "device_count"}
    SKIP_DEFAULT_ARGUMENTS = {"metrics": None}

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
        metrics: Raw[Mapping[str, Any] | None] = None,
        device_count: Raw[int | str] = 1,
    ) -> dict[str, float]:
        refuse_unknown([test_split], dataset_dict, "split")
        check_held_out(self, Results(self.workspace), dataset_dict)
        ranks: Any = device_count
        if ranks > 1 and (callbacks or not auto_aggregate_metrics):
            tell(f'Step "{self.name}" uses one rank, so that its own code sees every batch.')
            ranks = 1
        specs = read_metrics(metrics)
        job = Evaluation(
            self.name,
            test_split,
            seed,
            eval_steps,
            log_every,
            metric_names,
            specs,
            auto_aggregate_metrics,
        )
        where = {"workspace": self.workspace, "step_id": self.unique_id, "work_dir": self.work_dir}
        with borrowed_data(dataset := dataset_dict[test_split]):
            figures = self._on_ranks(
                ranks,
                job.run,
                model=own_copy(model) if callbacks or not auto_aggregate_metrics else model,
                dataset=dataset,
                dataloader=reading_each_once(dataloader, eval_steps is not None),
                callbacks=callbacks or (),
                for_callbacks=where | {"dataset_dict": dataset_dict} if callbacks else {},
            )
        show_table(self.name, test_split, figures)
        return figures

    def _identity_of(self, given: dict[str, Any]) -> dict[str, Any]:
        # Format 2 left out or repeated rows with such a loader.
        return given | {"each_once": True} if misses_or_repeats_rows(given["dataloader"]) else given


def check_training_keys(arguments: Mapping[str, Any]) -> None:
    given = {key: value for key, value in arguments.items() if value is not None}
    if ("train_steps" in given) == ("train_epochs" in given):
        raise InputError("give either train_steps or train_epochs.")
    for key in ("validate_every", "metrics"):
        if given.get(key) and "validation_split" not in given:
            raise InputError(f"{key} needs a validation_split.")
    keys = [given.get(key) for key in ("metrics", "val_metric_name", "minimize_val_metric")]
    metrics, name, minimizes = keys
    spec = None if is_pending(keys) else read_metrics(metrics).get(str(name))
    if spec and spec.build().higher_is_better is minimizes:
        raise InputError(
            f"{name!r} is better when it is {'higher' if minimizes else 'lower'}, so the worst "
            f"weights would be kept. Set minimize_val_metric: {str(not minimizes).lower()}."
        )


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
