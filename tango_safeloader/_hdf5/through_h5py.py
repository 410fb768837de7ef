"""Reading through h5py, with datasets kept open and errors that say where the trouble is."""

import atexit
from collections import deque
from functools import cached_property
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5i, h5o, h5s

from tango_safeloader._hdf5.array_layout import GIANT_CHUNK_BYTES, ArrayLayout, filters_of
from tango_safeloader._hdf5.external_files import require_sources
from tango_safeloader._hdf5.selections import parse, runs
from tango_safeloader._util.file_errors import HandleError, is_storage_failure, printable
from tango_safeloader._util.patch import at_fork

FILE_HOLDERS = h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET


class KeptDataset:
    """A dataset kept open: opening costs more than a read, and empties HDF5's chunk cache."""

    def __init__(self, identifier: h5d.DatasetID, readonly: bool) -> None:
        self.identifier, self._readonly = identifier, readonly

    @cached_property
    def dataset(self) -> h5py.Dataset:
        return h5py.Dataset(self.identifier, readonly=self._readonly)


class KeptOrder:
    """Bounds how many datasets are kept, by all files together. The oldest goes first."""

    def __init__(self, bound: int) -> None:
        self._bound = bound
        self._places: deque[tuple[dict[str, KeptDataset], str]] = deque()
        # In a forked child, closing a dataset could flush its chunks into the parent's file.
        at_fork(after_in_child=lambda: _inherited.extend(k.get(n) for k, n in self._places))

    def add(self, kept: dict[str, KeptDataset], name: str) -> None:
        self._places.append((kept, name))
        if len(self._places) > self._bound:
            kept, name = self._places.popleft()
            kept.pop(name, None)


class ThroughH5py:
    """Reads a file's datasets with h5py, and keeps them open.

    A subclass calls ``drop_datasets`` once it is done with the file, and in ``__del__``.
    """

    path: str
    _kept: dict[str, KeptDataset] | None
    _kept_order = KeptOrder(256)

    def _root_of(self, name: str) -> h5f.FileID:
        """The opening of the file through which to read that dataset."""
        raise NotImplementedError

    def dataset(self, name: str) -> h5py.Dataset:
        return self.kept(name).dataset

    def kept(self, name: str) -> KeptDataset:
        if (kept := self._kept_if_any(name)) is None:
            raise HandleError(
                f"The dataset {name!r} in {self.path} is gone or corrupt. "
                "Was the file rewritten while it was in use?"
            )
        return kept

    def keep(self, name: str, identifier: h5d.DatasetID, readonly: bool = True) -> KeptDataset:
        if self._kept is None:
            self._kept = {}
        kept = self._kept[name] = KeptDataset(identifier, readonly)
        self._kept_order.add(self._kept, name)
        return kept

    def drop_datasets(self) -> None:
        if self._kept:
            self._kept.clear()

    def layout_by_h5py(self, name: str) -> ArrayLayout | None:
        if (kept := self._kept_if_any(name)) is None:
            return None
        dataset, filters = kept.dataset, filters_of(kept.identifier.get_create_plist())
        return ArrayLayout(dataset.shape, dataset.dtype, dataset.chunks, filters)

    def select(self, name: str, selection: Any, part: str = "") -> Any:
        """``dataset[selection]``. An error keeps its class, and calls the selection ``part``."""
        dataset = self.dataset(name)
        try:
            return dataset[selection]
        except (OSError, RuntimeError) as error:
            if is_storage_failure(error):
                raise
            what = f"{part or _describe(selection, dataset)}dataset {name!r} in {self.path}"
            message = f"Cannot read {what}. {_cause(dataset, selection)}HDF5 says: {error}"
            raise type(error)(printable(message)) from None

    def select_all(self, name: str, layout: ArrayLayout) -> np.ndarray:
        """``dataset[...]``, for text and plain types. It is quicker than making a ``Dataset``."""
        identifier, values = self.kept(name).identifier, np.zeros(layout.shape, layout.dtype)
        try:  # With its shape given, HDF5 cannot overrun the array if the dataset has grown.
            identifier.read(h5s.create_simple(layout.shape), h5s.ALL, values)
        except (OSError, RuntimeError):
            return self.select(name, ...)
        return values

    def select_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Rows in any order."""
        dataset = self.dataset(name)
        dtype, row_shape = dataset.dtype, dataset.shape[1:]
        if not len(rows) or (dtype.hasobject and not h5py.check_string_dtype(dtype)):
            # Repeats of a row must not share its arrays, which a transform may change in place.
            block = np.empty((len(rows), *row_shape), dtype)
            for place, row in enumerate(rows.tolist()):
                block[place] = self.select(name, row)
            return block
        # In order, so that HDF5's own cache sees each chunk once; by slices, as its lists are slow.
        distinct, places = np.unique(rows, return_inverse=True)
        block = np.empty((len(distinct), *row_shape), dtype)
        for start, stop in runs(distinct - np.arange(len(distinct))):
            run = range(int(distinct[start]), int(distinct[stop - 1]) + 1)
            try:
                block[start:stop] = self.select(name, slice(run.start, run.stop))
            except (OSError, RuntimeError):
                for row in run:  # Name the very row.
                    self.select(name, row)
                raise
        return block[places]

    def _kept_if_any(self, name: str) -> KeptDataset | None:
        if self._kept and (kept := self._kept.get(name)):
            return kept
        root = self._root_of(name)
        try:
            identifier = h5o.open(root, name.encode())
        except KeyError:
            return None
        if type(identifier) is not h5d.DatasetID:
            return None
        kept = self.keep(name, identifier, readonly=not root.get_intent())
        try:
            require_sources(kept.dataset)
        except BaseException:
            self.drop_datasets()
            raise
        return kept


def open_file_object(source: Any, options: dict[str, Any]) -> h5py.File:
    close_at_exit()
    return h5py.File(source, "r", **options)


def close_at_exit() -> None:
    """Registered anew each time, so that it runs before whatever has been registered since."""
    atexit.unregister(_close_over_objects)
    atexit.register(_close_over_objects)


def _close_over_objects() -> None:
    """Close files over Python objects. HDF5 would do so after Python has ended, and crash."""
    for identifier in h5f.get_obj_ids(types=FILE_HOLDERS):
        if identifier.valid:
            file = h5py.File(h5i.get_file_id(identifier))
            if file.driver == "fileobj" and file.mode == "r":
                file.close()


def _describe(selection: Any, dataset: h5py.Dataset) -> str:
    if type(selection) is not int:
        return ""
    if not dataset.chunks:
        return f"row {selection} of "
    start = selection - selection % dataset.chunks[0]
    return f"row {selection} (a chunk that starts at row {start}) of "


def _cause(dataset: h5py.Dataset, selection: Any) -> str:
    codes = (code for code, _ in filters_of(dataset.id.get_create_plist()))
    if missing := [code for code in codes if not h5py.h5z.filter_avail(code)]:
        return f"It needs HDF5 filter {missing[0]}. Try `import hdf5plugin` first. "
    size = int(np.prod(dataset.chunks or 0)) * dataset.dtype.itemsize
    if size >= GIANT_CHUNK_BYTES:
        return (
            f"Each of its chunks, of shape {dataset.chunks}, needs {size / 1e9:.1f} GB of memory. "
            "Write the file again with smaller chunks. "
        )
    # h5py also raises OSError for some indices that are out of range.
    return "The file may be corrupt. " if parse(selection, dataset.shape) else ""


_inherited: list[KeptDataset | None] = []
