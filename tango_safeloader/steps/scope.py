"""The stretch of a step's code during which its settings hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tango.step import Step

from tango_safeloader.inputs import located
from tango_safeloader.loading.step_defaults import StepDefaults, apply_defaults
from tango_safeloader.patches import Patch


@contextmanager
def running(defaults: StepDefaults) -> Iterator[None]:
    with _RUN_PATCH, apply_defaults(defaults), located(f'step "{defaults.step}"'):
        yield


def _without_defaults(stock: Any) -> Any:
    """A step that runs inside another must not take its seeds, which its id does not cover."""

    def run(self: Step[Any], *args: Any, **kwargs: Any) -> Any:
        with apply_defaults(None):
            return stock(self, *args, **kwargs)

    return run


_RUN_PATCH = Patch(Step, "_run_with_work_dir", _without_defaults)
