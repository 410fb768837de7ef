"""What a file's chunks mean for the order in which its rows are best read."""

from collections import Counter

import numpy as np

from tango_safeloader.datasets.open_file import path_shown
from tango_safeloader.datasets.store import Store
from tango_safeloader.handles.slots import file_bound

_CONTIGUOUS_BLOCK_BYTES = 1 << 20
_SLOW_BAND_ROWS = 4
_SLOW_BAND_BYTES = 64 << 10
_SLOW_PLAIN_BAND_BYTES = 1 << 20  # Without filters, a band costs only a copy.
_ENOUGH_CACHED = 0.9


def block_starts(store: Store) -> np.ndarray:
    """Blocks follow the bands of each file's heaviest chunked field, and never span files."""
    starts = []
    for first, length, layouts in zip(store.starts, store.lengths, store.layouts, strict=True):
        heaviest = max(layouts, key=lambda layout: (layout.band_rows > 1, layout.row_bytes))
        contiguous = max(1, _CONTIGUOUS_BLOCK_BYTES // max(1, heaviest.row_bytes))
        step = heaviest.band_rows if heaviest.chunks else contiguous
        starts.append(np.arange(first, first + length, step, dtype=np.int64))
    return np.concatenate(starts)


def advice(store: Store, rows: np.ndarray | None) -> str | None:
    """Why a full shuffle of these rows, or of all, will be slow, if it will be."""
    return " ".join(filter(None, (_too_many_files(store, rows), _chunks_too_large(store)))) or None


def _too_many_files(store: Store, rows: np.ndarray | None) -> str | None:
    count = len(store.files)
    if count > file_bound() and rows is not None:
        files = store.starts.searchsorted(rows % max(1, store.length), "right")
        count = int(np.count_nonzero(np.bincount(files)))
    if count <= file_bound():
        return None
    return (
        f"Shuffled reads of {count:,} HDF5 files will be slow: only {file_bound()} stay open, so "
        "files are reopened all the time. Use BlockShuffleSampler (in a config, the sampler "
        "safeloader::block_shuffle), or merge the files."
    )


def _chunks_too_large(store: Store) -> str | None:
    for column, name in enumerate(store.fields.values()):
        stored = [(layouts[column], store.lengths[i]) for i, layouts in enumerate(store.layouts)]
        totals: Counter[int] = Counter()  # Rows of one size share a ring.
        for layout, length in stored:
            totals[layout.row_bytes] += layout.cacheable * length * layout.row_bytes
        for file, (layout, length) in enumerate(stored):
            rows = min(layout.band_rows, length)
            slow = _SLOW_BAND_BYTES if layout.filtered else _SLOW_PLAIN_BAND_BYTES
            if not layout.cacheable or rows < _SLOW_BAND_ROWS or rows * layout.row_bytes < slow:
                continue
            place = store.cache().places.get((file, column))
            held = place[0].capacity * layout.row_bytes if place else 0
            if held >= _ENOUGH_CACHED * (total := totals[layout.row_bytes]):
                continue
            return (
                f"Shuffled reads of {name!r} in {path_shown(store.files[file])} will be slow: "
                f"its chunks are {layout.chunks}, so reading one row decodes {rows:,}, and the "
                f"cache holds {held / 1e6:,.0f} MB of its {total / 1e6:,.0f} MB. "
                "Use BlockShuffleSampler (in a config, the sampler safeloader::block_shuffle), "
                "raise cache_bytes, or write the file again with "
                f"chunks={(1, *layout.row_shape)}."
            )
    return None
