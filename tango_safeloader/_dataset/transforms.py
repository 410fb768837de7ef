"""The key ``transform``: one function of an item, or several."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tango_safeloader._util.errors import InputError

Transform = Callable[[dict[str, Any]], Any]


@dataclass
class InTurn:
    """Gives each function what the one before it returned."""

    functions: list[Transform]

    def __call__(self, item: Any) -> Any:
        for function in self.functions:
            item = function(item)
        return item


def as_transform(given: Any) -> Transform | None:
    if isinstance(given, (list, tuple)):
        functions = [each for each in map(as_transform, given) if each is not None]
        return InTurn(functions) if functions else None
    if given is not None and not callable(given):
        raise InputError(f"transform must be a function of one item; got {given!r}.")
    return given
