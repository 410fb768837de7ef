"""How a loader's workers are started: by a fork where that can work, and else clean.

A fork has all of its parent's state, and when it goes wrong it hangs or dies, which can be seen. A
clean process that lacks some state gives other data in silence. So ``"auto"`` tries a fork first.
"""

import logging
import sys
import warnings

from tango_safeloader._util.errors import SafeLoaderWarning, WorkerError, printable
from tango_safeloader._util.lru import LRU
from tango_safeloader._workers.start.context import SafeContext

logger = logging.getLogger("tango_safeloader")

_given_up: LRU[int, bool] = LRU(1024)
"""The code whose forked workers have failed in this process."""


class ForkTrouble(WorkerError):
    """Something that went wrong only because the worker is a fork. The text says what."""


class Start:
    """The start method of one pool, which changes once if its forks fail.

    :param hazard: What the workers would hold that is unsafe after a fork, if anything.
    :param code: A hash of the code that they run, by which a failure is remembered.
    """

    is_aside = False
    """True for a throwaway fork, whose trouble is raised to its caller."""
    follows_forks = False
    """Whether these clean workers take over from forks that have given results."""

    def __init__(self, context: SafeContext, hazard: str | None, code: int) -> None:
        self.step, self._code = context._step, code
        self.clean_method = context.get_start_method()
        self.is_automatic = context.tries_fork and sys.platform == "linux"
        self.can_fork = sys.platform == "linux" and not (hazard or _given_up.get(code))
        self.method = "fork" if self.is_automatic and self.can_fork else self.clean_method
        if hazard and self.is_automatic:
            logger.info("%s", printable(f"DataLoader workers start clean, since {hazard}."))
        elif hazard and self.is_forked:
            message = f"start_method 'fork' may give wrong data, since {hazard}. Use 'auto'."
            warnings.warn(message, SafeLoaderWarning, stacklevel=2)

    @property
    def is_forked(self) -> bool:
        return self.method == "fork"

    @property
    def may_fall_back(self) -> bool:
        return self.is_automatic and self.is_forked

    @property
    def has_fallen_back(self) -> bool:
        """Whether the workers are clean, though the user did not choose that."""
        return self.is_automatic and not self.is_forked

    def note_failed_fork(self) -> None:
        self.can_fork, _given_up[self._code] = False, True

    def fall_back(self, trouble: ForkTrouble) -> None:
        self.note_failed_fork()
        self.method = self.clean_method
        message = (
            f"{trouble} Starting clean workers instead, now and for this code from now on. "
            f'To skip the attempt, set start_method: "{self.method}".'
        )
        logger.warning("%s", printable(message, one_line=True))
