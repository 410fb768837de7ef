"""Mends four faults in Tango 1.3.2.

1. It lists packages with ``pkg_resources``, which setuptools no longer has, and logs a traceback
   for every new step.
2. It crashes in a git repository that has no commit, or no remote named ``origin``.
3. It stores and logs each step's config and the git remote's URL, credentials and all.
4. Under ``-j``, it takes an uncached step, such as ``safeloader::hdf5``, to be ready at once. What
   needs that step then starts while the steps before it are running, and fails or runs them again.

The first two are in the default factories of a dataclass, which holds them directly. Replacing
them by name would do nothing, so the constructor is given the two values instead.
"""

import functools
import importlib.metadata
import logging
import re
from contextlib import suppress
from typing import Any

from tango.executors.multicore_executor import MulticoreExecutor
from tango.step import Step
from tango.step_info import EnvironmentMetadata, GitMetadata, StepInfo

from tango_safeloader._hdf5.io.remote.credentials import scrubbed
from tango_safeloader._util.patch import Patch


def apply() -> None:
    Patch(EnvironmentMetadata, "__init__", _with_values).apply()
    Patch(StepInfo, "new_from_step", _without_credentials).apply()
    Patch(MulticoreExecutor, "execute_step_graph", _waiting_behind_uncached_steps).apply()
    logging.getLogger("tango.common.params").addFilter(_has_no_credentials)


def _waiting_behind_uncached_steps(stock: Any) -> Any:
    def needed(step: Step[Any]) -> set[Step[Any]]:
        direct = set(step._ordered_dependencies())
        return direct.union(*(needed(each) for each in direct if not each.cache_results))

    @functools.wraps(stock)
    def execute(*args: Any, **kwargs: Any) -> Any:
        with Patch(Step, "dependencies", lambda _: property(needed)):
            return stock(*args, **kwargs)

    return execute


def _without_credentials(stock: Any) -> Any:
    def new_from_step(cls: Any, step: Any, **kwargs: Any) -> StepInfo:
        info = stock.__func__(cls, step, **kwargs)
        if any(base.__module__.startswith("tango_safeloader.") for base in type(step).__mro__):
            info.config = scrubbed(info.config)
        return info

    return classmethod(new_from_step)


def _has_no_credentials(record: logging.LogRecord) -> bool:
    return not re.search(r"storage_options|://[^/\s]*@|https?://\S*\?", record.getMessage())


def _with_values(stock: Any) -> Any:
    @functools.wraps(stock)
    def with_values(self: Any, *args: Any, **kwargs: Any) -> None:
        for name, find in (("packages", _packages), ("git", _git)):
            if not args and name not in kwargs:
                kwargs[name] = find()
        stock(self, *args, **kwargs)

    return with_values


@functools.cache
def _packages() -> list[tuple[str, str]]:
    found = (distribution.metadata for distribution in importlib.metadata.distributions())
    return sorted({(m["Name"].lower(), m["Version"]) for m in found if m and "Name" in m})


def _git() -> GitMetadata | None:
    try:
        import git  # This fails where git itself is not installed.

        repository = git.Repo(".")
    except Exception:
        return None
    metadata = GitMetadata()
    with repository:
        with suppress(Exception):
            metadata.commit = str(repository.commit())
        with suppress(Exception):
            metadata.remote = scrubbed(repository.remote().url)
    return metadata
