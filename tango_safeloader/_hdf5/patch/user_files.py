"""The files that a dataset's own code opens with h5py in a worker, or had open when it started."""

import errno
import io
import os
import weakref
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5f, h5i, h5o

from tango_safeloader._hdf5 import catalog
from tango_safeloader._hdf5.external_files import path_of_file
from tango_safeloader._hdf5.hdf5_file import FOREIGN, HDF5File, opening_key
from tango_safeloader._hdf5.io import file_version, open_files
from tango_safeloader._hdf5.io.file_bytes import FileBytes, HeldFile
from tango_safeloader._hdf5.io.file_version import LEFT_TO_H5PY, FileVersion, locks_files
from tango_safeloader._hdf5.patch.methods import StoredObject
from tango_safeloader._hdf5.patch.shards import Shards
from tango_safeloader._hdf5.through_h5py import FILE_HOLDERS, close_at_exit
from tango_safeloader._util.file_errors import HandleError

_FSSPEC_LOCAL_FILE = "fsspec.implementations.local", "LocalFileOpener"
_NAME_TYPES = frozenset([type(Path()), np.str_])
_CHUNK_CACHE_OPTIONS = frozenset(["rdcc_nbytes", "rdcc_nslots", "rdcc_w0"])
_OPENS_PLAINLY = opening_key({})
_WRITES = h5f.ACC_RDWR | h5f.ACC_SWMR_WRITE


class UserFile(HDF5File):
    """One call of ``h5py.File``, which is really made only if something comes to need it."""

    stock_init: Any = None
    """``h5py.File.__init__`` as it was before it was patched."""
    may_have_writers = False
    """Whether this process has opened any file for writing."""
    name: Any
    options: dict[str, Any]
    _real: h5py.File | None = None
    _handed_out = False
    _descriptor: HeldFile | None = None
    """By which it stays the file that was opened, until HDF5 holds that for good."""

    @staticmethod
    def reading(name: Any) -> h5py.File:
        """The file, really opened."""
        real = object.__new__(h5py.File)
        UserFile.stock_init(real, name, "r")
        return real

    @cached_property
    def shards(self) -> Shards | None:  # type: ignore[override]
        is_by_path = self.file_object is None and self.options.keys() <= {"swmr", "libver"}
        return Shards(partial(open_later, options=self.options)) if is_by_path else None

    def identifier(self) -> h5f.FileID:
        """For the user's objects. The file then stays open until it is closed, as in h5py."""
        self._handed_out = True
        return self.real().id

    @property
    def is_valid(self) -> bool:
        """False once it is closed, which can also be done through its identifier."""
        return not self.closed and (self._real is None or bool(self._real.id.valid))

    def closed_layout(self, name: str) -> Any:
        """What was found at a name while the file was open, if that is still known."""
        return (catalog.current().find(self._version, name) or [None])[0]

    def release(self) -> None:
        if not self.closed:
            super().release()
            if not self._handed_out:
                self._drop()
            elif self._real is not None and self._real and self._real.driver == "sec2":
                self._descriptor = None

    def close(self) -> None:
        known, self.known, self.closed = self.known, LEFT_TO_H5PY, True
        if self._kept:
            self.drop_datasets()
        if (real := self._real) is not None:
            self._real = None
            real.close()
        self._table_entry = self._descriptor = self.shards = None
        if known.number:
            known.leave(self.token)

    def _open(self) -> h5py.File:
        if (real := self._real) is None:
            real = object.__new__(h5py.File)
            try:
                name, options = self._way_in()
                UserFile.stock_init(real, name, "r", **options)
            except OSError as error:
                if error.errno == errno.EMFILE:
                    raise
                raise HandleError(
                    f"{self.path} was changed or removed while it was open, "
                    f"and cannot be read as it is now: {error}"
                ) from None
            self._count_as_open()
            self._real = real
        return real

    def _way_in(self) -> tuple[Any, dict[str, Any]]:
        """A name and options by which h5py gets the file that was opened, wherever that is now."""
        if self.file_object is not None or (held := self._descriptor) is None:
            return self.name, self.options
        status = os.fstat(held.number)
        moved_to = os.path.realpath(f"/proc/self/fd/{held.number}")
        for name in (self.name, self.path, moved_to):
            with suppress(OSError):
                if os.path.samestat(os.stat(name), status):
                    return name, self.options
        close_at_exit()
        caches = {key: self.options[key] for key in self.options.keys() & _CHUNK_CACHE_OPTIONS}
        return FileBytes(self.path, held, status).as_file(), caches

    def _find(self) -> FileVersion:
        if self._descriptor is None:
            assert self._real is not None
            handle = self._real.id.get_vfd_handle()
            through_hdf5 = f"/proc/self/fd/{handle}"
            found = file_version.find(self.path, wait=True)
            if not found.is_at(handle) and os.path.exists(through_hdf5):
                found = file_version.find(self.path, True, HeldFile(through_hdf5))
            return found if found.is_at(handle) else LEFT_TO_H5PY
        found = file_version.find(self.path, True, self._descriptor)
        self._descriptor = found.descriptor or self._descriptor
        return found

    def _drop(self) -> None:
        if self._descriptor is not None:
            self._real = None

    def _admit(self) -> bool:
        return self.opens_with(self.options)


class InheritedFile(UserFile):
    """A file that was open before h5py was patched, as one that a forked worker inherits."""

    locks = False  # HDF5 holds the lock.

    def __init__(self, real: h5py.File) -> None:
        super().__init__(path_of_file(real))
        self._real, self.options = real, {}

    def _admit(self) -> bool:
        return True


def open_later(name: Any, options: dict[str, Any]) -> UserFile | None:
    """``None`` unless ``h5py.File(name, "r", **options)`` would succeed, and is of a usual kind."""
    if options and options.get("driver") not in (None, "sec2"):
        return None
    raw = None
    if type(name) is str:
        text = name
    elif type(name) in _NAME_TYPES:
        text = name = str(name)
    else:
        if isinstance(name, os.PathLike) and not hasattr(name, "read"):
            text = name = os.fspath(name)
        elif raw := _plain_file(name):
            text = raw.name
        else:
            return None
        if type(text) is not str:
            return None
    path = text if not text or text[0] == "/" else _absolute(text)
    if (known := file_version.find(path, False)) is LEFT_TO_H5PY:
        return None
    file = UserFile(path, known)
    file.name, file.options, file._descriptor = name, options, known.descriptor
    if options:
        file.locks = locks_files(options.get("locking"))
        file.has_chunk_cache = not _CHUNK_CACHE_OPTIONS.isdisjoint(options)
    if raw is not None:
        file.file_object, file.locks = raw, False
    if (
        known.enter(file.token, locks := file.locks)
        and (locks or not UserFile.may_have_writers)  # No lock would tell of such a writer.
        and (raw is None or known.is_at(raw.fileno()))
    ):
        if (opening_key(options) if options else _OPENS_PLAINLY) in known.answers:
            return file
        with suppress(Exception):
            if file.opens_with(options):
                return file
    file.close()
    return None


def _absolute(name: str) -> str:
    try:
        return _join(os.getcwd(), name)  # Not normalized, as "link/.." is not ".".
    except OSError:
        return name


_join = lru_cache(maxsize=256)(os.path.join)


def _plain_file(source: Any) -> io.FileIO | None:
    """What a file object reads, if it passes on the bytes of a local file as they are."""
    if (type(source).__module__, type(source).__name__) == _FSSPEC_LOCAL_FILE:
        source = getattr(source, "f", None)
    raw = source.raw if type(source) is io.BufferedReader else source
    return raw if type(raw) is io.FileIO and not raw.closed and not raw.writable() else None


def note_open_objects() -> bool:
    """Note what h5py has open now, for ``adopt``. Returns whether there is anything."""
    files = set()
    for identifier in h5f.get_obj_ids(types=FILE_HOLDERS):
        files.add((root := h5i.get_file_id(identifier)).fileno)
        if root.get_intent() & _WRITES:
            UserFile.may_have_writers = True
        else:
            _adoptable.add(identifier.id)
    open_files.inherited = len(files)
    return bool(_adoptable)


def adopt(identifier: Any) -> StoredObject | None:
    """The place of an object that was open before h5py was patched, if it can be read from here."""
    if identifier.id not in _adoptable or not identifier.valid:
        return None
    root = h5i.get_file_id(identifier)
    if (file := _inherited.get(root.id)) is None:
        real = h5py.File(root)
        real._stored = None
        if real.driver != "sec2":
            return None
        file = _inherited[root.id] = InheritedFile(real)
    if type(identifier) is h5f.FileID:
        return file, "", None, None
    with suppress(AttributeError, KeyError, UnicodeDecodeError):  # It has no usable name.
        name = h5i.get_name(identifier).decode()
        if file.entry(name) is not FOREIGN and h5o.open(root, name.encode()) == identifier:
            return file, name, None, None
    return None


_adoptable: set[int] = set()
_inherited: "weakref.WeakValueDictionary[int, InheritedFile]" = weakref.WeakValueDictionary()
