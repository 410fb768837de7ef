"""Where a file's bytes come from. Whichever source it is, it gives the same bytes."""

import bisect
import io
import mmap
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from time import perf_counter
from typing import Any

import numpy as np

from tango_safeloader._hdf5.io import arenas, read_pool
from tango_safeloader._hdf5.io.pace import Pace
from tango_safeloader._hdf5.io.read_pool import Request
from tango_safeloader._hdf5.rows import gather
from tango_safeloader._util.machine import available_memory

Range = tuple[int, int]
"""An offset and a size."""

PAGE = 4096
"""Storage is read in pieces of this size or more, so a smaller gap costs nothing to read too."""
_HEAD = 12 << 10
_MAX_JOINED = 1 << 20
_SMALL_FILE = 1 << 18
_SURELY_FITS = 256 << 20
_START = attrgetter("start")


class ByteSource:
    """A file's bytes. A subclass fetches them; this class reads ahead, and times the rest."""

    is_local = False
    memory: Any = None
    """A map of the whole file, if that is the best way to read it."""

    def __init__(self, path: str, size: int, pace: Pace) -> None:
        self.path, self.size, self.pace = path, size, pace
        self._requests: list[Request] = []
        self._lock = threading.Lock()
        self._head: Any = None
        self._map: mmap.mmap | None = None

    def fetch_into(self, offset: int, out: memoryview) -> None:
        """Fill ``out``, or raise an ``OSError`` that names the file. Any thread may call it."""
        raise NotImplementedError

    def map_for(self, offset: int, size: int) -> Any:
        """A map of the whole file, if these bytes are best read through one by now."""
        return self.memory

    def read_into(self, offset: int, out: Any) -> None:
        """``out`` is a view of single bytes."""
        done = self._from_requests(offset, out) if self._requests else 0
        if done < len(out):
            self._read_directly(offset + done, out[done:])

    def read(self, offset: int, size: int) -> Any:
        if self.memory is not None:
            return memoryview(self.memory)[offset : offset + size]
        self.read_into(offset, out := memoryview(bytearray(size)))
        return out

    def as_file(self) -> Any:
        """A file object, through which HDF5 reads it."""
        return SourceFile(self)

    def read_metadata(self, offset: int, out: Any) -> None:
        """For HDF5, which holds h5py's lock meanwhile.

        So it waits for no other thread, whose collector may be waiting for that lock. Nor does it
        use the map, which would be a SIGBUS if the file had been cut short since the last check.
        """
        if self.memory is not None:
            return self.fetch_into(offset, out)
        if self.is_local or offset + len(out) > _HEAD:
            return self._read_directly(offset, out)
        if self._head is None:  # One request, for what HDF5 would ask in many.
            self._read_directly(0, head := memoryview(bytearray(min(_HEAD, self.size))))
            self._head = head
        out[:] = self._head[offset : offset + len(out)]

    def gather(self, offsets: np.ndarray, out: np.ndarray) -> None:
        """Fill each row of ``out``, an array of bytes, from its offset."""
        size = out.shape[1]
        if self.memory is not None:
            return gather(self.memory, offsets, out)
        firsts = np.flatnonzero(np.diff(offsets, prepend=-2 * size) != size)  # Of runs of rows.
        sizes = np.diff(firsts, append=len(offsets)) * size
        ranges = list(zip(offsets[firsts].tolist(), sizes.tolist(), strict=True))
        target, at, asked = out.data.cast("B"), 0, 0
        for number, (offset, length) in enumerate(ranges):
            if self.pace.is_slow and number >= asked:
                asked = number + max(1, min(512, read_pool.URGENT_BYTES // int(sizes.max())))
                self.expect(ranges[number:asked], is_urgent=True)
            self.read_into(offset, target[at : (at := at + length)])

    def expect(self, ranges: Iterable[Range], is_urgent: bool = False) -> None:
        """Begin to read what will soon be wanted, as far as there is room."""
        if self.memory is not None or not self.pace.still_slow():
            return
        wanted = set(ranges)
        with self._lock:
            self._requests = [each for each in self._requests if each.is_live]
            for request in _joined(sorted(self._uncovered(*each) for each in wanted)):
                if not read_pool.pool.submit(request, self.fetch_into, is_urgent):
                    return
                bisect.insort(self._requests, request, key=_START)

    def _read_directly(self, offset: int, out: Any) -> None:
        started = perf_counter()
        self.fetch_into(offset, out)
        self.pace.note(perf_counter() - started, len(out))

    def _request_at(self, offset: int) -> Request | None:
        known = self._requests
        place = bisect.bisect_right(known, offset, key=_START)
        for request in reversed(known[max(0, place - 4) : place]):  # Requests may overlap.
            if request.start <= offset < request.end and request.is_live:
                return request
        return None

    def _uncovered(self, offset: int, size: int) -> Range:
        """A range, less its start where requests have that already."""
        end = offset + size
        while offset < end and (request := self._request_at(offset)):
            offset = min(end, request.end)
        return offset, end - offset

    def _from_requests(self, offset: int, out: Any) -> int:
        """Fill as much of the start of ``out`` as was read ahead, and give that many bytes."""
        done = 0
        while done < len(out) and (request := self._request_at(offset + done)):
            started = perf_counter()
            data = request.result()
            Pace.waited_seconds += perf_counter() - started
            if data is not None:
                piece = memoryview(data)[offset + done - request.start :][: len(out) - done]
                out[done : (done := done + len(piece))] = piece
                request.unused_bytes -= len(piece)
            if data is None or request.unused_bytes <= 0:
                read_pool.pool.forget(request)
        if not done and not any(each.is_live for each in self._requests):
            self._requests = []
        return done

    def _mapped(self, descriptor: int) -> mmap.mmap | None:
        """``None`` if the maps of this process would outgrow its memory or its ``ulimit -v``."""
        if self._map is None:
            # Adding up the others takes longer than reading a small file.
            total = self.size + (sum(_maps.values()) if self.size > _SMALL_FILE else 0)
            fits = total <= _SURELY_FITS or total <= available_memory()
            with suppress(OSError, ValueError):  # Some file systems cannot map.
                if fits and total == arenas.mappable(total):
                    self._map = mmap.mmap(descriptor, self.size, access=mmap.ACCESS_READ)
                    _maps[self._map] = self.size
        return self._map


class SourceFile(io.RawIOBase):
    """A source as a file object, through which HDF5 reads it."""

    def __init__(self, source: ByteSource) -> None:
        self._source, self._position = source, 0

    def __repr__(self) -> str:
        return self._source.path  # h5py gives this as the file's name.

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (
            offset + (0, self._position, self._source.size)[whence] if whence else offset
        )
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        out, source = memoryview(buffer).cast("B"), self._source
        if (count := source.size - self._position) < len(out):  # HDF5 expects zeros past the end.
            out[max(0, count) :] = bytes(len(out) - max(0, count))
            out = out[: max(0, count)]
        source.read_metadata(self._position, out)
        self._position += len(out)
        return len(out)


def _joined(ranges: list[Range]) -> list[Request]:
    """Neighbours among sorted ranges become one request."""
    joined: list[Request] = []
    for offset, size in ranges:
        last = joined[-1] if joined else None
        if size and last and offset - last.end < PAGE and offset + size - last.start <= _MAX_JOINED:
            last.end, last.unused_bytes = max(last.end, offset + size), last.unused_bytes + size
        elif size:
            joined.append(Request(offset, size))
    return joined


_maps: "weakref.WeakKeyDictionary[mmap.mmap, int]" = weakref.WeakKeyDictionary()
