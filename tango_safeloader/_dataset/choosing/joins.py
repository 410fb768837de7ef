"""The key ``table``: which row of a spreadsheet each sample has."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tango_safeloader._dataset.choosing.matching import Matcher, shown
from tango_safeloader._dataset.choosing.scans import (
    Convert,
    RowMap,
    labels_at,
    map_rows,
    parse_key_field,
)
from tango_safeloader._dataset.choosing.text_files import Sheet, full_path, is_number
from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.files.sources import Sources, resolve_field
from tango_safeloader._dataset.reading.values import objects
from tango_safeloader._dataset.samples import Samples
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located, refuse_unknown

_EXAMPLES = 1000


@dataclass(frozen=True)
class JoinSpec:
    """The key as a config gives it, with the table read."""

    sheet: Sheet
    key: str
    match: Field
    drops: bool
    """Whether a sample with no row is left out, rather than an error."""

    @classmethod
    def parse(cls, spec: Any) -> "JoinSpec | None":
        if spec is None:
            return None
        with located("table"):
            if not isinstance(spec, Mapping) or not isinstance(spec.get("key"), str):
                raise InputError(
                    "expected a path, the name of its key column, and the field that it matches, "
                    f"as in {{path: 'labels.csv', key: 'id', match: {{name: 'id'}}}}; got {spec!r}."
                )
            refuse_unknown(spec, ("path", "key", "match", "missing"))
            missing = str(spec.get("missing") or "error")
            refuse_unknown([missing], ("error", "drop"), "choice for missing")
            with located("match"):
                if (match := parse_key_field(spec.get("match") or spec["key"])).table:
                    raise InputError("it must be a field of the HDF5 files.")
            sheet = Sheet.read(full_path(spec.get("path")), spec["key"])
            return cls(sheet, spec["key"], match, missing == "drop")

    def join(self, sources: Sources) -> "Join":
        keys = self.sheet.cells(self.key)
        filled = np.array([*(row for row, key in enumerate(keys) if key), -1], np.int32)
        with located("table"):
            match = resolve_field(sources.files[0], sources.groups[0], self.match, sources.fields)
            matcher = Matcher([key for key in keys if key], match.origin)
            rows = map_rows(sources, match, lambda v, _: filled[matcher.find(v)], np.int32)
            if twins := [matcher.texts[place] for pair in matcher.twins.items() for place in pair]:
                raise InputError(
                    f"{self.sheet.path} has several rows for one {self.key!r}: {shown(twins)}."
                )
            (join := Join(self.sheet, rows, self)).check_fields(sources.fields)
        return join


@dataclass(frozen=True)
class Join:
    """A table, and its row for each source or row, or -1. A stored one has no ``spec``."""

    sheet: Sheet
    rows: RowMap
    spec: JoinSpec | None = None
    _columns: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def values_of(self, field: Field) -> np.ndarray:
        """A field's value for each row of the table."""
        name = str(field.table)
        if field.dtype == "str":
            return objects(self.sheet.cells(name))
        values, is_empty = self._column(name)
        if field.dtype and values.dtype == object:
            raise InputError(
                f"{field.dtype} needs numbers, but the column {name!r} of {self.sheet.path} has "
                f"text: {shown(v for v in values if not is_number(v))}. To number "
                "its values, write classes: true."
            )
        kind = np.dtype(field.dtype or values.dtype).kind
        if kind in "biu" and (values[~is_empty].astype(field.dtype) != values[~is_empty]).any():
            raise InputError(f"{field.dtype} cannot hold the column {name!r} of {self.sheet.path}.")
        gapped = np.where(is_empty, np.nan if kind in "fc" else 0, values)
        return gapped.astype(field.dtype) if field.dtype else values

    def map_rows(self, field: Field, result_of: Convert, dtype: Any, no_row: Any) -> RowMap:
        """``scans.map_rows`` for a column. Only the rows that are joined are looked at."""
        is_joined = np.zeros(len(self.sheet.cells(str(field.table))) + 1, bool)
        is_joined[self.rows.values] = True
        values, is_empty = self.values_of(field), self._column(str(field.table))[1]
        if values.dtype.kind in "biu" and is_empty.any():
            values = np.where(is_empty, np.nan, values)
        results = np.full(len(is_joined), no_row, dtype)
        results[:-1][is_joined[:-1]] = result_of(values[is_joined[:-1]], 0)
        return RowMap(results[self.rows.values], self.rows.by_source)

    def complete(self, sources: Sources) -> RowMap:
        """Whether each has a row, with no gap in it that a field could not show as NaN."""
        assert self.spec is not None
        is_complete = np.append(np.ones(len(self.sheet.cells(self.spec.key)), bool), False)
        for each in sources.fields.values():
            if each.table and (each.classes or self.values_of(each.as_read).dtype.kind != "f"):
                is_complete[:-1] &= ~self._column(each.table)[1]
        return RowMap(is_complete[self.rows.values], self.rows.by_source)

    def check_fields(self, fields: Mapping[str, Field]) -> None:
        """Refuse a column that a slip of the hand has given another meaning."""
        for name, each in ((each.table, each) for each in fields.values() if each.table):
            values, subject = self._column(name)[0], f"the column {name!r} of {self.sheet.path}"
            cells = sorted(set(values) - {""}) if values.dtype == object else []
            words = [cell for cell in cells if not is_number(cell)]
            is_mixed = len(words) < len(cells) and not all(map(str.isdigit, words))
            if is_mixed and not (each.dtype or each.classes):
                raise InputError(
                    f"{subject} has numbers, and also {shown(words)}. Mend those cells, or write "
                    "dtype: 'str' if it is text."
                )
            spellings = Counter(cell.casefold().rstrip(".") for cell in cells)
            twins = [
                cell for cell in cells if cell[1:] and spellings[cell.casefold().rstrip(".")] > 1
            ]
            if twins and each.classes is True:
                raise InputError(
                    f"{subject} has {shown(twins)}, which would be different classes. Spell them "
                    "alike, or list the classes if they do differ."
                )

    def require_complete(self, sources: Sources, samples: Samples) -> None:
        if self.spec is None or (complete := self.complete(sources)).values.all():
            return
        lacking = samples.covered() & ~complete.of_rows(sources)
        if not (count := np.count_nonzero(lacking)):
            return
        positions, key = np.flatnonzero(lacking)[:_EXAMPLES], self.spec.key
        rows = self.rows.at(sources, positions)
        if (rows < 0).any():
            values = labels_at(sources, self.spec.match, positions[rows < 0])
            fault = f"no row for {shown(values)}. Its {key!r} has {shown(self.sheet.cells(key))}"
        else:
            columns = (each.table for each in sources.fields.values() if each.table)
            name = next(name for name in columns if self._column(name)[1][rows[0]])
            keys = (self.sheet.cells(key)[row] for row in rows if self._column(name)[1][row])
            fault = f"an empty {name!r} for {shown(keys)}"
        raise InputError(
            f"table: {self.sheet.path} has {fault}. To leave out the {count:,} rows that lack "
            "something, write missing: 'drop'."
        )

    def _column(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        if name not in self._columns:
            self._columns[name] = self.sheet.values(name)
        return self._columns[name]
