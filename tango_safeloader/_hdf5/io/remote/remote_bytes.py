"""The bytes of an object at a URL, by way of the cache on the local disk."""

from typing import Any

from tango_safeloader._hdf5.io.byte_source import PAGE, ByteSource
from tango_safeloader._hdf5.io.pace import pace_of
from tango_safeloader._hdf5.io.remote import urls
from tango_safeloader._hdf5.io.remote.disk_cache import CachedObject
from tango_safeloader._hdf5.io.remote.h5py_lock import watch_collections, without_deadlock
from tango_safeloader._hdf5.io.remote.urls import RemoteObject

_MAX_EXTRA_BLOCKS = 1024


class RemoteBytes(ByteSource):
    """One version of an object."""

    def __init__(self, found: RemoteObject) -> None:
        super().__init__(found.url, found.size, pace_of(found.url.split("/")[2], is_slow=True))
        watch_collections()
        self._object, self._cache = found, CachedObject(found)
        self._next_block = self._run = 0
        """Where the latest request ended, and how many blocks were read in a row up to there."""

    def map_for(self, offset: int, size: int) -> Any:
        is_cached = not self._cache.missing(offset // PAGE, -(-(offset + size) // PAGE))
        return self._mapped(self._cache.descriptor) if is_cached else None

    def fetch_into(self, offset: int, out: memoryview) -> None:
        end = offset + len(out)
        if not (blocks := self._cache.missing(offset // PAGE, -(-end // PAGE))):
            return self._cache.read_into(offset, out)
        start, stop = blocks.start * PAGE, min(self._stop_of(blocks) * PAGE, self.size)
        data = without_deadlock(urls.read, self._object, start, stop)
        self._cache.store(blocks.start, data)
        first, last = max(start, offset), min(stop, end)
        self._cache.read_into(offset, out[: first - offset])
        out[first - offset : last - offset] = memoryview(data)[first - start : last - start]
        self._cache.read_into(last, out[last - offset :])

    def _stop_of(self, blocks: range) -> int:
        """Small reads that follow each other take ever more, as a kernel's read-ahead does."""
        follows = blocks.start == self._next_block and self._cache.descriptor >= 0
        run = self._run if follows else -len(blocks)  # Other threads may change these meanwhile.
        extra = max(0, min(run, _MAX_EXTRA_BLOCKS))
        self._run, self._next_block = run + len(blocks) + extra, blocks.stop + extra
        return blocks.stop + extra
