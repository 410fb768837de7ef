"""Dividing a dataset by fractions, so that what belongs together stays in one split."""

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.files.lookup import group_identity, natural_order, opened
from tango_safeloader._dataset.files.paths import file_path
from tango_safeloader._dataset.files.sources import Sources
from tango_safeloader._dataset.reading.columns import as_array
from tango_safeloader._dataset.reading.values import as_text
from tango_safeloader._dataset.samples import ALL, Samples
from tango_safeloader._dataset.table import Table
from tango_safeloader._util import machine
from tango_safeloader._util.errors import InputError, did_you_mean
from tango_safeloader._util.inputs import located

KEYWORDS = ("row", "file", "group", "order")
_FIRST_IN_ORDER = ("train", "validation", "test")
_BYTES_TO_DEAL = 16  # For each sample: its place in a permutation, and in a split.
_ALWAYS_TRIED_BYTES = 4 << 30


class Share(NamedTuple):
    """A split is the samples of some ranges of rows, or those at ``indices`` among them."""

    ranges: np.ndarray | None
    stride: int
    indices: np.ndarray | None = None


def parse_split_by(split_by: Any) -> str | Field | None:
    if split_by is None or (isinstance(split_by, str) and split_by in KEYWORDS):
        return split_by
    with located("split_by"):
        if not isinstance(split_by, (str, Mapping, Field)):
            raise InputError(
                f"expected one of {', '.join(KEYWORDS)}, or a field; got {split_by!r}."
            )
        field = Field.parse(split_by)
        if field.offsets or field.origin == "row":
            raise InputError(f"a ragged field or a row's number cannot be used; got {split_by!r}.")
    return field


def require_split_by(split_by: Any, samples_are_related: bool) -> None:
    if split_by is None and samples_are_related:
        raise InputError(
            "With groups or window, fractions need a split_by, or related samples would land in "
            "both train and test. Choose what the fractions divide: 'group' or 'file' keeps each "
            "whole; a field such as {attr: 'subject'} keeps equal values together; 'order' takes "
            "consecutive ranges of each source, as for a time series; 'row' deals single samples."
        )


def divide(
    table: Table, fractions: Mapping[str, float], strides: Mapping[str, int], by: Any, seed: int
) -> dict[str, Share]:
    window, ranges = table.samples.window, table.samples.ranges
    by = parse_split_by(by)
    require_split_by(by, window is not None or table.sources.has_groups)
    if by in (None, "row"):
        shares = _by_sample(table, fractions, strides, seed)
    elif by == "order":
        shares = _by_order(table, fractions, strides)
    else:
        runs, labels, what = _labelled(table, by)
        units = _deal(int(labels.max(initial=-1)) + 1, fractions, seed, what)
        shares = {}
        for name in fractions:
            chosen = runs[np.isin(labels, units[name])]
            shares[name] = Share(chosen, strides[name])
            if window is None and len(runs) > len(ranges):
                shares[name] = _rows_in(table, chosen, strides[name])
    for name, share in shares.items():
        samples = Samples(ranges if share.ranges is None else share.ranges, window, share.stride)
        samples.require_some(name)
        if share.indices is not None and not len(share.indices):
            raise InputError(f"split {name!r} would be empty with a stride of {strides[name]}.")
    return shares


def _deal(
    count: int, fractions: Mapping[str, float], seed: int, what: str
) -> dict[str, np.ndarray]:
    """Each split's share of ``range(count)``. numpy never changes ``RandomState``'s stream."""
    names = sorted(fractions)  # jsonnet sorts keys and YAML does not.
    ends = np.rint(np.cumsum([fractions[name] for name in names]) * count).astype(int)
    pieces = np.split(np.random.RandomState(seed % 2**32).permutation(count), ends)
    for name, piece in zip(names, pieces, strict=False):
        if not len(piece):
            raise InputError(
                f"split {name!r} would be empty: {fractions[name]:g} of {count} {what}."
            )
    return {name: np.sort(piece) for name, piece in zip(names, pieces, strict=False)}


def _by_sample(
    table: Table, fractions: Mapping[str, float], strides: Mapping[str, int], seed: int
) -> dict[str, Share]:
    """The samples at a stride that divides all the splits' are dealt out. Each keeps its own."""
    samples = Samples(table.samples.ranges, table.samples.window, math.gcd(*strides.values()))
    if samples.length * _BYTES_TO_DEAL > max(machine.available_memory(), _ALWAYS_TRIED_BYTES):
        raise InputError(
            f"there is not enough memory to deal out {samples.length:,} samples one by one. Use "
            "split_by 'order', 'group' or 'file', which need none for each sample."
        )
    dealt = _deal(samples.length, fractions, seed, "rows" if samples.window is None else "samples")
    shares = {}
    for name in fractions:
        indices = dealt[name]
        if (step := strides[name] // samples.stride) > 1:
            first = samples.first_indices[samples.first_indices.searchsorted(indices, "right") - 1]
            indices = indices[(indices - first) % step == 0]
        shares[name] = Share(table.ranges, samples.stride, indices)
    return shares


def _by_order(
    table: Table, fractions: Mapping[str, float], strides: Mapping[str, int]
) -> dict[str, Share]:
    if table.sources.whole:
        raise InputError(
            "split_by 'order' divides a source's rows, which window 'all' keeps together."
        )
    names = [name for name in _FIRST_IN_ORDER if name in fractions]
    names += sorted(set(fractions) - set(names))
    sources, starts, stops = table.samples.ranges.T
    portions = np.cumsum([0, *(fractions[name] for name in names)])
    borders = np.minimum(
        stops, starts + np.rint(np.outer(portions, stops - starts)).astype(np.int64)
    )
    ranges = {
        name: np.column_stack([sources, borders[number], borders[number + 1]])
        for number, name in enumerate(names)
    }
    return {name: Share(ranges[name], strides[name]) for name in fractions}


def _rows_in(table: Table, runs: np.ndarray, stride: int) -> Share:
    """Single rows as indices, which take less room than runs that may each be one row long."""
    rows = Samples(runs, None, 1)
    sources, rows_of_source = rows.locate(np.arange(rows.length))
    whole = Samples(table.samples.ranges, None, stride)
    first_of_source = np.cumsum(table.sources.lengths) - table.sources.lengths
    range_starts = first_of_source[whole.sources] + whole.first_rows
    positions = first_of_source[sources] + rows_of_source
    ranges = range_starts.searchsorted(positions, "right") - 1
    steps, between = np.divmod(positions - range_starts[ranges], stride)
    return Share(table.ranges, stride, (whole.first_indices[ranges] + steps)[between == 0])


def _labelled(table: Table, by: Any) -> tuple[np.ndarray, np.ndarray, str]:
    """Ranges of rows, the number of the unit that each belongs to, and what units are called."""
    sources, ranges = table.sources, table.samples.ranges
    if isinstance(by, Field):
        with located("split_by"):
            runs, texts = _runs_of_field(table, by)
        numbers = {text: n for n, text in enumerate(sorted(set(texts), key=natural_order))}
        return (
            runs,
            np.array([numbers[text] for text in texts], np.int64),
            f"values of {by.spec()!r}",
        )
    identities = _identities(sources, by == "group" and sources.has_groups)
    units = [identities[source] for source in ranges[:, 0].tolist()]
    number_of = {unit: number for number, unit in enumerate(dict.fromkeys(units))}
    return ranges, np.array([number_of[unit] for unit in units], np.int64), f"{by}s"


def _identities(sources: Sources, of_groups: bool) -> list[Any]:
    """Each source's file or group. One that has two names, by a link, must not be in two splits."""
    found: list[Any] = []
    for number, file in enumerate(sources.files):
        path = os.path.realpath(path) if os.path.isabs(path := file_path(file)) else str(number)
        groups = sources.groups[sources.in_file(number)]
        if of_groups:
            with opened(file) as real:
                found += [group_identity(real, group, path) for group in groups]
        else:
            found += [path] * len(groups)
    return found


def _runs_of_field(table: Table, field: Field) -> tuple[np.ndarray, list[str]]:
    """The ranges of rows over which a field keeps one value, and each value as text."""
    sources, pieces, texts = table.sources, [np.zeros((0, 3), np.int64)], []
    try:
        probe = Table(sources.with_field(field), ALL)
    except InputError as error:
        if (keyed := sources.fields.get(field.name or "", field)).spec() != field.spec():
            error.message += f" For the field {field.name!r}, write split_by: {keyed.spec()!r}."
        elif hint := did_you_mean(field.spec(), KEYWORDS):
            raise InputError(f"unknown choice {field.name!r}.{hint}") from error
        raise
    try:
        for source, start, stop in table.samples.ranges.tolist():
            value = probe.read(np.array([source]), as_array)[0][0]
            if not (field.reads_dataset and np.ndim(value)) or np.size(value) == 1:
                pieces.append(np.array([[source, start, stop]]))
                texts.append(_label(value))
            elif sources.whole:
                pieces.append(np.array([[source, start, stop]]))
                texts.append(_only_label(value, field, sources.where(source)))
            elif len(value) != sources.lengths[source]:
                raise InputError(
                    f"{field.name!r} in {sources.where(source)} has {len(value):,} rows, and the "
                    f"fields have {sources.lengths[source]:,}. It needs one value, or one for each."
                )
            elif start < stop:
                firsts = _run_starts(value[start:stop]) + start
                stops = np.append(firsts[1:], stop)
                pieces.append(np.column_stack([np.full_like(firsts, source), firsts, stops]))
                texts += _labels(value[firsts])
    finally:
        probe.sources.close()
    return np.concatenate(pieces), texts


def _run_starts(rows: np.ndarray) -> np.ndarray:
    if rows.dtype.hasobject:
        rows = np.array(_labels(rows))
    same = rows[1:] == rows[:-1]
    if rows.dtype.kind in "fc":
        same |= np.isnan(rows[1:]) & np.isnan(rows[:-1])
    return np.flatnonzero(np.append(True, ~same.all(axis=tuple(range(1, same.ndim)))))


def _labels(rows: np.ndarray) -> list[str]:
    if rows.dtype.hasobject or rows.ndim > 1:
        return list(map(_label, rows))
    distinct, places = np.unique(rows, return_inverse=True)
    return np.array(list(map(_label, distinct)), object)[places].tolist()


def _only_label(rows: np.ndarray, field: Field, where: str) -> str:
    if len(labels := sorted(set(_labels(rows)), key=natural_order)) != 1:
        raise InputError(
            f"with window 'all', {field.name!r} in {where} needs one value, and has "
            f"{len(labels):,}: {labels[:5]}."
        )
    return labels[0]


def _label(value: Any) -> str:
    """One text for one value, however its writer stored it: 7, 7.0, "7", b"7" and [7] agree."""
    if isinstance(value, np.ndarray):
        return "\0".join(map(_label, value.reshape(-1)))
    if isinstance(value, (float, np.floating)) and float(value).is_integer():
        return str(int(value))
    return as_text(value)
