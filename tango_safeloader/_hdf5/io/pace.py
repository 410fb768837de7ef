"""How long reads take on each device or server, which decides whether to read ahead there."""

from collections.abc import Hashable
from time import perf_counter

_SLOW_SECONDS = 4e-5  # For one read. It is about what handing that to a thread costs.
_CACHED_BYTES_PER_SECOND = 1e9  # Copying from the page cache is at least this fast.
_LONGEST_COUNTED = 1e-3  # So that one read which the scheduler interrupts decides nothing.
_WEIGHT = 1 / 32
_TRIAL_EVERY = 2  # Seconds.


class Pace:
    """Whether one device or server is slow, by the mean delay of reads that were not made ahead."""

    waited_seconds = 0.0
    """The time that this process has spent waiting for any storage."""

    def __init__(self, is_slow: bool) -> None:
        self.is_slow = False
        self._delay, self._slow_since = _SLOW_SECONDS, 0.0
        if is_slow:
            self.note(1, 0)

    def note(self, seconds: float, size: int) -> None:
        if (delay := seconds - size / _CACHED_BYTES_PER_SECOND) < _SLOW_SECONDS:
            self._delay -= self._delay * _WEIGHT
            return
        Pace.waited_seconds += delay if size else 0
        self._delay += (min(delay, _LONGEST_COUNTED) - self._delay) * _WEIGHT
        if self._delay > _SLOW_SECONDS and not self.is_slow:
            self.is_slow, self._slow_since = True, perf_counter()
            slow.add(self)

    def still_slow(self) -> bool:
        """Now and then it says no, so that a read shows whether the data has come into a cache."""
        if self.is_slow and perf_counter() - self._slow_since > _TRIAL_EVERY:
            self.is_slow, self._delay = False, _SLOW_SECONDS
            slow.discard(self)
        return self.is_slow


def any_still_slow() -> bool:
    """Storage that is no longer read drops out of ``slow`` here, so later batches pay nothing."""
    return any([each.still_slow() for each in list(slow)])


def pace_of(place: Hashable, is_slow: bool = False) -> Pace:
    return _paces.get(place) or _paces.setdefault(place, Pace(is_slow))


slow: set[Pace] = set()
"""It is empty while nothing in this process gains by being read ahead."""
_paces: dict[Hashable, Pace] = {}
