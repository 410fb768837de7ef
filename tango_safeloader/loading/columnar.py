"""What a loader asks of a dataset that can read a whole batch at once."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from tango_safeloader.pickling.portable import without_portable


class ColumnarDataset(Dataset[Any], ABC):
    @abstractmethod
    def _read_batch(self, rows: np.ndarray) -> dict[str, Any] | None:
        """What ``SafeCollator`` would make of these rows' items, or ``None`` to go item by item.

        ``rows`` is int64, and may be negative or out of range as any index may.
        """

    @abstractmethod
    def _block_starts(self) -> np.ndarray:
        """The first row of each run of rows that is stored together, in increasing order."""

    @abstractmethod
    def _shuffle_advice(self, rows: np.ndarray | None = None) -> str | None:
        """Why shuffled reads of these rows, or of all, will be slow, if they will be."""


class Source(NamedTuple):
    dataset: ColumnarDataset
    rows: np.ndarray | None
    """The row there of each index, unless they are the same."""


def columnar_source(dataset: Any) -> Source | None:
    """The columnar dataset beneath any ``Subset``s. It takes a pass over their indices."""
    subsets = []
    while type(dataset := without_portable(dataset)) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    if not issubclass(type(dataset), ColumnarDataset):
        return None
    rows = None
    for subset in subsets:
        indices = np.asarray(subset.indices)
        if indices.dtype.kind not in "iu" or indices.ndim != 1:
            return None
        rows = indices if rows is None else indices[rows]
    return Source(dataset, None if rows is None else rows.astype(np.int64, copy=False))


_TORCH_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in (
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    )
}


def empty_tensor(shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor | None:
    """Room for numpy values of ``dtype``, or ``None`` if torch has no such type.

    torch allocates it so that every batch is aligned alike, whichever way it was made: MKL rounds
    differently for other alignments.
    """
    torch_dtype = _TORCH_DTYPES.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    return None if torch_dtype is None else torch.empty(shape, dtype=torch_dtype, device="cpu")
