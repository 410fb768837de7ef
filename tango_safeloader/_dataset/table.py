"""A dataset as a table, where samples are rows and fields are columns; and its stored form."""

import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tango_safeloader._dataset.cropping import Crop, Cropper
from tango_safeloader._dataset.fields import parse_fields
from tango_safeloader._dataset.files.paths import file_proxies
from tango_safeloader._dataset.files.sources import (
    Sources,
    Surveys,
    parse_cache_bytes,
    parse_groups,
)
from tango_safeloader._dataset.provenance import MadeBy
from tango_safeloader._dataset.reading.batch_selector import Selector
from tango_safeloader._dataset.reading.columns import Allocate, as_array, make_columns
from tango_safeloader._dataset.reading.tracks import Batch
from tango_safeloader._dataset.reading.values import objects
from tango_safeloader._dataset.samples import ALL, Samples, Window, parse_stride, parse_window
from tango_safeloader._handles.recipe import read_stored
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import refuse_unknown

FORMAT = 2
"""Format 1 has rows of named datasets, one source for each file, and nothing else."""

_SCAN_SAMPLES = 1 << 16

logger = logging.getLogger(__name__)


class Table:
    """:param ranges: The ``(source, start, stop)`` of the rows to use. ``None`` is all rows."""

    def __init__(
        self,
        sources: Sources,
        window: Window = None,
        stride: int = 1,
        crop: Crop | None = None,
        ranges: np.ndarray | None = None,
    ) -> None:
        self.sources, self.crop, self.ranges = sources, crop, ranges
        self.made_by: MadeBy | None = None
        if ranges is None:
            numbers = np.arange(len(sources.lengths))
            ranges = np.column_stack([numbers, np.zeros_like(numbers), sources.lengths])
        self.samples = Samples(ranges, window, stride)
        self._cropper = Cropper(crop, sources, self.samples) if crop else None
        crops = dict.fromkeys(self._cropper.keys, crop.shape) if crop and self._cropper else {}
        self._columns = make_columns(sources, window if isinstance(window, int) else None, crops)
        self.draws = crop is not None and crop.at == "random"
        self._named = all(type(field.spec()) is str for field in sources.fields.values())
        self.selector = Selector.of(sources) if self._is_format_1() else None

    @classmethod
    def open(
        cls,
        paths: Any,
        fields: Any,
        groups: Any,
        window: Any,
        stride: Any,
        crop: Any,
        cache_bytes: Any,
        surveys: Surveys | None = None,
    ) -> "Table":
        """From the options as the user wrote them. Each is checked before any file is opened."""
        fields, groups, window = parse_fields(fields), parse_groups(groups), parse_window(window)
        stride, crop = parse_stride(stride, window), Crop.parse(crop)
        size = parse_cache_bytes(cache_bytes)
        sources = Sources.survey(file_proxies(paths), groups, fields, window == ALL, size, surveys)
        return cls(sources, window, stride, crop)

    def log_short_sources(self) -> None:
        short = np.flatnonzero(self.samples.counts == 0)
        if len(short) and isinstance(window := self.samples.window, int):
            source = self.samples.sources[short[0]]
            logger.warning(
                "%s of %s sources are shorter than the window of %s rows, and give no samples. "
                "The first is %s, with %s.",
                f"{len(short):,}",
                f"{len(self.samples.counts):,}",
                window,
                self.sources.where(source),
                self.sources.lengths[source],
            )

    def encode(self) -> tuple[Any, ...]:
        """The plain data is one new string, so that pickle's memo cannot change a step id."""
        data = {"format": 1, **self.sources.as_json()}
        if not self._is_format_1():
            data |= {
                "format": FORMAT,
                "window": self.samples.window,
                "stride": self.samples.stride,
                "crop": self.crop and asdict(self.crop),
                "ranges": None if self.ranges is None else self.ranges.tolist(),
            }
        return (json.dumps(data), *self.sources.files)

    @classmethod
    def decode(cls, text: str, files: Sequence[Any]) -> "Table":
        data = read_stored(text, "HDF5Dataset", FORMAT)
        window, ranges = data.get("window"), data.get("ranges")
        return cls(
            Sources.from_json(data, files, window == ALL),
            window,
            data.get("stride", 1),
            Crop.parse(data.get("crop")),
            None if ranges is None else np.array(ranges, np.int64).reshape(-1, 3),
        )

    def read(
        self, indices: np.ndarray, allocate: Allocate, keys: Iterable[str] | None = None
    ) -> list[Any]:
        """A column for each key: what ``allocate`` made, an array, or a list of values."""
        columns = self._columns.values() if keys is None else [self._columns[key] for key in keys]
        sources, rows = self.samples.locate(indices)
        cropper = self._cropper
        cropped = cropper and (keys is None or any(key in cropper.keys for key in keys))
        batch = Batch(sources, rows, cropper.corners(sources) if cropper and cropped else None)
        room = [column.start(batch, allocate) for column in columns]
        one_file = len(self.sources.files) == 1
        parts = [(0, batch)] if one_file else batch.split(self.sources.file_of[sources])
        for number, part in parts:  # Files outermost, as opening one may close another.
            file = self.sources.open(number)
            for column, (_, out) in zip(columns, room, strict=True):
                column.fill(file, part, out)
        return [column.finish(batch, made) for column, (made, _) in zip(columns, room, strict=True)]

    def read_one(self, index: int) -> dict[str, Any]:
        """One sample. Where each field is one selection, that skips the cost of a batch."""
        (source, row), window = self.samples.locate_one(index), self.samples.window
        if not self._named or self.crop or isinstance(window, str):
            columns = self.read(np.array([index], np.int64), as_array)
            return {key: column[0] for key, column in zip(self._columns, columns, strict=True)}
        file = self.sources.open(self.sources.file_of.item(source))
        rows = row if window is None else slice(row, row + window)
        named: Any = self._columns
        return {key: column.reader.array(file, source).read(rows) for key, column in named.items()}

    def values(self, key: str, indices: np.ndarray | None) -> np.ndarray:
        """One field of many samples: an array of numbers if they stack, or else of objects."""
        pieces = [self.read(block, as_array, [key])[0] for block in self._scan(key, indices)]
        stacked = [_stacked(piece) for piece in pieces]
        if len({(piece.shape[1:], piece.dtype == object) for piece in stacked}) == 1:
            return np.concatenate(stacked)
        return objects(value for piece in pieces for value in piece)

    def lengths(self, key: str, indices: np.ndarray | None) -> np.ndarray:
        found = [np.zeros(0, np.int64)]
        for block in self._scan(key, indices):
            lengths = self._columns[key].lengths(Batch(*self.samples.locate(block), None))
            if lengths is None:
                pieces = np.array_split(block, -(-len(block) // 1024))  # Rows may be long.
                values = (v for piece in pieces for v in self.read(piece, as_array, [key])[0])
                lengths = np.fromiter((_length(key, value) for value in values), np.int64)
            found.append(lengths)
        return np.concatenate(found)

    def describe(self, index: int) -> str:
        if not -self.samples.length <= index < self.samples.length:
            return "out of range"
        source, row = self.samples.locate_one(index)
        window, where = self.samples.window, self.sources.where(source)
        if isinstance(window, int):
            return f"rows {row} to {row + window - 1} of {where}"
        return where if window == ALL else f"row {row} of {where}"

    def _scan(self, key: str, indices: np.ndarray | None) -> Iterable[np.ndarray]:
        refuse_unknown([key], self._columns, "field")
        count = self.samples.length if indices is None else len(indices)
        for start in range(0, count, _SCAN_SAMPLES):
            stop = min(count, start + _SCAN_SAMPLES)
            yield np.arange(start, stop) if indices is None else indices[start:stop]

    def _is_format_1(self) -> bool:
        rows = self.samples.window is None and self.samples.stride == 1 and self.ranges is None
        return self._named and rows and self.crop is None and not self.sources.has_groups


def _stacked(column: Any) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return column
    numbers = all(
        isinstance(v, (np.ndarray, np.generic)) and v.dtype.kind in "biufc" for v in column
    )
    return np.array(column) if numbers and len({v.shape for v in column}) == 1 else objects(column)


def _length(key: str, value: Any) -> int:
    try:
        return len(value)
    except TypeError:
        raise InputError(f"the field {key!r} has no length: a sample's is {value!r}.") from None
