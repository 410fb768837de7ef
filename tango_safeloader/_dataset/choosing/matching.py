"""Comparing a file's values with those that a user has written, however each was stored."""

import math
import os
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from tango_safeloader._dataset.reading.values import as_text

_SHOWN = 8
_WORDS = {"true": 1, "false": 0, "": math.nan}


def label(value: Any) -> str:
    """One text for one value, however its writer stored it: 7, 7.0, "7", b"7" and [7] agree."""
    if isinstance(value, np.ndarray):
        return "\0".join(map(label, value.reshape(-1)))
    if isinstance(value, (float, np.floating)) and float(value).is_integer():
        return str(int(value))
    return "" if value is None else as_text(value)


def plain_label(value: Any) -> str:
    """``label``, without outer spaces, and with each accent spelled in one way."""
    return unicodedata.normalize("NFC", label(value).strip())


def shown(labels: Iterable[str]) -> str:
    """The first few, for a message."""
    distinct = list(dict.fromkeys(labels))
    more = f" and {len(distinct) - _SHOWN:,} more" if len(distinct) > _SHOWN else ""
    return ", ".join(repr(text[:80]) for text in distinct[:_SHOWN]) + more


class Matcher:
    """Finds values in a list. Text must be the same text, and a number the same number.

    So "007" in the list is the number 7, but not the text "7". "" and NaN are both a missing value.

    :param origin: For ``"group"``, a value also goes by its last part, and for ``"file"`` by its
        name without the ending.
    """

    def __init__(self, listed: Sequence[Any], origin: str | None = None) -> None:
        self.texts = list(map(plain_label, listed))
        self.twins: dict[int, int] = {}
        """For each entry that has turned out to equal an earlier one, that one."""
        self._places: dict[str, int] = {}
        for place, text in enumerate(self.texts):
            if self._places.setdefault(text, place) != place:
                self.twins[place] = self._places[text]
        self._origin, self._found = origin, np.zeros(len(self.texts) + 1, bool)
        self._numbers: dict[np.dtype[Any], tuple[np.ndarray, np.ndarray]] = {}

    def find(self, values: np.ndarray) -> np.ndarray:
        """Each value's place in the list, or -1."""
        if values.dtype.kind in "biuf":
            numbers, places = self._as_numbers(values.dtype)
            nearest = np.minimum(numbers.searchsorted(values), len(numbers) - 1)
            same = (numbers[nearest] == values) | (
                (values != values) & (numbers != numbers)[nearest]
            )
            found = np.where(same, places[nearest], -1)
        else:
            found = np.fromiter(map(self._place_of, values.flat), np.int64, values.size)
        self._found[found] = True
        return found.reshape(values.shape)

    def unmatched(self) -> list[str]:
        """The entries that no value so far has matched."""
        found, twins = self._found, self.twins
        return [
            text for n, text in enumerate(self.texts) if not (found[n] or found[twins.get(n, n)])
        ]

    def _place_of(self, value: Any) -> int:
        text = plain_label(value)
        names = [text]
        if self._origin == "group":
            names += [text[1:], text.rpartition("/")[2]]
        elif self._origin == "file":
            names.append(os.path.splitext(text)[0])
        places = [self._places[name] for name in names if name in self._places]
        self.twins.update((place, places[0]) for place in places[1:] if place != places[0])
        return places[0] if places else -1

    def _as_numbers(self, dtype: np.dtype[Any]) -> tuple[np.ndarray, np.ndarray]:
        """The entries that this type can hold, sorted, and their places. There is always one."""
        if dtype not in self._numbers:
            held = {n: v for n, t in enumerate(self.texts) if (v := _number(t, dtype)) is not None}
            places = np.array(list(held) or [-1])
            with np.errstate(over="ignore"):
                numbers = np.array(list(held.values()) or [0], dtype.newbyteorder("="))
            distinct, firsts, groups = np.unique(numbers, return_index=True, return_inverse=True)
            again = np.flatnonzero(firsts[groups] != np.arange(len(places)))
            self.twins.update(
                zip(places[again].tolist(), places[firsts[groups[again]]].tolist(), strict=True)
            )
            self._numbers[dtype] = distinct, places[firsts]
        return self._numbers[dtype]


def _number(text: str, dtype: np.dtype[Any]) -> float | None:
    with suppress(ArithmeticError, ValueError):
        number = Decimal(_WORDS.get(text.lower(), text))  # A float would round a long id.
        if "_" in text:
            return None
        if dtype.kind == "f":
            return float(number)
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if least <= number <= most and number == int(number):
            return int(number)
    return None
