"""Everything that h5py hands out. Views such as ``astype`` hold one of these, so need no entry."""

import io
import os
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5i, h5p, h5s, h5t

from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.kinds import hdf5_files
from tango_safeloader._handles.kinds.hdf5_proxies import (
    KIND_NAMES,
    AttributesProxy,
    DatasetProxy,
    GroupProxy,
    ObjectProxy,
    kind_name,
)
from tango_safeloader._handles.proxy import proxy_for, unwrap
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._hdf5.external_files import VIRTUAL_PREFIX, require_sources
from tango_safeloader._util.errors import HandleError, Refusal

_H5PY_ATTRIBUTES = {"_id", "_libver", "_dxpl", "_dcpl", "_readonly", "_cache_props", "_filters"}
_H5PY_ATTRIBUTES.add("_stored")  # The patch of h5py adds this one in workers.
_REFERENCE_TYPES = {
    "object": (h5py.ref_dtype, h5t.STD_REF_OBJ),
    "region": (h5py.regionref_dtype, h5t.STD_REF_DSETREG),
}


def _refuse_closed(identifier: Any) -> None:
    if not identifier.valid:
        raise Refusal(
            "The HDF5 file is closed.",
            "Keep it open, or let each process open it: lazy(h5py.File, path)",
        )


def _describe(obj: Any) -> Recipe:
    _refuse_closed(obj.id)
    recipe = hdf5_files.describe(obj) if isinstance(obj, h5py.File) else _describe_member(obj)
    if type(obj) in (h5py.File, h5py.Group, *KIND_NAMES):
        return recipe
    extras = {name: value for name, value in vars(obj).items() if name not in _H5PY_ATTRIBUTES}
    return replace(recipe, cls=type(obj), parts=(*recipe.parts, extras))


def _describe_member(obj: Any) -> Recipe:
    file, name = h5py.File(obj.id), obj.name
    if name is None or not _is_named(file, name, obj):
        raise Refusal("It has no name in its file.", "Link it first: file['name'] = obj")
    options: dict[str, Any] = {"name": name if isinstance(name, str) else list(name)}
    if isinstance(obj, h5py.Dataset) and obj.chunks:
        cache = obj.id.get_access_plist().get_chunk_cache()
        if cache != file.id.get_access_plist().get_cache()[1:]:
            options["chunk_cache"] = cache
    if isinstance(obj, h5py.Dataset):
        options |= _prefixes(obj)
    return Recipe(kind_name(obj.__class__), options, parts=(hdf5_files.proxy_of(file),))


def _is_named(file: h5py.File, name: str | bytes, obj: Any) -> bool:
    """Compared by address, as HDF5 will not open a dataset twice with different prefixes."""
    try:
        named = h5g.get_objinfo(file.id, name.encode() if isinstance(name, str) else name)
    except (KeyError, RuntimeError, ValueError, OSError):
        return False
    held = h5g.get_objinfo(obj.id)
    return (named.fileno, named.objno) == (held.fileno, held.objno)


def _prefixes(dataset: h5py.Dataset) -> dict[str, str]:
    """The folders in which this dataset was told to look for its sources or its raw files."""
    access, found = dataset.id.get_access_plist(), {}
    for name, variable, used in (
        ("virtual_prefix", VIRTUAL_PREFIX, dataset.is_virtual),
        ("efile_prefix", "HDF5_EXTFILE_PREFIX", dataset.external),
    ):
        prefix = os.fsdecode(getattr(access, f"get_{name}")() or "") if used else ""
        inherited = os.environ.get(variable, "")  # Other processes have the variable too.
        if prefix and prefix != inherited and not inherited.startswith("${ORIGIN}"):
            found[name] = os.path.abspath(prefix)
    return found


def _open(recipe: Recipe) -> Any:
    real = hdf5_files.open_file(recipe) if recipe.kind == hdf5_files.FILE else _open_member(recipe)
    if recipe.cls is not None:
        real.__class__ = recipe.cls
        vars(real).update(recipe.parts[-1])
    return real


def _open_member(recipe: Recipe) -> Any:
    parent, name = unwrap(recipe.parts[0]), recipe.options["name"]
    name = name.encode() if isinstance(name, str) else bytes(name)
    access = h5p.create(h5p.DATASET_ACCESS)
    if cache := recipe.options.get("chunk_cache"):
        access.set_chunk_cache(*cache)
    for option in recipe.options.keys() & {"virtual_prefix", "efile_prefix"}:
        getattr(access, f"set_{option}")(os.fsencode(recipe.options[option]))
    try:
        if len(recipe.options) > 1:
            identifier = h5d.open(parent.id, name, access)
            real = h5py.Dataset(identifier, readonly=parent.file.mode == "r")
        else:
            real = h5py.Group.__getitem__(parent, name)
    except KeyError as error:
        raise HandleError(f"{recipe.parts[0]!r} no longer has {name!r}: {error}") from None
    require_sources(real)
    return real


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
        audience=Audience.EVERYWHERE,
        eager=True,
        is_data=False,
    )


def _is_being_written(identifier: Any) -> bool:
    """Even a read may flush a writer's caches, which forked workers would each have a copy of."""
    if not identifier.valid:
        return False
    file = h5py.h5i.get_file_id(identifier)
    return bool(file.get_intent() & h5py.h5f.ACC_RDWR) and h5py.File(file).driver != "core"


_IDENTIFIER: dict[str, Any] = dict(eager=True, unsafe_after_fork=_is_being_written)
_TRAITS: dict[str, Any] = dict(audience=Audience.EVERYWHERE, shared=True, evictable=True)
_OBJECT: dict[str, Any] = dict(_TRAITS, describe=_describe, open=_open, subclasses=True)

KINDS = [
    Kind(hdf5_files.FILE, h5py.File, proxy=GroupProxy, refresh=hdf5_files.refresh, **_OBJECT),
    Kind("hdf5.group", h5py.Group, proxy=GroupProxy, **_OBJECT),
    Kind("hdf5.dataset", h5py.Dataset, proxy=DatasetProxy, **_OBJECT),
    Kind("hdf5.datatype", h5py.Datatype, proxy=ObjectProxy, **_OBJECT),
    _accessor("attrs", "h5py:AttributeManager", lambda obj: obj.attrs, proxy=AttributesProxy),
    _accessor("dimensions", "h5py._hl.dims:DimensionManager", lambda obj: obj.dims),
    _accessor("dimension", "h5py._hl.dims:DimensionProxy", lambda obj, axis: obj.dims[axis]),
    # Low-level identifiers go straight to C code, so they come back as real ones.
    _accessor("file_id", "h5py.h5f:FileID", lambda obj: obj.id, **_IDENTIFIER),
    _accessor("group_id", "h5py.h5g:GroupID", lambda obj: obj.id, **_IDENTIFIER),
    _accessor("dataset_id", "h5py.h5d:DatasetID", lambda obj: obj.id, **_IDENTIFIER),
    _reference("object", h5py.Reference),
    _reference("region", h5py.RegionReference),
]
