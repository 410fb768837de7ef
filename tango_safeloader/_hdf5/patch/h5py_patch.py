"""In a worker, h5py's own classes read through ``_hdf5``.

``h5py.File(path)`` and lookups give objects of h5py's very classes, but with no HDF5 identifier
yet. The common ways of reading are replaced, and need none. Any other method is h5py's own, and
asks for ``_id``, which opens the real thing at that moment.
"""

import inspect
import io
import os
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import h5py
from h5py import h5o

from tango_safeloader._hdf5 import questions
from tango_safeloader._hdf5.io import file_version
from tango_safeloader._hdf5.io.file_version import locks_files
from tango_safeloader._hdf5.patch import closed_objects, methods, user_files
from tango_safeloader._hdf5.patch.methods import Method
from tango_safeloader._hdf5.patch.user_files import UserFile
from tango_safeloader._util.file_errors import name_file
from tango_safeloader._util.patch import Patch

_CACHED_BY_H5PY = ("shape", "dtype")  # So these go on answering once the file is closed.


@cache
def install() -> None:
    """For the rest of this process's life."""
    UserFile.stock_init, UserFile.locks = h5py.File.__init__, locks_files(None)
    replacements: dict[type, dict[str, Any]] = {
        h5py.HLObject: {
            "_stored": _OnFirstUse(_adopt) if user_files.note_open_objects() else None,
            "_id": _OnFirstUse(_identifier),
            "__bool__": _is_open,
            "attrs": methods.attributes,
            "file": _file_of,
            "name": _name,
        },
        h5py.File: {
            "__init__": _open,
            "__enter__": _enter,
            "__exit__": _leave,
            "close": _close,
            "filename": partial(_as_opened, lambda file: file.name),
            "mode": partial(_as_opened, lambda file: "r"),
            "attrs": methods.attributes,
        },
        h5py.Group: {
            "__getitem__": methods.get_member,
            "get": methods.get_or_default,
            "__contains__": methods.has_member,
            "__iter__": methods.member_names,
            "__len__": methods.member_count,
        },
        h5py.Dataset: {
            **{name: _OnFirstUse(partial(_private_part, name)) for name in _private_parts()},
            "__getitem__": _read,
            "__array__": lambda stock: methods.as_array(_on_kept_dataset(stock)),
            "read_direct": _on_kept_dataset,
            "refresh": methods.refresh,
            **methods.DATASET_FACTS,
            **{name: partial(_outlasting_close, name) for name in _CACHED_BY_H5PY},
        },
        h5py.AttributeManager: {
            "_stored": None,
            "_id": _OnFirstUse(_identifier),
            "__getitem__": methods.get_attribute,
            "__contains__": methods.has_attribute,
            "__iter__": methods.attribute_names,
            "__len__": methods.attribute_count,
        },
    }
    for cls, by_name in replacements.items():
        for name, replace in by_name.items():
            Patch(cls, name, partial(_in_the_form_of_stock, replace)).apply()


def _in_the_form_of_stock(replace: Any, stock: Any) -> Any:
    if not callable(replace):  # An attribute that h5py's class does not have.
        return replace
    if isinstance(stock, property):
        return stock.getter(replace(stock.fget))
    return wraps(stock)(replace(stock))


class _OnFirstUse:
    """Gives an attribute to the instances that have none of their own."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        return None if obj is None else self._make(obj)


def _adopt(obj: Any) -> methods.StoredObject | None:
    own = vars(obj)
    return own.setdefault("_stored", user_files.adopt(own["_id"])) if "_id" in own else None


def _identifier(obj: Any) -> Any:
    if obj._stored is None:
        raise AttributeError(f"{type(obj).__name__!r} object has no attribute '_id'")
    file, name, *_ = obj._stored
    if isinstance(obj, h5py.File):  # Never kept here, as it is another once the file has changed.
        return closed_objects.file().id if file.closed else file.identifier()
    if not isinstance(obj, h5py.Dataset):
        root = closed_objects.group().id if file.closed else None
        obj._id = h5o.open(file.identifier(), name.encode() or b"/") if root is None else root
    elif file.closed:
        twin = closed_objects.dataset(file.closed_layout(name), vars(obj).get("_read_with"))
        vars(obj).update(vars(twin))
    else:
        real = h5py.Dataset(h5o.open(file.identifier(), name.encode()), readonly=True)
        vars(obj).update(vars(real))
    return vars(obj)["_id"]


def _private_parts() -> list[str]:
    """What ``Dataset.__init__`` sets besides ``_id``. It differs from one version to the next."""
    names = inspect.unwrap(h5py.Dataset.__init__).__code__.co_names
    return [name for name in names if name[0] == "_" and not hasattr(h5py.Dataset, name)]


def _private_part(name: str, dataset: h5py.Dataset) -> Any:
    if "_id" not in vars(dataset):
        _identifier(dataset)
    if name not in vars(dataset):
        raise AttributeError(f"'Dataset' object has no attribute {name!r}")
    return vars(dataset)[name]


def _open(stock: Method) -> Method:
    def __init__(self: Any, name: Any, mode: Any = "r", *args: Any, **options: Any) -> None:
        if own := self.__dict__:  # A subclass may open the same object again.
            own.pop("_id", None)
            own.pop("_stored", None)
        if mode == "r" and not args and (file := user_files.open_later(name, options)):
            own["_stored"] = file, "", None, None
            return
        if mode != "r" and file_version.in_use(name):
            # HDF5 refuses to write to a file that it is reading, but only if it knows of that.
            with UserFile.reading(name):
                return stock(self, name, mode, *args, **options)
        if mode != "r" and not isinstance(name, io.BytesIO):
            UserFile.may_have_writers = True
        try:
            stock(self, name, mode, *args, **options)
        except OSError as error:
            if isinstance(name, (str, os.PathLike)):
                name_file(error, name)
            raise

    return __init__


def _close(stock: Method) -> Method:
    def close(self: Any) -> None:
        if (place := self._stored) is not None:
            place[0].close()
        if place is None or "_id" in self.__dict__:
            stock(self)

    return close


def _as_opened(look: Callable[[UserFile], str], stock: Method) -> Method:
    """For what follows from the arguments of ``h5py.File``, while it is open."""

    def fact(self: Any) -> Any:
        file = self._stored and self._stored[0]
        is_known = type(file) is UserFile and file.file_object is None and file.is_valid
        return look(file) if is_known else stock(self)

    return fact


def _enter(stock: Method) -> Method:
    return lambda self: self  # Without h5py's lock, which it does not need.


def _leave(stock: Method) -> Method:
    def __exit__(self: Any, *args: Any) -> None:
        if (place := self._stored) is None:
            stock(self, *args)
        elif not place[0].closed:
            self.close()

    return __exit__


def _is_open(stock: Method) -> Method:
    def __bool__(self: Any) -> bool:
        if self._stored is None or "_id" in self.__dict__:
            return stock(self)
        file = self._stored[0]
        return file.is_valid if isinstance(self, h5py.File) else not file.closed

    return __bool__


def _name(stock: Method) -> Method:
    def name(self: Any) -> Any:
        own, place = self.__dict__, self._stored
        if place is None or "_id" in own or not place[0].is_valid:
            return stock(self)
        if "_stored_name" not in own:  # As in h5py, it outlasts any change to the file.
            file, path, *_ = place
            own["_stored_name"] = file.ask(questions.other_name, path) or path
        return own["_stored_name"]

    return name


def _file_of(stock: Method) -> Method:
    def file(self: Any) -> h5py.File:
        if self._stored is None or self._stored[0].closed:
            return stock(self)
        twin = object.__new__(h5py.File)
        twin._stored = self._stored[0], "", None, None
        return twin

    return file


def _read(stock: Method) -> Method:
    def by_h5py(self: Any, *args: Any) -> Any:
        if self._stored is not None and not self._stored[0].closed:
            self._read_with = args[1:]
        return on_kept_dataset(self, *args)

    on_kept_dataset = _on_kept_dataset(stock)
    return methods.get_values(by_h5py, marks=True)


def _on_kept_dataset(stock: Method) -> Method:
    """For h5py's ways of reading. Opening a dataset of one's own costs more than most reads."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (place := self._stored) is not None and place[0].closed:
            _identifier(self)  # First, as h5py's error depends on what the object remembers.
        elif place is not None and type(place[0].entry(place[1])) is not str:
            self = place[0].dataset(place[1])
        return stock(self, *args, **kwargs)

    return method


def _outlasting_close(name: str, stock: Method) -> Method:
    look, key = methods.DATASET_FACTS[name](stock), f"_stored_{name}"

    def fact(self: Any) -> Any:
        if (place := self._stored) is None:
            return stock(self)
        if not (place[0].closed and key in self.__dict__):
            self.__dict__[key] = look(self)
        return self.__dict__[key]

    return fact
