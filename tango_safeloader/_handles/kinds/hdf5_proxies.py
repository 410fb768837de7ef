"""The proxies for h5py's files, groups and datasets. They read through ``_hdf5``.

A member that ``_hdf5`` can read starts with only its ``_stored``, since ``file["x"][i]`` makes
one for every row. It gets a recipe and a slot when something needs the real object, or pickles it.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from types import ModuleType
from typing import Any

import h5py
import wrapt
from h5py import h5f

from tango_safeloader._handles.proxy import Proxy, is_proxy, location, proxy_for, proxy_type
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._handles.slots import Slot
from tango_safeloader._hdf5.external_files import require_sources
from tango_safeloader._hdf5.hdf5_file import FOREIGN, HDF5File
from tango_safeloader._hdf5.io import file_version
from tango_safeloader._hdf5.io.file_version import LEFT_TO_H5PY, FileVersion, locks_files
from tango_safeloader._hdf5.io.remote.credentials import is_url
from tango_safeloader._hdf5.patch import methods
from tango_safeloader._util.errors import printable
from tango_safeloader._util.file_errors import name_file
from tango_safeloader._util.patch import Patch

KIND_NAMES = {h5py.Dataset: "hdf5.dataset", h5py.Datatype: "hdf5.datatype"}
_MAX_KEPT = 256
_DEFAULT_DRIVERS = (None, "sec2", "windows")
_READERS = {
    *("__getitem__", "__contains__", "__iter__", "__len__", "__array__", "get", "keys", "attrs"),
    *("values", "items", "refresh", *methods.DATASET_FACTS),
}
_set, _set_place = object.__setattr__, vars(Proxy)["_stored"].__set__


class ProxyFile(HDF5File):
    """The file of a proxy's slot, which checks that it is still the one in the recipe."""

    def __init__(self, slot: Slot) -> None:
        self._slot, recipe = slot, slot.recipe
        path = recipe.files[0].path if recipe.files else location(recipe) or "a file in memory"
        super().__init__(path)
        self.locks = locks_files(recipe.options.get("locking"))
        self.has_chunk_cache = any(key.startswith("rdcc_") for key in recipe.options)
        self.group_class, self.dataset_class = proxy_type(h5py.Group), proxy_type(h5py.Dataset)

    @cached_property
    def attributes_class(self) -> type:  # type: ignore[override]
        return proxy_type(h5py.AttributeManager)

    def _open(self) -> h5py.File:
        return self._slot.get()

    def _drop(self) -> None:
        self._slot.release()  # The next opening checks the file against its stamp.

    def _find(self) -> FileVersion:
        recipe = self._slot.recipe
        one_file = recipe.kind == "hdf5.file" and len(recipe.files) == 1
        usual = one_file and recipe.options.get("driver") in _DEFAULT_DRIVERS
        if usual and is_url(self.path):
            self._slot.pin()
            return file_version.find_remote(self.path)
        return super()._find() if usual else LEFT_TO_H5PY

    def _admit(self) -> bool:
        if is_url(self.path):
            return True
        slot, in_worker = self._slot, file_version.keep_when_closed
        if self._version != self.known.number and (in_worker or slot.real is not None):
            slot.pin()
        options, had_writer = slot.recipe.options, slot.recipe.files[0].changing
        if in_worker and not had_writer:
            return self.opens_with(options)
        # The user's process may go on to write. HDF5 refuses that safely only if it has the file.
        real = self.real()
        if real.driver not in _DEFAULT_DRIVERS or real.id.get_intent() & h5f.ACC_RDWR:
            return False
        # We got the lock, so the writer has gone. A SWMR writer would have marked the file.
        return not had_writer or self.locks or bool(options.get("swmr"))

    def _reopen(self) -> FileVersion:
        known = super()._reopen()
        self._slot.release_with(self)
        return known


def stored_file(proxy: Any) -> HDF5File:
    """The reader of a file's proxy. It opens nothing yet."""
    slot = proxy._proxy_slot
    return _files.get(id(slot)) or _files.setdefault(id(slot), ProxyFile(slot))


def _forward(name: str) -> methods.Method:
    def method(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(self.__wrapped__, name)(*args, **kwargs)
        except (OSError, RuntimeError) as error:
            name_file(error, location(self._proxy_slot.recipe))
            raise

    return method


def _forward_property(name: str) -> methods.Method:
    return lambda self: getattr(self.__wrapped__, name)


class _HDF5Proxy(Proxy):
    """An h5py object that is reopened read-only."""

    __slots__ = ()
    _proxy_writers = frozenset(
        """__setitem__ __delitem__ create_dataset create_dataset_like create_group move resize
        create_virtual_dataset build_virtual_dataset write_direct make_scale create modify update
        pop popitem clear""".split()  # noqa: SIM905
    )

    def __getattr__(self, name: str) -> Any:
        """A proxy is made with either a slot or a place, and works out the other on demand."""
        if name == "_stored":
            _set(self, name, _place_of(self))
        elif name in ("_proxy_slot", "_proxy_kept"):
            *_, parent, member_name = self._stored
            full = _member(parent, member_name, self._proxy_class)
            _set(self, "_proxy_slot", full._proxy_slot)
            _set(self, "_proxy_kept", full._proxy_kept)
        else:
            return super().__getattr__(name)
        return object.__getattribute__(self, name)


class AttributesProxy(_HDF5Proxy):
    """The ``attrs`` of a group or dataset, answered from the catalog where possible."""

    __slots__ = ()
    __getitem__ = methods.get_attribute(_forward("__getitem__"))
    __contains__ = methods.has_attribute(_forward("__contains__"))
    __iter__ = methods.attribute_names(_forward("__iter__"))
    __len__ = methods.attribute_count(_forward("__len__"))
    get, values, items = Mapping.get, Mapping.values, Mapping.items
    keys = h5py.AttributeManager.keys


class ObjectProxy(_HDF5Proxy):
    """An h5py object that has attributes."""

    __slots__ = ()
    attrs = property(methods.attributes(lambda self: _member(self, None, h5py.AttributeManager)))


class DatasetProxy(ObjectProxy):
    """An ``h5py.Dataset``, read by the fast path where possible."""

    __slots__ = ()
    __getitem__ = methods.get_values(_forward("__getitem__"))
    __array__ = methods.as_array(_forward("__array__"))
    refresh = methods.refresh(_forward("refresh"))
    shape, dtype, ndim, size, chunks = (
        property(methods.DATASET_FACTS[name](_forward_property(name)))
        for name in ("shape", "dtype", "ndim", "size", "chunks")
    )

    def __len__(self) -> int:
        return self.shape[0] if self._stored and self.shape else len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        if not (self._stored and self.shape):
            return iter(self.__wrapped__)
        return map(self.__getitem__, range(len(self)))


def _look_up(group: Proxy, name: Any) -> Any:
    """A member that ``_hdf5`` does not read, such as a virtual dataset."""
    if type(name) is str and (member := group._proxy_kept.get(name)) is not None:
        return member
    parent = group.__wrapped__
    try:
        real = parent[name]
    except (KeyError, OSError, RuntimeError) as error:
        if type(error) not in (KeyError, OSError, RuntimeError):
            raise
        # A damaged group looks like a missing member, and HDF5 does not say in which file.
        where = location(group._proxy_slot.recipe)
        raise type(error)(printable(f"{' '.join(map(str, error.args))}, in {where}")) from None
    require_sources(real)
    if type(parent).__getitem__ is not h5py.Group.__getitem__ or type(name) is not str:
        return real
    # A writer, or the SWMR writer of this reader, may put something else under that name.
    member = _member(group, name, type(real), keep=not parent.file.id.get_intent())
    member._proxy_slot.adopt(real)
    return member


def _get(group: Any, name: Any, default: Any = None, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return group.__wrapped__.get(name, default, *args, **kwargs)
    try:
        return group[name]
    except KeyError:
        return default


class _Members(Mapping[str, Any]):
    """A real group's members, each checked as it is handed out."""

    def __init__(self, group: h5py.Group) -> None:
        self._group = group

    def __getitem__(self, name: str) -> Any:
        require_sources(member := self._group[name])
        return member

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._group)

    def __len__(self) -> int:
        return len(self._group)


class GroupProxy(ObjectProxy):
    """A file or group. Its members are proxies too, which stay good when the file is let go of."""

    __slots__ = ()
    __getitem__ = methods.get_member(_look_up, _set_place)
    __contains__ = methods.has_member(_forward("__contains__"))
    __iter__ = methods.member_names(_forward("__iter__"))
    __len__ = methods.member_count(_forward("__len__"))
    get = methods.get_or_default(_get, _set_place)

    def keys(self) -> Any:
        return h5py.Group.keys(self) if self._stored else self.__wrapped__.keys()

    def values(self) -> Any:
        real = self.__wrapped__
        return h5py.Group.values(_Members(real)) if self._stored else real.values()

    def items(self) -> Any:
        real = self.__wrapped__
        return h5py.Group.items(_Members(real)) if self._stored else real.items()

    def visititems(self, func: Callable[[str, Any], Any]) -> Any:
        def visit(name: str, member: Any) -> Any:
            require_sources(member)
            return func(name, member)

        return self.__wrapped__.visititems(visit)


def _member(parent: Proxy, name: str | None, cls: Any, keep: bool = True) -> Any:
    """A proxy with a recipe, for a member or, without a name, for the parent's attributes."""
    kept = parent._proxy_kept
    if (member := kept.get(name)) is None:
        kind, options = ("hdf5.attrs", {}) if name is None else (kind_name(cls), {"name": name})
        # A twin as the parent, or the two would form a cycle that keeps the file open.
        member = proxy_for(Recipe(kind, options, parts=(parent.__copy__(),)))
        if len(kept) >= _MAX_KEPT:
            kept.clear()
        if keep:
            kept[name] = member
    return member


def _place_of(proxy: Proxy) -> methods.StoredObject | None:
    recipe, cls = proxy._proxy_slot.recipe, proxy._proxy_class
    assert cls is not None
    users_classes = (base for base in cls.__mro__ if not _is_library_class(base))
    if any(_READERS & vars(base).keys() for base in users_classes):
        return None
    if issubclass(cls, h5py.File):
        return (stored_file(proxy), "", None, None) if recipe.kind == "hdf5.file" else None
    parent = recipe.parts[0] if recipe.kind.startswith("hdf5.") else None
    if not is_proxy(parent) or (place := parent._stored) is None:  # type: ignore[union-attr]
        return None
    file, path, name = place[0], place[1], recipe.options.get("name")
    if isinstance(name, str):
        path = name if name.startswith("/") else f"{path}/{name}"
    elif name is not None:
        return None
    return None if file.entry(path) is FOREIGN else (file, path, None, None)


def _is_library_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("h5py", "collections", "builtins")


def kind_name(cls: type) -> str:
    return next((name for base, name in KIND_NAMES.items() if issubclass(cls, base)), "hdf5.group")


def _teach_anndata(registry: ModuleType) -> None:
    """anndata finds the reader for an element by its exact type, which a proxy cannot fake."""

    def by_real_class(stock: Any) -> Any:
        def get_read(self: Any, src_type: Any, *args: Any, **kwargs: Any) -> Any:
            return stock(self, getattr(src_type, "_proxy_class", src_type), *args, **kwargs)

        return get_read

    if hasattr(readers := getattr(registry, "IORegistry", None), "get_read"):
        Patch(readers, "get_read", by_real_class).apply()


wrapt.register_post_import_hook(_teach_anndata, "anndata._io.specs.registry")

_files: "weakref.WeakValueDictionary[int, ProxyFile]" = weakref.WeakValueDictionary()
