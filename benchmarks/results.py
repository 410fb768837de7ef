"""What a benchmark reports."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Score:
    name: str
    value: float
    setting: str = ""


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    ours: Score
    against: Score | None = None
    goal: float | None = None
    """The least ratio to ``against``. With nothing to compare with, the most that ours may be."""
    peers: Sequence[Score] = ()
    limit: Score | None = None
    contest: bool = True
    """Whether ``against`` is a rival, and not a limit or our own result on other data."""
    floor: float | None = None
    """Worse than this fails the run. By default it is twice as bad as the goal, as times vary."""

    @property
    def more_is_better(self) -> bool:
        return self.unit.endswith("/s")

    def ratio(self, score: Score) -> float | None:
        """How many times better than ``against`` a score is."""
        if self.against is None:
            return None
        ratio = score.value / self.against.value
        return ratio if self.more_is_better else 1 / ratio

    @property
    def met(self) -> bool | None:
        return None if self.goal is None else self._reaches(self.goal)

    @property
    def is_below_floor(self) -> bool:
        if self.goal is None:
            return False
        return not self._reaches(self.floor or self.goal * (0.5 if self.against else 2))

    def _reaches(self, mark: float) -> bool:
        ratio = self.ratio(self.ours)
        return self.ours.value <= mark if ratio is None else ratio >= mark

    def best(self, scores: Sequence[Score]) -> Score:
        return (max if self.more_is_better else min)(scores, key=lambda score: score.value)
