"""One interface to the random generators of Python, numpy and torch."""

import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

_LOW_32 = (1 << 32) - 1


class RandomStream(NamedTuple):
    """The three things that a loader does with a generator."""

    seed: Callable[[int], Any]
    save: Callable[[], Any]
    restore: Callable[[Any], Any]


def global_streams() -> dict[str, RandomStream]:
    own_bits = cache(partial(np.random.MT19937, 0))  # Slow to make, and often not needed.

    def seed_numpy(key: int) -> None:
        set_numpy_bits(own_bits())
        np.random.seed(key & _LOW_32)

    return {
        "random": RandomStream(random.seed, random.getstate, random.setstate),
        "numpy": RandomStream(seed_numpy, _save_numpy, _restore_numpy),
        "torch": _torch_stream(torch.default_generator),
    }


# numpy copies its global state word by word, which takes longer than all other seeding together.
# So the bit generator is swapped, not copied. That leaves only the cached normal draw, which is
# read and written while a small bit generator stands in.
_NUMPY: Any = np.random.mtrand._rand
set_numpy_bits = np.random.set_bit_generator  # type: ignore[attr-defined]
_SMALL_BITS = np.random.PCG64(0)


def _save_numpy() -> tuple[Any, Any]:
    bits, _NUMPY._bit_generator = _NUMPY._bit_generator, _SMALL_BITS
    try:
        return bits, _NUMPY.get_state(legacy=False)
    finally:
        _NUMPY._bit_generator = bits


def _restore_numpy(saved: tuple[Any, Any]) -> None:
    bits, state = saved
    set_numpy_bits(bits)
    if state["has_gauss"]:
        _NUMPY._bit_generator = _SMALL_BITS
        try:
            _NUMPY.set_state(state)
        finally:
            _NUMPY._bit_generator = bits


def _torch_stream(generator: torch.Generator) -> RandomStream:
    return RandomStream(generator.manual_seed, generator.get_state, generator.set_state)


def _bits_stream(bits: Any) -> RandomStream:
    restore, name = partial(setattr, bits, "state"), type(bits).__name__

    def seed_pcg(key: int) -> None:  # Several times faster than making a new bit generator.
        data = key.to_bytes(8, "little")
        state, increment = (xxhash.xxh3_128_intdigest(data, salt) for salt in (0, 1))
        words = {"state": state, "inc": increment | 1}
        restore({"bit_generator": name, "state": words, "has_uint32": 0, "uinteger": 0})

    seed: Callable[[int], Any] = seed_pcg
    if isinstance(bits, np.random.MT19937):
        seed = _legacy_stream(np.random.RandomState(bits)).seed
    elif not isinstance(bits, (np.random.PCG64, np.random.PCG64DXSM)):
        seed = lambda key: restore(type(bits)(key).state)  # noqa: E731
    return RandomStream(seed, lambda: bits.state, restore)


def _legacy_stream(generator: Any) -> RandomStream:
    bits = type(generator._bit_generator)

    def seed(key: int) -> None:
        if bits is np.random.MT19937:
            generator.seed(key & _LOW_32)
        else:
            generator.set_state(bits(key).state)

    return RandomStream(seed, partial(generator.get_state, legacy=False), generator.set_state)


def stream_of(obj: Any) -> RandomStream | None:
    cls = type(obj)
    if issubclass(cls, (np.random.Generator, np.random.BitGenerator)):
        return _bits_stream(getattr(obj, "bit_generator", obj))
    if issubclass(cls, np.random.RandomState):
        return _legacy_stream(obj)
    if issubclass(cls, torch.Generator):
        return _torch_stream(obj)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return RandomStream(obj.seed, obj.getstate, obj.setstate)
    return None
