"""Dividing a table's samples by fractions and folds, so that what belongs together stays so."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tango_safeloader._dataset.choosing.matching import shown
from tango_safeloader._dataset.choosing.scans import parse_key_field
from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.samples import Samples
from tango_safeloader._dataset.splitting import dealing, time_order
from tango_safeloader._dataset.splitting.dealing import Strata
from tango_safeloader._dataset.splitting.units import Units, runs_of, units_of
from tango_safeloader._dataset.table import Table
from tango_safeloader._util import machine
from tango_safeloader._util.errors import InputError, did_you_mean
from tango_safeloader._util.inputs import flag, integer, located

KEYWORDS = ("row", "file", "group", "order")
TRAIN, VALIDATION = FOLDED = ("train", "validation")
_BYTES_TO_DEAL = 16  # For each sample: its place in a permutation, and in a split.
_ALWAYS_TRIED_BYTES = 4 << 30
_MOST_COUNTS = 10**7  # Of a class in a unit.


@dataclass(frozen=True)
class Rule:
    """The keys that say how samples are divided."""

    by: str | Field | None
    seed: int
    stratify: Field | None
    folds: int
    """0 if there are none."""
    fold: int
    allow_overlap: bool

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Rule":
        by, stratify, folds, fold = (given[k] for k in ("split_by", "stratify", "folds", "fold"))
        if by is not None and not (isinstance(by, str) and by in KEYWORDS):
            with located("split_by"):
                if not isinstance(by, (str, Mapping)):
                    raise InputError(
                        f"expected one of {', '.join(KEYWORDS)}, or a field; got {by!r}."
                    )
                if (by := parse_key_field(by)).origin == "row":
                    raise InputError(f"a row's number cannot be used; got {by.spec()!r}.")
        with located("stratify"):
            stratify = None if stratify is None else parse_key_field(stratify)
            if stratify and by == "order":
                raise InputError("it cannot go with split_by 'order', which leaves no choice.")
        if (folds is None) != (fold is None):
            raise InputError("folds and fold go together, as in folds: 5, fold: 0.")
        folds, fold = (
            (0, 0) if folds is None else (integer("folds", folds, 2), integer("fold", fold))
        )
        if fold >= max(folds, 1):
            raise InputError(f"fold counts from 0, so it must be less than {folds}; got {fold}.")
        overlap = flag("allow_overlap", given["allow_overlap"])
        return cls(by, integer("seed", given["seed"]), stratify, folds, fold, overlap)

    @property
    def has_units(self) -> bool:
        """Whether it deals out files, groups or values, which hold several samples."""
        return self.by not in (None, "row", "order")

    def require_choice(self, has_related_samples: bool, files: int, concatenate: Any) -> None:
        """Refuse to guess what belongs together."""
        if self.by is None and (has_related_samples or files > 1):
            raise InputError(
                f"With {'groups or window' if has_related_samples else f'{files:,} files'}, "
                "fractions need a split_by, or related samples would land in both train and test. "
                "Choose what the fractions divide: 'group' or 'file' keeps each whole; a field "
                "such as {attr: 'subject'} keeps equal values together; 'order' takes consecutive "
                "ranges, as for a time series; 'row' deals single samples."
            )
        if self.by == "order" and files > 1 and concatenate is None:
            raise InputError(
                f"split_by 'order' over {files:,} files needs concatenate: true if they continue "
                "each other, as years do, or false to cut each one."
            )


@dataclass(frozen=True)
class Portions:
    """What a table is divided into. A split is one part, or with folds several."""

    fractions: list[float]
    titles: list[str]
    of_split: dict[str, list[int]]

    @classmethod
    def of(cls, fractions: Mapping[str, float], rule: Rule) -> "Portions":
        rest, folds = 1 - math.fsum(fractions.values()), rule.folds
        if rule.by == "order":
            # Each fold validates on the block after all that it trains on.
            names, blocks = time_order.in_time_order(fractions, bool(folds)), folds and folds + 1
            splits = {name: [blocks + place] for place, name in enumerate(names)}
            if folds:
                splits |= {TRAIN: list(range(rule.fold + 1)), VALIDATION: [rule.fold + 1]}
            return cls([rest / (folds + 1)] * blocks + [fractions[n] for n in names], [], splits)
        names = sorted(fractions)  # jsonnet sorts keys and YAML does not.
        splits = {name: [place] for place, name in enumerate(names)}
        if folds:
            others = [len(names) + fold for fold in range(folds) if fold != rule.fold]
            splits |= {TRAIN: others, VALIDATION: [len(names) + rule.fold]}
        titles = [f"split {name!r}" for name in names] + [f"fold {n}" for n in range(folds)]
        return cls([fractions[n] for n in names] + [rest / (folds or 1)] * folds, titles, splits)

    def deal(self, count: int, seed: int, strata: Strata | None, what: str) -> np.ndarray:
        parts = dealing.deal(count, self.fractions, seed, strata)
        sizes = np.append(dealing.counted(parts), [0] * len(self.titles))
        for title, fraction, size in zip(self.titles, self.fractions, sizes, strict=False):
            if not size:
                raise InputError(f"{title} would be empty: {fraction:g} of {count} {what}.")
        return parts

    def is_in(self, split: str) -> np.ndarray:
        """For each part, and then for what is left over, whether the split has it."""
        return np.isin(np.arange(len(self.fractions) + 1), self.of_split[split])


def divide(
    table: Table, fractions: Mapping[str, float], strides: Mapping[str, int], rule: Rule
) -> dict[str, Samples]:
    """The samples of each split in ``strides``: those with a fraction, and those of a fold."""
    sources = table.sources
    related = table.samples.window is not None or sources.has_groups
    rule.require_choice(related, len(sources.files), sources.concatenate)
    if rule.folds > max(table.samples.starts[-1], 1):
        raise InputError(
            f"{rule.folds:,} folds are more than the {table.samples.starts[-1]:,} rows."
        )
    parts = Portions.of(fractions, rule)
    if rule.by in (None, "row"):
        return _by_sample(table, parts, strides, rule)
    return (_by_order if rule.by == "order" else _by_unit)(table, parts, strides, rule)


def units_by(table: Table, by: Any, key: str) -> Units:
    try:
        with located(key):
            return units_of(table, by)
    except InputError as error:
        if (
            key == "split_by"
            and isinstance(by, Field)
            and (hint := did_you_mean(by.spec(), KEYWORDS))
        ):
            raise InputError(f"split_by: unknown choice {by.name!r}.{hint}") from error
        raise


def classes_of(table: Table, samples: Samples, classes: Units) -> np.ndarray:
    """Each sample's class, which is that of its first row."""
    blocks = (classes.of_row.at(table.sources, firsts) for _, firsts in samples.blocks())
    return np.concatenate([classes.of_row.values[:0], *blocks])


def _by_sample(
    table: Table, parts: Portions, strides: Mapping[str, int], rule: Rule
) -> dict[str, Samples]:
    """The samples at a stride that divides all the splits' are dealt out. Each keeps its own."""
    samples = table.samples.within(table.samples.ranges, math.gcd(*strides.values()))
    count, what = samples.count(), "rows" if samples.window is None else "samples"
    if count * _BYTES_TO_DEAL > max(machine.available_memory(), _ALWAYS_TRIED_BYTES):
        raise InputError(
            f"there is not enough memory to deal out {count:,} samples one by one. Use "
            "split_by 'order', 'group' or 'file', which need none for each sample."
        )
    strata = None
    if rule.stratify:
        classes = units_by(table, rule.stratify, "stratify")
        strata = Strata(classes_of(table, samples, classes))
        _require_enough(dealing.counted(strata.of_unit), classes, parts, what)
        del classes  # It has an entry for each row, and dealing needs the room.
    dealt = parts.deal(count, rule.seed, strata, what)

    def at_stride(taken: Samples, stride: int) -> Samples:
        firsts, step = taken.first_indices, stride // taken.stride

        def is_on_step(numbers: np.ndarray, _: np.ndarray) -> np.ndarray:
            return (numbers - firsts[firsts.searchsorted(numbers, "right") - 1]) % step == 0

        return taken.picking(is_on_step) if step > 1 else taken

    return {n: at_stride(samples.at(parts.is_in(n)[dealt]), each) for n, each in strides.items()}


def _by_order(
    table: Table, parts: Portions, strides: Mapping[str, int], rule: Rule
) -> dict[str, Samples]:
    if table.sources.whole:
        raise InputError(
            "split_by 'order' divides a source's rows, which window 'all' keeps together."
        )
    samples = table.samples
    borders, shares = time_order.cut(samples, parts.fractions), {}
    for name, stride in strides.items():
        own = parts.of_split[name]
        ranges = np.column_stack([samples.sources, borders[own[0]], borders[own[-1] + 1]])
        shares[name] = samples.within(ranges, stride)
    return shares


def _by_unit(
    table: Table, parts: Portions, strides: Mapping[str, int], rule: Rule
) -> dict[str, Samples]:
    units, samples = units_by(table, rule.by, "split_by"), table.samples
    what = f"values of {rule.by.spec()!r}" if isinstance(rule.by, Field) else f"{rule.by}s"
    strata = _strata_of(table, units, rule.stratify, parts, what) if rule.stratify else None
    dealt = np.append(parts.deal(len(units.names), rule.seed, strata, what), len(parts.fractions))
    # Single rows are listed, which takes less room than runs that may each be one row long.
    are_listed = samples.window is None and not units.of_row.by_source
    runs, of_run = (samples.ranges, None) if are_listed else runs_of(table, units.of_row)

    def share(has_unit: np.ndarray, stride: int) -> Samples:
        if are_listed:
            return samples.within(runs, stride).picking(
                lambda _, at: has_unit[units.of_row.values[at]]
            )
        return samples.within(runs[has_unit[of_run]], stride)

    return {name: share(parts.is_in(name)[dealt], stride) for name, stride in strides.items()}


def _strata_of(table: Table, units: Units, field: Field, parts: Portions, what: str) -> Strata:
    """A unit counts as the class of its own that the fewest units have."""
    classes = units_by(table, field, "stratify")
    if len(units.names) * len(classes.names) > _MOST_COUNTS:
        raise InputError(f"stratify: {len(classes.names):,} different values are too many classes.")
    rows = np.zeros((len(units.names), len(classes.names)), np.int64)
    for _, positions in table.samples.rows().blocks():
        np.add.at(rows, tuple(u.of_row.at(table.sources, positions) for u in (units, classes)), 1)
    holders = np.count_nonzero(rows, 0)
    _require_enough(holders, classes, parts, what)
    by_rarity = np.lexsort((rows.sum(0), holders))
    rarest = by_rarity[(rows[:, by_rarity] > 0).argmax(1)]
    return Strata(rarest, rows[np.arange(len(rows)), rarest] / np.maximum(rows.sum(1), 1))


def _require_enough(counts: np.ndarray, classes: Units, parts: Portions, what: str) -> None:
    names, needed = list(classes.names.values()), len(parts.fractions)
    if len(small := np.flatnonzero((counts > 0) & (counts < needed))):
        raise InputError(
            f"stratify: each class needs {needed} {what}, one for each split or fold, and there "
            f"are fewer for {shown(names[n] for n in small)}: {names[small[0]]!r} has "
            f"{counts[small[0]]}. Leave such a class out with where, or use fewer splits."
        )
