"""Seeding, saving and restoring random generators: the global ones, and those a dataset holds."""

import random
import sys
import sysconfig
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from tango_safeloader.compat import register_at_fork
from tango_safeloader.errors import SafeLoaderWarning
from tango_safeloader.pickling import paths
from tango_safeloader.pickling.payload import GLOBAL_GENERATORS
from tango_safeloader.pickling.portable import without_portable

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LOW_32 = (1 << 32) - 1
_PATIENCE = 60  # Seconds. A dataset may itself be waiting for another thread's loader.


def derive(*parts: Any) -> int:
    """A 63-bit seed that depends on all of ``parts``, and is the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


class Stream(NamedTuple):
    seed: Callable[[int], Any]
    save: Callable[[], Any]
    restore: Callable[[Any], Any]


class Streams:
    """Generators that are seeded together, each differently."""

    def __init__(self, holders: Mapping[str, Any], include_global: bool = True) -> None:
        named = {**(_global_streams() if include_global else {}), **_stored_streams(holders)}
        # By path and not by order, since a worker's copy of an object may have another order.
        self._streams = [(derive(path), stream) for path, stream in named.items()]

    def seed(self, key: int) -> None:
        for salt, stream in self._streams:
            stream.seed(key ^ salt)

    def save(self) -> list[Any]:
        return [stream.save() for _, stream in self._streams]

    def restore(self, states: list[Any]) -> None:
        for (_, stream), state in zip(self._streams, states, strict=True):
            stream.restore(state)

    def aside(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function``, and leave every generator as it was."""
        lock = _turn
        locked = lock.acquire(timeout=_PATIENCE)
        if not locked:
            warnings.warn(
                f"A seeded loader in another thread has spent {_PATIENCE} s on one batch. This one "
                "goes on, so their random draws will mix. Give either of them workers.",
                SafeLoaderWarning,
                stacklevel=2,
            )
        states = self.save()
        try:
            return function(*args)
        finally:
            self.restore(states)
            if locked:
                lock.release()


def _new_turn() -> None:
    """Threads take turns, because they share the global generators."""
    global _turn
    _turn = threading.RLock()


_turn = threading.RLock()

register_at_fork(after_in_child=_new_turn)


def _global_streams() -> dict[str, Stream]:
    own_bits = np.random.MT19937(0)

    def seed_numpy(key: int) -> None:
        _set_numpy_bits(own_bits)
        np.random.seed(key & _LOW_32)

    return {
        "random": Stream(random.seed, random.getstate, random.setstate),
        "numpy": Stream(seed_numpy, _save_numpy, _restore_numpy),
        "torch": _torch_stream(torch.default_generator),
    }


# numpy copies its global state word by word, which takes longer than all other seeding together.
# So the bit generator is swapped, not copied. That leaves only the cached normal draw, which is
# read and written while a small bit generator stands in.
_NUMPY: Any = np.random.mtrand._rand
_set_numpy_bits = np.random.set_bit_generator  # type: ignore[attr-defined]
_SMALL_BITS = np.random.PCG64(0)


def _save_numpy() -> tuple[Any, Any]:
    bits, _NUMPY._bit_generator = _NUMPY._bit_generator, _SMALL_BITS
    try:
        return bits, _NUMPY.get_state(legacy=False)
    finally:
        _NUMPY._bit_generator = bits


def _restore_numpy(saved: tuple[Any, Any]) -> None:
    bits, state = saved
    _set_numpy_bits(bits)
    if state["has_gauss"]:
        _NUMPY._bit_generator = _SMALL_BITS
        try:
            _NUMPY.set_state(state)
        finally:
            _NUMPY._bit_generator = bits


def _torch_stream(generator: torch.Generator) -> Stream:
    return Stream(generator.manual_seed, generator.get_state, generator.set_state)


def _bits_stream(bits: Any) -> Stream:
    restore = partial(setattr, bits, "state")

    def seed_pcg(key: int) -> None:  # Several times faster than making a new one.
        data = key.to_bytes(8, "little")
        words = {
            "state": xxhash.xxh3_128_intdigest(data),
            "inc": xxhash.xxh3_128_intdigest(data, 1) | 1,
        }
        restore(
            {"bit_generator": type(bits).__name__, "state": words, "has_uint32": 0, "uinteger": 0}
        )

    seed: Callable[[int], Any] = seed_pcg
    if isinstance(bits, np.random.MT19937):
        seed = _legacy_stream(np.random.RandomState(bits)).seed
    elif not isinstance(bits, (np.random.PCG64, np.random.PCG64DXSM)):
        seed = lambda key: restore(type(bits)(key).state)  # noqa: E731
    return Stream(seed, lambda: bits.state, restore)


def _legacy_stream(generator: Any) -> Stream:
    bits = type(generator._bit_generator)

    def seed(key: int) -> None:
        if bits is np.random.MT19937:
            generator.seed(key & _LOW_32)
        else:
            generator.set_state(bits(key).state)

    return Stream(seed, partial(generator.get_state, legacy=False), generator.set_state)


def _stream_of(obj: Any) -> Stream | None:
    cls = type(obj)
    if issubclass(cls, np.random.Generator):
        return _bits_stream(obj.bit_generator)
    if issubclass(cls, np.random.BitGenerator):
        return _bits_stream(obj)
    if issubclass(cls, np.random.RandomState):
        return _legacy_stream(obj)
    if issubclass(cls, torch.Generator):
        return _torch_stream(obj)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return Stream(obj.seed, obj.getstate, obj.setstate)
    return None


_GENERATORS = (
    np.random.Generator,
    np.random.BitGenerator,
    np.random.RandomState,
    random.Random,
    torch.Generator,
)


def _stored_streams(holders: Mapping[str, Any]) -> dict[str, Stream]:
    streams = {}
    for place in paths.walk(dict(holders), _worth_following):
        if id(place.obj) not in GLOBAL_GENERATORS and (stream := _stream_of(place.obj)):
            streams[place.path("")] = stream
    return streams


def _worth_following(obj: Any) -> Iterator[tuple[tuple[paths.Step, ...], Any]]:
    """Everything but the classes and module globals of installed libraries."""
    cls = type(obj)
    if issubclass(cls, _GENERATORS) or (issubclass(cls, type) and _is_library(obj.__module__)):
        return
    members = list(paths.members(obj))
    if cls is types.FunctionType:
        members = [
            m for m in members if m[0][0] is not paths.GLOBAL or not _is_library(obj.__module__)
        ]
        members += _in_own_modules(obj.__code__, members)
    elif cls not in paths.CONTAINERS:
        # In one order, as a worker's copy of a class or an object may have another.
        members.sort(key=lambda member: repr(member[0]))
    yield from (((step,), without_portable(child)) for step, child in members)


def _in_own_modules(code: types.CodeType, members: list[tuple[paths.Step, Any]]) -> list[Any]:
    """What a function reaches as ``module.name``, in the user's own modules."""
    modules = [m for _, m in members if type(m) is types.ModuleType and not _is_library(m.__name__)]
    return [
        ((paths.ATTRIBUTE, f"{module.__name__}.{name}"), vars(module)[name])
        for module in modules
        for name in code.co_names
        if name in vars(module)
    ]


@cache
def _is_library(module: Any) -> bool:
    if module == "__main__" or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return (
        file is None or file.startswith(_LIBRARY_FOLDERS) or module.startswith("tango_safeloader")
    )
