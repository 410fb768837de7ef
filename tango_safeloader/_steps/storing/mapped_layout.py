"""How the items of ``safeloader::map`` lie in an HDF5 file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from tango_safeloader._steps.storing.packing import (
    PICKLED,
    PackedValues,
    ValueForm,
    pack,
    require_same_keys,
)
from tango_safeloader._steps.storing.row_writer import RowWriter


def dataset_name(key: str) -> str:
    """Any text can be a key, but "a/b", "." and "" cannot be a dataset's name."""
    return quote(key, safe=" ").replace(".", "%2E") or "%"


@dataclass
class KeyLayout:
    """A key whose values have one shape is a dataset with a row for each item.

    Any other is a group: ``values`` has the items' rows end to end, and ``offsets`` where each
    item's begin. If more than the first axis differs, those rows are single numbers, and ``shapes``
    has each item's shape.
    """

    form: ValueForm
    shape: list[int | None]
    """``None`` for an axis whose length differs."""
    numbers: int = 0

    @property
    def is_ragged(self) -> bool:
        return None in self.shape or self.form.kind in ("text", "bytes", "pickle")

    @property
    def row_shape(self) -> tuple[Any, ...] | None:
        """That of a row of ``values``, or ``None`` if the items are flattened."""
        rest = tuple(self.shape[1:])
        return rest if all(rest) else None

    def take_in(self, packed: PackedValues) -> None:
        own, other = self.form, packed.form
        if own.kind == other.kind == "list" and None in (own.dtype, other.dtype):
            self.form = own if own.dtype else other
        elif own != other:
            self.form, self.shape = PICKLED, [None]
            return
        is_same = (packed.shapes == [-1 if n is None else n for n in self.shape]).all(0)
        self.shape = [n if same else None for n, same in zip(self.shape, is_same, strict=True)]
        self.numbers += len(packed.flat)


class ItemLayout:
    """The layout of each key, found from all of a split's items before any is written."""

    def __init__(self) -> None:
        self.keys: dict[str, KeyLayout] = {}
        self.items = 0

    def take_in(self, batch: Mapping[str, PackedValues]) -> None:
        if batch:
            require_same_keys(self.keys or batch, batch)
            self.items += len(next(iter(batch.values())).shapes)
        for key, packed in batch.items():
            first = KeyLayout(packed.form, packed.shapes[0].tolist())
            self.keys.setdefault(key, first).take_in(packed)

    def write(
        self, batches: Iterable[Mapping[str, PackedValues]], path: Path, compression: str | None
    ) -> None:
        ends = dict.fromkeys(self.keys, 0)
        with RowWriter(path, compression) as writer:
            for key, layout in self.keys.items():
                self._reserve(writer, dataset_name(key), layout)
            for batch in batches:
                for key, packed in batch.items():
                    ends[key] = self._write_key(writer, key, packed, ends[key])

    def _reserve(self, writer: RowWriter, name: str, layout: KeyLayout) -> None:
        writer.reserved[name] = writer.reserved[f"{name}/shapes"] = self.items
        if layout.is_ragged:
            if layout.form != PICKLED:  # The size of what is yet to be pickled is not known.
                per_row = int(np.prod(layout.row_shape or ()))
                writer.reserved[f"{name}/values"] = layout.numbers // per_row
            writer.reserved[f"{name}/offsets"] = self.items + 1
            writer.write(f"{name}/offsets", np.zeros(1, "int64"))

    def _write_key(self, writer: RowWriter, key: str, packed: PackedValues, end: int) -> int:
        layout, name = self.keys[key], dataset_name(key)
        if layout.form == PICKLED and packed.form != PICKLED:
            packed = pack(packed.unpacked(), pickled=True)
        flat, shapes = packed.flat.astype(layout.form.dtype, copy=False), packed.shapes
        if not layout.is_ragged:
            writer.write(name, flat.reshape(len(shapes), *shapes[0]))
            return 0
        if layout.row_shape is None:
            writer.write(f"{name}/shapes", shapes)
        lengths = shapes.prod(1) if layout.row_shape is None else shapes[:, 0]
        writer.write(f"{name}/values", flat.reshape(-1, *layout.row_shape or ()))
        writer.write(f"{name}/offsets", end + np.cumsum(lengths))
        return end + int(lengths.sum())

    def description(self) -> dict[str, list[Any]]:
        """For each key: its kind, whether it is ragged, and whether it is flattened."""
        return {
            key: [each.form.kind, each.is_ragged, each.is_ragged and each.row_shape is None]
            for key, each in self.keys.items()
        }
