"""Reading a loader's batches together with the number of samples that went into each."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from tango_safeloader._loader.loader import SafeDataLoader


def is_indexed(loader: Any) -> bool:
    """Whether it is a safe loader that knows each batch's indices, and can start at any batch."""
    ours = type(loader).__iter__ is SafeDataLoader.__iter__
    return ours and not isinstance(loader.dataset, IterableDataset)


def counted_batches(loader: Any) -> Iterator[tuple[Any, int]]:
    """The loader is asked where possible, since shapes mislead for packed or time-major batches."""
    plain = type(loader).__iter__ in (DataLoader.__iter__, SafeDataLoader.__iter__)
    if not plain or loader.batch_sampler is None:  # The dataset or a subclass makes the batches.
        for batch in loader:
            lengths = [shape[0] for shape in _shapes(batch)] or [1]
            yield batch, max(lengths, key=lengths.count)
    elif is_indexed(loader):
        batches = iter(loader)
        for batch in batches:
            yield batch, len(batches.indices)
    else:
        loader = copy.copy(loader)
        loader.collate_fn = _Counting(loader.collate_fn)
        yield from loader


@dataclass
class _Counting:
    """A collator that also gives the number of samples in the batch."""

    collate_fn: Callable[[Any], Any]

    def __call__(self, items: Any) -> tuple[Any, int]:
        return self.collate_fn(items), len(items)


def samples_kept(batch: Any, count: int) -> int:
    """How many of its ``count`` samples the collator kept: if fewer, every field is shorter."""
    shapes = list(_shapes(batch))
    time_major = all(shape[1:2] == (count,) for shape in shapes)
    packed = all(shape[0] == 1 and len(shape) > 1 for shape in shapes)
    if time_major or packed or len({shape[0] for shape in shapes}) != 1:
        return count
    return min(count, shapes[0][0])


def _shapes(value: Any) -> Iterator[tuple[int, ...]]:
    """The shape of each field that has rows."""
    if isinstance(value, Mapping):
        for field in value.values():
            yield from [(len(field),)] if isinstance(field, list) else _shapes(field)
    elif isinstance(value, (list, tuple)):
        for field in value:
            yield from _shapes(field)
    elif not getattr(value, "is_nested", False) and (shape := getattr(value, "shape", ())):
        yield tuple(shape)
