"""From what the user wrote to the files that will be read."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import h5py

from tango_safeloader.errors import InputError, MissingFileError, Refusal, did_you_mean
from tango_safeloader.handles import lazy
from tango_safeloader.handles.families import hdf5_files
from tango_safeloader.handles.families.hdf5_objects import source_files
from tango_safeloader.handles.proxy import is_proxy, unwrap
from tango_safeloader.handles.stamps import path_of
from tango_safeloader.hdf5.layout import find_dataset, opened

_MAX_LINKS = 16  # HDF5 follows no more either.


def expand_paths(paths: Any) -> list[str]:
    """The absolute path of each file in a path, a glob, an open file or a list of those."""
    return [entry if isinstance(entry, str) else _path_of_open(entry) for entry in _expand(paths)]


def file_proxies(paths: Any) -> list[Any]:
    """An unopened proxy for each file. Unlike a path, it can also stand for a file in memory."""
    return [_proxy(entry) for entry in _expand(paths)]


def files_behind(path: str, names: Iterable[str]) -> list[str]:
    """The file, and those that its datasets read by links, as virtual sources or as storage."""
    found = {}
    for name in names:
        with opened(lazy(h5py.File, path)) as file:
            find_dataset(file, name, path)
        found.update(dict.fromkeys(_behind(os.path.abspath(path), name, set())))
    return list(found) or [os.path.abspath(path)]


def _behind(path: str, name: str, seen: set[tuple[str, str]]) -> list[str]:
    if (path, name) in seen:
        return []
    seen.add((path, name))
    with opened(lazy(h5py.File, path)) as file:
        dataset = file.get(name)
        if not isinstance(dataset, h5py.Dataset):  # A virtual dataset fills in for such a source.
            return [path]
        home = os.path.abspath(dataset.file.filename) if dataset.file != file else path
        found = [path, *_linked_files(file, name), home]
        prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or "")
        stored = (os.path.join(prefix, entry[0]) for entry in dataset.external or ())
        found += map(os.path.abspath, filter(os.path.exists, stored))
        sources = []
        if dataset.is_virtual:
            others = source_files(dataset)
            for source in dataset.virtual_sources():
                base = os.path.basename(source.file_name)
                matches = [other for other in others if os.path.basename(other) == base]
                sources += [(at, source.dset_name) for at in ([home] if base == "." else matches)]
    for source_path, source_name in sources:
        found += _behind(source_path, source_name, seen)
    return found


def _linked_files(group: h5py.Group, name: str, depth: int = 0) -> Iterator[str]:
    """The files that external links pass through on the way to ``name``."""
    group = group["/"] if name.startswith("/") else group
    for part in filter(lambda part: part not in ("", "."), name.split("/")):
        link = group.get(part, getlink=True)
        if isinstance(link, h5py.SoftLink) and depth < _MAX_LINKS:
            yield from _linked_files(group, link.path, depth + 1)
        elif isinstance(link, h5py.ExternalLink) and depth < _MAX_LINKS:
            beside = os.path.join(os.path.dirname(group.file.filename), link.filename)
            if target := next(filter(os.path.isfile, (beside, link.filename)), None):
                yield os.path.abspath(target)
                with opened(lazy(h5py.File, target)) as file:
                    yield from _linked_files(file, link.path, depth + 1)
        group = group[part]


def _expand(paths: Any) -> list[Any]:
    single = isinstance(paths, (str, bytes, Mapping)) or not isinstance(paths, Iterable)
    entries = [paths] if single else list(paths)
    if not entries:
        raise InputError(f"paths is empty: {paths!r}. Give at least one HDF5 file.")
    return [match for entry in entries for match in _matches(entry)]


def _matches(entry: Any) -> list[Any]:
    if isinstance(entry, h5py.File):
        return [entry]
    if not isinstance(entry, (str, bytes, os.PathLike)):
        raise InputError(
            f"paths takes a path, a glob, an open h5py.File or a list of those; got {entry!r}."
        )
    written = os.fsdecode(entry)
    pattern = os.path.expanduser(written)
    path = os.path.abspath(pattern)
    if os.path.isfile(path):  # Before globbing, as a name may hold brackets.
        return [path]
    if os.path.isdir(path):
        example = os.path.join(written, "*.h5")
        raise InputError(f"{written!r} is a folder. Name the files in it: {example!r}")
    # The folder's own name may hold brackets too.
    folder = os.path.dirname(pattern)
    while folder != os.path.dirname(folder) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    matches = glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)
    if files := sorted(map(os.path.abspath, filter(os.path.isfile, matches))):
        return files
    if any(character in pattern for character in "*?["):
        raise MissingFileError(f"No file matches {path}.")
    try:
        hint = did_you_mean(os.path.basename(path), os.listdir(os.path.dirname(path)))
    except OSError:
        hint = ""
    raise MissingFileError(f"There is no file {path}.{hint}")


def _proxy(entry: Any) -> Any:
    if isinstance(entry, str):
        return lazy(h5py.File, entry)
    if is_proxy(entry):
        return entry
    _refuse_closed(entry)
    try:
        return hdf5_files.proxy_of(entry)
    except Refusal as refusal:
        raise InputError(f"Cannot use {entry!r}. {refusal}") from None


def _path_of_open(file: h5py.File) -> str:
    file = unwrap(file)
    _refuse_closed(file)
    try:
        return path_of(file.filename, file.id.get_vfd_handle() if file.driver == "sec2" else None)
    except Refusal:
        raise InputError(f"{file!r} has no path on disk.") from None


def _refuse_closed(file: h5py.File) -> None:
    if not file:
        raise InputError("paths holds a closed HDF5 file. Give its path, or keep it open.")
