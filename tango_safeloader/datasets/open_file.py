"""The readers of one open file. They die with its slot, so their descriptors are bounded too."""

import copy
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import h5py
from h5py import h5t

from tango_safeloader.errors import HandleError
from tango_safeloader.handles import table
from tango_safeloader.handles.proxy import location, proxy_for, unwrap
from tango_safeloader.handles.recipe import Recipe
from tango_safeloader.storage.chunk_index import ChunkIndex
from tango_safeloader.storage.chunks import ChunkReader
from tango_safeloader.storage.layout import Layout
from tango_safeloader.storage.readers import MappedReader, Reader

_KIND = "hdf5.readers"


class OpenFile:
    def __init__(
        self, proxy: Any, names: Sequence[str], layouts: Sequence[Layout], length: int
    ) -> None:
        self._proxy, self._file = proxy, unwrap(proxy)
        self._path = path_shown(proxy)
        self._descriptor = self._own_descriptor() if _is_settled(proxy) else None
        self._status = self._status_now()
        self.version = hash(self._status) | 1
        """Differs after any change to the file. Never 0, which marks an empty cache entry."""
        self.readers = [
            self._reader(name, layout, length) for name, layout in zip(names, layouts, strict=True)
        ]

    @cached_property
    def selectors(self) -> list[Any] | None:
        """``MappedReader.selector`` for each field, if all have one."""
        found = [reader.selector() for reader in self.readers if type(reader) is MappedReader]
        return found if len(found) == len(self.readers) and all(found) else None

    def changed(self) -> bool:
        """Ask before each read: touching the map of a truncated file would kill the process."""
        try:
            return self._status_now() != self._status
        except OSError:  # On a network file system, that is how a deleted file shows.
            return True

    def _status_now(self) -> tuple[int, ...]:
        if self._descriptor is None:
            return ()
        stat = os.fstat(self._descriptor)
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino

    def _own_descriptor(self) -> int:
        if sys.platform != "win32":
            return self._file.id.get_vfd_handle()
        descriptor = os.open(self._path, os.O_RDONLY | os.O_BINARY)  # HDF5's is another runtime's.
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    @cached_property
    def _mapping(self) -> mmap.mmap | None:
        assert self._descriptor is not None
        with suppress(OSError, ValueError):  # Some file systems cannot map.
            return mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        return None

    def _reader(self, name: str, layout: Layout, length: int) -> Reader:
        dataset = self._dataset(name, layout, length)
        source = (dataset, layout, length, self._path)
        linked = dataset.id.fileno != self._file.id.fileno  # So changed() does not watch it.
        if self._descriptor is None or layout.typestr is None or linked:
            return Reader(*source)
        # HDF5 has types, such as 12 bits in 16, that it converts on the way to their numpy type.
        verbatim = dataset.id.get_type() == h5t.py_create(dataset.dtype, logical=True)
        if layout.chunks:
            mapping = self._mapping if ChunkIndex.suits(dataset, layout) else None
            index = ChunkIndex(dataset, layout, length, mapping) if mapping else None
            return ChunkReader(*source, direct=verbatim, index=index)
        # With a user block, a dataset that was never written has an offset all the same.
        stored = dataset.id.get_storage_size() >= length * layout.row_bytes > 0
        offset = dataset.id.get_offset() if verbatim and stored and not dataset.external else None
        if offset and self._mapping and offset + length * layout.row_bytes <= len(self._mapping):
            return MappedReader(*source, mapping=self._mapping, offset=offset)
        return Reader(*source)

    def _dataset(self, name: str, layout: Layout, length: int) -> h5py.Dataset:
        dataset = self._file.get(name)
        usable = isinstance(dataset, h5py.Dataset) and dataset.shape and len(dataset) >= length
        if not usable or Layout.of(dataset) != layout:
            raise HandleError(
                f"{name!r} in {self._path} is gone or corrupt, or has another shape, type or "
                "chunking than when this HDF5Dataset was made. Make the dataset again."
            )
        if dataset.is_virtual:
            copy.copy(self._proxy)[name]  # The proxy refuses sources that HDF5 would fill in for.
        return dataset


def open_lazily(file: Any, names: Sequence[str], layouts: Sequence[Layout], length: int) -> Any:
    """A proxy for the ``OpenFile`` of a file's proxy."""
    return proxy_for(Recipe(_KIND, parts=(file, names, layouts, length), cls=OpenFile))


def path_shown(file: Any) -> str:
    recipe = file._proxy_slot.recipe
    return recipe.files[0].path if recipe.files else location(recipe) or "a file in memory"


def _is_settled(proxy: Any) -> bool:
    """Whether this is one ordinary file on disk, with no writer whose data HDF5 may still hold."""
    file, stamps = unwrap(proxy), proxy._proxy_slot.recipe.files
    if file.driver not in ("sec2", "windows") or file.id.get_intent() or not stamps:
        return False
    if not stamps[0].changing:
        return True
    # It had a writer once. If we got its lock, that one has gone.
    access = file.id.get_access_plist()
    locked = hasattr(access, "get_file_locking") and access.get_file_locking()[0]
    return bool(locked) and os.environ.get("HDF5_USE_FILE_LOCKING") not in ("FALSE", "0")


table.add(
    table.Kind(_KIND, open=lambda recipe: OpenFile(*recipe.parts), shared=True, evictable=True)
)
