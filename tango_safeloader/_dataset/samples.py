"""Samples: which rows of which source each index stands for."""

from typing import Any

import numpy as np

from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import integer

ALL = "all"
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
    """Numbers the samples of some ranges of rows. Its memory grows with ranges, not samples.

    :param ranges: One row of ``(source, start, stop)`` for each. No sample leaves its range.
    """

    def __init__(self, ranges: np.ndarray, window: Window, stride: int) -> None:
        self.ranges, self.window, self.stride = ranges, window, stride
        self.sources, self.first_rows, stops = np.ascontiguousarray(ranges.T)
        rows_in_sample = window if isinstance(window, int) else 1
        self.counts = np.maximum(0, (stops - self.first_rows - rows_in_sample) // stride + 1)
        self.length = sum(self.counts.tolist())
        if self.length >= 2**63:
            raise InputError(f"{self.length:,} samples are more than Python's len() can count.")
        self.first_indices = np.cumsum(self.counts) - self.counts

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source and the first row of each sample. Indices may be negative, as in a list."""
        unsigned = indices.view(np.uint64)  # Finds negative and large ones in a single pass.
        if len(indices) and unsigned[unsigned.argmax()] >= self.length:
            if len(wrong := indices[(indices < -self.length) | (indices >= self.length)]):
                raise IndexError(f"Index {wrong[0]} is out of range for {self.length:,} samples.")
            indices = indices % self.length
        ranges = self.first_indices.searchsorted(indices, "right")
        ranges -= 1
        steps = indices - self.first_indices[ranges]
        if self.stride != 1:
            steps *= self.stride
        return self.sources[ranges], steps + self.first_rows[ranges]

    def locate_one(self, index: int) -> tuple[int, int]:
        """``locate`` without the cost of arrays."""
        if not -self.length <= index < self.length:
            raise IndexError(f"Index {index} is out of range for {self.length:,} samples.")
        index %= self.length
        number = self.first_indices.searchsorted(index, "right") - 1
        steps = index - self.first_indices.item(number)
        return self.sources.item(number), self.first_rows.item(number) + steps * self.stride

    def require_some(self, split: str) -> None:
        if not self.length:
            longest = (self.ranges[:, 2] - self.ranges[:, 1]).max(initial=0)
            needed = f", and the window is {self.window}" if isinstance(self.window, int) else ""
            raise InputError(
                f"split {split!r} would be empty: its longest run of rows has {longest:,}{needed}."
            )
