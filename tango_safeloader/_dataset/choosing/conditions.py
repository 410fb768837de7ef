"""The key ``where``: which rows are kept."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tango_safeloader._dataset.choosing.matching import Matcher, label, shown
from tango_safeloader._dataset.choosing.scans import RowMap, parse_key_field
from tango_safeloader._dataset.choosing.text_files import full_path, read_list
from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.files.lookup import find_dataset, opened
from tango_safeloader._dataset.files.paths import path_shown
from tango_safeloader._dataset.table import Table
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located, number, refuse_unknown

_TESTS = ("equals", "min", "max", "one_of", "none_of")
_PLAIN = (str, bytes, int, float, np.generic, type(None))


@dataclass(frozen=True, eq=False)
class Condition:
    """One test of one field."""

    field: Field
    test: str
    bound: float | None = None
    listed: tuple[str, ...] = ()
    dataset: str | None = None
    """The name of a dataset that holds the list, in each file."""

    def __str__(self) -> str:
        value = self.dataset or (f"[{shown(self.listed)}]" if self.bound is None else self.bound)
        return f"{self.field.spec()!r} {self.test} {value}"

    def identity(self) -> list[Any]:
        """For a step's id. A list counts by its values, wherever it is kept."""
        digest = xxhash.xxh3_128_hexdigest(ascii(sorted(set(self.listed))).encode())
        bound = None if self.bound is None else label(self.bound)
        return [self.field.spec(), self.test, bound, digest, self.dataset]


def parse_where(where: Any) -> tuple[Condition, ...]:
    specs = [] if where is None else where if isinstance(where, (list, tuple)) else [where]
    with located("where"):
        return tuple(condition for spec in specs for condition in _parse(spec))


def _parse(spec: Any) -> list[Condition]:
    if isinstance(spec, Mapping):
        refuse_unknown(spec, (*Field.__annotations__, *_TESTS))
    if not isinstance(spec, Mapping) or not spec.keys() & set(_TESTS):
        raise InputError(
            f"a condition is a field with one of {', '.join(_TESTS)}, as in "
            f"{{name: 'quality', min: 0.5}}; got {spec!r}."
        )
    field = parse_key_field({key: value for key, value in spec.items() if key not in _TESTS})
    return [_condition(field, test, spec[test]) for test in _TESTS if test in spec]


def _condition(field: Field, test: str, value: Any) -> Condition:
    if test in ("min", "max"):
        return Condition(field, test, bound=number(test, value, least=-math.inf))
    listed = [value] if test == "equals" else value
    if isinstance(listed, Mapping) and list(listed) == ["name"] and isinstance(value["name"], str):
        return Condition(field, test, dataset=value["name"])
    if isinstance(listed, Mapping) and list(listed) == ["file"]:
        listed = read_list(full_path(value["file"]))
    is_list = isinstance(listed, (list, tuple, set, frozenset, range, np.ndarray))
    if not (is_list and all(isinstance(each, _PLAIN) for each in listed)):
        forms = "a value" if test == "equals" else "a list, {file: 'ids.txt'} or {name: '/ids'}"
        raise InputError(f"{test} must be {forms}; got {value!r}.")
    return Condition(field, test, listed=tuple(label(each).strip() for each in listed))


class Chooser:
    """Applies conditions to the tables of one dataset, and notes what their lists have matched."""

    def __init__(self) -> None:
        self._matchers: dict[tuple[Condition, str | None], Matcher] = {}
        self._examples: dict[Condition, list[str]] = {}

    def choose(self, table: Table, conditions: tuple[Condition, ...]) -> Table:
        for condition in conditions:
            with located("where"):
                is_kept = self._test(table, condition)
                had_samples, table = table.samples.has_any(), table.keeping(is_kept)
                if had_samples and not table.samples.has_any():
                    alone = " of what the other conditions keep" * bool(is_kept.values.any())
                    raise InputError(
                        f"{condition} leaves no sample{alone}. The field has values such as "
                        f"{shown(self._examples.get(condition, ()))}."
                    )
        return table

    def require_all_matched(self) -> None:
        """A listed value that is nowhere is likely misspelt, and the list then means another."""
        for (condition, _), matcher in self._matchers.items():
            if unmatched := [text for text in matcher.unmatched() if text]:
                raise InputError(
                    f"where: {condition.test} lists {shown(unmatched)}, which nothing in "
                    f"{condition.field.spec()!r} matches. That has values such as "
                    f"{shown(self._examples.get(condition, ()))}."
                )

    def _test(self, table: Table, condition: Condition) -> RowMap:
        examples = self._examples.setdefault(condition, [])

        def passes(values: np.ndarray, file: int) -> np.ndarray:
            examples.extend(map(label, values[: max(0, 64 - len(examples))]))
            if values.dtype == object and len(values) and np.ndim(values[0]):
                raise InputError(f"{condition} needs one value in a row, and there are several.")
            if condition.bound is None:
                found = self._matcher(condition, table.sources.files[file]).find(values)
                return found < 0 if condition.test == "none_of" else found >= 0
            if values.dtype.kind not in "biuf":
                raise InputError(f"{condition} needs numbers, and the field has {shown(examples)}.")
            # In the field's own precision, so that a float32 0.1 is at most 0.1.
            bound = (
                values.dtype.type(condition.bound) if values.dtype.kind == "f" else condition.bound
            )
            return values >= bound if condition.test == "min" else values <= bound

        return table.map_rows(condition.field, passes, bool, takes_all=True)

    def _matcher(self, condition: Condition, file: Any) -> Matcher:
        key = condition, condition.dataset and path_shown(file)
        if key not in self._matchers:
            listed = _listed_in(file, condition.dataset) if condition.dataset else condition.listed
            self._matchers[key] = Matcher(listed, condition.field.origin)
        return self._matchers[key]


def _listed_in(file: Any, name: str) -> Any:
    with opened(file) as real:
        values = np.ravel(find_dataset(real, name, path_shown(file))[()])
    if values.dtype == bool:
        raise InputError(f"{name!r} is a mask, not a list. Write {{name: {name!r}, equals: true}}.")
    return values
