"""The parent's process-wide settings. A fork server has only those that it was started with."""

import importlib
import logging
import os
import sys
import tempfile
from contextlib import suppress
from typing import Any

import torch

if sys.platform != "win32":
    import resource


def capture() -> dict[str, Any]:
    state: dict[str, Any] = {
        "environ": dict(os.environ),
        "path": list(sys.path),
        "argv": list(sys.argv),
        "tempdir": tempfile.tempdir,
        "dtype": torch.get_default_dtype(),
        "recursion": sys.getrecursionlimit(),
        "sharing": torch.multiprocessing.get_sharing_strategy(),
        "levels": _log_levels(),
    }
    with suppress(FileNotFoundError):
        state["cwd"] = os.getcwd()
    if hasattr(os, "sched_getaffinity"):
        state["cpus"] = os.sched_getaffinity(0)
    if sys.platform != "win32":
        state["descriptors"] = resource.getrlimit(resource.RLIMIT_NOFILE)
    return state


def apply(state: dict[str, Any]) -> None:
    for name in os.environ.keys() - state["environ"].keys():
        del os.environ[name]
    os.environ.update(state["environ"].items() - os.environ.items())
    if "cwd" in state:
        os.chdir(state["cwd"])
    sys.path[:], sys.argv, tempfile.tempdir = state["path"], state["argv"], state["tempdir"]
    importlib.invalidate_caches()
    sys.setrecursionlimit(state["recursion"])
    torch.set_default_dtype(state["dtype"])
    torch.multiprocessing.set_sharing_strategy(state["sharing"])
    for name, level in state["levels"].items():
        logging.getLogger(name).level = level
    logging.root.setLevel(logging.root.level)  # Clears every logger's cached answer, once.
    with suppress(OSError):
        if "cpus" in state:
            os.sched_setaffinity(0, state["cpus"])
    with suppress(OSError, ValueError):
        if "descriptors" in state:
            resource.setrlimit(resource.RLIMIT_NOFILE, state["descriptors"])


def _log_levels() -> dict[str, int]:
    named = dict(logging.root.manager.loggerDict).items()
    levels = {name: getattr(logger, "level", 0) for name, logger in named}  # Some are stubs.
    return {"": logging.root.level, **{name: level for name, level in levels.items() if level}}
