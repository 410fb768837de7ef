"""Seeding a stored generator only when a batch first uses it.

A dataset may have a generator for each of thousands of patients, of which a batch uses a few. A
generator cannot tell when it is used, but a class can tell when an attribute is read.
"""

from collections.abc import Callable, Iterable
from typing import Any

from tango_safeloader._loader.seeds.random_stream import RandomStream
from tango_safeloader._util.patch import Patch

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # In a class's flags.


def can_watch(cls: type, name: str) -> bool:
    """Whether the class takes a descriptor of that name, which every read would then meet."""
    is_plain = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    is_plain &= cls.__getattribute__ is object.__getattribute__
    return is_plain and not any(name in vars(base) for base in cls.__mro__)


class SeededOnFirstUse:
    """Within ``with``, reading one of these attributes seeds its generator, once for each key.

    :param streams: By a generator's id: what its seeds are mixed with, and its stream.
    """

    def __init__(
        self, streams: dict[int, tuple[int, RandomStream]], attributes: Iterable[tuple[type, str]]
    ) -> None:
        self._streams = streams
        self._key: int | None = None
        self._seeded: set[int] = set()
        self._before: dict[int, Any] | None = None
        self._patches = [
            Patch(cls, name, lambda _, name=name: _WatchedAttribute(name, self._on_read))  # type: ignore[misc]
            for cls, name in attributes
        ]

    def seed(self, key: int) -> None:
        self._key = key
        self._seeded.clear()

    def watch(self) -> None:
        """Start, for good or until ``__exit__``."""
        for patch in self._patches:
            patch.apply()

    def __enter__(self) -> None:
        self._key, self._before = None, {}
        self.watch()

    def __exit__(self, *_: Any) -> None:
        """Put back the generators that were used."""
        for patch in self._patches:
            patch.undo()
        for number, state in (self._before or {}).items():
            self._streams[number][1].restore(state)

    def _on_read(self, value: Any) -> None:
        if self._key is not None and id(value) not in self._seeded and id(value) in self._streams:
            salt, stream = self._streams[id(value)]
            if self._before is not None and id(value) not in self._before:
                self._before[id(value)] = stream.save()
            self._seeded.add(id(value))
            stream.seed(self._key ^ salt)


class _WatchedAttribute:
    """An ordinary instance attribute, which reports each value that is read."""

    def __init__(self, name: str, on_read: Callable[[Any], None]) -> None:
        self._name, self._on_read = name, on_read

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        if obj is None or self._name not in vars(obj):
            raise AttributeError(self._name)
        self._on_read(value := vars(obj)[self._name])
        return value

    def __set__(self, obj: Any, value: Any) -> None:
        vars(obj)[self._name] = value

    def __delete__(self, obj: Any) -> None:
        del vars(obj)[self._name]
