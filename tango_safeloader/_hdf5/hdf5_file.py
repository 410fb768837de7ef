"""One opening of an HDF5 file, which calls HDF5 only for what no process has found out yet."""

import sys
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5i, h5o
from numpy import ndarray

from tango_safeloader._hdf5 import catalog, questions
from tango_safeloader._hdf5.array_layout import ArrayLayout, describe
from tango_safeloader._hdf5.chunks.cache import ChunkCache, cache_for
from tango_safeloader._hdf5.chunks.chunked import ChunkedArray
from tango_safeloader._hdf5.io import mapped_file, open_files
from tango_safeloader._hdf5.io.mapped_file import NOT_OPEN, UNMAPPED, MappedFile
from tango_safeloader._hdf5.io.unshared import UnsharedOpening, is_alone, stop_metadata_growth
from tango_safeloader._hdf5.through_h5py import KeptDataset, ThroughH5py
from tango_safeloader._util.file_errors import name_file

GROUP, FOREIGN = "group", "foreign"
_KINDS = {GROUP: GROUP, FOREIGN: FOREIGN}  # From an unpickled string to the constant itself.
_H5PY_ERRORS = (KeyError, OSError, RuntimeError, TypeError, ValueError)
_UNKNOWN = object()
_CHUNKED_WEIGHT = 6  # A ChunkedArray takes as much memory as this many views.
_COUNTED_TOGETHER = 64
_MANY_NAMES = 256


class Records(ndarray):
    """The map of a compound dataset. Unlike numbers, one of its elements is a view."""


class HDF5File(ThroughH5py):
    """A subclass says how h5py opens the file. Names are absolute, and "" is the file itself."""

    enabled = True
    """False leaves all reading in this process to h5py."""
    locks = True
    """Whether h5py would lock the file against writers."""
    by_path = True
    """Whether h5py opens it with the default driver."""
    prefers_own_opening = True
    """Whether to call HDF5 through h5py's opening, rather than an ``UnsharedOpening``."""
    group_class: type = h5py.Group
    dataset_class: type = h5py.Dataset
    attributes_class: type = h5py.AttributeManager
    """What ``methods`` hands out for the objects in this file."""
    _fresh: h5f.FileID | None = None
    _cache: ChunkCache | None = None

    def __init__(self, path: str, mapped: MappedFile = NOT_OPEN) -> None:
        # These have no defaults in the class, which would make Python slower to read them.
        self.path, self.mapped, self._version = path, mapped, mapped.version
        self.closed = False
        self.token = object()
        """Stands for this opening among the map's users. ``id()`` would run every audit hook."""
        self._kept = None
        self._table_entry: open_files.Entry | None = None

    def _open(self) -> h5py.File:
        """The h5py file, which is opened if need be and then kept."""
        raise NotImplementedError

    def _is_open(self) -> bool:
        raise NotImplementedError

    def _drop(self) -> None:
        """Forget the h5py file, since the file on disk has changed."""
        raise NotImplementedError

    def _find(self) -> MappedFile:
        return mapped_file.find(self.path, wait=True)

    def _admit(self) -> bool:
        """Raise if this version of the file cannot be used. False if only h5py may read it."""
        raise NotImplementedError

    def check(self) -> MappedFile:
        """The file as it is now."""
        mapped = self.mapped
        if mapped.unchanged() and (mapped is UNMAPPED or not self.locks or mapped.lock()):
            return mapped
        return self._reopen()

    def version(self) -> int:
        """Equal in all processes until the file changes. 0 for a file that only h5py reads."""
        return self.check().version

    def real(self) -> h5py.File:
        mapped = self.mapped
        if perf_counter() > mapped.trusted_until:
            mapped = self.check()
        if mapped.version and self.by_path and not self._is_open():
            identifier = self._open().id
            if is_alone(identifier) and mapped.is_at(self.path):
                self._fresh = identifier
                if (spare := mapped.unshared) and not spare.outlasts_users:
                    mapped.unshared = None
        return self._open()

    def current(self) -> h5f.FileID:
        """The file, opened so that HDF5 sees the very version that is mapped."""
        opening = self._unshared()
        return self._open().id if opening is None else opening.identifier

    def _unshared(self) -> UnsharedOpening | None:
        """``None`` if h5py's own opening is to be used. It cannot be if it came after another."""
        mapped = self.mapped
        if mapped is UNMAPPED:
            return None
        if self.prefers_own_opening and self.by_path and not self._is_open():
            self.real()
        if self._fresh is not None and self._fresh.valid:
            return None
        is_brief, opening = self._count_call(), mapped.unshared
        # Some programs close every file that HDF5 has open.
        if not (opening and opening.identifier.valid) or (opening.outlasts_users and not is_brief):
            opening = mapped.unshared = None  # Or HDF5 would take the two for one file.
            opening = mapped.unshared = UnsharedOpening(mapped, self.path, is_brief)
        return opening

    def _count_call(self) -> bool:
        """Count a call to HDF5. True while this seems to be one of many brief openings."""
        return False

    def _count_as_open(self) -> None:
        """Have the table of open files call ``release`` when it lets go of this file."""
        if self._table_entry is None:
            self._table_entry = open_files.files.enter(self, self.path)

    def release(self) -> None:
        """Let go of the file. Reading opens it again."""
        self._fresh = self._table_entry = None
        self.drop_datasets()
        self._leave()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if (self.mapped.version or self._kept) and not is_finalizing():
            self.release()

    def cache(self) -> ChunkCache | None:
        self._cache = self._cache or cache_for("auto")
        return self._cache

    def entry(self, name: str) -> Any:
        """What is at a name.

        That is a view of the map for contiguous values, a ``ChunkedArray``, the ``ArrayLayout`` of
        a dataset that h5py must read, ``GROUP``, or else ``FOREIGN``: ask h5py about everything.
        """
        mapped = self.mapped
        if perf_counter() > mapped.trusted_until:
            mapped = self.check()
        entry = mapped.entries.get(name)
        return self.look_up(name) if entry is None else entry

    def look_up(self, name: str) -> Any:
        """``entry``, for a name that this process does not know."""
        mapped = self.mapped
        if mapped is UNMAPPED or not HDF5File.enabled or "\0" in name:  # HDF5 ends a name there.
            return FOREIGN
        if (memory := mapped.memory) is None:  # It is not open, or has been let go of.
            return self.entry(name)
        if (found := catalog.current().find(mapped.version, name)) is None:
            if self.check() is not mapped:
                return self.entry(name)
            found = self._learn(mapped, name)
        entry, offset = found
        if offset:
            dtype = entry.dtype
            entry = (ndarray if dtype.kind != "V" else Records)(entry.shape, dtype, memory, offset)
        elif type(entry) is str:
            entry = _KINDS[entry]
        elif entry.plain:
            entry = ChunkedArray(name, entry, mapped)
            mapped_file.make_room(_CHUNKED_WEIGHT)
        entries = mapped.entries
        entries[name] = entry
        if not len(entries) % _COUNTED_TOGETHER:
            mapped_file.make_room(_COUNTED_TOGETHER)
        return entry

    def remember(self, key: Any, find_out: Callable[[], Any]) -> Any:
        """What ``find_out`` gives for this version of the file. The caller must not change it."""
        mapped = self.mapped
        if (answer := mapped.answers.get(key, _UNKNOWN)) is not _UNKNOWN:
            return answer
        if found := catalog.current().find(mapped.version, repr(key)):
            answer = found[0]
        else:
            catalog.current().add(mapped.version, repr(key), answer := find_out())
        mapped_file.make_room(1 + questions.size_of(answer) // 256)
        mapped.answers[key] = answer
        return answer

    def opens_with(self, options: Any) -> bool:
        """Raise an error unless some process has opened this version with these options."""
        any_will_do = self.by_path and not (options or self.prefers_own_opening)
        opened = self.current if any_will_do else lambda: self.real().id
        return self.remember(opening_key(options), lambda: bool(opened()))

    def ask(self, question: Callable[..., Any], name: str, *args: Any) -> Any:
        """The answer to one of the ``questions`` about an object."""
        try:
            if self.entry(name) is FOREIGN:
                return question(self.real().id, name, *args)
            key = (question.__name__, name, *args)
            if (answer := self.mapped.answers.get(key, _UNKNOWN)) is not _UNKNOWN:
                return answer
            return self.remember(key, lambda: question(self.current(), name, *args))
        except (OSError, RuntimeError) as error:
            name_file(error, self.path)
            raise

    def layout(self, name: str) -> ArrayLayout | None:
        """``None`` if there is no dataset of that name."""
        entry = self.entry(name)
        if isinstance(entry, ndarray):
            return ArrayLayout(entry.shape, entry.dtype, plain=True, offset=self.offset(name))
        if entry is FOREIGN:
            return self.layout_by_h5py(name)
        return None if entry is GROUP else getattr(entry, "layout", entry)

    def offset(self, name: str) -> int | None:
        """Where a dataset's values are in ``memory()``, if they are plain and contiguous."""
        if not isinstance(entry := self.entry(name), ndarray):
            return None
        return _address(entry) - _address(ndarray(1, np.uint8, entry.base))

    def memory(self) -> ndarray | None:
        """The whole file as read-only bytes, to be copied from at once."""
        memory = self.check().memory if self.enabled else None
        return None if memory is None else ndarray(len(memory), np.uint8, memory)

    def derived(self, key: Any, make: Callable[[], Any]) -> Any:
        """A value that is kept only as long as the map, so it may hold views of that."""
        answers = self.check().answers
        if (value := answers.get(key, _UNKNOWN)) is _UNKNOWN:
            value = make()
            if self.mapped is not UNMAPPED:
                mapped_file.make_room()
                answers[key] = value
        return value

    def is_group(self, name: str) -> bool:
        entry = self.entry(name)
        return isinstance(self.real().get(name), h5py.Group) if entry is FOREIGN else entry is GROUP

    def members(self, name: str) -> tuple[Any, ...]:
        return self.ask(questions.members, name)

    def attribute(self, name: str, key: str) -> Any:
        """Raises ``KeyError`` if the object has no such attribute."""
        answer = self.ask(questions.attribute, name, key)
        if answer is questions.ABSENT:
            raise KeyError(key)
        return self.real()[name].attrs[key] if answer is None else questions.own_copy(answer)

    def scalar(self, name: str, layout: ArrayLayout) -> Any:
        """A scalar dataset's value, most often text. ``None`` if h5py must read it each time."""

        def read() -> Any:
            is_text = h5py.check_string_dtype(layout.dtype)
            value = self.select_all(name, layout)[()] if is_text else self.select(name, ())
            return questions.if_simple(value)

        return questions.own_copy(self.remember(("scalar", name), read))

    def _root_of(self, name: str) -> h5f.FileID:
        return self.real().id if self.entry(name) is FOREIGN else self._open().id

    def _kept_if_any(self, name: str) -> KeptDataset | None:
        is_elsewhere = not (self._kept and name in self._kept) and self.entry(name) is not FOREIGN
        opening = self._unshared() if is_elsewhere else None
        return opening._kept_if_any(name) if opening else super()._kept_if_any(name)

    def _learn(self, mapped: MappedFile, name: str) -> tuple[Any, int]:
        opening = self._unshared()
        root = self._open().id if opening is None else opening.identifier
        mapped.names_learnt += 1
        if mapped_file.keep_when_closed and not mapped.names_learnt % _MANY_NAMES:
            stop_metadata_growth(root)
        found: Any = FOREIGN if name else GROUP
        offset = 0
        with suppress(*_H5PY_ERRORS):  # Whoever then asks h5py gets its error.
            member = h5o.open(root, name.encode())
            # An external link makes another opening, even if it leads back to this file.
            own = h5i.get_file_id(member).id == root.id
            if own and type(member) is h5g.GroupID:
                found = GROUP
            elif own and type(member) is h5d.DatasetID:
                found, offset = describe(member, mapped) or (FOREIGN, 0)
                if found is not FOREIGN and not offset:  # Its first read will need HDF5.
                    (opening or self).keep(name, member)
        catalog.current().add(mapped.version, name, found, offset)
        return found, offset

    def _reopen(self) -> MappedFile:
        self._leave()
        mapped = self._find()
        if self._version not in (0, mapped.version):
            self.release()
            self._drop()
        self.mapped = mapped
        try:
            usable = mapped is UNMAPPED or mapped.enter(self.token, self.locks)
            if not (usable and mapped.version and self._admit()):
                self.release()
                self.mapped = UNMAPPED
                self._open()
        except BaseException:
            self.release()
            raise
        self._version = self.mapped.version
        return self.mapped

    def _leave(self) -> None:
        mapped, self.mapped = self.mapped, NOT_OPEN
        if mapped.version:
            mapped.leave(self.token)


def opening_key(options: Any) -> str:
    """Among a file's ``answers`` if h5py opens it with these options."""
    return f"opens with {options!r}"


def _address(array: ndarray) -> int:
    return array.__array_interface__["data"][0]
