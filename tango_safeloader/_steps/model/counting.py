"""What a collator has done with a batch's samples: how many it kept, and whether in their order."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from tango.integrations.torch import ConcatTensorDictsCollator

from tango_safeloader._loader.collate import reads_columns
from tango_safeloader._loader.reading.batch_digest import batch_digest
from tango_safeloader._loader.seeds.seeding import Streams
from tango_safeloader._util.errors import InputError

COUNT_KEY = "sample_count"
"""A batch may state its number of samples under this key."""


class Collated(NamedTuple):
    """A batch, and what was found out as it was made."""

    batch: Any
    samples: int | None = None
    is_reordered: bool = False


@dataclass
class ObservedCollator:
    """Gives a ``Collated``. Where shapes could mislead, it tries the collator on other items."""

    collate_fn: Callable[[Any], Any]
    checks_order: bool

    def __call__(self, items: Any) -> Collated:
        if type(items) is not list:  # The dataset's __getitems__ has made the batch.
            return Collated(self.collate_fn(items))
        if keeps_every_row(self.collate_fn):
            return Collated(self.collate_fn(items), len(items))
        spare = list(map(copy.copy, items))  # A collator may sort its list, and change the items.
        batch, count = self.collate_fn(items), len(spare)
        if {len(rows) for rows in _fields(batch)} != {count} and not _states_count(batch):
            # It is time-major or packed, or samples were left out.
            kept = sum(_has_values(self._try([item])) for item in spare)
            count = kept or (count if _has_values(batch) else 0)
        return Collated(batch, count, self.checks_order and self._reorders(batch, spare))

    def _try(self, items: list[Any]) -> Any:
        try:
            return Streams({}).call_and_restore(self.collate_fn, list(map(copy.copy, items)))
        except Exception:
            return None

    def _reorders(self, batch: Any, items: list[Any]) -> bool:
        """Whether reversing the items reverses no field, and yet leaves some field's rows."""
        suspect = False
        for own, other in zip(_fields(batch), _fields(self._try(items[::-1])), strict=False):
            if len(own) == len(other) == len(items):
                rows, backwards = (list(map(batch_digest, each)) for each in (own, other))
                if rows != rows[::-1] and rows == backwards[::-1]:
                    return False
                suspect |= rows != backwards[::-1] and set(rows) == set(backwards)
        return suspect


def keeps_every_row(collate_fn: Any) -> bool:
    return reads_columns(collate_fn) or type(collate_fn) is ConcatTensorDictsCollator


class SampleCounter:
    """Says how many samples each batch of one pass has."""

    def __init__(self) -> None:
        self._shapes: list[tuple[int, ...]] | None = None
        self._differ = self._is_unclear = False

    def count(self, batch: Any, collated: int | None) -> int:
        """``collated`` is ``None`` for a batch that the dataset has made."""
        if _states_count(batch):
            return int(batch[COUNT_KEY])
        if collated is not None:
            return collated
        shapes = [tuple(getattr(rows, "shape", (len(rows),))) for rows in _fields(batch)]
        lengths = {shape[0] for shape in shapes}
        if len(lengths) > 1:  # Some fields may be time-major.
            lengths = {n for n in lengths if all(n in shape[:2] for shape in shapes)}
        self._differ |= self._shapes not in (None, shapes)
        self._is_unclear |= len(lengths) != 1
        self._shapes = shapes
        if self._differ and self._is_unclear:  # Batches that are all alike weigh the same anyhow.
            raise InputError(
                f"cannot tell how many samples are in a batch whose fields have the shapes "
                f"{shapes}. Have the dataset put that number in the batch, under {COUNT_KEY!r}."
            )
        return lengths.pop() if len(lengths) == 1 else 1


def _states_count(batch: Any) -> bool:
    return isinstance(batch, Mapping) and isinstance(batch.get(COUNT_KEY), int)


def _has_values(batch: Any) -> bool:
    fields = list(_fields(batch))
    if not fields:
        return bool(batch)
    return any(0 not in getattr(rows, "shape", (len(rows),)) for rows in fields)


def _fields(value: Any) -> Iterator[Any]:
    """Each array or list in a batch that has rows."""
    if isinstance(value, Mapping):
        for field in value.values():
            yield from [field] if isinstance(field, list) else _fields(field)
    elif isinstance(value, (list, tuple)):
        for field in value:
            yield from _fields(field)
    elif isinstance(value, np.ndarray) or (torch.is_tensor(value) and not value.is_nested):
        yield from [value] if value.ndim else []
