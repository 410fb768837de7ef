"""Finding groups and datasets in a file, with errors that say what it does hold."""

import os
import posixpath
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import h5py
import xxhash

from tango_safeloader._dataset.files.paths import file_identity, natural_order, path_shown
from tango_safeloader._handles.proxy import unwrap
from tango_safeloader._hdf5.hdf5_file import HDF5File
from tango_safeloader._util.errors import HandleError, InputError, did_you_mean

_NAMES_SHOWN = 20
_NAMES_SEARCHED = 5_000
_WRITERS_OWN = ("#refs#", "#subsystem#", "_i_", "_p_")
"""How the names begin of groups in which MATLAB and PyTables keep their own records."""


@contextmanager
def opened(file: Any) -> Iterator[h5py.File]:
    """The real file behind a proxy, let go of afterwards so that the user may write to it."""
    try:
        with naming_damage(path_shown(file)):
            yield unwrap(file)
    except (HandleError, InputError) as error:
        # A notebook keeps the last traceback, whose frames hold objects of the file.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, InputError):
            raise
        raise InputError(str(error)) from None
    finally:
        release(file)


@contextmanager
def naming_damage(path: str) -> Iterator[None]:
    """h5py reports damage with any of these classes, and without the file's name."""
    try:
        yield
    except (HandleError, InputError):
        raise
    except (OSError, RuntimeError, KeyError, ValueError, TypeError) as error:
        raise HandleError(f"Cannot read {path}, which may be damaged. h5py says: {error}") from None


def release(proxy: Any) -> None:
    """Let go of a proxy's file. Unlike ``close()``, this does not open it first."""
    proxy._proxy_slot.release()


def place(path: str, group: str) -> str:
    return path if group == "/" else f"group {group!r} of {path}"


def full_name(group: str, name: str) -> str:
    """The name from the root. Unlike ``normpath``, it keeps "..", which HDF5 takes literally."""
    parts = posixpath.join(group, name).split("/")
    return "/" + "/".join(part for part in parts if part not in ("", "."))


def find_groups(file: HDF5File, patterns: Sequence[str], path: str) -> list[str]:
    """The full name of each group that the patterns match, once."""
    found: list[str] = []
    for pattern in (full_name("/", pattern) for pattern in patterns):
        # A name may itself hold brackets or stars.
        matches = [pattern] if file.is_group(pattern) else _glob(file, "/", pattern.split("/")[1:])
        before = len(found)
        found += sorted(matches, key=natural_order)
        if len(found) == before:
            raise _no_group(file.real(), pattern, path)
    return list(dict.fromkeys(found))


def object_identity(file: h5py.File, name: str, own: Any) -> tuple[Any, Any]:
    """The file that holds an object, and its address there, whichever link ``name`` goes through.

    ``own`` is the ``file_identity`` of ``file``.
    """
    info = h5py.h5g.get_objinfo(file.id, name.encode())
    if info.fileno != file.id.fileno:
        own = file_identity(os.path.abspath(file[name].file.filename))
    return own, info.objno


def identity_of_places(places: list[tuple[Any, Any]]) -> int:
    """One number for some results of ``object_identity``."""
    return xxhash.xxh3_64_intdigest(repr(places).encode())


def _glob(file: HDF5File, group: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        yield group
    elif parts[0] == "**":
        below: list[str] = []
        file.real()[group].visit(below.append)  # Each object once, even if links form a cycle.
        for name in (group, *(full_name(group, name) for name in below if type(name) is str)):
            if file.is_group(name) and not any(map(_is_writers_own, name.split("/"))):
                yield from _glob(file, name, parts[1:])
    else:
        for name in _matching_members(file, group, parts[0]):
            if file.is_group(name):
                yield from _glob(file, name, parts[1:])
            elif file.layout(name) is None and file.real().get(name) is None:
                find_object(file.real(), name, file.path)  # A broken link may be a lost episode.


def _matching_members(file: HDF5File, group: str, pattern: str) -> list[str]:
    if not any(character in pattern for character in "*?["):
        return [name] if file.is_group(name := full_name(group, pattern)) else []
    matches = []
    for member in file.members(group):
        name = member if isinstance(member, str) else member.decode(errors="replace")
        if name == pattern or (fnmatchcase(name, pattern) and not _is_writers_own(name)):
            if name != member:
                raise InputError(f"{member!r} in {place(file.path, group)} is not a UTF-8 name.")
            matches.append(full_name(group, name))
    return matches


def _is_writers_own(name: str) -> bool:
    return name.startswith(_WRITERS_OWN)


def _no_group(file: h5py.File, pattern: str, path: str) -> InputError:
    if isinstance(file.get(pattern), h5py.Dataset):
        return InputError(f"groups: {pattern!r} in {path} is a dataset, not a group.")
    names = [f"/{name}" for name in _names(file, h5py.Group)]
    hint = did_you_mean(pattern, names)
    return InputError(
        f"groups: nothing in {path} matches {pattern!r}.{hint} {listing(names, 'groups')}"
    )


def find_object(group: h5py.Group, name: str, where: str, what: str = "object") -> h5py.HLObject:
    """The member ``name`` of a group, whose place ``where`` gives for messages."""
    found = group.get(name)
    if found is not None:
        return found
    link = group.get(name, getlink=True) if name in group else None
    if isinstance(link, (h5py.SoftLink, h5py.ExternalLink)):
        raise InputError(f"{name!r} in {where} is a link that leads nowhere: {link!r}.")
    if link is not None:
        return group[name]  # It is there but damaged, and h5py says how.
    names = _names(group["/"] if name.startswith("/") else group, h5py.Dataset)
    hint = did_you_mean(name.lstrip("/"), names)
    raise InputError(f"{where} has no {what} {name!r}.{hint} {listing(names, 'datasets')}")


def find_dataset(group: h5py.Group, name: str, where: str) -> h5py.Dataset:
    found = find_object(group, name, where, "dataset")
    if isinstance(found, h5py.Group):
        names = [f"{name.rstrip('/')}/{inner}" for inner in _names(found, h5py.Dataset)]
        raise InputError(
            f"{name!r} in {where} is a group, not a dataset. {listing(names, 'datasets')}"
        )
    if not isinstance(found, h5py.Dataset):
        raise InputError(f"{name!r} in {where} is a named type, not a dataset.")
    return found


def _names(group: h5py.Group, kind: type) -> list[str]:
    """The first names of one kind of object, at any depth below a group."""
    names: list[str] = []

    def collect(name: str, member: Any) -> bool | None:
        if isinstance(member, kind):
            names.append(str(name))
        return len(names) >= _NAMES_SEARCHED or None

    group.visititems(collect)
    return names


def listing(names: Iterable[str], what: str) -> str:
    names = sorted(names, key=natural_order)
    if not names:
        return f"It holds no {what}."
    more = " and more" if len(names) > _NAMES_SHOWN else ""
    return f"It holds the {what} {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}."
