"""Samples: which rows of which source each index stands for."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import integer

ALL = "all"
BLOCK = 1 << 16
"""How many rows or samples are worked on at once, which bounds the memory on the way."""
_LARGEST = 2**62  # More rows than any dataset has, and safe in numpy's arithmetic.

Window = int | str | None


def parse_window(window: Any) -> Window:
    if window is None or (isinstance(window, str) and window == ALL):
        return window
    return min(integer("window", window, 1, ", or 'all'"), _LARGEST)


def parse_stride(stride: Any, window: Window) -> int:
    parsed = 1 if stride is None else min(integer("stride", stride, 1), _LARGEST)
    if window == ALL and parsed != 1:
        raise InputError("stride does not go with window 'all', where a source is one sample.")
    return parsed


class Samples:
    """Numbers the samples of some ranges of rows. Its memory grows only with those it lists.

    A row's *position* is its place among the rows of all sources. With a filter, the samples are
    those of the ranges' that lie wholly on ``kept`` rows, or else those that are ``picked``.

    :param starts: The position of each source's first row, and then the number of all rows.
    :param ranges: One row of ``(source, start, stop)`` for each, in order. No sample leaves its
        range. Where sources continue each other, a range counts from source 0, and runs on past it.
    """

    def __init__(
        self,
        starts: np.ndarray,
        ranges: np.ndarray,
        window: Window,
        stride: int,
        kept: np.ndarray | None = None,
        picked: np.ndarray | None = None,
    ) -> None:
        self.starts, self.ranges, self.window, self.stride = starts, ranges, window, stride
        self.kept, self.picked = kept, picked
        self.is_filtered = kept is not None or picked is not None
        self.sources, self.first_rows, stops = np.ascontiguousarray(ranges.T)
        self.span = window if isinstance(window, int) else 1
        """The rows in a sample."""
        self.counts = np.maximum(0, (stops - self.first_rows - self.span) // stride + 1)
        self._unfiltered = sum(self.counts.tolist())
        if self._unfiltered >= 2**63:
            raise InputError(f"{self._unfiltered:,} samples are more than len() can count.")
        self._numbers_are_rows = stride == 1 and ranges[:2, :2].tolist() == [[0, 0]]
        self.first_indices = np.cumsum(self.counts) - self.counts

    @cached_property
    def chosen(self) -> np.ndarray | None:
        """Each sample's number among all those of the ranges. ``None`` without a filter."""
        return self.picked if self.kept is None else self._numbers(lambda *_: slice(None))

    @cached_property
    def length(self) -> int:
        return self._unfiltered if self.chosen is None else len(self.chosen)

    def count(self) -> int:
        """``length``, without keeping a list of the samples."""
        return self.length if self.kept is None else sum(len(each) for each, _ in self.blocks())

    def has_any(self) -> bool:
        return any(len(each) for each, _ in self.blocks())

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source and the first row of each sample."""
        return self._locate(self.chosen.take(indices) if self.chosen is not None else indices)

    def locate_one(self, index: int) -> tuple[int, int]:
        """``locate`` without the cost of arrays."""
        index = index if self.chosen is None else self.chosen.item(index)
        number = self.first_indices.searchsorted(index, "right") - 1
        steps = index - self.first_indices.item(number)
        return self.sources.item(number), self.first_rows.item(number) + steps * self.stride

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some samples at a time: their numbers as in ``chosen``, and their first positions."""
        for first in range(0, self._unfiltered if self.picked is None else self.length, BLOCK):
            if self.picked is None:
                numbers = np.arange(first, min(first + BLOCK, self._unfiltered))
            else:
                numbers = self.picked[first : first + BLOCK]
            sources, positions = self._locate(numbers)
            positions += self.starts[sources]
            if self.kept is not None:
                is_kept = self._lie_on(self.kept, positions)
                numbers, positions = numbers[is_kept], positions[is_kept]
            yield numbers, positions

    def within(self, ranges: np.ndarray, stride: int) -> "Samples":
        """The samples of these ranges, on no row that a filter has taken from the present ones."""
        if ranges is self.ranges and stride == self.stride:
            return self
        return Samples(self.starts, ranges, self.window, stride, self.usable())

    def rows(self) -> "Samples":
        """Each row that ``within`` may use, as a sample."""
        return Samples(self.starts, self.ranges, None, 1, self.usable())

    def keeping(self, rows: np.ndarray) -> "Samples":
        """Those that lie wholly on the positions where ``rows`` is true."""
        if self.picked is not None:
            return self.picking(lambda _, positions: self._lie_on(rows, positions))
        kept = rows if self.kept is None else rows & self.kept
        return Samples(self.starts, self.ranges, self.window, self.stride, kept)

    def picking(self, test: Callable[[np.ndarray, np.ndarray], Any]) -> "Samples":
        """Those that pass a test of ``blocks``."""
        return Samples(
            self.starts, self.ranges, self.window, self.stride, None, self._numbers(test)
        )

    def at(self, is_taken: np.ndarray) -> "Samples":
        """Those at whose index ``is_taken`` is true."""
        done = 0

        def next_entries(numbers: np.ndarray, _: np.ndarray) -> np.ndarray:
            nonlocal done
            done += len(numbers)
            return is_taken[done - len(numbers) : done]

        return self.picking(next_entries)

    def usable(self) -> np.ndarray | None:
        """For each position, whether the filter lets it be used. ``None`` without a filter."""
        return self.kept if self.picked is None else self.covered()

    def covered(self) -> np.ndarray:
        """For each position, whether it is in a sample."""
        rows = np.zeros(self.starts[-1], bool)
        for _, firsts in self.blocks():
            if self.span == 1:
                rows[firsts] = True
            elif len(firsts):
                gaps = np.flatnonzero(np.diff(firsts) > self.span)
                ends = firsts[np.append(gaps, -1)] + self.span
                for start, stop in zip(firsts[np.append(0, gaps + 1)], ends, strict=True):
                    rows[start:stop] = True
        return rows

    def count_uncovered(self) -> tuple[int, int]:
        """How many of the rows that could be used are in no sample, and how many could be."""
        if self.is_filtered:
            rows = sum(len(numbers) for numbers, _ in self.rows().blocks())
            return rows - int(np.count_nonzero(self.covered())), rows
        rows = sum((self.ranges[:, 2] - self.first_rows).tolist())
        counts = self.counts[self.counts > 0]
        return rows - sum(((counts - 1) * min(self.stride, self.span) + self.span).tolist()), rows

    def require_some(self, split: str) -> None:
        if self.has_any():
            return
        if self.is_filtered and self._unfiltered:
            unit = f"window of {self.span} rows" if self.span > 1 else "row"
            raise InputError(
                f"split {split!r} would be empty: no {unit} is left at a stride of {self.stride}."
            )
        longest = (self.ranges[:, 2] - self.ranges[:, 1]).max(initial=0)
        needed = f", and the window is {self.window}" if isinstance(self.window, int) else ""
        raise InputError(
            f"split {split!r} would be empty: its longest run of rows has {longest:,}{needed}."
        )

    def _locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._numbers_are_rows:
            return np.zeros(len(numbers), np.int64), numbers.astype(np.int64)
        ranges = self.first_indices.searchsorted(numbers, "right")
        ranges -= 1
        steps = numbers - self.first_indices[ranges]
        if self.stride != 1:
            steps *= self.stride
        return self.sources[ranges], steps + self.first_rows[ranges]

    def _numbers(self, test: Callable[[np.ndarray, np.ndarray], Any]) -> np.ndarray:
        dtype = index_type(self._unfiltered)
        pieces = [block[0][test(*block)].astype(dtype) for block in self.blocks()]
        return np.concatenate([np.zeros(0, dtype), *pieces])

    def _lie_on(self, rows: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        if self.span == 1 or not len(firsts):
            return rows[firsts]
        holes = np.flatnonzero(~rows[firsts[0] : firsts[-1] + self.span]) + firsts[0]
        return holes.searchsorted(firsts) == holes.searchsorted(firsts + self.span)


def index_type(count: int) -> type[np.signedinteger[Any]]:
    return np.int32 if count < 2**31 else np.int64


def in_range(indices: np.ndarray, length: int) -> np.ndarray:
    """The indices, which may be negative as in a list, counted from the start."""
    unsigned = indices.view(np.uint64)  # Finds negative and large ones in a single pass.
    if len(indices) and unsigned[unsigned.argmax()] >= length:
        if len(wrong := indices[(indices < -length) | (indices >= length)]):
            raise IndexError(f"Index {wrong[0]} is out of range for {length:,} samples.")
        return indices % length
    return indices
