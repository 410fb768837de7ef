"""The kinds of handle that the package knows by itself."""

from tango_safeloader._handles import custom
from tango_safeloader._handles.kinds import (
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
    *custom.KINDS,
    *archives.KINDS,
    *arrow_readers.KINDS,
    *files.KINDS,
    *hdf5_objects.KINDS,
    *lmdb_stores.KINDS,
    *maps.KINDS,
    *netcdf.KINDS,
    *pytables.KINDS,
    *python.KINDS,
    *sqlite.KINDS,
]
