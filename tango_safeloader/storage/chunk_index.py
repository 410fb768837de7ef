"""Where a dataset's chunks are in its file, so that reading one needs no call to HDF5."""

import mmap

import h5py
import numpy as np

from tango_safeloader.storage.layout import Layout

_MAX_CHUNKS = 1 << 22
_READS_PER_ENTRY = 1 / 16  # Listing a chunk costs a fraction of reading one through HDF5.
_SMALL_CHUNK_BYTES = 32 << 10


class ChunkIndex:
    """For chunks that hold whole rows. An offset of 0 leaves that chunk to HDF5.

    It is built once enough has been read to pay for it: a worker that reads a few rows of a huge
    file should not first wait for a list of all its chunks.
    """

    def __init__(
        self, dataset: h5py.Dataset, layout: Layout, length: int, mapping: mmap.mmap
    ) -> None:
        self.memory = memoryview(mapping)
        self.offsets: np.ndarray | None = None
        self.sizes = np.zeros(0, np.int64)
        self._dataset, self._band_rows = dataset, layout.band_rows
        self._count = -(-length // layout.band_rows)
        weight = max(1, layout.band_rows * layout.row_bytes // _SMALL_CHUNK_BYTES)
        self._reads_to_go = self._count * _READS_PER_ENTRY / weight

    @staticmethod
    def suits(dataset: h5py.Dataset, layout: Layout) -> bool:
        # Some versions of HDF5 misreport addresses after a user block, or places in a wider grid.
        return (
            layout.whole_rows
            and dataset.maxshape[1:] == layout.row_shape
            and len(dataset) <= _MAX_CHUNKS * layout.band_rows
            and not dataset.file.userblock_size
            and hasattr(dataset.id, "chunk_iter")
        )

    def ready(self, reads: int) -> bool:
        """Whether the index can serve these reads."""
        if self.offsets is None:
            self._reads_to_go -= reads
            if self._reads_to_go <= 0:
                self._build()
        return self.offsets is not None

    def _build(self) -> None:
        offsets, sizes = np.zeros((2, self._count), np.int64)
        band_rows, count, end = self._band_rows, self._count, len(self.memory)

        def note(chunk: tuple[tuple[int, ...], int, int, int]) -> None:
            origin, skipped_filters, offset, size = chunk
            band = origin[0] // band_rows
            if not skipped_filters and band < count and offset + size <= end:
                offsets[band], sizes[band] = offset, size

        try:
            self._dataset.id.chunk_iter(note)
        except (OSError, RuntimeError):  # A damaged index: the chunks that it spoils will say so.
            offsets[:] = 0
        self.sizes, self.offsets = sizes, offsets
