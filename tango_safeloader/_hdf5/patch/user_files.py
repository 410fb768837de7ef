"""The files that a dataset's own code opens with h5py in a worker, or had open when it started."""

import errno
import io
import os
import weakref
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5f, h5i, h5o

from tango_safeloader._hdf5 import catalog
from tango_safeloader._hdf5.external_files import path_of_file
from tango_safeloader._hdf5.hdf5_file import FOREIGN, HDF5File, opening_key
from tango_safeloader._hdf5.io import mapped_file, open_files
from tango_safeloader._hdf5.io.mapped_file import UNMAPPED, locks_files
from tango_safeloader._hdf5.patch.methods import StoredObject
from tango_safeloader._hdf5.through_h5py import FILE_HOLDERS
from tango_safeloader._util.file_errors import HandleError

_FSSPEC_LOCAL_FILE = "fsspec.implementations.local", "LocalFileOpener"
_NAME_TYPES = frozenset([type(Path()), np.str_])
_FEW_CALLS = 64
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
    _calls_to_hdf5 = 0

    @staticmethod
    def reading(name: Any) -> h5py.File:
        """The file, really opened."""
        real = object.__new__(h5py.File)
        UserFile.stock_init(real, name, "r")
        return real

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

    def close(self) -> None:
        mapped, self.mapped, self.closed = self.mapped, UNMAPPED, True
        if self._kept:
            self.drop_datasets()
        if (real := self._real) is not None:
            self._real = self._fresh = None
            mapped.was_closed_in_hdf5 = True
            real.close()
        self._table_entry = None
        if mapped.version:
            mapped.leave(self.token)

    def _open(self) -> h5py.File:
        if (real := self._real) is None:
            name, mapped = self.name, self.mapped
            path = mapped.path_now(self.path) if mapped.version else self.path
            if self.by_path and _absolute(name) != path:  # As after a change of directory.
                name = path
            real = object.__new__(h5py.File)
            try:
                UserFile.stock_init(real, name, "r", **self.options)
            except OSError as error:
                if error.errno == errno.EMFILE:
                    raise
                raise HandleError(
                    f"{self.path} was changed or removed while it was open, "
                    f"and cannot be read as it is now: {error}"
                ) from None
            if mapped.version and self.by_path:
                mapped.require_at(path)
            self._count_as_open()
            self._real = real
        return real

    @property
    def prefers_own_opening(self) -> bool:  # type: ignore[override]
        return not _CHUNK_CACHE_OPTIONS.isdisjoint(self.options)

    def _count_call(self) -> bool:
        self._calls_to_hdf5 += 1
        if self._calls_to_hdf5 > _FEW_CALLS or self.prefers_own_opening:
            return False
        return self.mapped.was_closed_in_hdf5 and mapped_file.keep_when_closed

    def _is_open(self) -> bool:
        return self._real is not None

    def _drop(self) -> None:
        self._real = None

    def _admit(self) -> bool:
        return self.opens_with(self.options)


class InheritedFile(UserFile):
    """A file that was open before h5py was patched, as one that a forked worker inherits."""

    locks = False  # HDF5 holds the lock.

    def __init__(self, real: h5py.File) -> None:
        super().__init__(path_of_file(real))
        self._real, self.options = real, {}

    def _drop(self) -> None:
        pass

    def _find(self) -> mapped_file.MappedFile:
        assert self._real is not None
        mapped = super()._find()
        return mapped if mapped.is_at(self._real.id.get_vfd_handle()) else UNMAPPED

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
    if (mapped := mapped_file.find(path, False)) is UNMAPPED:
        return None
    file = UserFile(path, mapped)
    file.name, file.options = name, options
    if "locking" in options:
        file.locks = locks_files(options["locking"])
    if raw is not None:
        file.by_path = file.locks = False
    if (
        mapped.enter(file.token, locks := file.locks)
        and (locks or not UserFile.may_have_writers)  # No lock would tell of such a writer.
        and (raw is None or mapped.is_at(raw.fileno()))
    ):
        if (opening_key(options) if options else _OPENS_PLAINLY) in mapped.answers:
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
