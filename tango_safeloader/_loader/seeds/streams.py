"""Seeding, saving and restoring random generators: the global ones, and those a dataset holds."""

import pickle
import random
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from tango_safeloader._loader.seeds.contents import find_generators
from tango_safeloader._util.errors import SafeLoaderWarning
from tango_safeloader._util.patch import at_fork

_LOW_32 = (1 << 32) - 1
_LOCK_SECONDS = 60  # The wait is bounded, as a dataset may itself wait for another thread's loader.


def derive(*parts: Any) -> int:
    """A 63-bit seed that depends on all of ``parts``, and is the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A seed from torch's generator, drawn as torch's own samplers draw theirs."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def default_device() -> torch.device:
    # In torch 2.4, get_default_device() raises after set_default_device(None).
    return torch.empty(0).device


def cpu_by_default() -> AbstractContextManager[Any]:
    """Undoes ``torch.set_default_device``, under which draws would miss the CPU's generators."""
    return nullcontext() if default_device().type == "cpu" else torch.device("cpu")


class Stream(NamedTuple):
    """One interface to the generators of Python, numpy and torch."""

    seed: Callable[[int], Any]
    save: Callable[[], Any]
    restore: Callable[[Any], Any]


def name_twins(generators: Mapping[str, Any], known: Mapping[str, str]) -> dict[str, str]:
    """For each generator's path, the name that its seeds are derived from.

    That is its own path, unless it has a twin: a generator of its type in the same state, as for an
    image and its mask. Twins share one name. Those in ``known`` keep theirs, whatever their state.
    """
    names = {path: known[path] for path in generators if path in known}
    if len(names) < len(generators):
        by_state: dict[Any, str] = {}
        # Last first: where two paths lead to one bit generator, the last is the one that counts.
        for path in [*names, *(path for path in reversed(list(generators)) if path not in names)]:
            stream = _stream_of(generators[path])
            state = type(generators[path]), _digest(stream.save()) if stream else path
            names.setdefault(path, by_state.setdefault(state, names.get(path, path)))
    return names


def _digest(state: Any) -> int:
    data = state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
    return xxhash.xxh3_128_intdigest(data)


class Twins:
    """A loader's record of which stored generators were twins when it first saw them."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.generators: dict[str, Any] | None = None

    def update(self, holders: Mapping[str, Any]) -> dict[str, Any]:
        found, before = find_generators(holders), self.generators or {}
        known = {path: name for path, name in self.names.items() if found.get(path) is before[path]}
        self.names, self.generators = name_twins(found, known), found
        return found


class Streams:
    """Generators that are seeded together, each differently unless they are twins."""

    def __init__(
        self,
        stored: Mapping[str, Any],
        names: Mapping[str, str] | None = None,
        include_global: bool = True,
    ) -> None:
        self._streams = _global_streams() if include_global else {}
        self._streams |= {path: each for path in stored if (each := _stream_of(stored[path]))}
        # A generator's seed depends on its path, since a worker may find them in another order.
        self._seeders = [
            (derive((names or {}).get(path, path)), stream.seed)
            for path, stream in self._streams.items()
        ]

    def seed(self, key: int) -> None:
        for salt, seed in self._seeders:
            seed(key ^ salt)

    def save(self) -> list[Any]:
        """Quicker than ``export``, but only for ``restore`` after a ``seed`` or ``load``."""
        return [stream.save() for stream in self._streams.values()]

    def restore(self, states: list[Any]) -> None:
        for stream, state in zip(self._streams.values(), states, strict=True):
            stream.restore(state)

    def export(self) -> dict[str, Any]:
        """A copy of each generator's state, by its path, which another process can ``load``."""
        return {
            path: np.random.get_state(legacy=False) if path == "numpy" else stream.save()
            for path, stream in self._streams.items()
        }

    def load(self, states: Mapping[str, Any]) -> None:
        for path in states.keys() & self._streams.keys():
            if path == "numpy":  # Into a new bit generator, since ``save`` only sets the old aside.
                _set_numpy_bits(getattr(np.random, states[path]["bit_generator"])(0))
                np.random.set_state(states[path])
            else:
                self._streams[path].restore(states[path])

    def call_and_restore(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function``, and leave every generator as it was."""
        lock = _lock
        if not (locked := lock.acquire(timeout=_LOCK_SECONDS)):
            warnings.warn(
                f"A seeded loader in another thread has spent {_LOCK_SECONDS} s on one batch. "
                "This one goes on, so their random draws will mix. Give either of them workers.",
                SafeLoaderWarning,
                stacklevel=2,
            )
        states = self.save()
        try:
            with cpu_by_default():
                return function(*args)
        finally:
            self.restore(states)
            if locked:
                lock.release()


class PrivateStream:
    """Global generators of its own for a run of calls, each going on where the last one stopped."""

    def __init__(self, start: int | Mapping[str, Any]) -> None:
        """``start`` is a seed, or what ``Streams.export`` gave."""
        self._streams, self._start = Streams({}), start
        self._states: list[Any] | None = None

    def export(self) -> dict[str, Any]:
        return self.call(self._streams.export)

    def call(self, function: Any, *args: Any) -> Any:
        return self._streams.call_and_restore(self._resume, function, args)

    def _resume(self, function: Any, args: tuple[Any, ...]) -> Any:
        if self._states is not None:
            self._streams.restore(self._states)
        elif isinstance(self._start, int):
            self._streams.seed(self._start)
        else:
            self._streams.load(self._start)
        try:
            return function(*args)
        finally:
            self._states = self._streams.save()


_lock = threading.RLock()  # Threads take turns, because they share the global generators.
at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


def _global_streams() -> dict[str, Stream]:
    own_bits = cache(partial(np.random.MT19937, 0))  # Slow to make, and often not needed.

    def seed_numpy(key: int) -> None:
        _set_numpy_bits(own_bits())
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
    if issubclass(cls, (np.random.Generator, np.random.BitGenerator)):
        return _bits_stream(getattr(obj, "bit_generator", obj))
    if issubclass(cls, np.random.RandomState):
        return _legacy_stream(obj)
    if issubclass(cls, torch.Generator):
        return _torch_stream(obj)
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return Stream(obj.seed, obj.getstate, obj.setstate)
    return None
