"""The proxies for h5py's files, groups and datasets."""

from typing import Any

import h5py

from tango_safeloader.handles.families.hdf5_sources import check_sources
from tango_safeloader.handles.proxy import Proxy, proxy_for
from tango_safeloader.handles.recipe import Recipe

_MAX_KEPT = 256
KIND_NAMES = {h5py.Dataset: "hdf5.dataset", h5py.Datatype: "hdf5.datatype"}


class ObjectProxy(Proxy):
    __slots__ = ()
    _proxy_writers = frozenset(
        """__setitem__ __delitem__ create_dataset create_dataset_like create_group move resize
        create_virtual_dataset build_virtual_dataset write_direct make_scale create modify update
        pop popitem clear""".split()  # noqa: SIM905
    )

    @property
    def attrs(self) -> Any:
        return proxy_for(Recipe("hdf5.attrs", parts=(self.__copy__(),)))


class AttributesProxy(Proxy):
    __slots__ = ()
    _proxy_writers = ObjectProxy._proxy_writers


class GroupProxy(ObjectProxy):
    """Hands out proxies, which outlive eviction, and keeps them, since a chunk cache dies with its
    ``Dataset`` and ``file["x"][i]`` would make a new one for every row."""

    __slots__ = ()

    def __getitem__(self, name: Any) -> Any:
        kept = self._proxy_kept
        if type(name) is str and (member := kept.get(name)) is not None:
            return member
        group = self._proxy_slot.get()
        real = group[name]
        customised = type(group).__getitem__ is not h5py.Group.__getitem__
        if customised or type(name) is not str:
            return real
        check_sources(real)
        # A twin as the parent, or the two would form a cycle that keeps the file open.
        member = proxy_for(Recipe(kind_name(real), {"name": name}, parts=(self.__copy__(),)))
        member._proxy_slot.adopt(real)
        if not group.file.id.get_intent():  # Neither a writer nor SWMR can change what is kept.
            if len(kept) >= _MAX_KEPT:
                kept.clear()
            kept[name] = member
        return member

    def get(self, name: Any, default: Any = None, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return self.__wrapped__.get(name, default, *args, **kwargs)
        try:
            return self[name]
        except KeyError:
            return default


def kind_name(obj: Any) -> str:
    return next((name for cls, name in KIND_NAMES.items() if isinstance(obj, cls)), "hdf5.group")
