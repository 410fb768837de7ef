"""The step keys ``num_workers`` and ``worker_options``."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tango_safeloader.errors import InputError
from tango_safeloader.inputs import located, refuse_unknown
from tango_safeloader.loading.options import WORKER_OPTIONS, read_options, worker_count
from tango_safeloader.steps.arguments import is_pending

ENVIRONMENT = "TANGO_SAFELOADER_NUM_WORKERS"
DEFAULT = "the default"


@dataclass(frozen=True)
class StepKeys:
    num_workers: int | str = 0
    source: str = DEFAULT
    worker_options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, given: Mapping[str, Any], run_arguments: Mapping[str, Any]) -> "StepKeys":
        options = given.get("worker_options") or {}
        if not isinstance(options, Mapping):
            raise InputError(f"worker_options must be an object; got {options!r}.")
        with located("worker_options"):
            refuse_unknown(options, WORKER_OPTIONS)
            options = {k: v for k, v in read_options(options).items() if v is not None}
        for source, name, value in (
            ("the step", "num_workers", given.get("num_workers")),
            ("run()", "num_workers", run_arguments.get("num_workers")),
            (ENVIRONMENT, ENVIRONMENT, os.environ.get(ENVIRONMENT, "").strip() or None),
        ):
            if value is not None and not is_pending(value):
                return cls(worker_count(name, value), source, options)
        return cls(worker_options=options)
