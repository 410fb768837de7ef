"""Memory maps and views of them, which travel by reference.

A view's recipe holds its map as a part, so pickle's memo gives all the views of one map one map
on the other side too.
"""

import errno
import mmap
import os
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from tango_safeloader._handles import held_files
from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.proxy import reduction
from tango_safeloader._handles.recipe import Recipe, bound_for_process
from tango_safeloader._hdf5.io.identity import Stamp
from tango_safeloader._util.errors import Refusal

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


@dataclass(frozen=True)
class _Extent:
    """The part of a file that a map shows."""

    path: str
    inode: int
    offset: int
    length: int
    shared: bool
    writable: bool
    is_memory: bool = False
    """Whether it is a ``SharedMemory`` block, which is there for other processes to write to."""

    def is_current(self) -> bool:
        try:
            status = os.stat(self.path)
        except OSError:
            return False
        return status.st_ino == self.inode and self.offset + self.length <= status.st_size

    def recipe(self, copy_on_write: bool, position: int = 0) -> Recipe:
        stamp = Stamp.of(self.path, changing=self.shared and self.writable)
        options = {"offset": self.offset, "length": self.length, "position": position}
        if self.is_memory and bound_for_process():
            options["write"] = True
        return Recipe("map.mmap", {**options, "copy_on_write": copy_on_write}, (stamp,))

    def __reduce__(self) -> tuple[Any, ...]:
        return reduction(self.recipe(copy_on_write=True))


_extents: "weakref.WeakKeyDictionary[mmap.mmap, _Extent]" = weakref.WeakKeyDictionary()
_extents_by_region: "weakref.WeakValueDictionary[Any, _Extent]" = weakref.WeakValueDictionary()


def _address(buffer: Any) -> int:
    array = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
    return array.__array_interface__["data"][0]


def _locate(mapped: mmap.mmap, owner: Any) -> _Extent | None:
    with memoryview(mapped) as view:
        writable = not view.readonly
    address = _address(mapped)
    if region := held_files.region_at(address):
        path, offset, shared = region.path, region.offset + address - region.start, region.shared
    elif sys.platform != "linux" and os.path.isfile(getattr(owner, "filename", None) or ""):
        path, shared = os.fspath(owner.filename), owner.mode != "c"
        offset = owner.offset - owner.offset % mmap.ALLOCATIONGRANULARITY
    else:
        return None
    in_shm = os.path.dirname(path) == "/dev/shm" and not isinstance(owner, np.memmap)
    is_memory = in_shm and shared and writable
    return _Extent(path, os.stat(path).st_ino, offset, len(mapped), shared, writable, is_memory)


def _extent_of(mapped: mmap.mmap, owner: Any = None) -> _Extent | None:
    """Where a map's bytes are on disk, if they all are. ``owner`` is its ``np.memmap``."""
    extent = _extents.get(mapped)
    if extent is None or extent.length != len(mapped) or not extent.is_current():
        extent = _locate(mapped, owner)
        if extent is None or not extent.is_current():
            return None
        _extents[mapped] = extent
    private = extent.writable and not extent.shared
    return None if private and held_files.may_be_modified(_address(mapped), len(mapped)) else extent


def _describe_mmap(mapped: mmap.mmap) -> Recipe:
    if mapped.closed:
        raise Refusal("The memory map is closed.", "Keep it open, or drop the attribute.")
    if extent := _extent_of(mapped):
        return extent.recipe(extent.writable, mapped.tell())
    raise Refusal(
        "No file can be found that holds this map's bytes: it is anonymous, its file was deleted, "
        "or it is a modified private copy.",
        "Use np.memmap on a file that stays in place, or store bytes(map).",
    )


def _open_mmap(recipe: Recipe) -> mmap.mmap:
    offset, length = recipe.options["offset"], recipe.options["length"]
    access = mmap.ACCESS_COPY if recipe.options["copy_on_write"] else mmap.ACCESS_READ
    if is_memory := recipe.options.get("write", False):
        access = mmap.ACCESS_WRITE
    with open(recipe.files[0].path, "r+b" if is_memory else "rb", buffering=0) as file:
        try:
            mapped = mmap.mmap(file.fileno(), length, access=access, offset=offset)
        except OSError as error:
            if error.errno != errno.ENOMEM or access != mmap.ACCESS_COPY or sys.platform != "linux":
                raise
            # Linux will not promise room for a private copy of a file larger than its memory.
            flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
            mapped = mmap.mmap(file.fileno(), length, flags, offset=offset)
        inode = os.fstat(file.fileno()).st_ino
    mapped.seek(recipe.options["position"])
    traits = access != mmap.ACCESS_COPY, access != mmap.ACCESS_READ, is_memory
    _extents[mapped] = _Extent(recipe.files[0].path, inode, offset, length, *traits)
    return mapped


def _describe_array(array: np.ndarray) -> Recipe | None:
    owner: Any = array
    base = array.base
    while not isinstance(base, mmap.mmap):
        if base is None:
            return None
        if isinstance(base, memoryview):
            owner, base = base, base.obj
        elif isinstance(base, np.ndarray) or type(base).__name__ == "DummyArray":
            owner, base = base, base.base  # as_strided() puts a DummyArray between the two.
        else:
            return None
    if base.closed or not array.size or array.dtype.hasobject or not _extent_of(base, owner):
        return None  # Then pickle copies its values.
    options = {
        "offset": _address(array) - _address(base),  # A slice inherits ``offset`` unchanged.
        "shape": array.shape,
        "strides": array.strides,
        "writeable": bool(array.flags.writeable),
    }
    if isinstance(array, np.memmap):
        options["file_offset"] = array.offset
        return Recipe("map.memmap", options, parts=(base, array.dtype))
    return Recipe("map.array", options, parts=(base, array.dtype))


def _open_array(recipe: Recipe) -> np.ndarray:
    (mapped, dtype), options = recipe.parts, recipe.options
    if isinstance(mapped, _Extent):  # The recipe has not been through a pickle.
        mapped = _open_mmap(mapped.recipe(copy_on_write=True))
    cls = np.memmap if recipe.kind == "map.memmap" else np.ndarray
    array: Any = np.ndarray.__new__(
        cls, options["shape"], dtype, mapped, options["offset"], options["strides"]
    )
    if not options["writeable"]:
        array.flags.writeable = False
    if cls is np.memmap:
        extent = _extents[mapped]
        array._mmap, array.filename, array.offset = mapped, extent.path, options["file_offset"]
        array.mode = "c" if extent.writable else "r"
    return array


def recipe_for_memory(address: int, nbytes: int) -> Recipe | None:
    """A recipe for a copy-on-write ``uint8`` array of this memory, if a file on disk shares it."""
    region = held_files.region_at(address) if nbytes else None
    if not region or not region.shared or region.path.startswith("/dev/shm/"):
        return None
    status = os.stat(region.path)
    length = min(region.end - region.start, status.st_size - region.offset)
    if address + nbytes > region.start + length:
        return None
    extent = _Extent(region.path, status.st_ino, region.offset, length, True, region.writable)
    extent = _extents_by_region.setdefault((region, status.st_ino, length), extent)
    options = {"offset": address - region.start, "shape": [nbytes], "strides": [1]}
    return Recipe("map.array", {**options, "writeable": True}, parts=(extent, np.dtype(np.uint8)))


def _describe_view(view: memoryview) -> Recipe:
    """cloudpickle would make bytes of it, which copies a map and loses the format and shape."""
    try:
        array = np.asarray(view)
        options = {"format": view.format, "readonly": view.readonly}
    except ValueError as error:
        raise Refusal(f"The memory view cannot be read: {error}.", "Store bytes(view).") from None
    return Recipe("map.view" if _describe_array(array) else "python.view", options, parts=(array,))


def _open_view(recipe: Recipe) -> memoryview:
    view: Any = memoryview(recipe.parts[0])
    wanted = recipe.options["format"]
    if view.format != wanted and len(wanted) == 1 and view.c_contiguous and view.nbytes:
        view = view.cast("B").cast(wanted, view.shape)
    return view.toreadonly() if recipe.options["readonly"] else view


_TRAITS: dict[str, Any] = dict(eager=True)

KINDS = [
    Kind("map.mmap", mmap.mmap, _describe_mmap, _open_mmap, audience=Audience.PROCESSES, **_TRAITS),
    Kind("map.memmap", np.memmap, _describe_array, _open_array, **_TRAITS),
    Kind("map.array", np.ndarray, _describe_array, _open_array, **_TRAITS),
    Kind("map.view", memoryview, _describe_view, _open_view, **_TRAITS),
    Kind("python.view", open=_open_view, is_data=False, **_TRAITS),
]
