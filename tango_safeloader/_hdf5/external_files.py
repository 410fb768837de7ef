"""The other files that an HDF5 dataset reads, found as HDF5 finds them.

Where HDF5 cannot open a virtual dataset's source, or an external file is too short, it gives fill
values and no error.
"""

import itertools
import operator
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h5py
import numpy as np
from h5py import h5f, h5s

from tango_safeloader._util.file_errors import HandleError

VIRTUAL_PREFIX, LINK_PREFIX = "HDF5_VDS_PREFIX", "HDF5_EXT_PREFIX"
_SAME_FILE = "."


def find_file(name: str, named_in: str, variable: str, prefix: str = "") -> str | None:
    """The file that HDF5 opens for a source or link ``name`` that is stored in ``named_in``.

    ``variable`` and ``prefix`` are the folders from the environment and from the access list.
    """
    candidates = [name] if os.path.isabs(name) else []
    name = os.path.basename(name) if candidates else name
    folders = filter(None, [*os.environ.get(variable, "").split(os.pathsep), prefix])
    beside, beside_target = os.path.dirname(named_in), os.path.dirname(os.path.realpath(named_in))
    candidates += [os.path.join(folder, name) for folder in (*folders, beside, "", beside_target)]
    return next(map(os.path.abspath, filter(os.path.isfile, candidates)), None)


def path_of_file(file: h5py.File) -> str:
    """Its absolute path, though it may have been opened in another working directory."""
    path = os.path.abspath(file.filename)
    if file.driver == "sec2" and not os.path.isabs(file.filename):
        with suppress(OSError):
            held = os.readlink(f"/proc/self/fd/{file.id.get_vfd_handle()}")
            return path if held == os.path.realpath(path) else held
    return path


def virtual_sources(dataset: h5py.Dataset) -> Iterator[tuple[str, str | None, str]]:
    """Each source's file as it is named, the path of that file if it exists, and its dataset."""
    home, mappings = path_of_file(dataset.file), dataset.id.get_create_plist()
    prefix = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix() or "")
    named = dict.fromkeys(
        (mappings.get_virtual_filename(index), mappings.get_virtual_dsetname(index))
        for index in range(mappings.get_virtual_count())
    )
    for patterns in named:
        numbered = _for_block(patterns, 0) != _for_block(patterns, 1)
        for block in itertools.count() if numbered else [0]:
            file, name = _for_block(patterns, block)
            path = home if file == _SAME_FILE else find_file(file, home, VIRTUAL_PREFIX, prefix)
            # The first numbered source that does not exist is the dataset's end.
            if numbered and not (path and _holds(dataset, path, name)):
                break
            yield file, path, name


def require_sources(obj: Any, seen: set[tuple[str, str]] | None = None) -> None:
    """Raise ``HandleError`` if ``obj`` is a dataset with values in a file that cannot be read."""
    # A dataset that has a place in ``_hdf5`` is stored in its own file.
    if not isinstance(obj, h5py.Dataset) or getattr(obj, "_stored", None):
        return
    if not obj.is_virtual:
        return _require_raw_files(obj)
    seen = set() if seen is None else seen
    subject = f"the virtual dataset {obj.name!r} in {path_of_file(obj.file)}"
    sources = list(virtual_sources(obj))
    if obj.file.driver == "fileobj" and any(file != _SAME_FILE for file, *_ in sources):
        raise HandleError(
            f"The virtual dataset {obj.name} cannot reach its sources while its file is open for "
            "writing, or is read through a file object. Open the file by its path, with mode 'r'."
        )
    _make_hdf5_open_sources(obj)
    # Under SWMR, the sources may still be growing into their places.
    needed = {} if obj.file.swmr_mode else _shapes_needed(obj)
    for file, path, name in sources:
        if path is None:
            raise HandleError(
                f"{file}, a source of {subject}, cannot be found, so HDF5 would give fill values. "
                f"Put it beside that file, or name its folder in {VIRTUAL_PREFIX}."
            )
        if (path, name) not in seen:
            seen.add((path, name))
            source = (obj.file if file == _SAME_FILE else _open_source(obj, path)).get(name)
            if not isinstance(source, h5py.Dataset):
                raise HandleError(
                    f"{path}, a source of {subject}, has no dataset {name!r}, so HDF5 would give "
                    "fill values."
                )
            least = needed.get((file, name), ())
            if any(map(operator.gt, least, source.shape or ())):
                raise HandleError(
                    f"{name!r} in {path}, a source of {subject}, has shape {source.shape} but is "
                    f"mapped as at least {least}, so HDF5 would give values that are not its own."
                )
            require_sources(source, seen)


def _shapes_needed(dataset: h5py.Dataset) -> dict[tuple[str, ...], tuple[int, ...]]:
    """By each source's file and name, the least shape that holds the parts which are mapped."""
    mappings = dataset.id.get_create_plist()
    needed: dict[tuple[str, ...], tuple[int, ...]] = {}
    for index in range(mappings.get_virtual_count()):
        with suppress(OSError, RuntimeError, ValueError, TypeError):  # An empty or endless mapping.
            space = mappings.get_virtual_srcspace(index)
            # HDF5 itself refuses a source of another size that is mapped whole.
            if space.get_select_type() == h5s.SEL_HYPERSLABS and space.get_select_npoints() > 0:
                names = mappings.get_virtual_filename(index), mappings.get_virtual_dsetname(index)
                key, last = tuple(_for_block(names, 0)), space.get_select_bounds()[1]
                shape = tuple(place + 1 for place in last)
                if max(shape) < h5s.UNLIMITED:
                    needed[key] = tuple(map(max, shape, needed.get(key, shape)))
    return needed


def _require_raw_files(dataset: h5py.Dataset) -> None:
    """Past the end of an external file, HDF5 gives zeros. It does report one that is missing."""
    if not (parts := dataset.external) or dataset.dtype.hasobject:
        return
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or "")
    left = (dataset.size or 0) * dataset.id.get_type().get_size()
    for name, offset, size in parts:
        path, used = os.path.join(prefix, name), min(size, left)
        left -= used
        if used and os.path.isfile(path) and (found := os.path.getsize(path)) < offset + used:
            raise HandleError(
                f"{path} has {found:,} bytes, but the dataset {dataset.name!r} in "
                f"{path_of_file(dataset.file)} needs {offset + used:,} of it, so HDF5 would give "
                "zeros. Restore that file, or write the rest of the dataset."
            )


def _for_block(patterns: tuple[str, ...], block: int) -> list[str]:
    """In the name of a source, ``%b`` stands for the number of a block, and ``%%`` for ``%``."""
    values = {"%b": str(block), "%%": "%"}
    return [re.sub("%[b%]", lambda match: values[match[0]], name) for name in patterns]


def _holds(dataset: h5py.Dataset, path: str, name: str) -> bool:
    file = dataset.file
    return name in (file if path == path_of_file(file) else _open_source(dataset, path))


def _open_source(dataset: h5py.Dataset, path: str) -> h5py.File:
    """With the settings of the dataset's own file, which is how HDF5 opens it."""
    file = dataset.file.id
    flags = h5f.ACC_RDONLY | (file.get_intent() & h5f.ACC_SWMR_READ)
    try:
        return h5py.File(h5f.open(os.fsencode(path), flags, file.get_access_plist()))
    except OSError as error:
        raise HandleError(
            f"{path}, a source of the virtual dataset {dataset.name}, cannot be opened. It may be "
            "open for writing in another process, or corrupt; or `ulimit -n` may be too low, as "
            f"HDF5 keeps every source open. HDF5 says: {error}"
        ) from None


def _make_hdf5_open_sources(dataset: h5py.Dataset) -> None:
    """Read one value of each source. HDF5 then keeps it open, so it cannot go missing later."""
    mappings, space = dataset.id.get_create_plist(), dataset.id.get_space()
    if not dataset.shape or dataset.dtype.hasobject:
        return
    space.select_none()
    for index in range(mappings.get_virtual_count()):
        with suppress(OSError, RuntimeError, ValueError, TypeError):  # An empty or endless mapping.
            first = mappings.get_virtual_vspace(index).get_select_bounds()[0]
            if all(place < size for place, size in zip(first, dataset.shape, strict=True)):
                space.select_hyperslab(first, (1,) * len(first), op=h5s.SELECT_OR)
    values = np.empty(space.get_select_npoints(), dataset.dtype)
    with suppress(OSError, RuntimeError, TypeError):  # A damaged chunk fails when it is wanted.
        dataset.id.read(h5s.create_simple(values.shape[:1]), space, values)
