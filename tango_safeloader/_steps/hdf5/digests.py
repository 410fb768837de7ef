"""The digest of a file's content, and other costly figures, remembered between runs."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from tango.common.tqdm import Tqdm

from tango_safeloader._hdf5.io.remote import urls
from tango_safeloader._hdf5.io.remote.credentials import is_url

_BLOCK = 1 << 22
_TICK_NS = 2 * 10**7  # The longest step of a file's times, unless they are whole seconds.


def content_digests(paths: list[str]) -> list[str]:
    """Each file is read only if it may have changed since its digest was remembered."""
    stats = {path: os.stat(path) for path in paths if not is_url(path)}
    digests = {path: stat_digest(path) for path in paths if is_url(path)}
    digests |= {path: _recall(path, stat) for path, stat in stats.items()}
    if unread := [path for path, digest in digests.items() if not digest]:
        if not all(_settled(stats[path], time.time_ns()) for path in unread):
            time.sleep(_TICK_NS / 1e9)  # So that a file which was just written is hashed only once.
        total = sum(stats[path].st_size for path in unread)
        with Tqdm.tqdm(total=total, desc="Hashing HDF5 files", unit="B", unit_scale=True) as bar:
            for path in unread:
                started, digest = time.time_ns(), xxhash.xxh3_128()
                with open(path, "rb") as file:
                    while block := file.read(_BLOCK):
                        digest.update(block)
                        bar.update(len(block))
                digests[path] = digest.hexdigest()
                if _settled(stats[path], started):
                    _write(_record(path), f"{_version(stats[path])} {digests[path]}")
    return [digests[path] for path in paths]


def stat_digest(path: str) -> str:
    if is_url(path):  # Without its host, so that a mirror gives the same id.
        found = urls.describe(path)
        return f"{path.split('/', 3)[-1]} {found.size} {found.tag}"
    stat = os.stat(path)
    return f"{path} {stat.st_size} {stat.st_mtime_ns}"


def remembered(question: str, find_out: Callable[[], Any]) -> Any:
    """What ``find_out`` gave, as JSON, when this question was last asked."""
    with suppress(OSError, ValueError):
        return json.loads(_record(question).read_text())
    _write(_record(question), json.dumps(answer := find_out()))
    return answer


def _version(stat: os.stat_result) -> str:
    """Tools restore a file's modification time, but none can set the time of its last change."""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def _settled(stat: os.stat_result, now_ns: int) -> bool:
    """Whether a later write is sure to change the file's times, however coarse their clock."""
    return all(
        abs(now_ns - time_ns) > (2 * 10**9 if time_ns % 10**9 == 0 else _TICK_NS)
        for time_ns in (stat.st_mtime_ns, stat.st_ctime_ns)
    )


def _record(path: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "tango_safeloader", xxhash.xxh3_128_hexdigest(os.fsencode(path)))


def _recall(path: str, stat: os.stat_result) -> str:
    with suppress(OSError, ValueError):
        version, digest = _record(path).read_text().rsplit(" ", 1)
        if version == _version(stat):
            return digest
    return ""


def _write(record: Path, text: str) -> None:
    with suppress(OSError):  # A read-only home costs only time.
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=record.parent, delete=False) as file:
            file.write(text)
        os.replace(file.name, record)
