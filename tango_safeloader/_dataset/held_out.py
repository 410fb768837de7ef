"""Comparing held-out data with the training split, where one step has not made them both."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tango_safeloader._dataset.choosing.matching import label, shown
from tango_safeloader._dataset.dataset import HDF5Dataset
from tango_safeloader._dataset.splitting import overlap
from tango_safeloader._dataset.table import Table
from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._util.errors import InputError

_LONGEST_CURE = 2000  # Characters.
_WHOLE = re.compile(r"-?\d+")


@dataclass
class Compared:
    """The samples of one split of an ``HDF5Dataset``."""

    table: Table
    rows: np.ndarray | None
    """Those that a ``Subset`` takes."""
    is_transformed: bool

    @classmethod
    def of(cls, split: Any, is_mapped: bool) -> "Compared | None":
        dataset, rows = columnar_source(split) or (None, None)
        if not isinstance(dataset, HDF5Dataset):
            return None
        is_transformed = is_mapped or dataset.transform or type(dataset) is not HDF5Dataset
        return cls(dataset._hdf5, rows, bool(is_transformed))

    def taken(self) -> Table:
        table = self.table
        if self.rows is None or table.length != (count := table.samples.count()):
            return table  # All are taken, or crops have multiplied them.
        is_taken = np.zeros(count, bool)
        is_taken[self.rows] = True
        return replace(table, samples=table.samples.at(is_taken))


def refuse_other_meanings(trained: Compared, held_out: Compared) -> None:
    """Refuse a field whose numbers mean something else than in training.

    What one side lacks altogether is passed over if there is a transform, which may supply it.
    """
    ours, theirs = trained.table, held_out.table
    is_as_read = not (trained.is_transformed or held_out.is_transformed)
    is_compared = any if is_as_read else all
    for key, now in theirs.sources.fields.items():
        if (before := ours.sources.fields.get(key)) is None:
            continue
        if is_compared((before.classes, now.classes)):
            _refuse_other_classes(key, ours, theirs)
        if is_compared((before.normalize, now.normalize)):
            _refuse_other_statistics(key, ours, theirs)
        variables = ours.sources.variables.get(key, {}) | theirs.sources.variables.get(key, {})
        if is_as_read and len(variables) > 1:
            raise InputError(
                f"the field {key!r} has other variables than in training, or another order: see "
                f"{' and '.join(variables.values())}. Write both with one var, or add a transform."
            )


def refuse_shared_rows(trained: Compared, held_out: Compared) -> None:
    """Only for the datasets of steps, since only a step can say ``allow_overlap``."""
    ours, theirs = trained.table.made_by, held_out.table.made_by
    if ours and theirs and ours[0] != theirs[0]:
        cure = "They come from different steps: mend the references, or the splits of either. "
        overlap.refuse_overlap(
            {"training": trained.taken(), "held out": held_out.taken()}, set(), cure
        )


def _refuse_other_classes(key: str, ours: Table, theirs: Table) -> None:
    """Without ``classes``, a value is its own number.

    Lists with no name in common pass: they may be in two languages, or be each site's patients.
    """
    lists = [each.figures_of(key) for each in (ours, theirs) if each.sources.fields[key].classes]
    if len(lists) == 1:
        names = (int(n) if type(n) is str and _WHOLE.fullmatch(n) else n for n in lists[0])
        if any(type(name) is not str and name != number for number, name in enumerate(names)):
            cure = f"give that field classes: {_as_json(lists[0])}"
            raise InputError(
                f"the field {key!r} has classes either here or in training, but not in both, so "
                "its numbers differ. Where this data is made, "
                f"{cure if ours.sources.fields[key].classes else 'leave out its classes'}."
            )
        return
    known, own = (list(map(label, each)) for each in lists)
    differing = [(n, a, b) for n, (a, b) in enumerate(zip(known, own, strict=False)) if a != b]
    if differing and not set(known).isdisjoint(own):
        number, before, now = differing[0]
        both = list({label(each): each for each in (*lists[0], *lists[1])}.values())
        unseen = sorted(set(own) - set(known))
        raise InputError(
            f"in the field {key!r}, the class {number} is {now!r}, but it was {before!r} in "
            f"training. Where this data is made, give that field classes: {_as_json(both)}."
            + f" Training has no {shown(unseen)}: to leave those out, use where."
            * bool(unseen)
        )


def _refuse_other_statistics(key: str, ours: Table, theirs: Table) -> None:
    """Figures that the held-out data's config writes out are taken to be meant."""
    before, now = (each.sources.fields[key].normalize for each in (ours, theirs))
    if now and now.mean is not None:
        return
    figures = ours.figures_of(key) if before else {"mean": 0, "std": 1}
    if not now or figures != theirs.figures_of(key):
        axis = {} if before is None or before.axis is None else {"axis": before.axis}
        raise InputError(
            f"the field {key!r} is not normalized as it was in training. Where this data is made, "
            f"give that field normalize: {_as_json(axis | figures)}, or figures of your own."
        )


def _as_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_CURE else "what the training data's metadata has"
