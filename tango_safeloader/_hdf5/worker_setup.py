"""What a loader's workers are given, so that they read HDF5 fast and share what they learn."""

import sys
from dataclasses import dataclass

from tango_safeloader._hdf5 import catalog
from tango_safeloader._hdf5.chunks import cache
from tango_safeloader._hdf5.hdf5_file import HDF5File
from tango_safeloader._hdf5.io import file_version
from tango_safeloader._hdf5.patch import h5py_patch


@dataclass
class StorageSetup:
    """How workers read HDF5. Each calls it first.

    The chunk cache lives, and stays warm, while someone holds it.
    """

    fast_hdf5: bool
    shared_catalog: catalog.Catalog | None = None
    shared_cache: cache.ChunkCache | None = None

    def __call__(self) -> None:
        HDF5File.enabled = self.fast_hdf5
        if not self.fast_hdf5:
            file_version.forget_all()
            return
        # Windows would refuse to replace or delete a file that is still mapped.
        file_version.keep_when_closed = sys.platform != "win32"
        if self.shared_catalog:
            catalog.use(self.shared_catalog)
        # The class holds it, or it would go with each file that is opened for one item.
        HDF5File._cache = cache.use(self.shared_cache or cache.automatic())
        h5py_patch.install()


def for_workers(fast_hdf5: bool) -> StorageSetup:
    """Call it each time that workers start. The result can be pickled only while they do."""
    if not fast_hdf5:
        return StorageSetup(False)
    known = catalog.renew() if catalog.current().full else catalog.current()
    chunks = cache.cache_for("auto")
    shared = known.arena.shared and chunks is not None and chunks.shared
    return StorageSetup(True, known, chunks) if shared else StorageSetup(True)
