"""Getting one chunk's values, without HDF5 wherever its place and its filters are known."""

import math
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import h5py
import numpy as np
from h5py._objects import phil

from tango_safeloader._hdf5.array_layout import ArrayLayout
from tango_safeloader._hdf5.chunks.filters import Pipeline
from tango_safeloader._hdf5.io.file_version import FileVersion
from tango_safeloader._hdf5.through_h5py import KeptDataset
from tango_safeloader._util.file_errors import is_storage_failure

_CAN_LIST = hasattr(h5py.h5d.DatasetID, "chunk_iter")
_MAX_LISTED = 1 << 22
_READS_PER_ENTRY = 1 / 16  # Listing a chunk costs a fraction of reading one through HDF5.
_READS_PER_LISTING = 16
_LISTED_IF_SLOW = 1 << 15
_SMALL_CHUNK_BYTES = 32 << 10


class ChunkSource(Protocol):
    """What decoding needs of an ``HDF5File``."""

    def kept(self, name: str) -> KeptDataset: ...
    def select(self, name: str, selection: Any, part: str = "") -> Any: ...
    def select_all(self, name: str, layout: ArrayLayout) -> np.ndarray: ...
    def remember(self, key: Any, find_out: Any) -> Any: ...


class _Grid(NamedTuple):
    """How a dataset is tiled by its chunks."""

    counts: tuple[int, ...]
    strides: tuple[int, ...]
    shape: tuple[int, ...]
    """That of what ``Decoder.chunk`` gives. A chunk may be larger than its whole dataset."""
    item: np.dtype[Any]
    chunk_bytes: int


@lru_cache(maxsize=1024)  # A file may have a dataset for each sample, and few layouts among them.
def _grid(shape: tuple[int, ...], chunks: tuple[int, ...], size: int) -> _Grid:
    counts = tuple(-(-n // step) for n, step in zip(shape, chunks, strict=True))
    strides = tuple(math.prod(counts[i + 1 :]) for i in range(len(counts)))
    shape = tuple(map(min, chunks, shape))
    return _Grid(counts, strides, shape, np.dtype(f"V{size}"), math.prod(chunks) * size)


class Decoder:
    """Decodes one dataset's chunks, which are numbered in C order.

    h5py reads those that fail here, and says what is corrupt.
    """

    def __init__(self, name: str, layout: ArrayLayout, known: FileVersion) -> None:
        assert layout.chunks
        assert known.source is not None
        self.name, self.layout, self.source = name, layout, known.source
        self.chunks = layout.chunks
        grid = _grid(layout.shape, layout.chunks, layout.dtype.itemsize)
        self.counts, self.strides, self.shape, self.item, self.chunk_bytes = grid
        self.pipeline = Pipeline.undoing(layout.filters, self.chunk_bytes)
        self.index: np.ndarray | None = None
        """Each chunk's offset and size in the file. An offset of 0 leaves that chunk to HDF5."""
        self.fallbacks = 0
        """How many chunks h5py has decoded."""
        count = math.prod(self.counts)
        # Some versions of HDF5 misreport addresses after a user block, or places in a wider grid.
        listable = _CAN_LIST and not (known.superblock or layout.widens) and count <= _MAX_LISTED
        self.listable = bool(listable and self.pipeline and self.pipeline.verifies)
        self._reads_before_listing = math.inf
        if self.listable:
            weight = max(1, self.chunk_bytes // _SMALL_CHUNK_BYTES)
            self._reads_before_listing = count * _READS_PER_ENTRY / weight
            if layout.filtered:  # Decoded chunks are cached, so a few may be all that is read.
                self._reads_before_listing += _READS_PER_LISTING

    def index_if_worthwhile(self, file: ChunkSource, reads: int) -> np.ndarray | None:
        """Count reads, and return the index once they have paid for it.

        A worker that reads a few rows of a huge file should not first wait for all its chunks to
        be listed.
        """
        if self.index is None:
            self._reads_before_listing -= reads
            source = self.source
            is_slow = not source.is_local or (source.memory is None and source.pace.is_slow)
            if is_slow and self.listable and 1 < math.prod(self.counts) <= _LISTED_IF_SLOW:
                self._reads_before_listing = 0  # Only chunks with known places can be read ahead.
            if self._reads_before_listing <= 0:
                self.index = file.remember(("chunks", self.name), lambda: self._list(file))
        return self.index

    def chunk(self, file: ChunkSource, number: int) -> np.ndarray:
        """Its items as raw bytes, perhaps read-only."""
        if (data := self.decoded(file, number)) is None:
            return self._by_h5py(file, number)
        chunk = np.ndarray(self.chunks, self.item, data)
        if self.shape == self.chunks:
            return chunk
        return np.ascontiguousarray(chunk[tuple(map(slice, self.shape))])

    def decoded(self, file: ChunkSource, number: int) -> Any:
        """The bytes of a whole chunk, or ``None`` if h5py must read it."""
        if (pipeline := self.pipeline) is None:
            return None
        offset, size = (0, 0) if self.index is None else self.index[number].tolist()
        stored: Any = offset and self.source.read(offset, size)
        try:
            if offset:
                data = pipeline.decode(0, stored)
            elif pipeline.verifies or not self._at_edge(number):
                # A writer may leave chunks at the edge unfiltered, and h5py does not tell.
                identifier = file.kept(self.name).identifier
                with phil:  # HDF5 is not thread-safe, and before 3.16 h5py forgets to lock.
                    stored = identifier.read_direct_chunk(self._origin(number))
                data = pipeline.decode(*stored)
            else:
                return None
        except Exception as error:  # Never written, corrupt or too large: h5py knows which.
            if is_storage_failure(error):
                raise
            return None
        return data if len(data) == self.chunk_bytes else None

    def _by_h5py(self, file: ChunkSource, number: int) -> np.ndarray:
        self.fallbacks += 1
        origin = self._origin(number)
        region = tuple(slice(at, at + n) for at, n in zip(origin, self.chunks, strict=True))
        values = file.select(self.name, region, f"the chunk at {origin} of ").view(self.item)
        if values.shape == self.shape:
            return values
        chunk = np.zeros(self.shape, self.item)
        chunk[tuple(map(slice, values.shape))] = values
        return chunk

    def _origin(self, number: int) -> tuple[int, ...]:
        axes = zip(self.strides, self.counts, self.chunks, strict=True)
        return tuple([number // stride % count * step for stride, count, step in axes])

    def _at_edge(self, number: int) -> bool:
        ends = zip(self._origin(number), self.chunks, self.layout.shape, strict=True)
        return any(at + step > end for at, step, end in ends)

    def _list(self, file: ChunkSource) -> np.ndarray:
        index = np.zeros((*self.counts, 2), np.int64)
        found: list[Any] = []

        def note(chunk: Any) -> None:
            found.append((*chunk[0], *chunk[1:]))
            if len(found) == 4096:
                enter()

        def enter() -> None:
            table = np.array(found, np.int64).reshape(-1, len(self.chunks) + 3)
            found.clear()
            places, (skipped_filters, offsets, sizes) = table[:, :-3] // self.chunks, table.T[-3:]
            usable = (skipped_filters == 0) & (offsets + sizes <= self.source.size)
            usable &= (places < self.counts).all(1) & (offsets > 0)
            if not self.layout.filtered:
                usable &= sizes == self.chunk_bytes
            index[tuple(places[usable].T)] = table[usable, -2:]

        identifier = file.kept(self.name).identifier
        try:
            with phil:
                identifier.chunk_iter(note)
            enter()
        except (OSError, RuntimeError, OverflowError, TypeError) as error:
            if is_storage_failure(error):
                raise
            index[...] = 0  # A damaged index: the chunks that it spoils will say so.
        return index.reshape(-1, 2)
