"""Everything that h5py hands out. Views such as ``astype`` hold one of these, so need no entry."""

import io
import os
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5i, h5p, h5s, h5t

from tango_safeloader.errors import HandleError, Refusal
from tango_safeloader.handles.families import hdf5_files
from tango_safeloader.handles.proxy import Proxy, proxy_for, unwrap
from tango_safeloader.handles.recipe import Recipe
from tango_safeloader.handles.table import Kind, Reach

_MAX_KEPT = 256
_KIND_NAMES = {h5py.Dataset: "hdf5.dataset", h5py.Datatype: "hdf5.datatype"}
_H5PY_ATTRIBUTES = {"_id", "_libver", "_dxpl", "_dcpl", "_readonly", "_cache_props", "_filters"}
_REFERENCE_TYPES = {
    "object": (h5py.ref_dtype, h5t.STD_REF_OBJ),
    "region": (h5py.regionref_dtype, h5t.STD_REF_DSETREG),
}


class _ObjectProxy(Proxy):
    __slots__ = ()
    _proxy_writers = frozenset(
        """__setitem__ __delitem__ create_dataset create_dataset_like create_group move resize
        create_virtual_dataset build_virtual_dataset write_direct make_scale create modify update
        pop popitem clear""".split()  # noqa: SIM905
    )

    @property
    def attrs(self) -> Any:
        return proxy_for(Recipe("hdf5.attrs", parts=(self.__copy__(),)))


class _AttributesProxy(Proxy):
    __slots__ = ()
    _proxy_writers = _ObjectProxy._proxy_writers


class _GroupProxy(_ObjectProxy):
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
        _check_sources(real)
        # A twin as the parent, or the two would form a cycle that keeps the file open.
        member = proxy_for(Recipe(_kind_name(real), {"name": name}, parts=(self.__copy__(),)))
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


def _kind_name(obj: Any) -> str:
    return next((name for cls, name in _KIND_NAMES.items() if isinstance(obj, cls)), "hdf5.group")


def _refuse_closed(identifier: Any) -> None:
    if not identifier.valid:
        raise Refusal(
            "The HDF5 file is closed.",
            "Keep it open, or let each process open it: lazy(h5py.File, path)",
        )


def _describe(obj: Any) -> Recipe:
    _refuse_closed(obj.id)
    recipe = hdf5_files.describe(obj) if isinstance(obj, h5py.File) else _describe_member(obj)
    if type(obj) in (h5py.File, h5py.Group, *_KIND_NAMES):
        return recipe
    extras = {name: value for name, value in vars(obj).items() if name not in _H5PY_ATTRIBUTES}
    return replace(recipe, cls=type(obj), parts=(*recipe.parts, extras))


def _describe_member(obj: Any) -> Recipe:
    file, name = h5py.File(obj.id), obj.name
    if name is None or file.get(name) != obj:
        raise Refusal("It has no name in its file.", "Link it first: file['name'] = obj")
    options: dict[str, Any] = {"name": name if isinstance(name, str) else list(name)}
    if isinstance(obj, h5py.Dataset) and obj.chunks:
        cache = obj.id.get_access_plist().get_chunk_cache()
        if cache != file.id.get_access_plist().get_cache()[1:]:
            options["chunk_cache"] = cache
    return Recipe(_kind_name(obj), options, parts=(hdf5_files.proxy_of(file),))


def _open(recipe: Recipe) -> Any:
    real = hdf5_files.open_file(recipe) if recipe.kind == hdf5_files.FILE else _open_member(recipe)
    if recipe.cls is not None:
        real.__class__ = recipe.cls
        vars(real).update(recipe.parts[-1])
    return real


def _open_member(recipe: Recipe) -> Any:
    parent, name = unwrap(recipe.parts[0]), recipe.options["name"]
    name = name.encode() if isinstance(name, str) else bytes(name)
    try:
        if cache := recipe.options.get("chunk_cache"):
            access = h5p.create(h5p.DATASET_ACCESS)
            access.set_chunk_cache(*cache)
            return h5py.Dataset(h5d.open(parent.id, name, access), readonly=parent.file.mode == "r")
        real = h5py.Group.__getitem__(parent, name)
    except KeyError as error:
        raise HandleError(f"{recipe.parts[0]!r} no longer has {name!r}: {error}") from None
    _check_sources(real)
    return real


def source_files(dataset: h5py.Dataset) -> list[str]:
    """The other files that a virtual dataset reads, looked for as HDF5 does."""
    folder = os.path.dirname(dataset.file.filename)
    names = {source.file_name for source in dataset.virtual_sources()} - {"."}
    found = (filter(os.path.exists, (os.path.join(folder, name), name)) for name in sorted(names))
    return [os.path.abspath(path) for paths in found if (path := next(paths, None))]


def _check_sources(obj: Any) -> None:
    """HDF5 may put fill values in place of a virtual dataset's source that it cannot open."""
    if not (isinstance(obj, h5py.Dataset) and obj.is_virtual):
        return
    if obj.file.driver == "fileobj":
        raise HandleError(
            f"The virtual dataset {obj.name} cannot reach its sources while its file is open for "
            "writing. Close the file, and open it with mode 'r'."
        )
    for path in source_files(obj):
        if not hdf5_files.can_follow(obj.file, path):
            raise HandleError(
                f"{path}, a source of the virtual dataset {obj.name}, is open for writing in "
                "another process, or is corrupt. Close it before the workers start."
            )


def _high_level(identifier: Any) -> Any:
    _refuse_closed(identifier)
    classes = {h5i.FILE: h5py.File, h5i.DATASET: h5py.Dataset, h5i.DATATYPE: h5py.Datatype}
    return classes.get(h5i.get_type(identifier), h5py.Group)(identifier)


def _accessor(name: str, cls: str, get: Any, **traits: Any) -> Kind:
    """A kind for what is reached through an attribute of a group or dataset."""

    def describe(obj: Any) -> Recipe:
        identifier = getattr(obj, "_id", obj)
        options = {"axis": obj._dimension} if name == "dimension" else {}
        return Recipe(
            f"hdf5.{name}", options, parts=(proxy_for(_describe(_high_level(identifier))),)
        )

    def open_accessor(recipe: Recipe) -> Any:
        return get(unwrap(recipe.parts[0]), **recipe.options)

    return Kind(f"hdf5.{name}", cls, describe, open_accessor, **{**_TRAITS, **traits})


def _convert_reference(flavour: str, value: Any) -> Any:
    """Between a reference and its bytes. h5py converts only on the way into and out of a file."""
    dtype, stored_type = _REFERENCE_TYPES[flavour]
    with h5py.File(io.BytesIO(), "w") as scratch:
        cell = scratch.create_dataset("cell", (1,), dtype)
        raw = np.zeros(1, f"V{stored_type.get_size()}")
        if isinstance(value, bytes):
            raw[0] = value
            cell.id.write(h5s.ALL, h5s.ALL, raw, stored_type)
            return cell[0]
        cell[0] = value
        cell.id.read(h5s.ALL, h5s.ALL, raw, stored_type)
        return raw.tobytes()


def _reference(flavour: str, cls: type) -> Kind:
    name = f"hdf5.{flavour}_reference"
    return Kind(
        name,
        cls,
        lambda reference: Recipe(name, {"bytes": _convert_reference(flavour, reference).hex()}),
        lambda recipe: _convert_reference(flavour, bytes.fromhex(recipe.options["bytes"])),
        reach=Reach.EVERYWHERE,
        eager=True,
        fork_safe=True,
        is_data=False,
    )


_TRAITS: dict[str, Any] = dict(reach=Reach.EVERYWHERE, shared=True, evictable=True, fork_safe=True)
_OBJECT: dict[str, Any] = dict(_TRAITS, describe=_describe, open=_open, subclasses=True)

KINDS = [
    Kind(hdf5_files.FILE, h5py.File, proxy=_GroupProxy, refresh=hdf5_files.refresh, **_OBJECT),
    Kind("hdf5.group", h5py.Group, proxy=_GroupProxy, **_OBJECT),
    Kind("hdf5.dataset", h5py.Dataset, proxy=_ObjectProxy, **_OBJECT),
    Kind("hdf5.datatype", h5py.Datatype, proxy=_ObjectProxy, **_OBJECT),
    _accessor("attrs", "h5py:AttributeManager", lambda obj: obj.attrs, proxy=_AttributesProxy),
    _accessor("dimensions", "h5py._hl.dims:DimensionManager", lambda obj: obj.dims),
    _accessor("dimension", "h5py._hl.dims:DimensionProxy", lambda obj, axis: obj.dims[axis]),
    # Low-level identifiers go straight to C code, so they come back as real ones.
    _accessor("file_id", "h5py.h5f:FileID", lambda obj: obj.id, eager=True),
    _accessor("group_id", "h5py.h5g:GroupID", lambda obj: obj.id, eager=True),
    _accessor("dataset_id", "h5py.h5d:DatasetID", lambda obj: obj.id, eager=True),
    _reference("object", h5py.Reference),
    _reference("region", h5py.RegionReference),
]
