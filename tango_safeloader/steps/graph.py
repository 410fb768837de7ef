"""Reading a config as ``tango run`` does, going on past the steps that are wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tango.common import Params
from tango.common.dataset_dict import DatasetDictBase
from tango.common.util import import_extra_module
from tango.integrations.torch import TorchEvalStep, TorchTrainStep
from tango.settings import TangoGlobalSettings
from tango.step import Step, StepIndexer
from tango.step_graph import StepGraph

from tango_safeloader.errors import InputError, explain
from tango_safeloader.inputs import refuse_unknown
from tango_safeloader.steps.arguments import is_pending
from tango_safeloader.steps.base import with_defaults
from tango_safeloader.steps.hdf5_step import HDF5Step
from tango_safeloader.steps.mixin import SafeLoaderStep, checking_only
from tango_safeloader.steps.validation import StepKeys


@dataclass
class ConfigStep:
    name: str
    type: str
    arguments: dict[str, Any] = field(default_factory=dict)
    """``run()``'s arguments, with each reference to ``safeloader::hdf5`` made its datasets."""
    keys: StepKeys | None = None
    error: str | None = None


class _Unreadable(Step[Any]):
    """Stands for a step that is wrong, so that those after it can still be read."""

    def run(self) -> Any:  # type: ignore[override]
        raise NotImplementedError


def read_config(
    path: str, packages: Sequence[str], overrides: str, variables: Sequence[str]
) -> Iterator[ConfigStep]:
    if wrong := [variable for variable in variables if "=" not in variable]:
        raise InputError(f"-D takes NAME=VALUE; got {wrong[0]!r}.")
    params = Params.from_file(path, overrides, dict(v.split("=", 1) for v in variables))
    from_settings = TangoGlobalSettings.default().include_package or ()
    for package in (*packages, *params.pop("include_package", []), *from_settings):
        import_extra_module(package)
    configs = params.pop("steps")
    params.assert_empty("'tango run'")
    needs = {name: StepGraph._find_step_dependencies(config) for name, config in configs.items()}
    StepGraph._check_unsatisfiable_dependencies(needs)
    steps: dict[str, Step[Any]] = {}
    for name in StepGraph._get_ordered_steps(needs):
        config = configs.pop(name)
        found = ConfigStep(name, str(config.get("type") if isinstance(config, Params) else config))
        token = checking_only.set(True)
        try:
            config = StepGraph._replace_step_dependencies(config, steps)
            step = Step.from_params(config, step_name=name)
            arguments = with_defaults(type(step), step.kwargs)
            found.arguments = {key: _opened(value) for key, value in arguments.items()}
            if isinstance(step, (TorchTrainStep, TorchEvalStep)):
                _check_splits(found.arguments)
            found.keys = step._step_keys(step.kwargs) if isinstance(step, SafeLoaderStep) else None
        except Exception as error:
            step, found.error = _Unreadable(step_name=name), explain(error)
        finally:
            checking_only.reset(token)
        steps[name] = step
        yield found


def _opened(value: Any) -> Any:
    step = value.step if type(value) is StepIndexer else value
    if type(step) is not HDF5Step or is_pending(step.kwargs):
        return value
    splits = step.run(**step.kwargs)  # It only opens the files.
    if step is value:
        return splits
    refuse_unknown([value.key], splits, "split")
    return splits[value.key]


def _check_splits(arguments: dict[str, Any]) -> None:
    if isinstance(splits := arguments.get("dataset_dict"), DatasetDictBase):
        named = (value for key, value in arguments.items() if key.endswith("_split"))
        refuse_unknown([name for name in named if isinstance(name, str)], splits, "split")
