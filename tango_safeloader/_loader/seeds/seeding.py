"""Seeding, saving and restoring random generators: the global ones, and those a dataset holds."""

import pickle
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import xxhash

from tango_safeloader._loader.contents import Contents
from tango_safeloader._loader.seeds.first_use import SeededOnFirstUse, can_watch
from tango_safeloader._loader.seeds.random_stream import global_streams, set_numpy_bits, stream_of
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.patch import at_fork

_MANY = 16  # Fewer stored generators than this are all seeded for each batch.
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
            stream = stream_of(generators[path])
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
        self._generators: Mapping[str, Any] = {}

    def update(self, found: Mapping[str, Any]) -> dict[str, str]:
        """The names for the generators that the dataset has now."""
        before = self._generators
        known = {path: name for path, name in self.names.items() if found.get(path) is before[path]}
        self.names, self._generators = name_twins(found, known), found
        return self.names


class Streams:
    """Generators that are seeded together, each differently unless they are twins."""

    def __init__(
        self,
        stored: Mapping[str, Any],
        names: Mapping[str, str] | None = None,
        include_global: bool = True,
    ) -> None:
        self._streams = global_streams() if include_global else {}
        self._streams |= {path: each for path in stored if (each := stream_of(stored[path]))}
        # A generator's seed depends on its path, since a worker may find them in another order.
        self._seeders = [
            (derive((names or {}).get(path, path)), stream.seed)
            for path, stream in self._streams.items()
        ]
        self._on_first_use: SeededOnFirstUse | None = None

    @classmethod
    def for_batches(cls, contents: Contents, names: Mapping[str, str]) -> "Streams":
        """Where there are many generators, a batch pays only for those that it uses."""
        stored, attributes = contents.generators, contents.attributes
        watched = set(filter(lambda at: can_watch(*at), set().union(*attributes.values())))
        # Seeding one that shares its bit generator with another would undo that one's draws.
        bits = Counter(id(getattr(each, "_bit_generator", each)) for each in stored.values())
        later = {
            path: stream
            for path, each in stored.items()
            if id(each) in attributes
            and attributes[id(each)] <= watched
            and bits[id(getattr(each, "_bit_generator", each))] == 1
            and (stream := stream_of(each))
        }
        if len(later) < _MANY:
            return cls(stored, names)
        streams = cls({path: stored[path] for path in stored if path not in later}, names)
        by_id = {id(stored[path]): (derive(names.get(path, path)), later[path]) for path in later}
        streams._on_first_use = SeededOnFirstUse(by_id, watched)
        return streams

    def keep_for_good(self) -> "Streams":
        """In a worker, which seeds them outside ``call_and_restore``."""
        if self._on_first_use:
            self._on_first_use.watch()
        return self

    def seed(self, key: int) -> None:
        for salt, seed in self._seeders:
            seed(key ^ salt)
        if self._on_first_use:
            self._on_first_use.seed(key)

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
                set_numpy_bits(getattr(np.random, states[path]["bit_generator"])(0))
                np.random.set_state(states[path])
            else:
                self._streams[path].restore(states[path])

    def call_and_restore(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function``, and leave every generator as it was."""
        lock = _lock
        if not lock.acquire(timeout=_LOCK_SECONDS):
            raise InputError(
                f"A seeded loader in another thread has spent {_LOCK_SECONDS} s on one batch, and "
                "this one would mix its random draws with those. Give either of them workers."
            )
        states = self.save()
        try:
            with cpu_by_default(), self._on_first_use or nullcontext():
                return function(*args)
        finally:
            self.restore(states)
            lock.release()


class PrivateStream:
    """Global generators of its own for a run of calls, each going on where the last one stopped."""

    def __init__(self, start: int | Mapping[str, Any]) -> None:
        """``start`` is a seed, or what ``Streams.export`` gave."""
        self._streams, self._start = Streams({}), start
        self._states: list[Any] | None = None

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
