"""A short cut for the commonest dataset: rows of contiguous numbers in one file.

One call to torch checks the rows, allocates and copies, on its threads if that pays. For small
rows, doing those one by one takes longer than the copy.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tango_safeloader._dataset.files.lookup import full_name
from tango_safeloader._dataset.files.sources import Sources
from tango_safeloader._hdf5.arrays import Array
from tango_safeloader._hdf5.hdf5_file import HDF5File
from tango_safeloader._loader.columnar import empty_tensor

_STALL_SECONDS = 1e-3
_SLOWEST_COPY = 1e9  # Bytes a second.
_BACK_OFF = 20

Select = Callable[[torch.Tensor], torch.Tensor]


class Selector:
    """Reads the rows of a source's plain datasets, with one call for each."""

    def __init__(self, sources: Sources) -> None:
        self._sources, self._length = sources, int(sources.lengths[0])
        self._row_bytes = sum(layout.row_bytes for layout in sources.layouts[0])
        self._names = _plain_names(sources)
        self._key = repr(("selectors", self._length, self._names))
        self._cpus_busy_until = 0.0

    @classmethod
    def of(cls, sources: Sources) -> "Selector | None":
        numbers = all(layout.typestr and not layout.chunks for layout in sources.layouts[0])
        return (
            cls(sources) if numbers and len(sources.files) == 1 and _plain_names(sources) else None
        )

    def select(self, rows: np.ndarray) -> dict[str, Any] | None:
        """The batch of these rows, or ``None`` where the general way is needed."""
        file = self._sources.open(0)
        selectors = file.derived(self._key, lambda: self._selectors(file))
        if not selectors or (start := perf_counter()) < self._cpus_busy_until:
            return None
        index = torch.from_numpy(rows.copy())  # It may be read-only or reversed.
        try:
            batch = {key: select(index) for key, select in selectors.items()}
        except (IndexError, RuntimeError):  # A row is negative or out of range.
            return None
        # torch waits for all its threads, and on busy CPUs that takes many times as long as one
        # thread's copy. After such a wait, do without them for long enough to make up for it.
        took = perf_counter() - start
        if took > _STALL_SECONDS and took > len(rows) * self._row_bytes / _SLOWEST_COPY:
            self._cpus_busy_until = start + min(_BACK_OFF * took, 1.0)
        return batch

    def _selectors(self, file: HDF5File) -> dict[str, Select]:
        """A function for each field, or none at all if torch cannot use some field's bytes."""
        selectors = {}
        for key, name in self._names.items():
            mapped = Array(file, full_name("/", name), None).mapped()
            if mapped is None or (select := _selector(mapped[: self._length])) is None:
                return {}
            selectors[key] = select
        return selectors


def _plain_names(sources: Sources) -> dict[str, str]:
    """By its key, the dataset of each field that is read as it is stored."""
    specs = {key: field.as_read.spec() for key, field in sources.fields.items()}
    return {k: v for k, v in specs.items() if isinstance(v, str) and k not in sources.decoded}


def _selector(mapped: np.ndarray) -> Select | None:
    sample = empty_tensor((), mapped.dtype)
    if sample is None or not mapped.dtype.isnative or not mapped.size:
        return None
    # torch warns of read-only arrays, and only ever reads this one.
    interface = dict(mapped.__array_interface__, data=(mapped.ctypes.data, False))
    typed = np.asarray(SimpleNamespace(__array_interface__=interface, owner=mapped))
    if typed.flags.aligned and (typed.dtype.kind != "u" or typed.dtype.itemsize == 1):
        return partial(torch.from_numpy(typed).index_select, 0)
    # As bytes, since torch cannot index unaligned numbers or its wider unsigned types.
    source, dtype = torch.from_numpy(typed.reshape(len(typed), -1).view(np.uint8)), sample.dtype
    return lambda rows: source.index_select(0, rows).view(dtype).view(-1, *typed.shape[1:])
