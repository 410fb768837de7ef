"""Reading a config as ``tango run`` does, going on past the steps that are wrong."""

import multiprocessing
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlparse

from tango.common import Params
from tango.common.aliases import EnvVarNames
from tango.common.util import import_extra_module
from tango.executor import Executor
from tango.settings import TangoGlobalSettings
from tango.step import Step
from tango.step_graph import StepGraph
from tango.workspace import Workspace
from tango.workspaces import MemoryWorkspace

from tango_safeloader._loader import components
from tango_safeloader._steps.base import with_defaults
from tango_safeloader._steps.hdf5.hdf5_step import HDF5Step
from tango_safeloader._steps.known_results import Results, Unreadable
from tango_safeloader._steps.mixin import SafeLoaderStep, checking_only
from tango_safeloader._steps.validation import StepKeys
from tango_safeloader._util.errors import InputError, explain
from tango_safeloader._util.inputs import refuse_unknown


@dataclass
class ConfigStep:
    """One step of a config, under its name there."""

    name: str
    type: str
    step: Step[Any]
    keys: StepKeys | None = None
    error: str | None = None

    def arguments(self, results: Results, but: Collection[str] = ()) -> dict[str, Any]:
        """``run()``'s arguments, with the results that can be had in place of references."""
        given = with_defaults(type(self.step), self.step.kwargs).items()
        known = {key: results.fill_in(value, self.step) for key, value in given if key not in but}
        ours = self.step if isinstance(self.step, SafeLoaderStep) else None
        return ours._normalised_arguments(known) if ours else known


@dataclass
class Config:
    """A config that has been read, with nothing run yet."""

    steps: list[ConfigStep]
    packages: list[str]
    results: Results


def read_config(
    path: str,
    packages: Sequence[str],
    overrides: str,
    variables: Sequence[str],
    settings: str | None,
    workspace: str | None,
    needs_data: bool = False,
) -> Config:
    """Like ``tango run``, this sets the settings' environment variables and imports modules.

    With ``needs_data``, the settings' workspace is the default, and uncached steps may be run.
    """
    found = TangoGlobalSettings.find_or_default(settings)
    for name, value in (found.environment or {}).items():
        if name not in EnvVarNames.values():  # Tango ignores its own variables there.
            os.environ[name] = value
    if wrong := [variable for variable in variables if variable.count("=") != 1]:
        raise InputError(f"-D takes NAME=VALUE, with no other '='; got {wrong[0]!r}.")
    params = Params.from_file(path, overrides, dict(v.split("=") for v in variables))
    modules = [*packages, *params.pop("include_package", []), *(found.include_package or ())]
    for module in modules:
        import_extra_module(module)
    _check_settings(found)
    configs = params.pop("steps")
    params.assert_empty("'tango run'")
    opened = _open_workspace(workspace, found) if workspace or needs_data else None
    steps = list(_read_steps(configs, needs_ids=opened is not None))
    return Config(steps, modules, Results(opened, runs_uncached=needs_data))


def _open_workspace(url: str | None, settings: TangoGlobalSettings) -> Workspace | None:
    """The workspace that ``tango run`` would use, if any. A missing folder is not created."""
    keys = settings.workspace or {}
    if url is None and not keys:
        return None
    parsed = urlparse(url or "")
    is_local = parsed.scheme in ("", "local") if url else keys.get("type", "local") == "local"
    if is_local and not os.path.isdir(parsed.netloc + parsed.path or keys.get("dir", ".")):
        return MemoryWorkspace()
    return Workspace.from_url(url) if url else Workspace.from_params(dict(keys))


def _check_settings(settings: TangoGlobalSettings) -> None:
    methods = multiprocessing.get_all_start_methods()
    refuse_unknown([settings.multiprocessing_start_method], methods, "multiprocessing_start_method")
    for name, registry in (("workspace", Workspace), ("executor", Executor)):
        if (keys := getattr(settings, name)) and "type" in keys:
            registry.search_modules(keys["type"])
            components.resolve(f"{settings.path}: {name}", keys, registry)


def _read_steps(configs: Params, needs_ids: bool) -> Iterator[ConfigStep]:
    needs = {name: StepGraph._find_step_dependencies(config) for name, config in configs.items()}
    StepGraph._check_unsatisfiable_dependencies(needs)
    steps: dict[str, Step[Any]] = {}
    for name in StepGraph._get_ordered_steps(needs):
        config = configs.pop(name)
        kind = str(config.get("type") if isinstance(config, Params) else config)
        token = checking_only.set(True)
        try:
            config = StepGraph._replace_step_dependencies(config, steps)
            step = Step.from_params(config, step_name=name)
            if type(step) is HDF5Step and not needs_ids:  # Hashing large files takes minutes.
                step.unique_id_cache = f"HDF5Step-{len(steps)}"
            keys = step._step_keys(step.kwargs) if isinstance(step, SafeLoaderStep) else None
            found = ConfigStep(name, kind, step, keys)
        except Exception as error:
            found = ConfigStep(name, kind, Unreadable(step_name=name), error=explain(error))
        finally:
            checking_only.reset(token)
        steps[name] = found.step
        yield found
