"""Reading chunked numbers a whole chunk at a time."""

import itertools
import math
from functools import cached_property
from typing import Any

import numpy as np
from h5py._objects import phil

from tango_safeloader.storage.chunk_index import ChunkIndex
from tango_safeloader.storage.filters import Pipeline
from tango_safeloader.storage.readers import Reader, groups
from tango_safeloader.storage.threads import for_each

# Where a chunk starts within a row, the part of the row that it fills, and that part of the chunk.
Tile = tuple[tuple[int, ...], Any, Any]


class ChunkReader(Reader):
    """Decodes the chunks that it can. h5py reads the others, and decides what is corrupt."""

    def __init__(self, *source: Any, direct: bool, index: ChunkIndex | None) -> None:
        super().__init__(*source)
        layout = self.layout
        assert layout.chunks is not None
        self._chunks = layout.chunks
        self._chunk_bytes = math.prod(layout.chunks) * layout.dtype.itemsize
        self._pipeline = Pipeline.of(self.dataset, self._chunk_bytes) if direct else None
        self._read_raw = self.dataset.id.read_direct_chunk
        self._whole_rows = layout.whole_rows
        self._index = index if self._pipeline and self._pipeline.verifies else None
        # h5py holds one lock for all its work, so threads help only with decoding done here.
        self._parallel_bytes = self._chunk_bytes if self._pipeline and layout.filtered else 0
        self.fallbacks = 0
        """How many chunks were left to h5py."""
        self._corner = (0,) * len(layout.row_shape)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Decode each chunk once, and hold only one at a time on each thread."""
        band_rows = self.layout.band_rows
        if len(rows) == 1 and band_rows > 1 and self.layout.cacheable:
            # Item by item with no cache of ours: HDF5's own may spare decoding the chunk again.
            super().read(rows, out)
            return
        bands, within = np.divmod(rows, band_rows)
        indexed = self._index is not None and self._index.ready(len(rows))
        if indexed and not self.layout.filtered and self._copy_mapped(bands, within, out):
            return
        if self._whole_rows and band_rows == 1 and len(set(rows.tolist())) == len(rows):
            self._read_row_chunks(rows, out, indexed)
            return
        target = self._cells(out, self.layout.row_shape)

        def copy(task: tuple[tuple[int, np.ndarray], Tile]) -> None:
            (band, places), (corner, in_row, in_chunk) = task
            chunk = self._chunk_cells((band * band_rows, *corner))
            target[(places, *in_row)] = chunk[(within[places], *in_chunk)]

        for_each(copy, list(itertools.product(groups(bands), self._tiles)), self._parallel_bytes)

    def band(self, band: int) -> np.ndarray:
        """The bytes of all the rows in a band."""
        first = band * self.layout.band_rows
        count = min(self.layout.band_rows, self.length - first)
        shape = (count, self.layout.row_bytes)
        if self._whole_rows:
            return np.ndarray(shape, np.uint8, self._chunk((first, *self._corner)))
        block = np.empty(shape, np.uint8)
        target = self._cells(block, self.layout.row_shape)

        def copy(tile: Tile) -> None:
            corner, in_row, in_chunk = tile
            chunk = self._chunk_cells((first, *corner))
            target[(slice(None), *in_row)] = chunk[(slice(count), *in_chunk)]

        for_each(copy, self._tiles, self._parallel_bytes)
        return block

    def _copy_mapped(self, bands: np.ndarray, within: np.ndarray, out: np.ndarray) -> bool:
        """Without filters, a row is somewhere in the map as it is."""
        index, row_bytes = self._index, self.layout.row_bytes
        assert index is not None and index.offsets is not None
        offsets = index.offsets[bands]
        if not offsets.all() or (index.sizes[bands] != self._chunk_bytes).any():
            return False
        shape = (len(index.memory) - row_bytes + 1, row_bytes)
        row_at_each_byte = np.ndarray(shape, np.uint8, index.memory, strides=(1, 1))
        out[...] = row_at_each_byte[offsets + within * row_bytes]
        return True

    def _read_row_chunks(self, rows: np.ndarray, out: np.ndarray, indexed: bool) -> None:
        """A chunk is a row: so little work for each that every call counts."""
        index, pipeline, size = self._index, self._pipeline, self._chunk_bytes
        target, listed = out.data.cast("B"), rows.tolist()
        stored: list[Any] = [None] * len(rows)
        if indexed and index and index.offsets is not None:
            spans = zip(index.offsets[rows].tolist(), index.sizes[rows].tolist(), strict=True)
            stored = [index.memory[at : at + count] if at else None for at, count in spans]

        def copy(place: int) -> None:
            row = slice(place * size, (place + 1) * size)
            if pipeline and stored[place]:
                try:
                    target[row] = pipeline.decode(0, stored[place])  # Refuses another length.
                    return
                except Exception:
                    pass
            target[row] = self._chunk((listed[place], *self._corner))

        for_each(copy, range(len(rows)), self._parallel_bytes)

    def _chunk(self, origin: tuple[int, ...]) -> Any:
        """The bytes of the chunk that starts at ``origin``."""
        pipeline = self._pipeline
        # A writer may leave chunks at the edge unfiltered, and h5py does not tell if it did.
        if pipeline and (pipeline.verifies or not self._at_edge(origin)):
            try:
                with phil:  # HDF5 is not thread-safe, and before 3.16 h5py forgets to lock.
                    stored = self._read_raw(origin)
                data = pipeline.decode(*stored)
                if len(data) == self._chunk_bytes:
                    return data
            except Exception:  # Never written, or corrupt: h5py knows which.
                pass
        return self._chunk_from_h5py(origin)

    def _chunk_from_h5py(self, origin: tuple[int, ...]) -> np.ndarray:
        self.fallbacks += 1
        region = tuple(slice(at, at + size) for at, size in zip(origin, self._chunks, strict=True))
        try:
            values = self.dataset[region]
        except (OSError, RuntimeError) as error:
            raise self.failure(f"the chunk at {origin}", error) from None
        if values.shape != self._chunks or values.dtype != self.layout.dtype:
            chunk = np.zeros(self._chunks, self.layout.dtype)
            chunk[tuple(map(slice, values.shape))] = values
            values = chunk
        return values.reshape(-1).view(np.uint8)

    def _at_edge(self, origin: tuple[int, ...]) -> bool:
        ends = zip(origin, self._chunks, (self.length, *self.layout.row_shape), strict=True)
        return any(at + size > end for at, size, end in ends)

    @cached_property
    def _cell_length(self) -> int:
        """How many numbers always move together. numpy is slow over a short last axis."""
        shape = self.layout.row_shape
        return math.gcd(shape[-1], self._chunks[-1]) if shape else 1

    @cached_property
    def _cell_type(self) -> np.dtype[Any]:
        return np.dtype(f"V{self._cell_length * self.layout.dtype.itemsize}")

    def _in_cells(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] // self._cell_length) if shape else ()

    def _cells(self, raw: np.ndarray, row_shape: tuple[int, ...]) -> np.ndarray:
        return raw.view(self._cell_type).reshape(-1, *self._in_cells(row_shape))

    def _chunk_cells(self, origin: tuple[int, ...]) -> np.ndarray:
        return np.ndarray(self._in_cells(self._chunks), self._cell_type, self._chunk(origin))

    @cached_property
    def _tiles(self) -> list[Tile]:
        shape, steps = self.layout.row_shape, self._chunks[1:]
        extents = list(zip(self._in_cells(steps), self._in_cells(shape), strict=True))
        tiles = []
        for corner in itertools.product(*map(range, self._corner, shape, steps)):
            spans = zip(self._in_cells(corner), extents, strict=True)
            in_row = tuple(slice(at, min(at + step, end)) for at, (step, end) in spans)
            tiles.append((corner, in_row, tuple(slice(part.stop - part.start) for part in in_row)))
        return tiles
