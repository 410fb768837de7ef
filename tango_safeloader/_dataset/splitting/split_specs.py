"""Reading ``splits``: fractions of the same data, or groups and files of their own."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tango_safeloader._dataset.choosing.conditions import Condition, parse_where
from tango_safeloader._dataset.cropping import Crop
from tango_safeloader._dataset.samples import Window, parse_stride
from tango_safeloader._dataset.splitting.division import FOLDED, Rule
from tango_safeloader._dataset.splitting.time_order import in_time_order, stage_of
from tango_safeloader._hdf5.io.remote.credentials import is_url
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import integer, located, number, refuse_unknown

_FILE_ENDINGS = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".mat", ".h5ad", "*")
_PLACE_KEYS = ("path", "group", "groups")
_OWN_KEYS = ("transform", "crop", "stride", "where", "limit")


@dataclass(frozen=True)
class Split:
    """Where one split's samples come from, as a config gives it."""

    path: Any
    group: str = ""
    """The group to which the names of the fields, or those in ``groups``, are relative."""
    fraction: float | None = None
    own: Mapping[str, Any] = field(default_factory=dict)
    """The options that it has in place of the dataset's."""
    is_dealt: bool = False
    """Whether it is a fraction or a fold of what the other splits leave over."""
    stride: int = 1
    crop: Crop | None = None
    where: tuple[Condition, ...] = ()
    limit: float | None = None


def read_splits(
    path: Any, splits: Any, rule: Rule, window: Window, stride: int, crop: Crop | None
) -> dict[str, Split]:
    """The last three are the dataset's, for the splits that have none of their own."""
    if splits is None or (rule.folds and splits == {}):
        splits = {"train": {}}
    if not isinstance(splits, Mapping) or not splits:
        raise InputError(f"splits must map names to fractions, groups or files; got {splits!r}.")
    parsed = {}
    for name, value in {**{name: {} for name in FOLDED if rule.folds}, **splits}.items():
        with located(f"split {name!r}" if value else None):
            is_fraction = _is_number(value) and (value != "1" or len(splits) == 1)
            split = _split(path, {"fraction": value} if is_fraction else value)
            if split.path is None:
                raise InputError("path is missing. Give the step a path, or each split a file.")
            is_folded, own = bool(rule.folds) and name in FOLDED, split.own
            if is_folded and not (isinstance(value, Mapping) and value.keys() <= set(_OWN_KEYS)):
                raise InputError(
                    "folds makes this split of what the others leave over, so it takes only "
                    f"{', '.join(_OWN_KEYS)}; got {value!r}."
                )
            parsed[name] = replace(
                split,
                is_dealt=is_folded or bool(split.fraction),
                stride=parse_stride(own.get("stride", stride), window),
                crop=Crop.parse(own.get("crop", crop)),
                where=parse_where(own.get("where")),
                limit=_limit(own.get("limit")),
            )
    _check_together(parsed, splits, rule)
    return parsed


def _check_together(parsed: dict[str, Split], written: Any, rule: Rule) -> None:
    fractions = {name: split.fraction for name, split in parsed.items() if split.fraction}
    if fractions and not (rule.folds or all(s.is_dealt or s.where for s in parsed.values())):
        raise InputError(
            "splits must be all fractions, or all groups and files, unless the others have a "
            f"where; got {dict(written)}."
        )
    if (total := math.fsum(fractions.values())) > 1 + 1e-9:
        raise InputError(f"the fractions in splits add up to {total:g}, more than 1: {fractions}.")
    if rule.folds and total > 1 - 1e-9:
        raise InputError(f"the fractions in splits leave nothing for the folds: {fractions}.")
    if rule.by == "order" and fractions:
        in_time_order(fractions, bool(rule.folds))
    if rule.folds and (twins := [n for n in parsed if n not in FOLDED and stage_of(n) < 2]):
        raise InputError(f"folds makes train and validation, so leave out {twins[0]!r}.")
    is_limited = any(split.limit for split in parsed.values())
    for key, is_given in (("split_by", rule.by), ("stratify", rule.stratify and not is_limited)):
        if is_given and not (fractions or rule.folds):
            raise InputError(
                f"{key} says {'what' if key == 'split_by' else 'how'} the fractions in splits "
                "divide, and there are none. Write, for example, splits: {train: 0.8, test: 0.2}."
            )


def _limit(limit: Any) -> float | None:
    """A fraction up to 1, or a larger count."""
    if limit is None:
        return None
    parsed = number("limit", limit, "a fraction above 0, or a count of samples", 1e-300)
    return parsed if parsed < 1 else integer("limit", parsed, 1, ", or a fraction")


def path_of_split(path: Any, value: Any) -> Any:
    """The files that a split names, or else the step's."""
    if isinstance(value, Mapping):
        return value.get("path", path)
    return path if _is_number(value) else _split(path, value).path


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
    is_name = isinstance(value, str) and not (
        is_url(value) or value.lower().endswith(_FILE_ENDINGS)
    )
    if is_name and path is not None:
        return Split(path, value)
    if isinstance(value, (bool, type(None))):
        raise InputError(f"expected a fraction, a group or a file; got {value!r}.")
    return Split(os.fspath(value) if isinstance(value, os.PathLike) else value)
