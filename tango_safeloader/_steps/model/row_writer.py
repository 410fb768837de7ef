"""Appending a batch's values to an HDF5 file: one dataset for each key, one row for each sample."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located

_CHUNK_BYTES = 1 << 16
_NUMBERS = "biufc"


class RowWriter:
    """Holds no rows in memory. Numbers, text and 1-D rows of unequal length can be stored."""

    def __init__(self, path: Path) -> None:
        # track_order also lifts HDF5's limit of 64 KB on an attribute.
        self.file = h5py.File(path, "w", track_order=True)
        self.datasets: dict[str, h5py.Dataset] = {}

    def __enter__(self) -> "RowWriter":
        return self

    def __exit__(self, *_: Any) -> None:
        self.file.close()

    def write(self, key: str, values: Any, count: int) -> None:
        """Append ``values``, which must have a row for each of ``count`` samples."""
        with located(f"cannot store {key!r}"):
            try:
                rows = _as_rows(values)
                if not rows.ndim or len(rows) != count:
                    raise InputError(
                        f"it has the shape {rows.shape} in a batch of {count}, "
                        "so it does not have one row for each sample."
                    )
                self._append(key, rows)
            except InputError:
                raise
            except (TypeError, ValueError) as error:  # Such as a sparse tensor, or a NUL in text.
                raise InputError(str(error)) from None

    def extend(self, path: Path, keys: list[str]) -> None:
        """Append the rows that another writer stored."""
        with h5py.File(path, "r") as other:
            for key in keys:
                for rows in _blocks(other[key]):
                    with located(f"cannot store {key!r}"):
                        self._append(key, rows)

    def _append(self, key: str, rows: np.ndarray) -> None:
        if rows.shape[1:] == (0,):  # HDF5 has no empty chunks.
            rows = _as_ragged(rows, rows.dtype)
        if key not in self.datasets:
            self.datasets[key] = self._create(key, rows)
        dataset = self.datasets[key]
        if _describe(dataset) != _describe(rows):
            if not (_has_flat_rows(dataset) and _has_flat_rows(rows)):
                raise InputError(
                    f"its rows were {_describe(dataset)}, and now are {_describe(rows)}. "
                    "Rows may differ in length only if they have one axis: pad or flatten them."
                )
            if dataset.ndim == 2:
                dataset = self.datasets[key] = self._make_ragged(key)
        stored, given = _element_type(dataset), _element_type(rows)
        if stored != given and not np.can_cast(given, stored):
            raise InputError(f"its type was {stored}, and now is {given}. Give it one type.")
        _extend(dataset, _as_ragged(rows, stored) if _is_ragged(dataset) else rows)

    def _create(self, key: str | None, rows: np.ndarray) -> h5py.Dataset:
        shape = rows.shape[1:]
        chunk = (max(1, _CHUNK_BYTES // max(1, rows[:1].nbytes)), *shape)
        return self.file.create_dataset(
            key, (0, *shape), rows.dtype, maxshape=(None, *shape), chunks=chunk
        )

    def _make_ragged(self, key: str) -> h5py.Dataset:
        """Rows that were equally long so far turn out not to be, so they are stored again."""
        old = self.datasets[key]
        new = self._create(None, _as_ragged(old[:1], old.dtype))
        for rows in _blocks(old):
            _extend(new, _as_ragged(rows, old.dtype))
        del self.file[key]
        self.file[key] = new
        return new


def publish(unfinished: Path, path: Path) -> None:
    """Give a file its name only once all of it is on the disk."""
    with open(unfinished, "r+b") as file:
        os.fsync(file.fileno())
    os.replace(unfinished, path)


def _as_rows(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor) and values.is_nested:
        values = values.unbind()
    if isinstance(values, np.ndarray) and values.dtype.kind in "OSU" and values.ndim == 1:
        values = values.tolist()
    if not isinstance(values, (list, tuple)):
        return _as_numbers(values)
    for kind, encoding in ((str, "utf-8"), (bytes, "ascii")):
        if all(isinstance(value, kind) for value in values):
            # h5py refuses numpy's subclasses of str and bytes.
            plain = [value.item() if isinstance(value, np.generic) else value for value in values]
            return np.array(plain, h5py.string_dtype(encoding))
    rows = list(map(_as_numbers, values))
    if len(shapes := {row.shape for row in rows}) == 1:
        return np.stack(rows)
    if any(len(shape) != 1 for shape in shapes):
        raise InputError(
            f"its rows have the shapes {min(shapes)} and {max(shapes)}. "
            "Rows may differ in length only if they have one axis: pad or flatten them."
        )
    return _as_ragged(rows, np.result_type(*{row.dtype for row in rows if row.size}))


def _as_numbers(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        in_numpy = value.dtype == torch.float16 or value.dtype.itemsize > 2
        value = value if in_numpy or not value.is_floating_point() else value.float()
        return value.numpy(force=True)
    plain = isinstance(value, (np.ndarray, np.generic, list, tuple, int, float, complex))
    if not plain or (array := np.asarray(value)).dtype.kind not in _NUMBERS:
        raise InputError(
            f"it holds a {type(value).__name__}. A row must be numbers, or one piece of text."
        )
    return array


def _as_ragged(rows: Any, dtype: np.dtype[Any]) -> np.ndarray:
    ragged = np.empty(len(rows), h5py.vlen_dtype(dtype))
    for index, row in enumerate(rows):
        ragged[index] = np.ascontiguousarray(row, dtype)
    return ragged


def _is_ragged(rows: Any) -> bool:
    return isinstance(h5py.check_vlen_dtype(rows.dtype), np.dtype)


def _has_flat_rows(rows: Any) -> bool:
    return rows.ndim == 2 or _is_ragged(rows)


def _element_type(rows: Any) -> np.dtype[Any]:
    return h5py.check_vlen_dtype(rows.dtype) if _is_ragged(rows) else rows.dtype


def _describe(rows: Any) -> str:
    if _is_ragged(rows):
        return "of unequal length"
    return "text" if rows.dtype == object else f"of the shape {rows.shape[1:]}"


def _blocks(dataset: h5py.Dataset) -> Iterator[np.ndarray]:
    step = dataset.chunks[0] if dataset.dtype != object else 64  # One ragged row may be large.
    for start in range(0, len(dataset), step):
        yield dataset[start : start + step]


def _extend(dataset: h5py.Dataset, rows: np.ndarray) -> None:
    start = len(dataset)
    dataset.resize(start + len(rows), axis=0)
    # Assignment would take ragged rows that happen to be equally long for a 2-D array.
    dataset.write_direct(np.ascontiguousarray(rows), dest_sel=np.s_[start:])
