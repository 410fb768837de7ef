"""Starting a real worker for a dataset, and comparing its first item with the parent's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from tango_safeloader.loading.loader import SafeDataLoader

_TIMEOUT = 120


def probe(dataset: Any) -> tuple[bool, str]:
    """Whether all is well, and what was seen."""
    streams = isinstance(dataset, IterableDataset)
    items = []
    for where, workers in (("the main process", 0), ("a safe loader's worker", 1)):
        try:
            loader = SafeDataLoader(
                dataset, None, num_workers=workers, collate_fn=_unchanged, seed=0, timeout=_TIMEOUT
            )
            items.append(next(iter(loader)))
        except StopIteration:
            return True, "It has no items."
        except Exception as error:
            if not workers and isinstance(error, KeyError) and error.args == (0,):
                return True, "It was not tried, as 0 is not one of its keys."
            return False, f"Reading its first item in {where} fails: {error}"
    if _same(*items):
        return True, "A safe loader's worker gives a first item that equals the main process's."
    if streams:
        return True, "A worker's first item differs, as an IterableDataset's may."
    return False, "A worker's first item differs from the main process's."


def _unchanged(item: Any) -> Any:
    return item


def _same(a: Any, b: Any, depth: int = 0) -> bool:
    if a.__class__ is not b.__class__ and not isinstance(a, np.ndarray):
        return False
    if isinstance(a, torch.Tensor):
        return a.shape == b.shape and bool(
            torch.isclose(a.to_dense(), b.to_dense(), 1e-5, 0, True).all()
        )
    if isinstance(a, (np.ndarray, np.generic, float)):
        a, b = np.asarray(a), np.asarray(b)
        if a.dtype == object:
            return _same(a.tolist(), b.tolist(), depth + 1)
        return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key], depth + 1) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(_same(x, y, depth + 1) for x, y in zip(a, b, strict=True))
    if type(a).__eq__ is object.__eq__ or dataclasses.is_dataclass(a):
        return depth > 20 or _same(
            getattr(a, "__dict__", {}), getattr(b, "__dict__", {}), depth + 1
        )
    return bool(np.all(a == b))
