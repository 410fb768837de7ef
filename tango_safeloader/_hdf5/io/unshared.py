"""An opening of an HDF5 file that takes no lock, and shares nothing with any other in the process.

HDF5 lets all openings of a file with one driver share what it has read, however long ago. One with
another driver sees the very version that is mapped, and can stay open without keeping writers out.
"""

import os
import weakref
from contextlib import suppress
from functools import cache

import h5py
from h5py import h5f, h5p

from tango_safeloader._hdf5.io import open_files
from tango_safeloader._hdf5.io.mapped_file import MappedFile, locks_files
from tango_safeloader._hdf5.through_h5py import (
    FILE_HOLDERS,
    KeptOrder,
    ThroughH5py,
    open_file_object,
)
from tango_safeloader._util.file_errors import HandleError

DRIVER = "stdio"

_OPEN_OBJECTS = FILE_HOLDERS | h5f.OBJ_ATTR
_OF_CLOSED_FILES = KeptOrder(16)  # Few, since h5py would have freed their chunk caches.


class UnsharedOpening(ThroughH5py):
    """It belongs to the map, and goes with the map's last user unless it ``outlasts_users``."""

    _kept = None

    def __init__(self, mapped: MappedFile, path: str, outlasts_users: bool) -> None:
        self.path, self._mapped = path, weakref.ref(mapped)
        self.identifier = _open(path := mapped.path_now(path))
        mapped.require_at(path)
        self.outlasts_users = outlasts_users and not _holds_lock(self.identifier)
        if self.outlasts_users:
            stop_metadata_growth(self.identifier)
            self._kept_order = _OF_CLOSED_FILES
            self._table_entry = open_files.closed_files.enter(self)

    def release(self) -> None:
        if (mapped := self._mapped()) is not None and mapped.unshared is self:
            mapped.unshared = None

    def __del__(self) -> None:
        self.drop_datasets()

    def _root_of(self, name: str) -> h5f.FileID:
        return self.identifier


def is_alone(identifier: h5f.FileID) -> bool:
    return bool(h5f.get_obj_count(identifier, _OPEN_OBJECTS) == 1)


def stop_metadata_growth(identifier: h5f.FileID) -> None:
    """HDF5 answers misses by caching up to hundreds of MB, which is of no use for one visit each.

    It still makes room for a large entry, such as the names of a group with very many members.
    """
    config = identifier.get_mdc_config()
    config.incr_mode = 0
    identifier.set_mdc_config(config)


def _holds_lock(identifier: h5f.FileID) -> bool:
    """``HDF5_USE_FILE_LOCKING`` overrules us, with the value that it had when HDF5 started."""
    if h5py.version.hdf5_version_tuple < (2,):  # It may not tell.
        return locks_files(False)
    return bool(identifier.get_access_plist().get_file_locking()[0])


@cache
def _access() -> h5p.PropFAID:
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_fapl_stdio()
    access.set_file_locking(False, ignore_when_disabled=False)
    return access


def _open(path: str) -> h5f.FileID:
    with suppress(OSError):
        # It takes half the time of making an `h5py.File`.
        identifier = h5f.open(os.fsencode(path), h5f.ACC_RDONLY, _access())
        if is_alone(identifier):
            return identifier
    try:  # Slower, but HDF5 never takes two file objects for one file.
        return open_file_object(open(path, "rb", buffering=0), {}).id
    except OSError as error:
        raise HandleError(f"Cannot open {path} as an HDF5 file: {error}") from None
