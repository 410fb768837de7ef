"""A loader's options: their types, and which of them conflict."""

import math
from collections.abc import Callable, Mapping, Sized
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import IterableDataset

from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import flag, integer, number
from tango_safeloader._util.machine import available_memory
from tango_safeloader._workers.start.context import SafeContext, read_start_method

WORKER_OPTIONS = (
    *("start_method", "prefetch_factor", "persistent_workers", "pin_memory", "timeout"),
    *("verify", "fast_hdf5"),
)
MAX_WORKERS = 1024
MAX_PREFETCH = 10_000
MAX_STREAMED_BATCH = 100_000_000
_BYTES_IN_LIST = 40  # For each index in a list of Python ints.


def worker_count(name: str, value: Any) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return _at_most(MAX_WORKERS, name, integer(name, value, also=", or 'auto'"))


def _at_most(limit: int, name: str, value: int) -> int:
    if value > limit:
        raise InputError(f"{name} can be at most {limit:,}; got {value:,}.")
    return value


def _generator(name: str, value: Any) -> torch.Generator:
    if isinstance(value, torch.Generator):
        return value
    return torch.Generator().manual_seed(integer(name, value, also=", or a torch.Generator"))


def _context(name: str, value: Any) -> Any:
    if not isinstance(value, (str, BaseContext)):
        raise InputError(f"{name} must be a start method or a context; got {value!r}.")
    return SafeContext.for_loader(value, None) if isinstance(value, str) else value


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "batch_size": partial(integer, least=1),
    "num_workers": worker_count,
    "prefetch_factor": lambda name, value: _at_most(MAX_PREFETCH, name, integer(name, value, 1)),
    "skip_errors": integer,
    "timeout": partial(number, expected="a number of seconds, 0 or more"),
    "seed": partial(integer, least=-math.inf),
    "start_method": lambda name, value: read_start_method(value),
    "multiprocessing_context": _context,
    "generator": _generator,
    "pin_memory_device": lambda name, value: str(value),
    **dict.fromkeys(("shuffle", "pin_memory", "drop_last", "persistent_workers", "in_order"), flag),
    **dict.fromkeys(("verify", "fast_hdf5", "shard"), flag),
}
KEYS = ("dataset", *_READERS, "sampler", "batch_sampler", "collate_fn", "worker_init_fn")


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options in their proper types. ``None`` means that one is not set."""
    options = {
        name: value if value is None or name not in _READERS else _READERS[name](name, value)
        for name, value in given.items()
    }
    _refuse_conflicts(options)
    return options


def _refuse_conflicts(options: Mapping[str, Any]) -> None:
    def is_set(name: str) -> bool:
        value = options.get(name)
        unset = value is None or value is False or (name == "batch_size" and value == 1)
        return not unset

    pairs = [("sampler", "shuffle")]
    pairs += [("batch_sampler", name) for name in ("batch_size", "shuffle", "sampler", "drop_last")]
    context = options.get("multiprocessing_context")
    # Lightning rebuilds a loader from its attributes, and so passes both.
    own_method = context.start_method if isinstance(context, SafeContext) else None
    if own_method != options.get("start_method"):
        pairs.append(("start_method", "multiprocessing_context"))
    for first, second in pairs:
        if is_set(first) and is_set(second):
            raise InputError(f"{first} and {second} cannot be used together. Leave one out.")
    if options.get("batch_size", 1) is None and is_set("drop_last"):
        raise InputError("drop_last needs a batch_size.")
    if isinstance(options.get("dataset"), IterableDataset):
        # An endless stream would fill the memory with one batch.
        _at_most(MAX_STREAMED_BATCH, "batch_size", options.get("batch_size") or 1)
        if options.get("skip_errors"):
            raise InputError(
                "skip_errors needs a map-style dataset: an IterableDataset has no indices, and its "
                "iterator ends at the first error. Catch the error inside its __iter__."
            )
    elif not is_set("sampler"):
        _refuse_huge_batch(options.get("batch_size") or 1, options.get("dataset"))


def _refuse_huge_batch(batch_size: int, dataset: Any) -> None:
    if batch_size > MAX_STREAMED_BATCH and isinstance(dataset, Sized):
        samples = min(batch_size, len(dataset))
        if samples * _BYTES_IN_LIST > available_memory():
            raise InputError(
                "batch_size is too large: there is not enough memory for the indices of a batch "
                f"of {samples:,} samples."
            )
