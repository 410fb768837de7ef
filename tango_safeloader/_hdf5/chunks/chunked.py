"""Reading a chunked dataset: from a selection to blocks, through the cache, into the output.

A *block* is what the cache holds. It is a chunk or, where whole rows are read, a *band*: all the
chunks that some rows are spread over, put together so that each of those rows is one run of bytes.
A small dataset that is read whole is one block.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tango_safeloader._hdf5 import forecast, selections
from tango_safeloader._hdf5.array_layout import ArrayLayout
from tango_safeloader._hdf5.chunks.cache import ChunkCache
from tango_safeloader._hdf5.chunks.decoding import ChunkSource, Decoder
from tango_safeloader._hdf5.chunks.threads import for_each, loader_workers
from tango_safeloader._hdf5.io.byte_source import Range
from tango_safeloader._hdf5.io.file_version import FileVersion
from tango_safeloader._hdf5.rows import ALIGNED_ROWS, CachedRows
from tango_safeloader._hdf5.selections import Axis, Piece

_MAX_BAND_BYTES = 256 << 20
_CLAIMED_BYTES = 16 << 10  # A claim costs as much as decoding a smaller block.
_FEW_BLOCKS = 8
_MAX_WHOLE_BYTES = 256 << 10


class Blocks(NamedTuple):
    """The pieces in which a dataset's decoded chunks are cached."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int
    first_tag: int
    are_bands: bool


class ChunkedArray:
    """Reads selections from a chunked dataset, through the cache."""

    def __init__(self, name: str, layout: ArrayLayout, known: FileVersion) -> None:
        self.name, self.layout, self.shape, self.dtype = name, layout, layout.shape, layout.dtype
        self.chunks = layout.chunks
        self.decoder = decoder = Decoder(name, layout, known)
        self.source, self.version_number = decoder.source, known.number
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._band_rows = decoder.shape[0]
        self._filtered, self._whole_rows = layout.filtered, layout.whole_rows
        tag = xxh3_64_intdigest(name.encode(), known.number) >> 2
        size = math.prod(decoder.shape) * self.dtype.itemsize
        self._chunks = Blocks(decoder.shape, decoder.strides, size, tag, False)
        self._cached: CachedRows | None = None

    @cached_property
    def _bands(self) -> Blocks:
        if self._chunks.shape[1:] == self.shape[1:]:
            return self._chunks
        shape, size = (self._band_rows, *self.shape[1:]), self._band_rows * self._row_bytes
        tag = self._chunks.first_tag + math.prod(self.decoder.counts)
        return Blocks(shape, (1,) * len(shape), size, tag, True)

    def read(
        self,
        file: ChunkSource,
        selection: Any,
        cache: ChunkCache | None,
        out: np.ndarray | None = None,
    ) -> Any:
        """What h5py gives for the selection, or ``None`` if h5py had better read it.

        ``out`` may be filled and returned, in place of a new array, if it is just like that array.
        """
        if self.source.memory is None:
            self.decoder.index_if_worthwhile(file, 0)
        if self.source.memory is None and self.source.pace.is_slow:
            forecast.note(file, self, selection, cache)
            if len(ranges := self.ranges(selection, cache)) > 1:
                self.source.expect(ranges)
        size = self.shape[0] * self._row_bytes
        is_small = self._filtered and size <= _MAX_WHOLE_BYTES
        if is_small and selections.is_everything(selection) and cache and cache.suits(size):
            return self._read_whole(file, cache)
        if (value := self._read_in_one_band(selection, cache)) is not None:
            return value
        if self._suits_only_h5py(cache):
            return None
        if (parsed := selections.parse(selection, self.shape)) is None:
            return None
        axes, shape = parsed
        lengths = tuple(map(len, axes))
        if out is None or not (out.flags.carray and (out.shape, out.dtype) == (shape, self.dtype)):
            out = np.empty(shape, self.dtype)
        raw = np.ndarray(lengths, self.decoder.item, out)
        if lengths[1:] != self.shape[1:]:
            done = self._copy(file, self._chunks, axes, raw, cache, or_h5py=True)
        elif lengths[0] > _FEW_BLOCKS and (type(axes[0]) is not range or self._band_rows < 4):
            self.read_rows(file, np.asarray(axes[0]), raw, cache)
            done = True
        else:
            # A band of unfiltered chunks saves little, so it pays only if it will be used again.
            blocks = self._for_rows(cache) if self._filtered or self._fits(cache) else self._chunks
            done = self._copy(file, blocks, axes, raw, cache, or_h5py=True)
        return None if not done else out if shape else out[()]

    def read_rows(
        self, file: ChunkSource, rows: np.ndarray, out: np.ndarray, cache: ChunkCache | None
    ) -> None:
        """Rows in any order, into a contiguous array whose items have the stored size."""
        flat = np.ndarray((len(rows), self._row_bytes), np.uint8, out)
        numbers, within = np.divmod(rows, self._band_rows)
        blocks = self._for_rows(cache)
        cache = self._if_useful(cache, blocks)
        missing = None
        if self.source.memory is None and self.source.pace.is_slow:
            self.decoder.index_if_worthwhile(file, 0)
            self.source.expect(each for row in rows.tolist() for each in self.ranges(row, cache))
        if self._whole_rows and not self._filtered:
            index = self.decoder.index_if_worthwhile(file, len(rows))
            if index is not None and (offsets := index[numbers, 0]).all():
                return self.source.gather(offsets + within * self._row_bytes, flat)
        elif cache and blocks is self._bands:
            if (cached := self._cached) is None or cached.cache() is not cache:
                bands = self.decoder.counts[0]
                cached = self._cached = CachedRows(cache, blocks.first_tag, bands, self._row_bytes)
            missing = cached.read(cache, numbers, within, flat)
        if missing is None:
            self._decode_rows(file, blocks, rows, flat, cache)
        elif len(missing):
            part = np.empty((len(missing), self._row_bytes), np.uint8)
            self._decode_rows(file, blocks, rows[missing], part, cache)
            flat[missing] = part

    def ranges(self, selection: Any, cache: ChunkCache | None) -> list[Range]:
        """The bytes that ``read`` will ask for, if the chunks have been listed."""
        index, parsed = self.decoder.index, selections.parse(selection, self.shape)
        if index is None or parsed is None or (cache and self._is_cached(self._whole_tag, cache)):
            return []
        found = []
        for number, in_block, _ in selections.split(
            parsed[0], self._chunks.shape, self._chunks.strides
        ):
            offset, size = index[number].tolist()
            band = self._bands.first_tag + number // self._chunks.strides[0]
            tags = (self._chunks.first_tag + number, band)
            if not offset or (cache and any(self._is_cached(tag, cache) for tag in tags)):
                continue
            if self._whole_rows and not self._filtered and type(own := in_block[0]) is slice:
                offset += own.start * self._row_bytes
                size = (own.stop - own.start) * self._row_bytes
            found.append((offset, size))
        return found

    @cached_property
    def _whole_tag(self) -> int:
        return self._chunks.first_tag + 2 * math.prod(self.decoder.counts)

    @staticmethod
    def _is_cached(tag: int, cache: ChunkCache) -> bool:
        return cache.memory is not None and cache.find(tag) >= cache.oldest()

    def _read_whole(self, file: ChunkSource, cache: ChunkCache) -> np.ndarray:
        """For small chunks, each trip to the cache would cost more than the decoding."""
        tag, count = self._whole_tag, math.prod(self.decoder.counts)
        if position := cache.find(tag):
            out = np.ndarray(self.shape, self.dtype, cache.ring, position % cache.capacity).copy()
            if position >= cache.oldest():
                return out
        if self.decoder.pipeline is None:
            out = file.select_all(self.name, self.layout)
        else:
            out = np.empty(self.shape, self.dtype)
            raw = np.ndarray(self.shape, self.decoder.item, out)
            if count == 1:
                raw[...] = self.decoder.chunk(file, 0)
            else:
                self._copy(file, self._chunks, list(map(range, self.shape)), raw, None)
        cache.insert([tag], out)
        return out

    def _read_in_one_band(self, selection: Any, cache: ChunkCache | None) -> Any:
        """A short cut to a row, or a window of rows, that needs no decoding. Else ``None``."""
        kind, length, rows = type(selection), self.shape[0], self._band_rows
        if kind in selections.INTEGERS and 0 <= selection < length:
            number, first = divmod(int(selection), rows)
            shape = self.shape[1:]
        elif kind is slice and selection.step is None:
            start, stop, _ = selection.indices(length)
            number, first = divmod(start, rows)
            if not 0 < stop - start <= rows - first:
                return None
            shape = (stop - start, *self.shape[1:])
        else:
            return None
        first *= self._row_bytes
        if self._whole_rows and not self._filtered:
            if (index := self.decoder.index) is None or not (offset := index.item(number, 0)):
                return None
            stored = self.source.read(offset + first, math.prod(shape) * self.dtype.itemsize)
            value = np.ndarray(shape, self.dtype, stored).copy()
        else:
            if not (cache and cache.memory):
                return None
            if not (position := cache.find(self._bands.first_tag + number)):
                return None
            offset = position % cache.capacity
            value = np.ndarray(shape, self.dtype, cache.ring, offset + first).copy()
            if position < cache.oldest():
                return None
        return value if shape else value[()]

    def _for_rows(self, cache: ChunkCache | None) -> Blocks:
        """The blocks in which to read whole rows."""
        bands = self._bands
        if not (cache and cache.suits(bands.nbytes) and bands.nbytes <= _MAX_BAND_BYTES):
            return self._chunks
        return bands if self._filtered or self._band_rows > 1 else self._chunks

    def _fits(self, cache: ChunkCache | None) -> bool:
        return cache is not None and self.shape[0] * self._row_bytes <= cache.capacity

    def _suits_only_h5py(self, cache: ChunkCache | None) -> bool:
        """Whether each chunk would come from h5py, and be unlikely to be used again."""
        if self._filtered:
            return self.decoder.pipeline is None and not self._fits(cache)
        return not self.decoder.listable and (self._whole_rows or not self._fits(cache))

    def _if_useful(self, cache: ChunkCache | None, blocks: Blocks) -> ChunkCache | None:
        costly = self._filtered or blocks.are_bands
        return cache if cache and costly and cache.suits(blocks.nbytes) else None

    def _decode_rows(
        self,
        file: ChunkSource,
        blocks: Blocks,
        rows: np.ndarray,
        out: np.ndarray,
        cache: ChunkCache | None,
    ) -> None:
        if self.decoder.chunks[0] > 1 or not self._whole_rows:
            raw = np.ndarray((len(rows), *self.shape[1:]), self.decoder.item, out)
            axes: list[Axis] = [rows, *map(range, self.shape[1:])]
            if not self._copy(file, blocks, axes, raw, cache, or_h5py=len(rows) == 1):
                raw[...] = file.select(self.name, slice(rows[0], rows[0] + 1)).view(raw.dtype)
            return
        # A chunk is a row: so little work for each that every call counts.
        numbers = rows.tolist()
        if len(set(numbers)) < len(numbers):
            distinct, places = np.unique(rows, return_inverse=True)
            block = np.empty((len(distinct), self._row_bytes), np.uint8)
            self._decode_rows(file, blocks, distinct, block, cache)
            block.take(places, 0, out, "clip")
            return
        decoder, size, target = self.decoder, self._row_bytes, out.data.cast("B")
        decoder.index_if_worthwhile(file, len(numbers))

        def decode(place: int) -> None:
            data = decoder.decoded(file, numbers[place])
            if data is None:
                data = decoder.chunk(file, numbers[place]).reshape(-1).view(np.uint8)
            target[place * size : (place + 1) * size] = data

        for_each(decode, range(len(numbers)), self._parallel_bytes(blocks))
        if cache:
            cache.insert(
                (rows + blocks.first_tag).tolist(), out, size if len(rows) >= ALIGNED_ROWS else 1
            )

    def _copy(
        self,
        file: ChunkSource,
        blocks: Blocks,
        axes: Sequence[Axis],
        out: np.ndarray,
        cache: ChunkCache | None,
        or_h5py: bool = False,
    ) -> bool:
        """Copy a selection. With ``or_h5py``, return False instead where h5py would be faster."""
        cache = self._if_useful(cache, blocks)
        axes, shape, cell = selections.in_cells(axes, blocks.shape)
        item = _void(cell * out.itemsize)
        target = np.ndarray(tuple(map(len, axes)), item, out)
        pieces = list(selections.split(axes, shape, blocks.strides))

        def decode(piece: Piece) -> np.ndarray:
            number, in_block, in_output = piece
            block = (
                self._band(file, number) if blocks.are_bands else self.decoder.chunk(file, number)
            )
            target[in_output] = np.ndarray(shape, item, block)[in_block]
            return block

        def from_cache(pieces: list[Piece]) -> list[Piece]:
            """Copy those that are cached, and return the others."""
            assert cache
            positions = [cache.find(blocks.first_tag + piece[0]) for piece in pieces]
            oldest = cache.oldest()
            for position, (_, in_block, in_output) in zip(positions, pieces, strict=True):
                if position >= oldest:
                    block = np.ndarray(shape, item, cache.ring, position % cache.capacity)
                    target[in_output] = block[in_block]
            oldest = cache.oldest()
            return [piece for at, piece in zip(positions, pieces, strict=True) if at < oldest]

        if cache and not (pieces := from_cache(pieces)):
            return True
        index = None if blocks.are_bands else self.decoder.index_if_worthwhile(file, len(pieces))
        if cache:
            self._fill(cache, blocks, pieces, from_cache, decode)
        elif or_h5py and self._h5py_is_faster(pieces, index):
            return False
        else:
            for_each(decode, pieces, self._parallel_bytes(blocks))
        return True

    def _h5py_is_faster(self, pieces: list[Piece], index: np.ndarray | None) -> bool:
        """For chunks that will not be cached here."""
        if not self._filtered:
            if self.source.memory is None and self._whole_rows and len(pieces) <= 2:
                return True  # It reads only the rows that are wanted, and not their whole chunks.
            return index is None or not all(index.item(piece[0], 0) for piece in pieces)
        # Its own cache may spare it decoding the chunk that the next row is in.
        return self.decoder.pipeline is None or (len(pieces) == 1 and self._band_rows > 1)

    def _fill(
        self,
        cache: ChunkCache,
        blocks: Blocks,
        pieces: list[Piece],
        from_cache: Callable[[list[Piece]], list[Piece]],
        decode: Callable[[Piece], np.ndarray],
    ) -> None:
        """Decode blocks into the cache, leaving to other processes those that they are at."""
        claims = cache.shared and blocks.nbytes >= _CLAIMED_BYTES and loader_workers() > 1
        in_rows = blocks is self._bands and self._band_rows >= ALIGNED_ROWS
        alignment = self._row_bytes if in_rows else 1
        contended: list[Piece] = []

        def fetch(piece: Piece, wait: bool = False) -> None:
            tag = blocks.first_tag + piece[0]
            claimed = claims and cache.claim(tag, wait=wait)
            if claims and not (claimed or wait):
                return contended.append(piece)
            try:
                if not claims or from_cache([piece]):
                    cache.insert([tag], decode(piece), alignment)
            finally:
                if claimed:
                    cache.unclaim(tag)

        for_each(fetch, pieces, self._parallel_bytes(blocks))
        for piece in contended:
            fetch(piece, wait=True)

    def _band(self, file: ChunkSource, number: int) -> np.ndarray:
        band, first = np.empty(self._bands.shape, self.decoder.item), number * self._band_rows
        rows = range(first, min(first + self._band_rows, self.shape[0]))
        if self.decoder.pipeline is None:  # One call to h5py, and not one for each chunk.
            self.decoder.fallbacks += self.decoder.strides[0]
            band[: len(rows)] = file.select(self.name, slice(first, rows.stop)).view(band.dtype)
        else:
            self._copy(file, self._chunks, [rows, *map(range, self.shape[1:])], band, None)
        return band

    def _parallel_bytes(self, blocks: Blocks) -> int:
        # h5py holds one lock for all its work, so threads help only with decoding done here.
        return blocks.nbytes if self._filtered and self.decoder.pipeline else 0


@lru_cache(maxsize=256)
def _void(size: int) -> np.dtype[Any]:
    return np.dtype((np.void, size))
