"""Readers of one dataset in one file: through h5py, and through a memory map.

Rows of numbers travel as bytes in the file's byte order: ``out`` is uint8, ``(rows, row_bytes)``.
"""

import mmap
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import h5py
import numpy as np
import torch

from tango_safeloader.loading.columnar import empty_tensor
from tango_safeloader.storage.errors import HandleError
from tango_safeloader.storage.layout import Layout


class Reader:
    """Reads anything that h5py can."""

    def __init__(self, dataset: h5py.Dataset, layout: Layout, length: int, path: str) -> None:
        self.dataset, self.layout, self.length, self.path = dataset, layout, length, path

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.typed(out)[...] = self._gather(rows)

    def values(self, rows: np.ndarray) -> list[Any]:
        """``dataset[row]`` for each row, of any type."""
        dtype = self.dataset.dtype
        if dtype.hasobject and not h5py.check_string_dtype(dtype):
            # Repeats of a row must not share its arrays, which a transform may change in place.
            return [self._select(row, row) for row in rows.tolist()]
        return list(self._gather(rows))

    def typed(self, raw: np.ndarray) -> np.ndarray:
        return raw.view(self.layout.dtype).reshape(len(raw), *self.layout.row_shape)

    def failure(self, where: str, error: Exception) -> HandleError:
        properties = self.dataset.id.get_create_plist()
        codes = (properties.get_filter(i)[0] for i in range(properties.get_nfilters()))
        if missing := [code for code in codes if not h5py.h5z.filter_avail(code)]:
            cause = f"It needs HDF5 filter {missing[0]}. Try `import hdf5plugin` first."
        else:
            cause = f"The file may be corrupt. HDF5 says: {error}"
        return HandleError(
            f"Cannot read {where} of dataset {self.dataset.name!r} in {self.path}. {cause}"
        )

    def _gather(self, rows: np.ndarray) -> np.ndarray:
        # In order, so that HDF5's own cache sees each chunk once; by slices, as its lists are slow.
        distinct, places = np.unique(rows, return_inverse=True)
        block = np.empty((len(distinct), *self.layout.row_shape), self.dataset.dtype)
        for start, stop in runs(distinct - np.arange(len(distinct))):
            first = int(distinct[start])
            block[start:stop] = self._select(slice(first, first + stop - start), first)
        return block[places]

    def _select(self, selection: Any, first: int) -> Any:
        try:
            return self.dataset[selection]
        except (OSError, RuntimeError) as error:
            if isinstance(selection, slice):  # Name the very row.
                for row in range(selection.start, selection.stop):
                    self._select(row, row)
            start = first - first % self.layout.band_rows
            chunk = f" (a chunk that starts at row {start})" if self.layout.chunks else ""
            raise self.failure(f"row {first}{chunk}", error) from None


class MappedReader(Reader):
    """Contiguous numbers, copied straight from the page cache."""

    def __init__(self, *source: Any, mapping: mmap.mmap, offset: int) -> None:
        super().__init__(*source)
        # As bytes, since np.take would first copy all of an array that is not aligned.
        self._rows = np.ndarray((self.length, self.layout.row_bytes), np.uint8, mapping, offset)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._rows.take(rows, 0, out, "clip")  # The default mode goes through a buffer.

    def selector(self) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """A function from rows to their batch, unless torch cannot use the bytes as they are.

        One call to torch checks the rows, allocates and copies, on its threads if that pays. For
        small rows, doing those one by one takes longer than the copy.
        """
        layout, sample = self.layout, empty_tensor((), self.layout.dtype)
        if sample is None or not layout.dtype.isnative:
            return None
        # torch warns of read-only arrays, and only ever reads this one.
        interface = dict(self._rows.__array_interface__, data=(self._rows.ctypes.data, False))
        raw = np.asarray(SimpleNamespace(__array_interface__=interface, owner=self._rows))
        typed, dtype = self.typed(raw), sample.dtype
        if typed.flags.aligned and (layout.dtype.kind != "u" or layout.dtype.itemsize == 1):
            return partial(torch.from_numpy(typed).index_select, 0)
        source = torch.from_numpy(raw)  # torch cannot index its wider unsigned types.
        return lambda rows: source.index_select(0, rows).view(dtype).view(-1, *layout.row_shape)


def runs(keys: np.ndarray) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of equal keys, of which there is at least one."""
    breaks = (np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist()
    return zip([0, *breaks], [*breaks, len(keys)], strict=True)


def groups(keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct key, in increasing order, with the places where it occurs."""
    order = keys.argsort(kind="stable")
    ordered = keys[order]
    values = ordered.tolist()
    return [(values[start], order[start:stop]) for start, stop in runs(ordered)]
