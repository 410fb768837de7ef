"""Every file that a dataset's values come from, so that a step's id can follow them."""

import os
from collections.abc import Iterable, Iterator

import h5py

from tango_safeloader._dataset.files.lookup import find_object, opened
from tango_safeloader._handles.custom import lazy
from tango_safeloader._hdf5.external_files import LINK_PREFIX, find_file, virtual_sources
from tango_safeloader._hdf5.io.remote.credentials import is_url

_MAX_LINKS = 16  # HDF5 follows no more either.


def files_behind(path: str, names: Iterable[str]) -> list[str]:
    """The file, and those that its objects read by links, as virtual sources or as storage."""
    if is_url(path):  # The survey has refused whatever leads to another file.
        return [path]
    path, found = os.path.abspath(path), []
    with opened(lazy(h5py.File, path)) as file:
        for name in names:
            find_object(file, name, path, "dataset")
            found += _behind(file, path, name, set())
    return list(dict.fromkeys(found)) or [path]


def _behind(file: h5py.File, path: str, name: str, seen: set[tuple[str, str]]) -> list[str]:
    seen.add((path, name))
    dataset = file.get(name)
    if dataset is None:  # A source without it fails when it is read.
        return [path]
    home = os.path.abspath(dataset.file.filename) if dataset.file != file else path
    found = [path, *_linked_files(file, name), home]
    if not isinstance(dataset, h5py.Dataset):
        return found
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or "")
    stored = (os.path.join(prefix, entry[0]) for entry in dataset.external or ())
    found += map(os.path.abspath, filter(os.path.exists, stored))
    for _, source_path, source_name in virtual_sources(dataset) if dataset.is_virtual else ():
        if source_path and (source_path, source_name) not in seen:
            with opened(lazy(h5py.File, source_path)) as source:
                found += _behind(source, source_path, source_name, seen)
    return found


def _linked_files(group: h5py.Group, name: str, depth: int = 0) -> Iterator[str]:
    """The files that external links pass through on the way to ``name``."""
    group = group["/"] if name.startswith("/") else group
    for part in filter(lambda part: part not in ("", "."), name.split("/")):
        link = group.get(part, getlink=True)
        if isinstance(link, h5py.SoftLink) and depth < _MAX_LINKS:
            yield from _linked_files(group, link.path, depth + 1)
        elif isinstance(link, h5py.ExternalLink) and depth < _MAX_LINKS:
            target = find_file(link.filename, group.file.filename, LINK_PREFIX)
            if target:
                yield target
                with opened(lazy(h5py.File, target)) as file:
                    yield from _linked_files(file, link.path, depth + 1)
        group = group[part]
