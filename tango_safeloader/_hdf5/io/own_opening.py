"""HDF5's opening of one version of a file, which reads that version's own bytes.

HDF5 lets all openings of a path share what it has read, however long ago. This one goes through a
file object, so it shares nothing, takes no lock, and needs no path. It can follow no link to
another file.
"""

from functools import cache

from h5py import h5f, h5fd, h5p

from tango_safeloader._hdf5.io.byte_source import ByteSource
from tango_safeloader._hdf5.through_h5py import ThroughH5py, close_at_exit
from tango_safeloader._util.file_errors import HandleError, is_storage_failure

_MANY_NAMES = 256


class OwnOpening(ThroughH5py):
    """An HDF5 file over a ``ByteSource``, which all who read that version share."""

    _kept = None

    def __init__(self, source: ByteSource) -> None:
        self.path, self._names_learnt = source.path, 0
        access = _access().copy()
        access.set_fileobj_driver(h5fd.fileobj_driver, source.as_file())
        close_at_exit()
        try:  # It takes half the time of making an `h5py.File`.
            self.identifier = h5f.open(b"tango_safeloader", h5f.ACC_RDONLY, access)
        except OSError as error:
            if is_storage_failure(error):
                raise
            raise HandleError(f"Cannot open {self.path} as an HDF5 file: {error}") from None

    def __del__(self) -> None:
        self.drop_datasets()

    def count_name(self) -> None:
        """After many, stop HDF5's cache of metadata from growing to hundreds of MB.

        Each name is visited once, so it is of no use. It still makes room for a large entry, such
        as the names of a group with very many members.
        """
        self._names_learnt += 1
        if self._names_learnt == _MANY_NAMES:
            config = self.identifier.get_mdc_config()
            config.incr_mode = 0
            self.identifier.set_mdc_config(config)

    def _root_of(self, name: str) -> h5f.FileID:
        return self.identifier


@cache
def _access() -> h5p.PropFAID:
    return h5p.create(h5p.FILE_ACCESS)
