"""Reading the ``splits`` of ``safeloader::hdf5``: fractions of the rows, groups, or files."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tango_safeloader.errors import InputError
from tango_safeloader.inputs import located, number, refuse_unknown

_FILE_ENDINGS = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".mat", ".h5ad", "*")


@dataclass(frozen=True)
class Source:
    path: Any
    group: str = ""


def read_splits(path: Any, splits: Any) -> tuple[dict[str, Source], dict[str, float]]:
    """Where each split's rows are, and the fraction of them that it takes, if they are shared."""
    splits = {"train": {}} if splits is None else splits
    if not isinstance(splits, Mapping) or not splits:
        raise InputError(f"splits must map names to fractions, groups or files; got {splits!r}.")
    sources, fractions = {}, {}
    for name, value in splits.items():
        with located(f"split {name!r}" if value else None):
            if _is_number(value) and (value != "1" or len(splits) == 1):
                fractions[name], value = number("a fraction", value, "above 0", 1e-300), {}
            sources[name] = _source(path, value)
    if fractions and len(fractions) < len(sources):
        raise InputError(
            f"splits must be all fractions, or all groups and files; got {dict(splits)}."
        )
    if (total := math.fsum(fractions.values())) > 1 + 1e-9:
        raise InputError(f"the fractions in splits add up to {total:g}, more than 1: {fractions}.")
    return sources, fractions


def divide(rows: int, fractions: Mapping[str, float], seed: int) -> dict[str, np.ndarray]:
    """Each split's rows, in file order. numpy never changes ``RandomState``'s stream."""
    names = sorted(fractions)  # jsonnet sorts keys and YAML does not.
    ends = np.rint(np.cumsum([fractions[name] for name in names]) * rows).astype(int)
    pieces = np.split(np.random.RandomState(seed % 2**32).permutation(rows), ends)
    for name, piece in zip(names, pieces, strict=False):
        if not len(piece):
            raise InputError(f"split {name!r} would be empty: {fractions[name]:g} of {rows} rows.")
    return {name: np.sort(piece) for name, piece in zip(names, pieces, strict=False)}


def _is_number(value: Any) -> bool:
    """Also as text, except for whole numbers other than 1, which can only be groups' names."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"1|-?\d*\.\d+", value.strip()))
    return type(value) in (int, float)


def _source(path: Any, value: Any) -> Source:
    if isinstance(value, Mapping):
        refuse_unknown(value, ("path", "group"))
        source = Source(value.get("path", path), str(value.get("group", "")))
    elif isinstance(value, str) and path is not None and not value.lower().endswith(_FILE_ENDINGS):
        source = Source(path, value)
    elif isinstance(value, (bool, type(None))):
        raise InputError(f"expected a fraction, a group or a file; got {value!r}.")
    else:
        source = Source(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if source.path is None:
        raise InputError("path is missing. Give the step a path, or each split a file.")
    return source
