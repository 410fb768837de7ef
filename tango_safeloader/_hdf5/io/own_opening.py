"""HDF5's opening of one version of a file, which reads that version's own bytes.

HDF5 lets all openings of a path share what it has read, however long ago. This one goes through a
file object or a copy in memory, so it shares nothing, takes no lock, and needs no path. It must
follow no link to another file, so only ``visit`` may be given a name that could lead through one.
"""

from functools import cache
from itertools import count
from typing import Any

from h5py import h5f, h5fd, h5o, h5p

from tango_safeloader._hdf5.io.byte_source import ByteSource
from tango_safeloader._hdf5.through_h5py import ThroughH5py, close_at_exit
from tango_safeloader._util.file_errors import HandleError, is_storage_failure

_MANY_NAMES = 256
_MAX_COPIED = 64 << 10  # Copying this much costs less than HDF5's calls to a file object.

_numbers = count()
"""Numbers the openings. HDF5 tells copies in memory apart by name, and refuses a name that is on
the disk. Nothing is under /dev/null."""


class OwnOpening(ThroughH5py):
    """An HDF5 file over a ``ByteSource``, which all who read that version share."""

    _kept = None

    def __init__(self, source: ByteSource) -> None:
        self.path, self._names_learnt = source.path, 0
        access = _access().copy()
        if source.is_local and source.size <= _MAX_COPIED:
            source.read_metadata(0, image := memoryview(bytearray(source.size)))
            access.set_fapl_core(backing_store=False)
            access.set_file_image(image)
        else:
            access.set_fileobj_driver(h5fd.fileobj_driver, source.as_file())
            close_at_exit()
        try:  # It takes half the time of making an `h5py.File`.
            self.identifier = h5f.open(b"/dev/null/%d" % next(_numbers), h5f.ACC_RDONLY, access)
        except OSError as error:
            if is_storage_failure(error):
                raise
            raise HandleError(f"Cannot open {self.path} as an HDF5 file: {error}") from None

    def __del__(self) -> None:
        self.drop_datasets()

    def visit(self, name: str) -> Any:
        """Open an object to learn about it. One behind a link to another file is a ``KeyError``.

        After many visits, HDF5's cache of metadata is stopped from growing to hundreds of MB. Each
        name is visited once, so it is of no use. It still makes room for a large entry, such as the
        names of a group with very many members.
        """
        self._names_learnt += 1
        if self._names_learnt == _MANY_NAMES:
            config = self.identifier.get_mdc_config()
            config.incr_mode = 0
            self.identifier.set_mdc_config(config)
        return h5o.open(self.identifier, name.encode(), lapl=_no_other_files())

    def _root_of(self, name: str) -> h5f.FileID:
        return self.identifier


@cache
def _access() -> h5p.PropFAID:
    return h5p.create(h5p.FILE_ACCESS)


@cache
def _no_other_files() -> h5p.PropLAID:
    """Makes each external link fail. HDF5 would read its file whole, if this one is in memory.

    The split driver appends a suffix to the file's name, and these suffixes make it no file's name.
    """
    links, access = h5p.create(h5p.LINK_ACCESS), _access().copy()
    access.set_fapl_split(b"/no such file", _access(), b"/nor this", _access())
    links.set_elink_fapl(access)
    return links
