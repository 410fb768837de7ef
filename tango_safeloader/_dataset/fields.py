"""Fields: what to read for each sample, as the user writes it."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import flag, integer, located, refuse_unknown

ORIGINS = ("file", "group", "row", "crop")
_MAX_AXES = 32  # HDF5's limit.

_GOES_WITH = {
    "origin": ("classes",),
    "table": ("dtype", "classes", "normalize", "row", "rows"),
    "attr": ("name", "dtype", "classes", "normalize"),
    "name": (
        *("dtype", "column", "axis", "unpack", "offsets"),
        *("row", "rows", "whole", "decode", "classes", "normalize"),
    ),
}
"""A field's kind is the first of these keys that it has. Each kind takes the keys beside it."""

_EXCLUSIVE = (
    ("row", "rows", "whole"),
    ("whole", "offsets"),
    ("classes", "normalize"),
    ("classes", "decode"),
)


@dataclass(frozen=True)
class Normalize:
    """How a field is brought to mean 0 and deviation 1."""

    axis: int | None = None
    """Each index of this axis of a sample has figures of its own."""
    mean: Any = None
    std: Any = None
    """With ``mean``, the figures to use in place of the training split's."""

    @classmethod
    def parse(cls, key: str, spec: Any) -> "Normalize | None":
        if not isinstance(spec, Mapping):
            return cls() if flag(key, spec) else None
        with located(key):
            refuse_unknown(spec, cls.__annotations__)
            axis = None if spec.get("axis") is None else _axis("axis", spec["axis"])
            if spec.get("mean") is None and spec.get("std") is None:
                return cls(axis)
            with suppress(TypeError, ValueError):
                mean, std = figures = np.array([spec.get("mean"), spec.get("std")], float)
                if mean.ndim == (axis is not None) and np.isfinite(figures).all() and std.all():
                    return cls(axis, *(tuple(v) if mean.ndim else v for v in figures.tolist()))
            raise InputError(
                "mean and std must both be numbers or, with an axis, lists of one length, and no "
                f"std may be 0; got {dict(spec)!r}."
            )

    def spec(self) -> Any:
        return {key: value for key, value in vars(self).items() if value is not None} or True


@dataclass(frozen=True)
class Field:
    """One value of an item. ``docs/reference/data.md`` says what each of its keys means."""

    name: str | None = None
    dtype: str | None = None
    column: str | None = None
    axis: int = 0
    unpack: bool | None = None
    offsets: str | None = None
    attr: str | None = None
    origin: str | None = None
    table: str | None = None
    row: int | None = None
    rows: tuple[int, int] | None = None
    whole: bool = False
    decode: str | None = None
    classes: bool | tuple[Any, ...] = False
    normalize: Normalize | None = None

    @classmethod
    def parse(cls, spec: Any) -> "Field":
        if not isinstance(spec, Mapping):
            return cls(_text("a field that is not an object", spec))
        refuse_unknown(spec, cls.__annotations__)
        given = {key: value for key, value in spec.items() if value is not None}
        kind = next((key for key in _GOES_WITH if key in given), None)
        if kind is None:
            raise InputError(
                f"a field needs one of the keys name, attr, origin and table; got {given!r}."
            )
        for key in given:
            if key != kind and key not in _GOES_WITH[kind]:
                raise InputError(f"{key} does not go with {kind}; got {given!r}.")
        field = cls(**{key: _READERS.get(key, _text)(key, value) for key, value in given.items()})
        refuse_unknown([field.origin] if field.origin else [], ORIGINS, "origin")
        refuse_unknown([field.decode] if field.decode else [], ("image",), "decode")
        for keys in _EXCLUSIVE:
            if len(both := [key for key in keys if key in field.spec_keys]) > 1:
                raise InputError(f"{both[0]} does not go with {both[1]}; got {given!r}.")
        if field.classes and field.origin in ("row", "crop"):
            raise InputError(f"classes does not go with the origin {field.origin!r}.")
        for key, gives in (("unpack", "fractions and NaN"), ("normalize", "fractions")):
            if getattr(field, key) and field.dtype and np.dtype(field.dtype).kind not in "fc":
                raise InputError(f"{key} gives {gives}, which {field.dtype} cannot hold.")
        return field

    @property
    def reads_dataset(self) -> bool:
        return self.attr is None and self.origin is None and self.table is None

    @property
    def spec_keys(self) -> dict[str, Any]:
        keys = {key: getattr(self, key) for key in self.__dataclass_fields__}
        return {key: value for key, value in keys.items() if value or (key, value) == ("row", 0)}

    def spec(self) -> str | dict[str, Any]:
        """The shortest way to write this field. Pickles and step ids hold it."""
        keys = self.spec_keys | ({"normalize": self.normalize.spec()} if self.normalize else {})
        return keys["name"] if list(keys) == ["name"] else keys

    @cached_property
    def as_read(self) -> "Field":
        """This field up to its decoding, classes or normalizing, which come before its dtype."""
        is_later = (self.decode or self.classes or self.normalize) and self.dtype != "str"
        dtype = None if is_later else self.dtype
        return replace(self, dtype=dtype, decode=None, classes=False, normalize=None)

    def part_of(self, window: int | str | None) -> tuple[int, int | None]:
        """The first row that it takes of a sample, and how many. ``None`` is no axis for them."""
        if self.whole or not isinstance(window, int):
            return 0, None
        if self.row is not None:
            return self.row % window, None
        part = range(window)[slice(*self.rows or [None])]
        return part.start, len(part)

    def check_window(self, window: int | str | None) -> None:
        ends = self.rows or ([] if self.row is None else [self.row, self.row + (self.row >= 0)])
        written = f"row {self.row}" if self.rows is None else f"rows {list(self.rows)}"
        if ends and not isinstance(window, int):
            raise InputError(f"{written} is a part of a window, so it needs a window of N rows.")
        if ends and (max(map(abs, ends)) > int(window or 0) or self.part_of(window)[1] == 0):
            raise InputError(
                f"{written} is not within the window of {window} rows. Rows count from 0, and "
                "[start, stop] leaves out the row at stop."
            )


def parse_fields(fields: Any) -> dict[str, Field]:
    """Each field by its key in an item. In a list, a field is keyed by what it names."""
    specs = [fields] if isinstance(fields, str) else fields
    pairs: list[tuple[Any, Any]] = []
    if isinstance(specs, Mapping):
        pairs = list(specs.items())
    elif isinstance(specs, Iterable) and not isinstance(specs, (set, frozenset)):
        pairs = [(_own_key(spec), spec) for spec in specs]
    if not pairs or not all(
        isinstance(key, str) and key and isinstance(spec, (str, Mapping)) and spec != ""
        for key, spec in pairs
    ):
        raise InputError(
            'fields must give a dataset\'s name or an object for each key, as in {"x": "images"}, '
            f"or be a name or a list of names; got {fields!r}."
        )
    parsed: dict[str, Field] = {}
    for key, spec in pairs:
        with located(f"field {key!r}"):
            field = Field.parse(spec)
            if parsed.setdefault(key, field) != field:
                raise InputError("two fields have this key. Write fields as an object.")
    return parsed


def _own_key(spec: Any) -> Any:
    if not isinstance(spec, Mapping):
        return spec
    field = Field.parse(spec)
    return field.origin or field.table or field.attr or field.column or field.name


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{key} must be a name; got {value!r}.")
    return str(value)


def _dtype(key: str, value: Any) -> str:
    if value is str or (isinstance(value, str) and value == "str"):
        return "str"
    with suppress(TypeError, ValueError, SyntaxError):
        # A torch.dtype prints as "torch.float32".
        named = str(value).removeprefix("torch.") if str(value).startswith("torch.") else value
        if np.dtype(named).kind in "biufc":
            return np.dtype(named).name
    raise InputError(f"{key} must be 'str' or a type of number, such as 'float32'; got {value!r}.")


def _axis(key: str, value: Any) -> int:
    return integer(key, value, -_MAX_AXES)


def _row(key: str, value: Any) -> int:
    return integer(key, value, -math.inf)


def _rows(key: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        raise InputError(f"{key} must be [start, stop]; got {value!r}.")
    return _row(key, value[0]), _row(key, value[1])


def _classes(key: str, value: Any) -> bool | tuple[Any, ...]:
    if not isinstance(value, (list, tuple, np.ndarray)):
        return flag(key, value)
    names = tuple(each.item() if isinstance(each, np.generic) else each for each in value)
    are_plain = all(isinstance(name, (str, int, float)) for name in names)
    if not (names and are_plain and len(set(names)) == len(names)):
        raise InputError(f"{key} must be true, or a list of different values; got {value!r}.")
    return names


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "dtype": _dtype,
    "axis": _axis,
    "unpack": flag,
    "row": _row,
    "rows": _rows,
    "whole": flag,
    "classes": _classes,
    "normalize": Normalize.parse,
}
