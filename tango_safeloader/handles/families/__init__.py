"""One module for each family of handles. None imports its library until a handle is met."""

from tango_safeloader.handles.families import (
    archives,
    arrow_readers,
    files,
    hdf5_objects,
    lmdb_stores,
    maps,
    netcdf,
    pytables,
    python,
    sqlite,
)

KINDS = [
    *hdf5_objects.KINDS,
    *lmdb_stores.KINDS,
    *sqlite.KINDS,
    *pytables.KINDS,
    *netcdf.KINDS,
    *arrow_readers.KINDS,
    *files.KINDS,
    *archives.KINDS,
    *maps.KINDS,
    *python.KINDS,
]
