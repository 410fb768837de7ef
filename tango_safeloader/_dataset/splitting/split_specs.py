"""Reading ``splits``: fractions of the same data, or groups and files of their own."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located, number, refuse_unknown, refuse_url

_FILE_ENDINGS = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".mat", ".h5ad", "*")
_PLACE_KEYS = ("path", "group", "groups")
_OWN_KEYS = ("transform", "crop", "stride")


@dataclass(frozen=True)
class Split:
    """Where one split's samples come from, as a config gives it."""

    path: Any
    group: str = ""
    """The group to which the names of the fields, or those in ``groups``, are relative."""
    fraction: float | None = None
    own: Mapping[str, Any] = field(default_factory=dict)
    """The options that it has in place of the dataset's."""


def read_splits(path: Any, splits: Any) -> dict[str, Split]:
    """Either all have a fraction, or none has."""
    splits = {"train": {}} if splits is None else splits
    if not isinstance(splits, Mapping) or not splits:
        raise InputError(f"splits must map names to fractions, groups or files; got {splits!r}.")
    parsed = {}
    for name, value in splits.items():
        with located(f"split {name!r}" if value else None):
            is_fraction = _is_number(value) and (value != "1" or len(splits) == 1)
            parsed[name] = _split(path, {"fraction": value} if is_fraction else value)
            if parsed[name].path is None:
                raise InputError("path is missing. Give the step a path, or each split a file.")
    fractions = {name: split.fraction for name, split in parsed.items() if split.fraction}
    if fractions and len(fractions) < len(parsed):
        raise InputError(
            f"splits must be all fractions, or all groups and files; got {dict(splits)}."
        )
    if (total := math.fsum(fractions.values())) > 1 + 1e-9:
        raise InputError(f"the fractions in splits add up to {total:g}, more than 1: {fractions}.")
    return parsed


def read_fractions(splits: Any) -> dict[str, Split]:
    """The splits of a dataset that is open already."""
    parsed = read_splits("", splits)
    if not all(split.fraction for split in parsed.values()):
        raise InputError(f"splits must give a fraction for each name; got {splits!r}.")
    return parsed


def _is_number(value: Any) -> bool:
    """Also as text, except for whole numbers other than 1, which can only be groups' names."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"1|-?\d*\.\d+", value.strip()))
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _split(path: Any, value: Any) -> Split:
    if isinstance(value, Mapping):
        refuse_unknown(value, (*_PLACE_KEYS, "fraction", *_OWN_KEYS))
        own = {key: value[key] for key in ("groups", *_OWN_KEYS) if key in value}
        if "fraction" not in value:
            return Split(value.get("path", path), str(value.get("group", "")), None, own)
        if clashing := [key for key in _PLACE_KEYS if key in value]:
            raise InputError(f"a fraction is of the step's own data, so takes no {clashing[0]}.")
        return Split(path, "", number("a fraction", value["fraction"], "above 0", 1e-300), own)
    if isinstance(value, str) and path is not None and not value.lower().endswith(_FILE_ENDINGS):
        refuse_url(value)
        return Split(path, value)
    if isinstance(value, (bool, type(None))):
        raise InputError(f"expected a fraction, a group or a file; got {value!r}.")
    return Split(os.fspath(value) if isinstance(value, os.PathLike) else value)
