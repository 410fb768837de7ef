"""What has been read of remote objects, on the local disk, for all processes and later runs.

Each version of an object has one sparse file:

    its bytes, where they have been read | a mark for each block, which is 1 once that is whole

A block is written before its mark, so a kill leaves nothing false. A crash of the machine could, as
the disk may get them in the other order. So a file's name includes the boot's id.
"""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import xxhash

from tango_safeloader._hdf5.io.byte_source import PAGE
from tango_safeloader._hdf5.io.remote.urls import RemoteObject
from tango_safeloader._util.file_errors import HandleError
from tango_safeloader._util.machine import is_local

if sys.platform != "win32":
    import fcntl

FOLDER, BOUND = "TANGO_SAFELOADER_CACHE", "TANGO_SAFELOADER_CACHE_BYTES"
_DISK_SHARE = 0.5
_MAX_BYTES = 100 * 10**9
_PIECE = 64 * PAGE  # Stored at once, so that a long read fills what room there is.
_MAX_UNCOUNTED = 16 << 20  # What one process may write between two counts of the whole folder.


class CachedObject:
    """One object's file in the cache. Where the disk cannot be written, it holds nothing."""

    descriptor = -1

    def __init__(self, found: RemoteObject) -> None:
        self._marks = -(-found.size // PAGE) * PAGE
        self._folder, self._bound = _folder(), _stated_bound()
        if sys.platform == "win32" or self._folder is None:
            return
        name = xxhash.xxh3_128_hexdigest(repr((tuple(found), _boot())).encode())
        with suppress(OSError):
            self.descriptor = os.open(
                self._folder / f"{name}.object", os.O_RDWR | os.O_CREAT, 0o600
            )
            fcntl.flock(self.descriptor, fcntl.LOCK_SH)  # So that it is not thrown out meanwhile.
            os.utime(self.descriptor)

    def __del__(self, close: object = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)  # type: ignore[operator]

    def missing(self, first: int, end: int) -> range:
        """The blocks from the first of these that is not cached to the last."""
        marks = b""
        if self.descriptor >= 0:
            marks = os.pread(self.descriptor, end - first, self._marks + first)
        marks = marks.ljust(end - first, b"\0")
        return range(first + marks.find(0), first + marks.rfind(0) + 1) if 0 in marks else range(0)

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            if not (done := os.preadv(self.descriptor, (out,), offset)):
                raise HandleError(f"A file in {self._folder} was cut short. Delete that folder.")
            offset, out = offset + done, out[done:]

    def store(self, first: int, data: bytes) -> None:
        """``data`` are whole blocks, or run to the object's end."""
        with suppress(OSError):
            for start in range(0, len(data) if self.descriptor >= 0 else 0, _PIECE):
                piece, block = memoryview(data)[start : start + _PIECE], first + start // PAGE
                has_room = self._take_room(len(piece) + PAGE)
                if not has_room or os.pwrite(self.descriptor, piece, block * PAGE) < len(piece):
                    return
                os.pwrite(self.descriptor, b"\1" * -(-len(piece) // PAGE), self._marks + block)

    def _take_room(self, size: int) -> bool:
        assert self._folder is not None
        allowed, refused = _room.get(key := (self._folder, self._bound), (0, 0))
        if allowed < size and refused <= 0:
            allowed = _make_room(self._folder, self._bound, size)
            refused = 0 if allowed >= size else _MAX_UNCOUNTED  # It is not soon counted again.
        _room[key] = (allowed - size, refused) if allowed >= size else (0, refused - size)
        return allowed >= size


def _make_room(folder: Path, bound: int | None, size: int) -> int:
    """Throw out the objects that were opened longest ago. Gives what this process may write."""
    files = []
    for path in folder.glob("*.object"):
        with suppress(OSError):
            files.append(((status := path.stat()).st_mtime, status.st_blocks * 512, path))
    used = sum(each[1] for each in files)
    if bound is None:
        bound = min(_MAX_BYTES, int((shutil.disk_usage(folder).free + used) * _DISK_SHARE))
    wanted = max(size, min(_MAX_UNCOUNTED, bound // 32))
    for _, taken, path in sorted(files):
        if used + wanted <= bound:
            break
        with suppress(OSError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
            used -= taken
    return wanted if used + wanted <= bound else 0


def _folder() -> Path | None:
    """The user's cache folder, unless that is on a mount. ``None`` if none can be had."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    user = getattr(os, "getuid", int)()
    places = [Path(home, "tango_safeloader", "remote")]
    places.append(Path(tempfile.gettempdir(), f"remote-hdf5-{user}"))
    for folder in [Path(stated)] if (stated := os.environ.get(FOLDER)) else places:
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            status = folder.stat()
            if stated or (status.st_uid == user and is_local(str(folder), status.st_dev)):
                return folder
    return None


def _stated_bound() -> int | None:
    try:
        return int(float(os.environ[BOUND])) if os.environ.get(BOUND) else None
    except (ValueError, OverflowError):
        given = os.environ[BOUND]
        raise HandleError(f"{BOUND} must be a number, such as 2e10; got {given!r}.") from None


@cache
def _boot() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""


_room: dict[tuple[Path, int | None], tuple[int, int]] = {}
"""The bytes that this process may still write, and those that it will refuse before it asks."""
