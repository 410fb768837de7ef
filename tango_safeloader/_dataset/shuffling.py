"""What a file's chunks mean for the order in which its samples are best read."""

import numpy as np

from tango_safeloader._dataset.files.survey import RowLayout
from tango_safeloader._dataset.table import Table
from tango_safeloader._hdf5.io.open_files import file_bound

_CONTIGUOUS_BLOCK_BYTES = 1 << 20
_SLOW_CHUNK_ROWS = 4
_SLOW_BYTES = 64 << 10
_SLOW_UNFILTERED_BYTES = 1 << 20  # Without filters, a chunk costs only a copy.
_ENOUGH_CACHED = 0.9


def block_starts(table: Table) -> np.ndarray:
    """Blocks follow the chunks of each source's heaviest chunked track, and never span sources."""
    samples = table.samples
    starts = np.arange(samples.length) if table.sources.whole else _sample_starts(table)
    return table.cropper.first_crops(starts) if table.cropper else starts


def _sample_starts(table: Table) -> np.ndarray:
    sources, samples = table.sources, table.samples
    # A ragged field's first track is not counted in rows, so its offsets stand for it.
    fields = sources.fields
    tracks = [track + bool(fields[key].offsets) for key, track in sources.track_of.items()]
    block_rows = [_block_rows([layouts[track] for track in tracks]) for layouts in sources.layouts]
    starts = [np.zeros(0, np.int64)]
    for (source, first_row, _), first, count in zip(
        samples.ranges.tolist(),
        samples.first_indices.tolist(),
        samples.counts.tolist(),
        strict=True,
    ):
        if count:
            step, last_row = (
                block_rows[sources.layout_of[source]],
                first_row + (count - 1) * samples.stride,
            )
            borders = np.arange(first_row - first_row % step, last_row + 1, step)
            starts.append(
                first + np.unique(np.maximum(0, -((first_row - borders) // samples.stride)))
            )
    numbers = np.concatenate(starts)
    if samples.chosen is None:
        return numbers
    indices = np.unique(samples.chosen.searchsorted(numbers))
    return indices[indices < samples.length]


def _block_rows(layouts: list[RowLayout]) -> int:
    heaviest = max(layouts, key=lambda layout: (_chunk_rows(layout) > 1, layout.row_bytes))
    contiguous = max(1, _CONTIGUOUS_BLOCK_BYTES // max(1, heaviest.row_bytes))
    return _chunk_rows(heaviest) if heaviest.chunks else contiguous


def _chunk_rows(layout: RowLayout) -> int:
    return layout.chunks[0] if layout.chunks else 1


def advice(table: Table, indices: np.ndarray | None) -> str | None:
    """Why a full shuffle of these samples, or of all, will be slow, if it will be."""
    if table.sources.whole:  # No two samples share a chunk, and few share a file.
        return None
    reasons = (_too_many_files(table, indices), _chunks_too_large(table))
    return " ".join(filter(None, reasons)) or None


def _too_many_files(table: Table, indices: np.ndarray | None) -> str | None:
    samples = table.samples
    if len(table.sources.files) <= file_bound() or not samples.length:
        return None
    if indices is None and not table.sources.concatenate:
        used = samples.sources
    else:
        used = table.batch(np.arange(table.length) if indices is None else indices, False).sources
    count = int(np.count_nonzero(np.bincount(table.sources.file_of[used])))
    if count <= file_bound():
        return None
    return (
        f"Shuffled reads of {count:,} HDF5 files will be slow: only {file_bound()} stay open, so "
        "files are reopened all the time. Use BlockShuffleSampler (in a config, the sampler "
        "safeloader::block_shuffle), or merge the files."
    )


def _chunks_too_large(table: Table) -> str | None:
    sources, samples = table.sources, table.samples
    rows = np.bincount(
        sources.layout_of[samples.sources],
        samples.ranges[:, 2] - samples.ranges[:, 1],
        len(sources.layouts),
    )
    regular = [track for key, track in sources.track_of.items() if not sources.fields[key].offsets]
    cached = [
        (number, track, layouts[track])
        for track in regular
        for number, layouts in enumerate(sources.layouts)
        if rows[number] and _is_cached(layouts[track])
    ]
    total = sum(rows[number] * layout.row_bytes for number, _, layout in cached)
    window = samples.window if isinstance(samples.window, int) else 1
    for number, track, layout in cached:
        source = int(np.argmax(np.where(sources.layout_of == number, sources.lengths, -1)))
        decoded = min(_chunk_rows(layout), int(sources.lengths[source]))
        slow = _SLOW_BYTES if layout.filtered else _SLOW_UNFILTERED_BYTES
        if decoded < _SLOW_CHUNK_ROWS * window or decoded * layout.row_bytes < slow:
            continue
        cache = sources.cache()
        if (held := cache.capacity if cache else 0) >= _ENOUGH_CACHED * total:
            return None
        name, axis, _ = sources.tracks[track]
        better = list(layout.row_shape)
        better.insert(axis % (len(better) + 1), window)
        return (
            f"Shuffled reads of {name!r} in {sources.where(source)} will be slow: its chunks hold "
            f"{decoded:,} rows, which are decoded together, and the cache holds "
            f"{held / 1e6:,.0f} MB of {total / 1e6:,.0f} MB. Use BlockShuffleSampler (in a config, "
            "the sampler safeloader::block_shuffle), raise cache_bytes, or write the file again "
            f"with chunks={tuple(better)}."
        )
    return None


def _is_cached(layout: RowLayout) -> bool:
    """Whether a row costs more to read than to copy."""
    tiled = (
        _chunk_rows(layout) > 1
        and layout.chunks is not None
        and layout.chunks[1:] != layout.row_shape
    )
    return layout.typestr is not None and (layout.filtered or tiled)
