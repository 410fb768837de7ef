"""Fields: what to read for each sample, as the user writes it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import flag, integer, located, refuse_unknown

ORIGINS = ("file", "group", "row")
_MAX_AXES = 32  # HDF5's limit.

_GOES_WITH = {
    "origin": (),
    "attr": ("name", "dtype"),
    "name": ("dtype", "column", "axis", "unpack", "offsets"),
}
"""A field's kind is the first of these keys that it has. Each kind takes the keys beside it."""


@dataclass(frozen=True)
class Field:
    """The keys are those of a config. ``docs/layouts.md`` says what each means."""

    name: str | None = None
    dtype: str | None = None
    column: str | None = None
    axis: int = 0
    unpack: bool | None = None
    offsets: str | None = None
    attr: str | None = None
    origin: str | None = None

    @classmethod
    def parse(cls, spec: Any) -> "Field":
        if isinstance(spec, cls):
            return spec
        if not isinstance(spec, Mapping):
            return cls(_text("a field that is not an object", spec))
        refuse_unknown(spec, cls.__annotations__)
        given = {key: value for key, value in spec.items() if value is not None}
        kind = next((key for key in _GOES_WITH if key in given), None)
        if kind is None:
            raise InputError(f"a field needs a name, an attr or an origin; got {given!r}.")
        for key in given:
            if key != kind and key not in _GOES_WITH[kind]:
                raise InputError(f"{key} does not go with {kind}; got {given!r}.")
        field = cls(**{key: _READERS.get(key, _text)(key, value) for key, value in given.items()})
        refuse_unknown([field.origin] if field.origin else [], ORIGINS, "origin")
        if field.unpack and field.dtype and np.dtype(field.dtype).kind not in "fc":
            raise InputError(f"unpack gives fractions and NaN, which {field.dtype} cannot hold.")
        return field

    @property
    def reads_dataset(self) -> bool:
        return self.attr is None and self.origin is None

    def spec(self) -> str | dict[str, Any]:
        """The shortest way to write this field. Pickles and step ids hold it."""
        keys = {key: value for key, value in vars(self).items() if value}
        return keys["name"] if list(keys) == ["name"] else keys


def parse_fields(fields: Any) -> dict[str, Field]:
    """Each field by its key in an item. In a list, a field is keyed by what it names."""
    specs = [fields] if isinstance(fields, str) else fields
    pairs: list[tuple[Any, Any]] = []
    if isinstance(specs, Mapping):
        pairs = list(specs.items())
    elif isinstance(specs, Iterable) and not isinstance(specs, (set, frozenset)):
        pairs = [(_own_key(spec), spec) for spec in specs]
    if not pairs or not all(
        isinstance(key, str) and key and isinstance(spec, (str, Mapping, Field)) and spec != ""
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
    return field.origin or field.attr or field.column or field.name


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


_READERS: dict[str, Callable[[str, Any], Any]] = {"dtype": _dtype, "axis": _axis, "unpack": flag}
