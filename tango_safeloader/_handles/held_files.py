"""The files that this process has open or mapped, for libraries that do not tell.

Only Linux answers. Elsewhere the lists are empty, and callers go by the name that they were given.
"""

import bisect
import mmap
import os
import stat
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tango_safeloader._handles.recipe import once_per_pickle
from tango_safeloader._hdf5.io.identity import path_of
from tango_safeloader._util.errors import Refusal

_DELETED = " (deleted)"
_PAGES_PER_READ = 1 << 18


class Region(NamedTuple):
    """Addresses that show a part of a file."""

    start: int
    end: int
    offset: int
    path: str
    shared: bool
    writable: bool


def _descriptors() -> dict[int, str]:
    found = {}
    with suppress(OSError):
        for number in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                found[int(number)] = os.readlink(f"/proc/self/fd/{number}")
    return found


def open_files() -> dict[int, str]:
    """The path of each descriptor of a regular file that is still there."""
    found = {}
    for descriptor, path in _descriptors().items():
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.stat(path)):
                found[descriptor] = path
    return found


def held_path(name: Any) -> str:
    """Like ``path_of``, for a library that keeps the file open but hides the descriptor."""
    held, name = set(_descriptors().values()), os.fsdecode(name)
    if not held or os.path.realpath(name) in held:
        return path_of(name)
    if not os.path.isabs(name):  # The working directory may have changed since.
        ending = os.sep + os.path.normpath(name).replace(os.pardir + os.sep, "")
        matches = [path for path in held if path.removesuffix(_DELETED).endswith(ending)]
        if len(matches) == 1 and not matches[0].endswith(_DELETED):
            return matches[0]
    raise Refusal(
        f"Its file, {name}, cannot be found on disk: it is in memory, or was deleted or moved.",
        "Open it by an absolute path and keep it there while it is in use, or use lazy(...).",
    )


def open_for_writing() -> set[str]:
    """The real paths of the files that this process has open for writing."""
    found = set()
    for number, path in _descriptors().items():
        with suppress(OSError):  # The permissions of a link in /proc are its descriptor's mode.
            if path.startswith("/") and os.lstat(f"/proc/self/fd/{number}").st_mode & stat.S_IWUSR:
                found.add(path)
    return found


def is_open_for_writing(path: str) -> bool:
    """Whether this process may be writing to the file."""
    return not os.path.isdir("/proc/self/fd") or os.path.realpath(path) in open_for_writing()


@once_per_pickle
def regions() -> list[Region]:
    """Those of files that exist, by address."""
    found = []
    with suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for line in lines:
            span, access, offset, *_, path = os.fsdecode(line).rstrip("\n").split(None, 5)
            if path.startswith("/") and not path.endswith(_DELETED):
                start, end = (int(address, 16) for address in span.split("-"))
                found.append(
                    Region(start, end, int(offset, 16), path, "s" in access, "w" in access)
                )
    return found


def region_at(address: int) -> Region | None:
    """The mapping of an existing regular file that holds ``address``."""
    mapped = regions()
    index = bisect.bisect_right(mapped, address, key=lambda region: region.start) - 1
    if index >= 0 and address < mapped[index].end and os.path.isfile(mapped[index].path):
        return mapped[index]
    return None


def may_be_modified(address: int, nbytes: int) -> bool:
    """Whether any page of a copy-on-write mapping has stopped being the file's own."""
    first, last = address // mmap.PAGESIZE, (address + nbytes - 1) // mmap.PAGESIZE
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek(8 * first)
            for page in range(first, last + 1, _PAGES_PER_READ):
                count = min(_PAGES_PER_READ, last + 1 - page)
                # The top three bits: in memory, in swap, belongs to a file.
                bits = np.frombuffer(pagemap.read(8 * count), np.uint64) >> np.uint64(61)
                if len(bits) < count or ((bits != 0) & (bits % 2 == 0)).any():
                    return True
    except OSError:
        return True
    return False
