"""Long containers of plain data, which a fork server loads once and shares with all its workers.

Each is known by a digest of its contents. The digest is taken anew at every start, so a container
that has changed is never served stale. ``marshal`` makes the bytes, because it is several times
faster than pickle, and it records which objects are referred to twice.
"""

import gc
import itertools
import marshal
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import xxhash

from tango_safeloader._util import object_graph

Key = tuple[bytes, int]
"""A digest, and a number that tells apart equal containers of one pickle."""

LONG = 4096
_MUTABLE = {dict, list, set}
_SAMPLE, _REMEMBERED = 16, 256

kept: dict[Key, Any] = {}
"""In a fork server and its workers: the containers that it has loaded."""

_inner_ids: dict[bytes, np.ndarray | None] = {}
"""By digest, the sorted ids of the mutable containers inside; ``None`` if it is not plain data."""


class Bulk:
    """The long containers of one pickle."""

    def __init__(self) -> None:
        self.contents: dict[Key, bytes] = {}
        self._keys: dict[int, tuple[Any, Key | None]] = {}
        self._inner: list[np.ndarray] = []

    def key_of(self, container: Any) -> Key | None:
        """Take a container out of the pickle, unless it holds anything but plain data."""
        if id(container) not in self._keys:
            self._keys[id(container)] = container, self._add(container)
        return self._keys[id(container)][1]

    def is_separate(self, pickled: Callable[[], Iterable[int]]) -> bool:
        """Whether no dict, list or set inside is also elsewhere, so that it would be copied.

        ``pickled`` gives the ids of the objects in the rest of the pickle.
        """
        if not any(map(len, self._inner)):
            return True
        *smaller, largest = sorted(self._inner, key=len)
        others = np.concatenate([np.fromiter({*pickled(), *self._keys}, np.uintp), *smaller])
        others.sort(kind="stable")  # Quick on runs that are sorted already.
        nearest = largest[np.searchsorted(largest, others).clip(max=len(largest) - 1)]
        return not ((nearest == others).any() or (others[1:] == others[:-1]).any())

    def _add(self, container: Any) -> Key | None:
        # marshal would copy whole arrays as bytes, so a few elements are looked at first.
        elements = container.values() if type(container) is dict else container
        if _mutable_inside(list(itertools.islice(elements, _SAMPLE))) is None:
            return None
        try:
            data = marshal.dumps(container)
        except ValueError:
            return None
        digest = xxhash.xxh3_128_digest(data)
        copies = sum(key[0] == digest for key in self.contents)
        if copies or digest not in _inner_ids:
            inner = _mutable_inside(container)
        else:
            inner = _inner_ids.pop(digest)
        _inner_ids.setdefault(digest, inner)
        for old in list(_inner_ids)[:-_REMEMBERED]:
            _inner_ids.pop(old, None)
        if inner is None:
            return None
        self._inner.append(inner)
        self.contents[digest, copies] = data
        return digest, copies


def keep_only(keys: tuple[list[Key], list[Key]]) -> list[Key]:
    """Given those needed now and those still in use, drop all others. Returns what is missing."""
    needed, in_use = keys
    for key in kept.keys() - {*needed, *in_use}:
        del kept[key]
    return [key for key in needed if key not in kept]


def keep(key: Key, data: bytes) -> None:
    kept[key] = marshal.loads(data)
    gc.freeze()  # Or each worker's collections would write to these pages, and so copy them.


def is_kept(obj: Any) -> bool:
    return any(obj is container for container in kept.values())


def _mutable_inside(container: Any) -> np.ndarray | None:
    inner, others = object_graph.scan(container, lambda cls: cls not in object_graph.CONTAINERS)
    if others:
        return None
    mutable = map(_MUTABLE.__contains__, map(type, inner.values()))
    return np.sort(np.fromiter(itertools.compress(inner, mutable), np.uintp))
