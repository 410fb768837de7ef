"""From the tables that a dataset's splits are taken from to the splits: the order of the work."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tango_safeloader._dataset.choosing.conditions import Chooser
from tango_safeloader._dataset.choosing.matching import shown
from tango_safeloader._dataset.choosing.scans import RowMap
from tango_safeloader._dataset.cropping import Crop
from tango_safeloader._dataset.dataset_spec import made_ready
from tango_safeloader._dataset.splitting import dealing, division, overlap
from tango_safeloader._dataset.splitting.division import Rule
from tango_safeloader._dataset.splitting.split_specs import Split
from tango_safeloader._dataset.splitting.time_order import stage_of
from tango_safeloader._dataset.table import Table
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located

_WINDOWS_OVERLAP = (
    "Windows that are dealt one by one share rows unless the stride is as long as the window, so "
    "use split_by 'order' or 'group'. "
)


def make_splits(
    tables: Mapping[str, Table], splits: Mapping[str, Split], rule: Rule, chooser: Chooser
) -> dict[str, Table]:
    """``tables`` has what each split is taken from, uncropped. Those that are dealt share one."""

    def in_split(name: str) -> Any:
        return located(f"split {name!r}" if len(splits) > 1 else None)

    made = {}
    dealt = {name: split for name, split in splits.items() if split.is_dealt}
    for name in (name for name in splits if name not in dealt):
        with in_split(name):
            samples = tables[name].samples
            samples = samples.within(samples.ranges, splits[name].stride)
            made[name] = chooser.choose(replace(tables[name], samples=samples), splits[name].where)
    apart, cure = set(dealt), ""
    if dealt:
        pool = _without(tables[next(iter(dealt))], made, rule)
        if pool.join and rule.has_units:
            pool.join.require_complete(pool.sources, pool.samples)
        fractions = {name: split.fraction for name, split in dealt.items() if split.fraction}
        strides = {name: split.stride for name, split in dealt.items()}
        for name, samples in division.divide(pool, fractions, strides, rule).items():
            with in_split(name):
                made[name] = chooser.choose(replace(pool, samples=samples), splits[name].where)
        if rule.by in (None, "row") and pool.samples.span > 1:
            apart, cure = set(), _WINDOWS_OVERLAP
        elif not rule.allow_overlap and overlap.has_twins(pool):
            apart = set()
    chooser.require_all_matched()
    for name, table in made.items():
        if name in dealt or table.samples.window is not None:
            table.samples.require_some(name)
    if not rule.allow_overlap:
        overlap.refuse_overlap(made, apart, cure)
    for name, split in splits.items():
        with in_split(name):
            made[name] = _cropped(_limited(made[name], split.limit, rule), split.crop)
    return made_ready({name: made[name] for name in splits})


def training_split(names: Any) -> str:
    """The one whose rows give the figures for ``normalize``."""
    found = ["train"] if "train" in names else [name for name in names if not stage_of(name)]
    if len(found) != 1:
        raise InputError(
            f"normalize takes its figures from the training split, and {sorted(names)} has no "
            "single one. Name it train, or give the figures: normalize: {mean: ..., std: ...}."
        )
    return found[0]


def keys_to_measure(fields: Mapping[str, Any]) -> list[str]:
    return [key for key, each in fields.items() if each.normalize and each.normalize.mean is None]


def measure(tables: Mapping[str, Table]) -> dict[str, Any]:
    """The mean and deviation of each field that needs them, over the training split."""
    keys = keys_to_measure(next(iter(tables.values())).sources.fields)
    return {key: tables[training_split(tables)].figures_of(key) for key in keys}


def with_figures(tables: Mapping[str, Table], figures: dict[str, Any]) -> dict[str, Table]:
    return {
        name: replace(table, figures=table.figures | figures) if figures else table
        for name, table in tables.items()
    }


def _without(pool: Table, placed: Mapping[str, Table], rule: Rule) -> Table:
    """What the splits that name their own rows leave over."""
    for table in placed.values():
        rows = replace(table, samples=table.samples.rows())  # Also those that its stride skips.
        if (shared := overlap.rows_also_in(pool, rows)) is not None:
            pool = pool.keeping(RowMap(~shared, False))
    if placed and rule.has_units and not rule.allow_overlap:
        taken = set(division.units_by(pool, rule.by, "split_by").names)
        for name, table in placed.items():
            units = division.units_by(table, rule.by, "split_by").names
            if both := [text for unit, text in units.items() if unit in taken]:
                raise InputError(
                    f"split_by keeps together {shown(both)}, but the split {name!r} takes only "
                    f"some of that. {overlap.ALLOW}"
                )
            taken.update(units)
    return pool


def _limited(table: Table, limit: float | None, rule: Rule) -> Table:
    if limit is None:
        return table
    count = table.samples.count()
    wanted = int(limit) if limit > 1 else max(1, round(limit * count))
    if wanted >= count:
        return table
    classes = None
    if rule.stratify:
        units = division.units_by(table, rule.stratify, "stratify")
        classes = division.classes_of(table, table.samples, units)
    is_taken = dealing.first_few(count, wanted, rule.seed + 1, classes)
    return replace(table, samples=table.samples.at(is_taken))


def _cropped(table: Table, crop: Crop | None) -> Table:
    return table if crop == table.crop else replace(table, crop=crop)
