"""Recipes: how to open something, as plain values. ``docs/internals.md`` states the format."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tango_safeloader._hdf5.io.identity import Stamp
from tango_safeloader._util.errors import HandleError

FORMAT = 1

T = TypeVar("T")


@dataclass(frozen=True)
class Recipe:
    """How to open a handle again, in another process or a later run."""

    kind: str
    """The name of the entry in the table that opens it."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The settings that it is opened with, as JSON values."""
    files: tuple[Stamp, ...] = ()
    """The identity of each file that it reads, which is checked before every open."""
    parts: tuple[Any, ...] = ()
    """What JSON cannot hold, such as the proxy of a parent handle. Pickled as usual."""
    cls: type | None = None
    """The class of the real object, where it is not the kind's own."""
    hints: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that describe this process, and so stay out of caches and step ids."""

    def encode(self, live: bool) -> tuple[Any, ...]:
        """The arguments for ``rebuild``.

        The plain data is one new string, as pickle's memo makes a step id depend on which equal
        strings happen to be the same object.
        """
        data = {
            "format": FORMAT,
            "kind": self.kind,
            "options": dict(self.options),
            "files": [(stamp if live else stamp.stored()).as_json() for stamp in self.files],
            "hints": dict(self.hints) if live else {},
        }
        text = json.dumps({key: value for key, value in data.items() if value}, sort_keys=True)
        return (text, self.cls, *self.parts)

    @classmethod
    def decode(cls, text: str, real_class: type | None, *parts: Any) -> "Recipe":
        data = read_stored(text, "handle", FORMAT)
        files = tuple(Stamp(**stamp) for stamp in data.get("files", ()))
        return cls(
            data["kind"], data.get("options", {}), files, parts, real_class, data.get("hints", {})
        )


def read_stored(text: str, what: str, newest_format: int) -> dict[str, Any]:
    data = json.loads(text)
    if data["format"] > newest_format:
        raise HandleError(
            f"This {what} was stored in format {data['format']}, and this version of "
            f"tango_safeloader reads up to format {newest_format}. Upgrade it."
        )
    return data


def bound_for_process() -> bool:
    """Whether the pickle being made now goes to a new process, and not to a cache or a hash."""
    return get_spawning_popen() is not None


def once_per_pickle(compute: Callable[[], T]) -> Callable[[], T]:
    """Call ``compute`` once for all the handles in a pickle that goes to a new process."""
    results: WeakKeyDictionary[Any, T] = WeakKeyDictionary()

    @wraps(compute)
    def remembered() -> T:
        popen = get_spawning_popen()
        if popen is None:
            return compute()
        if popen not in results:
            results[popen] = compute()
        return results[popen]

    return remembered
