"""One opening of an HDF5 file, which calls HDF5 only for what no process has found out yet."""

import math
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5g
from numpy import ndarray

from tango_safeloader._hdf5 import catalog, questions
from tango_safeloader._hdf5.array_layout import ArrayLayout, describe
from tango_safeloader._hdf5.chunks.cache import ChunkCache, cache_for
from tango_safeloader._hdf5.chunks.chunked import ChunkedArray
from tango_safeloader._hdf5.contiguous import ContiguousArray
from tango_safeloader._hdf5.io import file_version, open_files
from tango_safeloader._hdf5.io.byte_source import ByteSource
from tango_safeloader._hdf5.io.file_version import LEFT_TO_H5PY, NOT_OPEN, FileVersion
from tango_safeloader._hdf5.io.own_opening import OwnOpening
from tango_safeloader._hdf5.through_h5py import KeptDataset, ThroughH5py
from tango_safeloader._util.file_errors import is_storage_failure, name_file

GROUP, FOREIGN = "group", "foreign"
_KINDS = {GROUP: GROUP, FOREIGN: FOREIGN}  # From an unpickled string to the constant itself.
_H5PY_ERRORS = (KeyError, OSError, RuntimeError, TypeError, ValueError)
_UNKNOWN = object()
_CHUNKED_WEIGHT = 6  # A ChunkedArray takes as much memory as this many views.
_COUNTED_TOGETHER = 64


class Records(ndarray):
    """The map of a compound or enum dataset, whose results each need a type of their own."""


class HDF5File(ThroughH5py):
    """One opening of a file, which follows it from version to version.

    A subclass says how h5py opens the file. Names are absolute, and "" is the file itself.
    """

    enabled = True
    """False leaves all reading in this process to h5py."""
    locks = True
    """Whether h5py would lock the file against writers."""
    has_chunk_cache = False
    """Whether the user has set up HDF5's chunk cache, so that it reads through their opening."""
    file_object: Any = None
    """The user's file object that it was opened through, if it was."""
    shards: Any = None
    """Its ``Shards``, if it reads those itself."""
    group_class: type = h5py.Group
    dataset_class: type = h5py.Dataset
    attributes_class: type = h5py.AttributeManager
    """What ``methods`` hands out for the objects in this file."""
    _cache: ChunkCache | None = None

    def __init__(self, path: str, known: FileVersion = NOT_OPEN) -> None:
        # These have no defaults in the class, which would make Python slower to read them.
        self.path, self.known, self._version = path, known, known.number
        self.closed = False
        self.token = object()
        """Stands for this opening among the map's users. ``id()`` would run every audit hook."""
        self._kept = None
        self._table_entry: open_files.Entry | None = None

    def _open(self) -> h5py.File:
        """The h5py file, which is opened if need be and then kept."""
        raise NotImplementedError

    def _drop(self) -> None:
        """Forget the h5py file, since the file on disk has changed."""
        raise NotImplementedError

    def _find(self) -> FileVersion:
        return file_version.find(self.path, wait=True)

    def _admit(self) -> bool:
        """Raise if this version of the file cannot be used. False if only h5py may read it."""
        raise NotImplementedError

    def check(self) -> FileVersion:
        """The file as it is now."""
        known = self.known
        if known.unchanged() and (known is LEFT_TO_H5PY or not self.locks or known.lock()):
            return known
        return self._reopen()

    def version(self) -> int:
        """Equal in all processes until the file changes. 0 for a file that only h5py reads."""
        return self.check().number

    def real(self) -> h5py.File:
        if perf_counter() > self.known.trusted_until:
            self.check()
        return self._open()

    def current(self) -> h5f.FileID:
        """The file, opened so that HDF5 sees the very version that is read here."""
        opening = self.opening()
        return self._open().id if opening is None else opening.identifier

    def opening(self) -> OwnOpening | None:
        """``None`` for a file that only h5py reads."""
        while (known := self.check()) is not LEFT_TO_H5PY:
            if opening := known.opening():
                return opening
        return None

    def _count_as_open(self) -> None:
        """Have the table of open files call ``release`` when it lets go of this file."""
        if self._table_entry is None:
            self._table_entry = open_files.files.enter(self, self.path)

    def release(self) -> None:
        """Let go of the file. Reading opens it again."""
        self._table_entry = None
        self.drop_datasets()
        self._leave()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if (self.known.number or self._kept) and not is_finalizing():
            self.release()

    def cache(self) -> ChunkCache | None:
        self._cache = self._cache or cache_for("auto")
        return self._cache

    def entry(self, name: str) -> Any:
        """What is at a name.

        That is a view of the map or a ``ContiguousArray``, a ``ChunkedArray``, the ``ArrayLayout``
        of a dataset that h5py must read, ``GROUP``, or else ``FOREIGN``: ask h5py about everything.
        """
        known = self.known
        if perf_counter() > known.trusted_until:
            known = self.check()
        entry = known.entries.get(name)
        return self.look_up(name) if entry is None else entry

    def look_up(self, name: str) -> Any:
        """``entry``, for a name that this process does not know."""
        known = self.known
        if known is LEFT_TO_H5PY or not HDF5File.enabled or "\0" in name:  # HDF5 ends a name there.
            return FOREIGN
        if (source := known.source) is None:  # It is not open, or has been let go of.
            return self.entry(name)
        if (found := catalog.current().find(known.number, name)) is None:
            if self.check() is not known:
                return self.entry(name)
            found = self._learn(known, name)
        entry, offset = found
        if offset:
            dtype, memory = entry.dtype, source.memory
            if memory is None:
                memory = source.map_for(offset, math.prod(entry.shape) * dtype.itemsize)
            if memory is None:
                entry = ContiguousArray(name, entry, offset, known)
            else:
                cls = Records if dtype.kind == "V" or dtype.metadata else ndarray
                entry = cls(entry.shape, dtype, memory, offset)
        elif type(entry) is str:
            entry = _KINDS[entry]
        elif entry.plain:
            entry = ChunkedArray(name, entry, known)
            file_version.make_room(_CHUNKED_WEIGHT)
        entries = known.entries
        entries[name] = entry
        if not len(entries) % _COUNTED_TOGETHER:
            file_version.make_room(_COUNTED_TOGETHER)
        return entry

    def remember(self, key: Any, find_out: Callable[[], Any]) -> Any:
        """What ``find_out`` gives for this version of the file. The caller must not change it."""
        known = self.known
        if (answer := known.answers.get(key, _UNKNOWN)) is not _UNKNOWN:
            return answer
        if found := catalog.current().find(known.number, repr(key)):
            answer = found[0]
        else:
            catalog.current().add(known.number, repr(key), answer := find_out())
        file_version.make_room(1 + questions.size_of(answer) // 256)
        known.answers[key] = answer
        return answer

    def opens_with(self, options: Any) -> bool:
        """Raise an error unless some process has opened this version with these options."""
        opened = (lambda: self.real().id) if options else self.current
        return self.remember(opening_key(options), lambda: bool(opened()))

    def ask(self, question: Callable[..., Any], name: str, *args: Any) -> Any:
        """The answer to one of the ``questions`` about an object."""
        try:
            if self.entry(name) is FOREIGN:
                return question(self.real().id, name, *args)
            key = (question.__name__, name, *args)
            return self.remember(key, lambda: question(self.current(), name, *args))
        except (OSError, RuntimeError) as error:
            name_file(error, self.path)
            raise

    def layout(self, name: str) -> ArrayLayout | None:
        """``None`` if there is no dataset of that name."""
        entry = self.entry(name)
        if isinstance(entry, ndarray):
            offset = _address(entry) - _address(ndarray(1, np.uint8, entry.base))
            return ArrayLayout(entry.shape, entry.dtype, plain=True, offset=offset)
        if entry is FOREIGN:
            return self.layout_by_h5py(name)
        return None if entry is GROUP else getattr(entry, "layout", entry)

    def source(self) -> ByteSource | None:
        """The file's bytes, to be read from at once. ``None`` if only h5py reads it."""
        return self.check().source if self.enabled else None

    def derived(self, key: Any, make: Callable[[], Any]) -> Any:
        """A value that is kept only as long as the map, so it may hold views of that."""
        answers = self.check().answers
        if (value := answers.get(key, _UNKNOWN)) is _UNKNOWN:
            value = make()
            if self.known is not LEFT_TO_H5PY:
                file_version.make_room()
                answers[key] = value
        return value

    def is_group(self, name: str) -> bool:
        entry = self.entry(name)
        return isinstance(self.real().get(name), h5py.Group) if entry is FOREIGN else entry is GROUP

    def members(self, name: str) -> tuple[Any, ...]:
        return self.ask(questions.members, name)

    def scalar(self, name: str, layout: ArrayLayout) -> Any:
        """A scalar dataset's value, most often text. ``None`` if h5py must read it each time."""

        def read() -> Any:
            is_text = h5py.check_string_dtype(layout.dtype)
            value = self.select_all(name, layout)[()] if is_text else self.select(name, ())
            return questions.if_simple(value)

        return questions.own_copy(self.remember(("scalar", name), read))

    def _root_of(self, name: str) -> h5f.FileID:
        return self.real().id

    def _kept_if_any(self, name: str) -> KeptDataset | None:
        is_elsewhere = not (self.has_chunk_cache or self.entry(name) is FOREIGN)
        opening = self.opening() if is_elsewhere else None
        return opening._kept_if_any(name) if opening else super()._kept_if_any(name)

    def _learn(self, known: FileVersion, name: str) -> tuple[Any, int]:
        if (opening := known.opening()) is None:
            return FOREIGN, 0
        found: Any = FOREIGN if name else GROUP
        offset = 0
        with UnlessStorageFails():  # Whoever then asks h5py gets its error.
            if type(member := opening.visit(name)) is h5g.GroupID:
                found = GROUP
            elif type(member) is h5d.DatasetID:
                found, offset = describe(member, known) or (FOREIGN, 0)
                if found is not FOREIGN and not offset:  # Its first read will need HDF5.
                    opening.keep(name, member)
        catalog.current().add(known.number, name, found, offset)
        return found, offset

    def _reopen(self) -> FileVersion:
        self._leave()
        known = self._find()
        if self._version not in (0, known.number):
            self.release()
            self._drop()
        self.known = known
        try:
            usable = known is LEFT_TO_H5PY or known.enter(self.token, self.locks)
            if not (usable and known.number and self._admit()):
                self.release()
                self.known = LEFT_TO_H5PY
                self._open()
        except BaseException:
            self.release()
            raise
        self._version = self.known.number
        return self.known

    def _leave(self) -> None:
        known, self.known = self.known, NOT_OPEN
        if known.number:
            known.leave(self.token)


class UnlessStorageFails:
    """Suppresses h5py's errors. One of the storage says nothing of what the file holds.

    It is no generator: in Python 3.12, one that swallows an error leaves a reference cycle with all
    its callers' frames, and those keep the file open.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: Any, error: BaseException | None, trace: Any) -> bool:
        return isinstance(error, _H5PY_ERRORS) and not is_storage_failure(error)


def opening_key(options: Any) -> str:
    """Among a file's ``answers`` if h5py opens it with these options."""
    return f"opens with {options!r}"


def _address(array: ndarray) -> int:
    return array.__array_interface__["data"][0]
