"""Finding rows that two splits share, by whatever names or links each reaches them."""

import itertools
from collections import defaultdict

import numpy as np

from tango_safeloader._dataset.table import Table
from tango_safeloader._util.errors import InputError

ALLOW = "If that is meant, write allow_overlap: true."


def rows_also_in(table: Table, other: Table) -> np.ndarray | None:
    """For each position, whether the other table has a sample on that row. ``None`` if none."""
    ours, theirs = table.sources, other.sources
    if not np.intersect1d(ours.identities()[_used(table)], theirs.identities()[_used(other)]).size:
        return None
    same: dict[int, list[int]] = defaultdict(list)
    for source, identity in enumerate(theirs.identities().tolist()):
        same[identity].append(source)
    covered, rows = other.samples.covered(), np.zeros(ours.starts[-1], bool)
    for source, identity in enumerate(ours.identities().tolist()):
        for twin in same[identity]:
            length = min(ours.lengths[source], theirs.lengths[twin])
            rows[ours.starts[source] :][:length] |= covered[theirs.starts[twin] :][:length]
    return rows


def has_twins(table: Table) -> bool:
    """Whether two of its sources are the same rows."""
    sources = table.sources
    return len(sources.groups) > 1 and len(np.unique(sources.identities())) < len(sources.groups)


def refuse_overlap(tables: dict[str, Table], apart: set[str], cure: str = "") -> None:
    """The splits in ``apart`` are known to share nothing with each other."""
    for (first, one), (second, other) in itertools.combinations(tables.items(), 2):
        if {first, second} <= apart or (shared := rows_also_in(one, other)) is None:
            continue
        if count := np.count_nonzero(np.logical_and(shared, one.samples.covered(), out=shared)):
            source, row = map(int, one.sources.locate(shared.argmax()))
            what = f"{count:,} samples" if one.sources.whole else f"{count:,} rows"
            where = one.sources.where(source)
            twins = other.sources.identities() == one.sources.identities()[source]
            aliases = {other.sources.where(n) for n in np.flatnonzero(twins)} - {where}
            raise InputError(
                f"the splits {first!r} and {second!r} have {what} in common, beginning with "
                f"{'' if one.sources.whole else f'row {row} of '}{where}"
                f"{f', which is also {min(aliases)}' if aliases else ''}. {cure}{ALLOW}"
            )


def _used(table: Table) -> np.ndarray | slice:
    return slice(None) if table.sources.concatenate else table.samples.sources
