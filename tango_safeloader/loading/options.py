"""Reading a loader's options, from Python or as a config spells them."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.context import BaseContext
from typing import Annotated, Any, TypeVar

import torch

from tango_safeloader.errors import InputError, did_you_mean
from tango_safeloader.workers.context import SafeContext, resolve_start_method

T = TypeVar("T")

Raw = Annotated[T, "read by tango_safeloader"]
"""Tango hands over an annotated value as it is. It would refuse ``"4"`` for an ``int``."""

WORKER_OPTIONS = ("start_method", "prefetch_factor", "pin_memory", "timeout")


def number(name: str, value: Any, expected: str = "a number", least: float = 0) -> float:
    parsed: Any = value
    if isinstance(value, str):
        for convert in (float, int):
            with suppress(ValueError):
                parsed = convert(value)
    usable = isinstance(parsed, numbers.Real) and not isinstance(parsed, bool)
    if not (usable and math.isfinite(parsed) and parsed >= least):
        raise InputError(f"{name} must be {expected}; got {value!r}.")
    return parsed


def integer(name: str, value: Any, least: float = 0, also: str = "") -> int:
    expected = "a whole number" + (f", {least} or more" if least > -math.inf else "") + also
    parsed = number(name, value, expected, least)
    if parsed != int(parsed):
        raise InputError(f"{name} must be {expected}; got {value!r}.")
    return int(parsed)


def worker_count(name: str, value: Any) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return integer(name, value, also=", or 'auto'")


def _flag(name: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise InputError(f"{name} must be true or false; got {value!r}.")
    return word in ("true", "1")


def _generator(name: str, value: Any) -> torch.Generator:
    if isinstance(value, torch.Generator):
        return value
    return torch.Generator().manual_seed(integer(name, value, also=", or a torch.Generator"))


def _context(name: str, value: Any) -> Any:
    if not isinstance(value, (str, BaseContext)):
        raise InputError(f"{name} must be a start method or a context; got {value!r}.")
    return SafeContext(value) if isinstance(value, str) else value


def _anything(name: str, value: Any) -> Any:
    return value


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "batch_size": partial(integer, least=1),
    "num_workers": worker_count,
    "prefetch_factor": partial(integer, least=1),
    "timeout": partial(number, expected="a number of seconds, 0 or more"),
    "seed": partial(integer, least=-math.inf),
    "start_method": lambda name, value: resolve_start_method(value),
    "multiprocessing_context": _context,
    "generator": _generator,
    "pin_memory_device": lambda name, value: str(value),
    **dict.fromkeys(
        ("shuffle", "pin_memory", "drop_last", "persistent_workers", "in_order"), _flag
    ),
    **dict.fromkeys(("sampler", "batch_sampler", "collate_fn", "worker_init_fn"), _anything),
}
KEYS = ("dataset", *_READERS)


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options in their proper types. ``None`` means that one is not set."""
    options = {
        name: value if value is None or name not in _READERS else _READERS[name](name, value)
        for name, value in given.items()
    }
    _refuse_conflicts(options)
    return options


def refuse_unknown(given: Any, known: Any, what: str = "key") -> None:
    for key in given:
        if key not in known:
            hint = did_you_mean(key, known) or f" The choices are {', '.join(sorted(known))}."
            raise InputError(f"unknown {what} {key!r}.{hint}")


@contextmanager
def located(where: str | None) -> Iterator[None]:
    """Put ``where``, such as a step's name, in front of an error about bad input."""
    try:
        yield
    except InputError as error:
        if where and not error.message.startswith('step "'):
            error.message = f"{where}: {error.message}"
        raise


def _refuse_conflicts(options: Mapping[str, Any]) -> None:
    def is_set(name: str) -> bool:
        value = options.get(name)
        return (
            value is not None and value is not False and not (name == "batch_size" and value == 1)
        )

    pairs = [("sampler", "shuffle")]
    pairs += [("batch_sampler", name) for name in ("batch_size", "shuffle", "sampler", "drop_last")]
    context = options.get("multiprocessing_context")
    # Lightning rebuilds a loader from its attributes, and so passes both.
    if not (
        isinstance(context, SafeContext)
        and context.get_start_method() == options.get("start_method")
    ):
        pairs.append(("start_method", "multiprocessing_context"))
    for first, second in pairs:
        if is_set(first) and is_set(second):
            raise InputError(f"{first} and {second} cannot be used together. Leave one out.")
    if options.get("batch_size", 1) is None and is_set("drop_last"):
        raise InputError("drop_last needs a batch_size.")
