"""The digest of a file's content, and other costly figures, remembered between runs."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

_BLOCK = 1 << 22
_TICK_NS = 2 * 10**7  # The longest step of a file's times, unless they are whole seconds.


def known_digest(path: str) -> str | None:
    """The digest that is remembered, unless the file may have changed since."""
    with suppress(OSError, ValueError):
        version, digest = _record(path).read_text().rsplit(" ", 1)
        if version == _version(os.stat(path)):
            return digest
    return None


def content_digest(path: str, progress: Callable[[int], Any] = int) -> str:
    """``progress`` is told the size of each block that has to be read."""
    if known := known_digest(path):
        return known
    if not _settled(stat := os.stat(path), time.time_ns()):
        time.sleep(_TICK_NS / 1e9)  # So that a file which was just written is hashed only once.
    started, digest = time.time_ns(), xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
            progress(len(block))
    if _settled(stat, started):
        _write(_record(path), f"{_version(stat)} {digest.hexdigest()}")
    return digest.hexdigest()


def remembered(question: str, paths: Iterable[str], find_out: Callable[[], Any]) -> Any:
    """What ``find_out`` gave, as JSON, when this was last asked of the files as they are now."""
    question += repr([(path, _version(os.stat(path))) for path in paths])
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


def _write(record: Path, text: str) -> None:
    with suppress(OSError):  # A read-only home costs only time.
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=record.parent, delete=False) as file:
            file.write(text)
        os.replace(file.name, record)
