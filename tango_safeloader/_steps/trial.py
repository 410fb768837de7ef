"""Building what a step builds only when it runs, so that ``check`` meets the errors a run would.

That is the model, the optimizer, the loaders and a first batch. The model is never called.
"""

import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from tango.common import FromParams, Params, Registrable
from tango.common.dataset_dict import DatasetDictBase
from tango.common.exceptions import ConfigurationError
from tango.common.from_params import create_kwargs
from tango.common.lazy import Lazy
from tango.integrations.torch import (
    EvalCallback,
    TorchEvalStep,
    TorchTrainingEngine,
    TorchTrainStep,
    TrainCallback,
)
from tango.step import Step
from torch.utils.data import IterableDataset

from tango_safeloader._loader import components
from tango_safeloader._steps.arguments import (
    StepLoader,
    is_lazy_loader,
    is_pending,
    is_unbuilt,
    lazy_keys,
    leaves,
)
from tango_safeloader._steps.mixin import SafeLoaderStep
from tango_safeloader._steps.model.calling import forward_keys
from tango_safeloader._steps.model.loader_keys import reading_each_once
from tango_safeloader._steps.model.model_step import ModelStep, with_numbers_read
from tango_safeloader._steps.model.predict import PredictStep
from tango_safeloader._steps.model.prediction import require_order
from tango_safeloader._steps.model.whole_pass import length_of
from tango_safeloader._steps.torch_steps import SafeEvalStep, SafeTrainStep, check_training_keys
from tango_safeloader._steps.validation import split_names
from tango_safeloader._util.errors import InputError, explain
from tango_safeloader._util.inputs import located, refuse_unknown

# For each run() that we know: the key of each split, and the keys that may give its loader.
_OF_TRAINING = {
    "train_split": ("train_dataloader",),
    "validation_split": ("validation_dataloader", "train_dataloader"),
}
_LOADERS: dict[Any, Mapping[str, tuple[str, ...]]] = {
    TorchTrainStep.run: _OF_TRAINING,
    SafeTrainStep.run: _OF_TRAINING,
    TorchEvalStep.run: {"test_split": ("dataloader",)},
    SafeEvalStep.run: {"test_split": ("dataloader",)},
    PredictStep.run: {"split": ("dataloader",)},
}


def try_step(step: Step[Any], arguments: Mapping[str, Any]) -> None:
    """Raises the first error that is found. What depends on a step yet to run is passed over."""
    step.unique_id  # noqa: B018  (Hashing resolves each lazy type, and pickles each argument.)
    for path, value in leaves(arguments):
        if isinstance(value, Lazy) and not is_lazy_loader(value):
            _resolve(path, value)
    if isinstance(step, (TorchTrainStep, TorchEvalStep, PredictStep)):
        _check_splits(arguments)
    if (loaders := _LOADERS.get(type(step).run)) is None:
        return
    with_numbers_read(dict(arguments))
    # Callbacks and engines of the user's own may change a batch before the model gets it.
    model_gets_batch = _check_callbacks(arguments.get("callbacks"))
    if isinstance(step, TorchTrainStep):
        check_training_keys(arguments)
        model_gets_batch &= _check_engine(arguments["training_engine"])
    model = _model(arguments["model"])
    for split_key, loader_keys in loaders.items():
        key = next(key for key in loader_keys if arguments[key] is not None)
        batch = _first_batch(step, arguments, split_key, key)
        if batch is not None and model_gets_batch:
            with located(f"{key}, over the split {arguments[split_key]!r}"):
                _check_batch(batch, model, step, arguments.get("keep"))


def _check_splits(arguments: Mapping[str, Any]) -> None:
    if not isinstance(splits := arguments.get("dataset_dict"), DatasetDictBase):
        return
    for name in split_names(arguments):
        refuse_unknown([name], splits, "split")
        if is_unbuilt(splits[name]):
            raise InputError(
                f"dataset_dict[{name!r}] will not be a dataset: Tango builds nothing there. "
                "Use a safeloader:: step, or make the DatasetDict in a step."
            )


def _resolve(path: str, lazy: Lazy[Any]) -> Any:
    """The class that a lazy object will be, with its keys checked, unless it reads them itself."""
    base, keys = lazy._constructor, lazy_keys(lazy)
    if not (isinstance(base, type) and issubclass(base, Registrable)):
        return None
    choice = keys.get("type", base.default_implementation)
    cls = components.resolve_type(choice, base) if isinstance(choice, str) else None
    reader = getattr(getattr(cls, "from_params", None), "__func__", None)
    if not isinstance(cls, type) or reader is not vars(FromParams)["from_params"].__func__:
        return None
    return components.resolve(path, keys, base)[0]


def _constructor_arguments(cls: Any, lazy: Lazy[Any], given: Collection[str]) -> dict[str, Any]:
    """What Tango would call ``cls`` with, if the step gives the arguments ``given``."""
    keys = {key: value for key, value in lazy_keys(lazy).items() if key != "type"}
    return create_kwargs(cls.__init__, cls, Params(keys), dict.fromkeys(given))


def _check_callbacks(callbacks: Any) -> bool:
    """Gives whether all leave batches alone. They are not built, as some start a remote log."""
    if is_pending(callbacks):
        return False
    harmless = True
    for number, lazy in enumerate(callbacks or ()):
        if (cls := _resolve(path := f"callbacks[{number}]", lazy)) is None:
            harmless = False
            continue
        base = TrainCallback if issubclass(cls, TrainCallback) else EvalCallback
        given = list(inspect.signature(base).parameters)
        with _reported_at(path):
            arguments = _constructor_arguments(cls, lazy, given)
            known = {key for c in cls.__mro__ for key in inspect.signature(c.__init__).parameters}
            if arguments.keys() - known:  # Misspelt, unless the constructor takes it from **kwargs.
                with suppress(AttributeError):  # It took the key, then used a None of ours.
                    cls(**arguments)
        hooks = ("pre_batch", "pre_val_batch")
        harmless &= all(getattr(cls, hook, None) is getattr(base, hook, None) for hook in hooks)
    return harmless


def _check_engine(lazy: Any) -> bool:
    """Gives whether it is Tango's own engine, of which we know how it uses its parts."""
    if is_pending(lazy) or (cls := _resolve("training_engine", lazy)) is None:
        return False
    with _reported_at("training_engine"):
        parts = _constructor_arguments(cls, lazy, ("train_config", "model"))
    if cls is not TorchTrainingEngine:
        return False
    with _reported_at("training_engine.optimizer"):
        optimizer = parts["optimizer"].construct(params=[torch.nn.Parameter(torch.ones(2, 2))])
    if parts.get("lr_scheduler") is not None:
        with _reported_at("training_engine.lr_scheduler"):
            parts["lr_scheduler"].construct(optimizer=optimizer)
    return True


def _model(model: Any) -> Any:
    """The model, or one of its class with no weights. ``None`` if only a run can tell."""
    if isinstance(model, Step) and _LOADERS.get(type(model).run) is _OF_TRAINING:
        with suppress(InputError):  # That is reported for the step that trains it.
            return _model(model.kwargs["model"])
    if is_pending(model):
        return None
    if not isinstance(model, Lazy):
        return model
    # A model on the meta device takes no memory, but some constructors need real values.
    with suppress(Exception), warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("ignore")
        return model.construct()
    with _reported_at("model"):
        return model.construct()
    return None  # It reads a file that is not there yet.


def _first_batch(step: Step[Any], arguments: Mapping[str, Any], split_key: str, key: str) -> Any:
    splits, split, lazy = arguments["dataset_dict"], arguments[split_key], arguments[key]
    if not (isinstance(splits, Mapping) and isinstance(split, str)) or is_pending(lazy):
        return None
    ranks = arguments.get("device_count", 1)
    samplers = [lazy_keys(lazy).get(name) for name in ("sampler", "batch_sampler")]
    if ranks != 1 and any(spec and "safeloader::" not in str(spec) for spec in samplers):
        return None  # It may need a process group.

    def read(num_workers: int) -> Any:
        bound = lazy
        if isinstance(step, SafeLoaderStep):
            defaults = replace(step._defaults_for(arguments), num_workers=num_workers)
            bound = StepLoader(lazy, key, defaults)
        if isinstance(step, ModelStep) and split_key != "train_split":
            bound = reading_each_once(bound, False, key == "train_dataloader")
        loader = bound.construct(dataset=splits[split])
        _check_length(step, arguments, loader, split_key)
        if isinstance(loader.dataset, IterableDataset):
            return None  # Reading a stream may block, or use it up.
        return next(iter(loader), None)

    with _reported_at(f"{key}, over the split {split!r}"):
        # A dataset may need its worker_init_fn, so a failure counts only as the run would meet it.
        has_workers = isinstance(step, SafeLoaderStep) and step._step_keys(arguments).num_workers
        with suppress(Exception) if has_workers else nullcontext():
            return read(0)
        return read(1)
    return None


def _check_length(step: Any, arguments: Mapping[str, Any], loader: Any, split_key: str) -> None:
    if isinstance(step, PredictStep):
        require_order(loader, ranks if type(ranks := arguments["device_count"]) is int else 1)
    limit = split_key.replace("split", "steps").replace("test", "eval")
    reads_to_the_end = isinstance(step, ModelStep) and split_key != "train_split"
    if (length := length_of(loader)) is None and not reads_to_the_end and not arguments[limit]:
        raise InputError(f"a dataset with no length needs {limit}.")
    if length == 0:
        raise InputError("it gives no batch. Is the split empty, or smaller than one full batch?")


def _check_batch(batch: Any, model: Any, step: Step[Any], keep: Any) -> None:
    if not isinstance(batch, Mapping):
        raise InputError(f"a batch must be a dict of forward()'s arguments; got {type(batch)}.")
    if keep and not is_pending(keep):
        with located("keep"):
            refuse_unknown(keep, batch)
    plain = type(model).__call__ is torch.nn.Module.__call__ and not model._forward_pre_hooks
    if not plain:
        return
    taken = forward_keys(model) if isinstance(step, ModelStep) else None
    signature = inspect.signature(model.forward)
    try:
        signature.bind(**{key: None for key in batch if taken is None or key in taken})
    except TypeError as error:
        raise InputError(
            f"a batch has the keys {list(batch)}, but {type(model).__name__}.forward() takes "
            f"{list(signature.parameters)}: {error}."
        ) from None


@contextmanager
def _reported_at(path: str) -> Iterator[None]:
    """Put the config's key in front of any error, which Tango or torch would not do."""
    try:
        yield
    except Exception as error:
        missing_file = isinstance(error, FileNotFoundError)
        if not missing_file or isinstance(error, ConfigurationError):  # A step may yet write it.
            raise InputError(f"{path}: {explain(error)}") from None
