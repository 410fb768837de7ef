"""Reading users' values, from Python or as a config spells them, with errors that say where."""

import importlib
import math
import numbers
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, TypeVar

from tango_safeloader._util.errors import InputError, MissingFileError, did_you_mean

T = TypeVar("T")

Raw = Annotated[T, "read by tango_safeloader"]
"""Tango hands over an annotated value as it is. It would refuse ``"4"`` for an ``int``."""


def number(name: str, value: Any, expected: str = "a number", least: float = 0) -> float:
    parsed: Any = value
    if isinstance(value, str):
        for convert in (float, int):
            with suppress(ValueError):
                parsed = convert(value)
    usable = isinstance(parsed, numbers.Real) and not isinstance(parsed, bool)
    if not (usable and math.isfinite(parsed) and parsed >= least):
        raise InputError(f"{name} must be {expected}; got {value!r}.")
    return parsed


def integer(name: str, value: Any, least: float = 0, also: str = "") -> int:
    expected = "a whole number" + (f", {least} or more" if least > -math.inf else "") + also
    parsed = number(name, value, expected, least)
    if parsed != int(parsed):
        raise InputError(f"{name} must be {expected}; got {value!r}.")
    return int(parsed)


def flag(name: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise InputError(f"{name} must be true or false; got {value!r}.")
    return word in ("true", "1")


def refuse_unknown(given: Any, known: Any, what: str = "key") -> None:
    for key in given:
        if key not in known:
            hint = did_you_mean(key, known) or f" The choices are {', '.join(sorted(known))}."
            raise InputError(f"unknown {what} {key!r}.{hint}")


def import_extra(module: str, extra: str, what: str) -> Any:
    """A library that only ``what`` needs, and that this extra of the package installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{what} needs a library that cannot be imported ({error}). Install it: "
            f"pip install 'tango-safeloader[{extra}]'"
        ) from None


def refuse_url(path: Any) -> None:
    """A URL would otherwise be taken for a relative path, and be reported as a missing file."""
    if isinstance(path, str) and re.match(r"[A-Za-z][\w+.:-]+://", path):
        raise MissingFileError(
            f"{re.sub(r'(?<=://)[^/]*@|[?].*', '', path)} is a URL, and only HDF5Dataset reads "
            "those. Download it first, as with cached_path(url), or give h5py.File an open file "
            "object, such as fsspec's."
        )


@contextmanager
def located(where: str | None) -> Iterator[None]:
    """Put ``where``, such as a step's name, in front of an error about bad input."""
    try:
        yield
    except InputError as error:
        if where and not error.message.startswith('step "'):
            error.message = f"{where}: {error.message}"
        raise
