"""From what the user wrote to the files that will be read."""

import glob
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any

import h5py

from tango_safeloader._handles.custom import lazy
from tango_safeloader._handles.kinds import hdf5_files
from tango_safeloader._handles.proxy import is_proxy, location, unwrap
from tango_safeloader._hdf5.io.identity import path_of
from tango_safeloader._hdf5.io.remote import urls
from tango_safeloader._hdf5.io.remote.credentials import is_url
from tango_safeloader._util.errors import (
    HandleError,
    InputError,
    MissingFileError,
    Refusal,
    did_you_mean,
    printable,
)

_LOOKS_AT_ONCE = 32


class ListedURL(str):
    """A public URL whose object has been looked at, and whose credentials are known."""


def parse_storage_options(given: Any) -> Mapping[str, Any] | None:
    if given is not None and not isinstance(given, Mapping):
        raise InputError("storage_options must be an object of options for fsspec.")
    return given


def expand_paths(paths: Any) -> list[str]:
    """The absolute path of each file in a path, a glob, an open file or a list of those."""
    return [
        entry if isinstance(entry, str) else _path_of_open(entry) for entry in list_files(paths)
    ]


def file_proxies(paths: Any) -> list[Any]:
    """An unopened proxy for each file. Unlike a path, it can also stand for a file in memory."""
    return [_proxy(entry) for entry in list_files(paths)]


def file_path(file: Any) -> str:
    """The path of a file's proxy, or else a description of where it is."""
    recipe = file._proxy_slot.recipe
    return recipe.files[0].path if recipe.files else location(recipe) or "a file in memory"


def path_shown(file: Any) -> str:
    return printable(file_path(file), one_line=True)


def list_files(paths: Any, by_number: bool = False, storage_options: Any = None) -> list[Any]:
    """Each file once, as a path, as a public URL or as the open file that was given.

    A glob's matches are sorted as text or, ``by_number``, with ``day2`` before ``day10``.
    """
    single = isinstance(paths, (str, bytes, Mapping)) or not isinstance(paths, Iterable)
    entries = [paths] if single else list(paths)
    if not entries:
        raise InputError(f"paths is empty: {paths!r}. Give at least one HDF5 file.")
    found: list[Any] = []
    objects: dict[str, Any] = {}
    for matches in (_matches(entry, storage_options) for entry in entries):
        for url in filter(is_url, matches):
            if objects.setdefault(url, urls.describe(url)) != urls.describe(url):
                raise InputError(
                    f"Two URLs differ only in their credentials, yet name two objects: {url}. "
                    "Tell them apart by another parameter, such as &part=2."
                )
        found += sorted(matches, key=natural_order) if by_number and matches[1:] else matches
    # Of a file's names, one that is no link wins: adding `latest.h5` then changes no order.
    places: dict[Any, int] = {}
    for place in sorted(range(len(found)), key=lambda place: _is_link(found[place])):
        entry = found[place]
        places.setdefault(file_identity(entry if isinstance(entry, str) else _proxy(entry)), place)
    return [found[place] for place in sorted(places.values())]


def file_identity(file: Any) -> Any:
    """What all names of a file share, by symbolic or hard links. It takes a path or a proxy."""
    path = file if isinstance(file, str) else file_path(file)
    if is_url(path):
        return path
    if not (os.path.isabs(path) and os.path.exists(path)):
        return uuid.uuid4().int  # It is in memory.
    stat = os.stat(path)
    return (stat.st_dev, stat.st_ino) if stat.st_ino else os.path.realpath(path)


def natural_order(text: str) -> list[Any]:
    """A key by which ``demo_2`` sorts before ``demo_10``."""
    pieces: list[Any] = re.split("([0-9]+)", text)
    pieces[1::2] = [
        (len(digits.lstrip("0")), digits.lstrip("0"), digits) for digits in pieces[1::2]
    ]
    return pieces


def _is_link(entry: Any) -> bool:
    return isinstance(entry, str) and os.path.islink(entry)


def _matches(entry: Any, storage_options: Any) -> list[Any]:
    if isinstance(entry, h5py.File):
        return [entry]
    if not isinstance(entry, (str, bytes, os.PathLike)):
        raise InputError(
            f"paths takes a path, a glob, an open h5py.File or a list of those; got {entry!r}."
        )
    if isinstance(entry, ListedURL):
        return [entry]
    written = os.fsdecode(entry).removeprefix("file://")
    if isinstance(entry, PurePath) and not os.path.exists(entry):  # It makes one slash of two.
        written = re.sub(r"^(\w\w+):/", r"\1://", written)
    if is_url(written):
        return _objects(written, storage_options)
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
    escaped = glob.escape(folder) + pattern[len(folder) :]
    matches = glob.glob(escaped, recursive=True)
    folders = glob.glob(os.path.dirname(escaped), recursive=True)  # As for `runs/*/data.h5`.
    for link in (path, *matches, *folders):
        if os.path.islink(link) and not os.path.exists(link):
            raise MissingFileError(
                f"{printable(link, one_line=True)} is a link that leads nowhere: there is no "
                f"{printable(os.readlink(link), one_line=True)}. Restore that, or remove the link."
            )
    if files := sorted(map(os.path.abspath, filter(os.path.isfile, matches))):
        return files
    shown = printable(path, one_line=True)
    if any(character in pattern for character in "*?["):
        raise MissingFileError(f"No file matches {shown}.")
    try:
        hint = did_you_mean(os.path.basename(path), os.listdir(os.path.dirname(path)))
    except OSError:
        hint = ""
    raise MissingFileError(f"There is no file {shown}.{hint}")


def _objects(url: str, storage_options: Any) -> list[Any]:
    try:
        found = urls.list_objects(url, storage_options)
        with ThreadPoolExecutor(_LOOKS_AT_ONCE) as pool:
            return [ListedURL(each.url) for each in pool.map(urls.describe, found)]
    except HandleError as error:
        cls = MissingFileError if isinstance(error, FileNotFoundError) else InputError
        raise cls(str(error)) from None


def _proxy(entry: Any) -> Any:
    if is_url(entry):
        return hdf5_files.remote_file(str(entry))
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
