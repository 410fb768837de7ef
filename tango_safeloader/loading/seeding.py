"""Seeding, saving and restoring random generators: the global ones, and those a dataset holds."""

import random
import threading
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from tango_safeloader.errors import SafeLoaderWarning
from tango_safeloader.loading.generators import find_generators
from tango_safeloader.patches import at_fork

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

at_fork(after_in_child=_new_turn)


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


def _stored_streams(holders: Mapping[str, Any]) -> dict[str, Stream]:
    found = find_generators(holders).items()
    return {path: stream for path, generator in found if (stream := _stream_of(generator))}
