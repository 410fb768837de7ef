"""Objects at URLs, through fsspec: which there are, which version each has, and their bytes."""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

from tango_safeloader._hdf5.io.remote import credentials, http_ranges
from tango_safeloader._hdf5.io.remote.credentials import Access
from tango_safeloader._util.file_errors import HandleError, MissingObject
from tango_safeloader._util.patch import at_fork

T = TypeVar("T")

_PAUSES = (0.25, 1, 4)  # Seconds before each further attempt.
_TAGS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "CRC")
_TIMES = ("LastModified", "last_modified", "updated", "mtime", "modify", "created")


class RemoteObject(NamedTuple):
    """One version of an object."""

    url: str
    """In its public form."""
    size: int
    tag: str


def list_objects(url: str, options: Mapping[str, Any] | None) -> list[str]:
    """The public URL of each object that a URL or glob names, as it is now."""
    shown = credentials.public(url)
    access = Access(url, options or {})
    if options is None and url == shown:
        access = credentials.table.get(url, access)
    found = [access.url]
    if re.search(r"[*\[]" if url.startswith("http") else r"[*\[?]", shown.split("::")[0]):
        system, path = _attempts(access, lambda: _system(access))
        system.invalidate_cache()
        matches = _attempts(access, lambda: system.glob(path, detail=True))
        names = sorted(name for name, info in matches.items() if info.get("type") != "directory")
        rest = "".join(url.partition("::")[1:])
        found = [_url_of(system, name, url) + rest for name in names]
        if not found:
            raise MissingObject(f"No object matches {shown}.")
    for each in found:
        credentials.table[public := credentials.public(each)] = Access(each, access.options)
        described.pop(public, None)
    return list(map(credentials.public, found))


def describe(url: str) -> RemoteObject:
    """The version that this process was told of. Each read checks that it is still the one."""
    if (found := described.get(url)) is None:
        access = credentials.access_to(url)
        found = described[url] = _attempts(access, lambda: _look(url, access))
    return found


def read(wanted: RemoteObject, start: int, end: int) -> bytes:
    access = credentials.access_to(wanted.url)

    def once() -> bytes:
        system, path = _system(access)
        if _is_http(system):
            data, size, tag = http_ranges.read(system, path, start, end)
        else:
            with nullcontext() if system.async_impl else _one_at_a_time:
                data = system.cat_file(path, start=start, end=end)
            _, size, tag = _look(wanted.url, access)  # Afterwards, so that it vouches for the data.
        if size != wanted.size or tag not in (wanted.tag, None):
            raise HandleError(f"{wanted.url} has changed since it was opened. Run again.")
        if len(data) == size > end - start:
            raise HandleError(f"The server of {wanted.url} ignores ranges. Download it.")
        if len(data) != end - start:
            raise ConnectionError(f"it gave {len(data):,} bytes in place of {end - start:,}")
        return data

    return _attempts(access, once)


def _look(url: str, access: Access) -> RemoteObject:
    system, path = _system(access)
    if _is_http(system):
        size, tag = http_ranges.look(system, path)
    else:
        with nullcontext() if system.async_impl else _one_at_a_time:
            system.invalidate_cache(path)
            info = system.info(path)
        if info.get("type") == "directory":
            raise HandleError(f"{url} is a folder. Name the objects in it, as with {url}/*.h5")
        size, tag = info.get("size"), next(filter(None, map(info.get, (*_TAGS, *_TIMES))), None)
    if size is None or not tag:
        raise HandleError(
            f"The server of {url} does not tell its size, or its version or time, so a change to "
            "it could not be noticed. Download it."
        )
    return RemoteObject(url, int(size), str(tag))


def _system(access: Access) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the path in it."""
    with _one_at_a_time:
        key = os.getpid(), access.url, repr(access.options)
        if key not in _systems:
            try:
                from fsspec.core import url_to_fs

                _systems[key] = _shared_client(url_to_fs, access)
            except (ImportError, ValueError, TypeError) as error:
                cause = credentials.without_secrets(error, access)
                cure = "Install fsspec's driver for it, such as aiohttp, s3fs or gcsfs."
                shown = credentials.public(access.url)
                raise HandleError(f"Cannot open {shown}: {cause}. {cure}") from None
        return _systems[key]


def _shared_client(url_to_fs: Any, access: Access) -> tuple[Any, str]:
    """fsspec would make a client, with connections of its own, for each thread."""
    system, path = url_to_fs(access.url, **access.options)
    if not system.async_impl:
        return system, path
    shared = os.getpid(), type(system), repr(system.storage_options)
    return _systems.setdefault(shared, (system, ""))[0], path


def _attempts(access: Access, call: Callable[[], T]) -> T:
    """Tries again after a time-out or a server's failure. Errors name the public URL."""
    for pause in (*_PAUSES, None):
        try:
            return call()
        except HandleError:
            raise
        except Exception as error:
            url = credentials.public(access.url)
            status = getattr(error, "status", None) or 500
            if isinstance(error, FileNotFoundError) or status == 404:
                raise MissingObject(f"There is no object {url}.") from None
            is_refusal = isinstance(error, PermissionError) or "Credentials" in type(error).__name__
            is_refusal |= isinstance(error, TypeError)  # An option that the driver does not know.
            is_final = is_refusal or (status < 500 and status not in (408, 429))
            cause = credentials.without_secrets(f"{type(error).__name__} {error}", access).strip()
        if is_final or pause is None:  # Out here, so that the error has no context with secrets.
            tries = "" if is_final else f", in {len(_PAUSES) + 1} attempts"
            raise HandleError(f"Cannot read {url}{tries}: {cause}")
        time.sleep(pause)
    raise AssertionError


def _url_of(system: Any, name: str, pattern: str) -> str:
    """A match as a URL. Some drivers, such as SFTP's, leave the host out of their paths."""
    path = system._strip_protocol(pattern := pattern.partition("::")[0])
    return (
        pattern.removesuffix(path) + name
        if pattern.endswith(path)
        else system.unstrip_protocol(name)
    )


def _is_http(system: Any) -> bool:
    return type(system).__name__ == "HTTPFileSystem"


described: dict[str, RemoteObject] = {}
_systems: dict[Any, tuple[Any, str]] = {}
_one_at_a_time = threading.RLock()

at_fork(after_in_child=lambda: globals().update(_one_at_a_time=threading.RLock()))
