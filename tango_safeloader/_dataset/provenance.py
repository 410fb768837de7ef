"""How a dataset in a cached result finds its files again, once the project has moved.

``_steps/hdf5/relocation.py`` provides the ``StepCache``.
"""

from contextvars import ContextVar
from typing import Any, Protocol

MadeBy = tuple[str, str]
"""The id of the ``safeloader::hdf5`` step that made a dataset, and one of its splits' names."""


class StepCache(Protocol):
    """What finds a cached dataset's files again when it is loaded."""

    def files_now(self, stored: list[Any], made_by: MadeBy | None) -> list[Any]:
        """The proxies to use in place of those that were stored."""


step_cache: ContextVar[StepCache | None] = ContextVar("step_cache", default=None)
"""Set while Tango's cache writes or reads a result. No other pickle or id holds ``MadeBy``."""
