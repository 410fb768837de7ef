"""The other files that a dataset's rows come from."""

import os
from collections.abc import Iterable, Iterator

import h5py

from tango_safeloader.datasets.lookup import find_dataset, opened
from tango_safeloader.handles import lazy
from tango_safeloader.handles.families.hdf5_sources import source_files

_MAX_LINKS = 16  # HDF5 follows no more either.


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
