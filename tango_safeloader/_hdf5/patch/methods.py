"""h5py's methods for reading, answered by ``_hdf5``. Proxies and patched h5py classes share them.

Each function here takes the stock method, and returns one to use in its place. That looks at the
object's ``_stored``, a ``StoredObject`` or ``None``, and leaves what is not known to the stock one.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from time import perf_counter
from typing import Any

import numpy as np
from numpy import int64, ndarray

from tango_safeloader._hdf5 import arrays, questions
from tango_safeloader._hdf5.array_layout import as_h5py_names_it
from tango_safeloader._hdf5.contiguous import ContiguousArray
from tango_safeloader._hdf5.hdf5_file import FOREIGN, GROUP, HDF5File
from tango_safeloader._hdf5.io.file_version import LEFT_TO_H5PY

StoredObject = tuple[HDF5File, str, Any, str | None]
"""An object's file and full name; for a proxy, also its parent and its name in that."""
Method = Callable[..., Any]

_new, _set = object.__new__, object.__setattr__


def get_member(stock: Method, set_place: Method | None = None) -> Method:
    """``set_place`` is for members that pass assignments on, and that need their parent."""

    def __getitem__(self: Any, name: Any) -> Any:
        place = self._stored
        if place is None or not (text := name if type(name) is str else _as_text(name)):
            return stock(self, name)
        file, group, _, _ = place
        path = text if text[0] == "/" else f"{group}/{text}"
        # Whatever is done with the member checks that the file has not changed.
        if (entry := file.known.entries.get(path)) is None:
            entry = file.look_up(path)
        if entry is FOREIGN:
            if (shards := file.shards) and (there := shards.linked(file, path)):
                file, path = there
                entry = file.entry(path)
            elif not (shards and shards.virtual(file, path)):
                return stock(self, name)
        member = _new(file.group_class if entry is GROUP else file.dataset_class)
        if set_place is None:
            member._stored = file, path, None, None
        else:
            set_place(member, (file, path, self, text))
        return member

    return __getitem__


def get_values(stock: Method, marks: bool = False) -> Method:
    """``marks`` says whether to note in a dataset's ``_read_with`` that it has been read."""

    def __getitem__(self: Any, args: Any, new_dtype: Any = None) -> Any:
        place = self._stored
        if place is None or new_dtype is not None:
            return stock(self, args) if new_dtype is None else stock(self, args, new_dtype)
        file, name, _, _ = place
        if file.file_object is not None and file.file_object.closed:
            raise ValueError("seek of closed file")
        if perf_counter() > (known := file.known).trusted_until:
            known = file.check()
        # Datasets call this for every item, so the commonest reads take no further call.
        if type(view := known.entries.get(name)) is ndarray:
            kind = type(args)
            if (
                kind is int
                or (kind is slice and args.step is None)
                or (kind is tuple and not args)
                or kind is int64
            ):
                try:
                    value = view[args]
                    if marks:
                        self._read_with = ()
                    return value.copy() if type(value) is ndarray else value
                except arrays.NUMPY_ERRORS:
                    pass
        elif type(view) is ContiguousArray and (value := view.read(file, args)) is not None:
            if marks:
                self._read_with = ()
            return value
        elif known is LEFT_TO_H5PY:
            return stock(self, args)
        elif (view is FOREIGN or (view is None and file.entry(name) is FOREIGN)) and file.shards:
            value = file.shards.read(file, name, args)
            return stock(self, args) if value is None else value
        if marks:
            self._read_with = ()
        return arrays.read(file, name, args)

    return __getitem__


def get_or_default(stock: Method, set_place: Method | None = None) -> Method:
    look_up = get_member(stock, set_place)

    def get(self: Any, name: Any, default: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and (path := _full_name(self, name)):
            if self._stored[0].entry(path) is not FOREIGN:
                return look_up(self, name)
            if _has_member(self._stored[0], path) is False:
                return default
        return stock(self, name, default, *args, **kwargs)

    return get


def has_member(stock: Method) -> Method:
    def __contains__(self: Any, name: Any) -> bool:
        path = _full_name(self, name)
        found = _has_member(self._stored[0], path) if path else None
        return stock(self, name) if found is None else found

    return __contains__


def _full_name(group: Any, name: Any) -> str | None:
    if group._stored is None or not (name := name if type(name) is str else _as_text(name)):
        return None
    return name if name[0] == "/" else f"{group._stored[1]}/{name}"


def _as_text(name: Any) -> str:
    """Names that were kept in an array, or read from a file, are not ``str``. "" for any other."""
    if type(name) in (bytes, np.bytes_) and name.isascii():
        return name.decode()
    return str(name) if type(name) is np.str_ else ""


def _has_member(file: HDF5File, path: str) -> bool | None:
    """``None`` if h5py must say, as when the path leads through another file."""
    group, _, leaf = path.rpartition("/")
    if leaf in ("", ".") or "\0" in path:
        return None
    if file.entry(group) is GROUP:
        return file.ask(questions.has_member, group, leaf)
    return False if group and _has_member(file, group) is False else None


def _asking(question: Method, convert: Method, stock: Method) -> Method:
    def method(self: Any) -> Any:
        if _entry(self) is FOREIGN:
            return stock(self)
        return convert(self._stored[0].ask(question, self._stored[1]))

    return method


member_names = partial(_asking, questions.members, iter)
member_count = partial(_asking, questions.member_count, int)
attribute_names = partial(_asking, questions.attribute_names, iter)
attribute_count = partial(_asking, questions.attribute_names, len)


def attributes(stock: Method) -> Method:
    def attrs(self: Any) -> Any:
        if _entry(self) is FOREIGN:
            return stock(self)
        file, path, *_ = self._stored
        manager = _new(file.attributes_class)
        _set(manager, "_stored", (file, path, self, None))
        return manager

    return attrs


def get_attribute(stock: Method) -> Method:
    def __getitem__(self: Any, name: Any) -> Any:
        if type(name) is str and name and _entry(self) is not FOREIGN:
            value = self._stored[0].ask(questions.attribute, self._stored[1], name)
            if value is questions.ABSENT:
                raise KeyError(f"Unable to open attribute (can't locate attribute: {name!r})")
            if value is not None:
                return questions.own_copy(value)
        return stock(self, name)

    return __getitem__


def has_attribute(stock: Method) -> Method:
    def __contains__(self: Any, name: Any) -> bool:
        if type(name) is not str or _entry(self) is FOREIGN:
            return stock(self, name)
        return self._stored[0].ask(questions.has_attribute, self._stored[1], name)

    return __contains__


def _describing(describe: Method, stock: Method) -> Method:
    def fact(self: Any) -> Any:
        entry = _entry(self)
        return stock(self) if type(entry) is str else describe(entry)

    return fact


DATASET_FACTS = {
    "shape": partial(_describing, lambda entry: entry.shape),
    "dtype": partial(_describing, lambda entry: as_h5py_names_it(entry.dtype)),
    "ndim": partial(_describing, lambda entry: len(entry.shape)),
    "size": partial(_describing, lambda entry: prod(entry.shape)),
    "chunks": partial(_describing, lambda entry: getattr(entry, "chunks", None)),
}


def as_array(stock: Method) -> Method:
    def __array__(self: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        entry = _entry(self)
        plain = type(entry) is not str and getattr(entry, "plain", True)
        may_copy = not args and kwargs.get("copy") is not False
        if plain and may_copy:
            wanted = as_h5py_names_it(entry.dtype) if dtype is None else np.dtype(dtype)
            if wanted == entry.dtype or _converts_alike(entry.dtype, wanted):
                values = np.asarray(arrays.read(self._stored[0], self._stored[1], ...))
                if wanted == entry.dtype:
                    return values.view(wanted) if wanted.kind == "f" else values
                if (converted := _converted(values, wanted)) is not None:
                    return converted
        return stock(self, dtype, *args, **kwargs)

    return __array__


def _converts_alike(stored: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Whether numpy converts as HDF5 does, which clips where numpy wraps round."""
    if not all(t.kind in "iuf" and t.isnative and not t.metadata for t in (stored, wanted)):
        return False
    return wanted.char in "fd" or (wanted.kind != "f" and np.can_cast(stored, wanted))


def _converted(values: ndarray, wanted: np.dtype[Any]) -> ndarray | None:
    """``None`` if a float is at the end of the narrower type's range, where the two round apart."""
    if values.dtype.kind != "f" or values.itemsize <= wanted.itemsize:
        return values.astype(wanted)
    with np.errstate(all="ignore"):
        converted = values.astype(wanted)
    return None if (abs(converted) == np.finfo(wanted).max).any() else converted


def refresh(stock: Method) -> Method:
    """HDF5 corrupts its memory if it refreshes a dataset that is open twice, as ours may be."""

    def refresh(self: Any) -> None:
        if _entry(self) is FOREIGN:  # Any other dataset follows its file without being told.
            stock(self)

    return refresh


def _entry(obj: Any) -> Any:
    place = obj._stored
    return FOREIGN if place is None else place[0].entry(place[1])
