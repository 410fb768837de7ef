"""A ``safeloader::hdf5`` step's ``transform``, and its splits' own: checked, built and hashed."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tango.common import Lazy, Params, RegistrableFunction

from tango_safeloader._dataset.transforms import Transform, as_transform
from tango_safeloader._loader import components
from tango_safeloader._steps.arguments import is_pending, lazy_keys
from tango_safeloader._steps.hdf5.code_identity import code_digest, unnamed_identity
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located


def with_dicts(value: Any) -> Any:
    """Tango leaves the objects in a list as ``Params``, in which it resolves no reference."""
    if type(value) is list:
        return [each.as_dict(quiet=True) if isinstance(each, Params) else each for each in value]
    if type(value) is dict:
        return {key: with_dicts(each) for key, each in value.items()}
    return value


def own(given: Mapping[str, Any]) -> dict[str, Any]:
    """The transform of each split that has its own."""
    splits = given["splits"] if isinstance(given["splits"], Mapping) else {}
    return {
        name: split["transform"]
        for name, split in splits.items()
        if isinstance(split, Mapping) and "transform" in split
    }


def check(given: Mapping[str, Any]) -> None:
    for split, transform in [(None, given["transform"]), *own(given).items()]:
        with located(split and f"split {split!r}"):
            for each in (each for each in _listed(transform) if not is_pending(each)):
                if components.is_spec(each):
                    components.resolve("transform", each, RegistrableFunction)
                elif not (each is None or callable(each) or isinstance(each, Lazy)):
                    raise InputError(f"transform must be a function, or name one; got {each!r}.")


def build(given: Mapping[str, Any]) -> dict[str | None, Transform | None]:
    """By the split's name. That of the step is under ``None``."""

    def built(transform: Any) -> Any:
        functions = [components.build_callable("transform", each) for each in _listed(transform)]
        return as_transform(functions if len(functions) != 1 else functions[0])

    return {name: built(each) for name, each in [(None, given["transform"]), *own(given).items()]}


def identity(given: Mapping[str, Any]) -> dict[str, Any]:
    """The entries for a step's id. Where no code is the user's, they are those of format 2."""
    found: dict[str, Any] = {"transform": _as_written(given["transform"])}
    if of_splits := sorted(own(given).items()):
        found["own_transforms"] = [(name, _as_written(each)) for name, each in of_splits]
    written = [given["transform"], *(each for _, each in of_splits)]
    parts = [part for transform in written for each in _listed(transform) for part in _code(each)]
    return found | ({"code": digest} if (digest := code_digest(parts)) else {})


def _listed(transform: Any) -> list[Any]:
    return list(transform) if isinstance(transform, (list, tuple)) else [transform]


def _as_written(transform: Any) -> Any:
    if isinstance(transform, (list, tuple)):
        return list(map(_as_written, transform))
    if components.is_spec(transform) and not is_pending(transform):
        spec = {"type": transform} if isinstance(transform, str) else transform
        return json.dumps(spec, sort_keys=True, default=repr)
    return unnamed_identity(transform)


def _code(transform: Any) -> Iterator[tuple[Any, bool]]:
    """The transform, or for one in a config what it names, also in its arguments."""
    if isinstance(transform, Lazy):
        yield transform._constructor, True
        transform = lazy_keys(transform)
    if components.is_spec(transform):
        spec = {"type": transform} if isinstance(transform, str) else transform
        yield from ((each, True) for each in _named_in(spec))
    elif callable(transform) and not is_pending(transform):
        yield transform, False


def _named_in(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, Params)):
        if isinstance(name := value.get("type", None), str):
            with suppress(InputError):  # An argument's "type" may be no name of code.
                yield components.resolve_type(name, RegistrableFunction)
        value = [each for _, each in sorted(value.items())]
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from _named_in(each)
    elif callable(value) and not is_pending(value):
        yield value
