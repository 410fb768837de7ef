"""Appending a batch's values to an HDF5 file: one dataset for each key, one row for each sample."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from tango_safeloader._steps.storing.unfinished_file import UnfinishedFile
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located

_CHUNK_BYTES = 1 << 16
_HELD_BYTES = 1 << 20
_OVERHEAD = 128  # The bytes that a Python object takes.
_NUMBERS = "biufc"


class RowWriter:
    """Stores numbers, text and 1-D rows of unequal length, and holds about a megabyte of them.

    The file gets its name when the ``with`` block ends without an error. Else nothing is left.
    """

    def __init__(self, path: Path, compression: str | None = None) -> None:
        self._output, self._compression = UnfinishedFile(path), compression
        self._file: h5py.File | None = None
        self._datasets: dict[str, h5py.Dataset] = {}
        self._held: dict[str, list[np.ndarray]] = {}
        self._held_bytes = 0
        self.attributes: dict[str, Any] = {}
        self.reserved: dict[str, int] = {}
        """The number of rows of each key for which that is known, with their shape and type."""
        self._written: Counter[str] = Counter()

    def __enter__(self) -> "RowWriter":
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        try:
            if failure is None:
                self._flush().attrs.update(self.attributes)
                self._close()
                self._output.publish()
        finally:
            self._close()
            self._output.discard()

    def write(self, key: str, rows: np.ndarray) -> None:
        """Append what ``as_rows`` gave. The array must not change afterwards."""
        held = self._held.setdefault(key, [])
        if held and _form(held[-1]) != _form(rows):
            self._flush()
        held.append(rows)
        self._held_bytes += _OVERHEAD + (rows.nbytes if rows.dtype != object else _size_of(rows))
        if self._held_bytes > _HELD_BYTES or key not in self._datasets:
            self._flush()

    def _flush(self) -> h5py.File:
        if self._file is None:
            # Only compressed chunks gain by a cache. track_order lifts the limit on an attribute.
            cache = _HELD_BYTES if self._compression else 0
            self._file = h5py.File(self._output, "w", track_order=True, rdcc_nbytes=cache)
        for key, held in self._held.items():
            if held:
                rows = held[0] if len(held) == 1 else np.concatenate(held, dtype=held[0].dtype)
                held.clear()
                with _storing(key):
                    self._append(key, rows)
                self._output.raise_any_error()
        self._held_bytes = 0
        return self._file

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _append(self, key: str, rows: np.ndarray) -> None:
        if rows.shape[1:] == (0,) and key not in self.reserved:  # HDF5 has no empty chunks.
            rows = _as_ragged(rows, rows.dtype)
        if key not in self._datasets:
            self._datasets[key] = self._create(key, rows)
        dataset = self._datasets[key]
        if _describe(dataset) != _describe(rows):
            if not (_has_flat_rows(dataset) and _has_flat_rows(rows)):
                raise InputError(
                    f"its rows were {_describe(dataset)}, and now are {_describe(rows)}. "
                    "Rows may differ in length only if they have one axis: pad or flatten them."
                )
            if dataset.ndim == 2:
                dataset = self._datasets[key] = self._make_ragged(key)
        stored, given = _element_type(dataset), _element_type(rows)
        if stored != given and not np.can_cast(given, stored):
            raise InputError(f"its type was {stored}, and now is {given}. Give it one type.")
        rows = _as_ragged(rows, stored) if _is_ragged(dataset) else rows
        _put(dataset, self._written[key], rows)
        self._written[key] += len(rows)

    def _create(self, key: str | None, rows: np.ndarray) -> h5py.Dataset:
        shape, length = rows.shape[1:], self.reserved.get(str(key))
        size = rows.itemsize * math.prod(shape)
        if length is not None and not (self._compression and size and length):
            return self._open.create_dataset(key, (length, *shape), rows.dtype)
        return self._open.create_dataset(
            key,
            (0, *shape),
            rows.dtype,
            maxshape=(None, *shape),
            chunks=(max(1, _CHUNK_BYTES // max(1, size)), *shape),
            compression=self._compression,
        )

    @property
    def _open(self) -> h5py.File:
        assert self._file is not None
        return self._file

    def _make_ragged(self, key: str) -> h5py.Dataset:
        """Rows that were equally long so far turn out not to be, so they are stored again."""
        old = self._datasets[key]
        new = self._create(None, _as_ragged(old[:1], old.dtype))
        step = old.chunks[0]
        for start in range(0, len(old), step):
            _put(new, start, _as_ragged(old[start : start + step], old.dtype))
        del self._open[key]
        self._open[key] = new
        return new


def as_rows(key: str, values: Any, count: int) -> np.ndarray:
    """A copy of ``values``, which must have a row for each of ``count`` samples."""
    if type(values) is torch.Tensor and not values.is_nested and values.shape[:1] == (count,):
        with suppress(TypeError, RuntimeError):  # The usual case, which is worth a short way.
            return values.numpy(force=True).copy()
    with _storing(key):
        rows = _as_rows(values)
        if not rows.ndim or len(rows) != count:
            raise InputError(
                f"it has the shape {rows.shape} in a batch of {count}, "
                "so it does not have one row for each sample."
            )
        return rows.copy()


@contextmanager
def _storing(key: str) -> Iterator[None]:
    with located(f"cannot store {key!r}"):
        try:
            yield
        except InputError:
            raise
        except (TypeError, ValueError) as error:  # Such as a sparse tensor, or a NUL in text.
            raise InputError(str(error)) from None


def _form(rows: np.ndarray) -> tuple[Any, ...]:
    return rows.shape[1:], rows.dtype, rows.dtype.metadata


def _size_of(rows: np.ndarray) -> int:
    return sum(_OVERHEAD + getattr(row, "nbytes", len(row)) for row in rows)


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
        ragged[index] = np.array(row, dtype, order="C")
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


def _put(dataset: h5py.Dataset, start: int, rows: np.ndarray) -> None:
    if (end := start + len(rows)) > len(dataset):
        dataset.resize(end, axis=0)
    if rows.size:  # Assignment would take ragged rows that are equally long for a 2-D array.
        dataset.write_direct(np.ascontiguousarray(rows), dest_sel=np.s_[start:end])
