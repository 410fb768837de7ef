"""The line that tells how much of a step's time went on waiting for batches."""

import logging

from rich.markup import escape
from tango.common.logging import cli_logger

from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._util.errors import printable
from tango_safeloader._util.machine import usable_cpus

logger = logging.getLogger("tango_safeloader")

_LARGE_SHARE = 0.25
_WORTH_TUNING = 3  # Seconds. In a shorter step, waiting is mostly the workers' start.


def log_waiting(step: StepDefaults, seconds: float) -> None:
    """``seconds`` is how long the step ran. One that read no safe loader logs nothing."""
    if not step.waited_seconds:
        return
    share = min(1, step.waited_seconds / seconds)  # Several threads may have waited at once.
    advice = _advice(step) if share >= _LARGE_SHARE and seconds >= _WORTH_TUNING else ""
    tell(f'Step "{step.step}" spent {share:.0%} of {seconds:,.1f} s waiting for batches.{advice}')


def tell(message: str) -> None:
    """Log to the console under ``tango run``, which hides other loggers' INFO records."""
    if not (cli_logger.handlers and cli_logger.isEnabledFor(logging.INFO)):
        logger.info("%s", printable(message))
    else:
        cli_logger.info("%s", escape(printable(message)))


def _advice(step: StepDefaults) -> str:
    workers, cpus = step.most_workers, usable_cpus()
    loading = step.worked_seconds if workers else step.waited_seconds
    if step.storage_seconds > loading / 2 and step.storage_seconds > step.waited_seconds / 2:
        return (
            " The storage is the bottleneck: most of the loading was spent waiting for it. Try a "
            "larger prefetch_factor or more workers, or copy the files to a local disk."
        )
    if workers and step.worked_seconds < step.waited_seconds / 2:
        return (
            f" Making them took only {step.worked_seconds:,.1f} s, so fewer workers would be "
            f"faster: try num_workers: 0 (now {workers})."
        )
    if workers < cpus:
        return f" Try num_workers: {cpus} (now {workers}), or run `tango-safeloader profile`."
    if workers > cpus:
        return (
            f" Unless they wait for storage, fewer workers would be faster: {workers} share "
            f"{cpus} CPUs. `tango-safeloader profile` tries each count."
        )
    return " num_workers uses every CPU already: `tango-safeloader profile` shows what is slow."
