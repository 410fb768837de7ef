"""Running one step in this process, from what a config would say."""

from typing import Any

from tango import Step
from tango.common import DatasetDict, Params
from tango.workspaces import LocalWorkspace


class Given(Step):
    """Hands over an object without hashing it, so that a test may change it between runs."""

    CACHEABLE = False
    SKIP_ID_ARGUMENTS = {"get"}

    def run(self, get, name: str) -> Any:
        return get()


def given(value, name):
    return Given(get=lambda: value, name=name, step_name=name)


def make_step(kind, splits, **keys):
    """``splits`` are datasets by name. A ``model`` may be an object, or a config's keys."""
    keys["dataset_dict"] = given(DatasetDict(splits), "splits")
    if not isinstance(keys["model"], dict):
        keys["model"] = given(keys["model"], "model")
    return Step.from_params(Params({"type": f"safeloader::{kind}", **keys}), step_name=kind)


def run_step(folder, kind, splits, **keys):
    return make_step(kind, splits, **keys).result(LocalWorkspace(folder))
