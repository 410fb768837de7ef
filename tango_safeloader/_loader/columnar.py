"""What a loader asks of a dataset that can read a whole batch at once."""

import copyreg
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from tango_safeloader._pickling.portable import without_portable


class ColumnarDataset(Dataset[Any], ABC):
    """Its methods are private so that they cannot clash with those of a user's subclass."""

    @property
    def _draws(self) -> bool:
        """Whether ``_read_batch`` draws from the global generators, which must be seeded first."""
        return False

    @abstractmethod
    def _prepare_for_workers(self) -> None:
        """Learn once what each forked worker would otherwise learn in each epoch."""

    @abstractmethod
    def _read_batch(self, rows: np.ndarray) -> dict[str, Any] | None:
        """What ``SafeCollator`` would make of these rows' items, or ``None`` to go item by item.

        ``rows`` is int64, and may be negative or out of range as any index may.
        """

    @abstractmethod
    def _expect(self, rows: np.ndarray) -> None:
        """Begin to read these rows from slow storage. It changes no result, and draws nothing."""

    @abstractmethod
    def _describe_sample(self, index: int) -> str:
        """Where a sample is stored, for an error message. It opens nothing, and never raises."""

    @abstractmethod
    def _summary(self, rows: Any = None) -> str:
        """The ``repr`` of these rows, or of all."""

    @abstractmethod
    def _fields_are_as_stored(self) -> bool:
        """False for a subclass with its own items or length, which ``_field_values`` ignores."""

    @abstractmethod
    def _field_values(self, key: str, rows: np.ndarray | None = None) -> np.ndarray:
        """One field of these samples, or of all, before any transform. No other field is read."""

    @abstractmethod
    def _field_lengths(self, key: str, rows: np.ndarray | None = None) -> np.ndarray:
        """The ``len`` of each of ``_field_values``, without reading them where that is possible."""

    @abstractmethod
    def _block_starts(self) -> np.ndarray:
        """The first row of each run of rows that is stored together, in increasing order."""

    @abstractmethod
    def _shuffle_advice(self, rows: np.ndarray | None = None) -> str | None:
        """Why shuffled reads of these rows, or of all, will be slow, if they will be."""


class ColumnarSubset(Subset[Any]):
    """A ``Subset`` that shows what it holds. Pickles and step ids have it as torch's own."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Subset

    @property
    def metadata(self) -> dict[str, Any]:
        return self.dataset.metadata  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copyreg.__newobj__, (Subset,), vars(self)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return self.dataset._summary(self.indices)  # type: ignore[attr-defined]


SUBSETS = (Subset, ColumnarSubset)


class ColumnarView(NamedTuple):
    """A columnar dataset as it is seen through any ``Subset``s of it."""

    dataset: ColumnarDataset
    rows: np.ndarray | None
    """The dataset's row for each index of the outermost ``Subset``. ``None`` if there is none."""

    def field_values(self, key: str) -> np.ndarray:
        return self.dataset._field_values(key, self.rows)

    def field_lengths(self, key: str) -> np.ndarray:
        return self.dataset._field_lengths(key, self.rows)


def columnar_source(dataset: Any) -> ColumnarView | None:
    """The columnar dataset beneath any ``Subset``s. It takes a pass over their indices."""
    subsets = []
    while type(dataset := without_portable(dataset)) in SUBSETS:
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
    return ColumnarView(dataset, None if rows is None else rows.astype(np.int64, copy=False))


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
