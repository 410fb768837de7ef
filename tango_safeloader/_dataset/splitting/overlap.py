"""Finding rows that two splits share, by whatever names or links each reaches them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tango_safeloader._dataset.files.sources import Sources
from tango_safeloader._dataset.files.virtual_rows import RowSpan
from tango_safeloader._dataset.table import Table
from tango_safeloader._util.errors import InputError

ALLOW = "If that is meant, write allow_overlap: true."


def rows_also_in(table: Table, other: Table) -> np.ndarray | None:
    """For each position, whether the other table has a sample on that row. ``None`` if none."""
    ours, theirs = table.sources, other.sources
    if not np.intersect1d(_identities(ours, _used(table)), _identities(theirs, _used(other))).size:
        return None
    our_spans, their_spans = list(_spans(ours)), list(_spans(theirs))
    lengths: dict[int, int] = defaultdict(int)
    for _, span in our_spans + their_spans:
        lengths[span.identity] = max(lengths[span.identity], span.there.stop)
    taken = {identity: np.zeros(length, bool) for identity, length in lengths.items()}
    covered, rows = other.samples.covered(), np.zeros(ours.starts[-1], bool)
    for source, span in their_spans:
        here, there = _views(covered, theirs, source, span, taken)
        there |= here if len(here) == len(there) else here.any()
    for source, span in our_spans:
        here, there = _views(rows, ours, source, span, taken)
        here |= there if len(here) == len(there) else there.any()
    return rows


def has_twins(table: Table) -> bool:
    """Whether two of its sources may have the same rows."""
    if len(table.sources.groups) == 1:
        return False
    identities = _identities(table.sources, slice(None))
    return len(np.unique(identities)) < len(identities)


def refuse_overlap(tables: dict[str, Table], apart: set[str], cure: str = "") -> None:
    """The splits in ``apart`` are known to share nothing with each other."""
    for (first, one), (second, other) in itertools.combinations(tables.items(), 2):
        if {first, second} <= apart or (shared := rows_also_in(one, other)) is None:
            continue
        if count := np.count_nonzero(np.logical_and(shared, one.samples.covered(), out=shared)):
            source, row = map(int, one.sources.locate(shared.argmax()))
            what = f"{count:,} samples" if one.sources.whole else f"{count:,} rows"
            where = one.sources.where(source)
            twins = np.isin(other.sources.identities(), _identities(one.sources, [source]))
            aliases = {other.sources.where(n) for n in np.flatnonzero(twins)} - {where}
            raise InputError(
                f"the splits {first!r} and {second!r} have {what} in common, beginning with "
                f"{'' if one.sources.whole else f'row {row} of '}{where}"
                f"{f', which is also {min(aliases)}' if aliases else ''}. {cure}{ALLOW}"
            )


def _used(table: Table) -> np.ndarray | slice:
    return slice(None) if table.sources.concatenate else table.samples.sources


def _identities(sources: Sources, used: Any) -> np.ndarray:
    """Those of some sources, and of the datasets that the virtual ones among them read."""
    found = sources.identities()[used]
    if not sources.virtual_spans:
        return found
    numbers = np.arange(len(sources.groups))[used].tolist()
    spans = (span for number in numbers for span in sources.virtual_spans.get(number, ()))
    return np.append(found, np.array([span.identity for span in spans], np.uint64))


def _spans(sources: Sources) -> Iterator[tuple[int, RowSpan]]:
    for source, identity in enumerate(sources.identities().tolist()):
        rows = range(sources.lengths[source])
        for span in (RowSpan(identity, rows, rows), *sources.virtual_spans.get(source, ())):
            yield source, span


def _views(
    flags: np.ndarray, sources: Sources, source: int, span: RowSpan, stored: dict[int, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """A span's part of the flags for each position, and of those for each stored row."""
    here, there = flags[sources.starts[source] :][: sources.lengths[source]], stored[span.identity]
    if sources.whole and not sources.virtual_spans.get(source):  # One position is all its rows.
        return here, there
    there = there[span.there.start : span.there.stop]
    return (here if sources.whole else here[span.here.start : span.here.stop]), there
