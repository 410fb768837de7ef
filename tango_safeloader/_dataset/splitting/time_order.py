"""``split_by: 'order'``: consecutive ranges of rows, with the training ones first."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from tango_safeloader._dataset.samples import Samples
from tango_safeloader._util.errors import InputError

_SPELLINGS = (
    "train|training|trn|tr|fit",
    "val|valid|validation|validate|validating|dev|devel|development|tune|tuning",
    "eval|evaluation",
    "test|testing|tst|te|holdout|heldout|hold|held",
)
_RELEASED = ("train", "validation", "test")


def stage_of(name: str) -> int:
    """0 for a name of the training split, and more for those that come later. Others are last."""
    matches = (
        re.match(f"({words})(set|data)?(?![a-z])", str(name).lower()) for words in _SPELLINGS
    )
    return next((stage for stage, match in enumerate(matches) if match), len(_SPELLINGS))


def is_split_name(name: str) -> bool:
    return stage_of(name) < len(_SPELLINGS)


def in_time_order(names: Collection[str], after_folds: bool = False) -> list[str]:
    if len(names) > 1 and not after_folds and all(map(stage_of, names)):
        raise InputError(
            f"split_by 'order' puts the training rows first, and none of {sorted(names)} says "
            "which those are. Name the splits train, validation and test."
        )
    return sorted(names, key=lambda name: (stage_of(name), name))


def differs_from_format_2(names: Collection[str]) -> bool:
    """Whether an id must say so. That format knew one spelling, and put others last by name."""
    known = [name for name in _RELEASED if name in names]
    return in_time_order(names, True) != known + sorted(set(names) - set(known))


def cut(samples: Samples, fractions: Sequence[float]) -> np.ndarray:
    """The borders between the parts of each range, of which filtered rows take up no share."""
    sources, starts, stops = samples.ranges.T
    portions = np.cumsum([0, *fractions])
    if (usable := samples.usable()) is None:
        return np.minimum(stops, starts + np.rint(np.outer(portions, stops - starts)).astype(int))
    borders = np.empty((len(portions), len(starts)), np.int64)
    for number, (offset, start, stop) in enumerate(
        zip(samples.starts[sources], starts, stops, strict=True)
    ):
        rows = usable[offset + start : offset + stop]
        before = np.cumsum(rows, dtype=np.min_scalar_type(len(rows)))
        wanted = np.rint(portions * np.count_nonzero(rows)).astype(before.dtype)
        borders[:, number] = start + np.where(wanted > 0, before.searchsorted(wanted) + 1, 0)
    return np.minimum(stops, borders)
