"""One pickle for any number of new processes.

Large buffers stay out of it, so that they can be shared. So do *attachments*: what must be handed
to each process by itself, such as locks and descriptors.
"""

import io
import logging
import marshal
import os
import pickle
import pkgutil
import random
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from multiprocessing import connection, context, heap, reduction, synchronize
from typing import IO, Any, TypeVar

import numpy as np
import torch
from torch.utils.data.datapipes.datapipe import _DataPipeSerializationWrapper

from tango_safeloader._handles.kinds.maps import recipe_for_memory
from tango_safeloader._handles.proxy import proxy_for
from tango_safeloader._pickling import reducers, tensors, views
from tango_safeloader._pickling.pickler import Pickler, has_process_reducer
from tango_safeloader._pickling.tensors import LARGE
from tango_safeloader._util.errors import Refusal

# Sent by name: a copy of a global generator would escape seeding. scipy's distributions hold one,
# as does `self.noise = np.random.rand`.
GLOBAL_GENERATORS = {
    id(random._inst): "random:_inst",  # type: ignore[attr-defined]
    id(np.random.mtrand._rand): "numpy.random.mtrand:_rand",
    id(torch.default_generator): "torch:default_generator",
}


@dataclass
class Descriptor:
    """A file descriptor that an object in the pickle asks ``multiprocessing`` to pass on."""

    fd: int

    def detach(self) -> int:
        return os.dup(self.fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return list.pop, ([reduction.DupFd(self.fd)],)  # Loads as the DupFd itself.


_ATTACHED = (synchronize.SemLock, connection._ConnectionBase, heap.Arena, Descriptor)


@dataclass
class Payload:
    """A pickle, with the large buffers and the attachments that travel beside it."""

    head: bytes
    buffers: list[memoryview]
    attachments: list[Any]
    classes: list[type]
    """The classes that went by value. ``load`` returns their copies in the same order."""


class PayloadPickler(Pickler):
    """Pickles an object for another process, leaving out what travels beside the pickle."""

    def __init__(self, file: IO[bytes], overlaps: views.Overlaps | None = None) -> None:
        self.file, self.overlaps = file, overlaps or views.Overlaps(to_process=True)
        self.buffers: list[memoryview] = []
        self.attachments: list[Any] = []
        self.classes: list[type] = []
        super().__init__(file, partial(_in_band, self.buffers))

    def dump_payload(self, obj: Any) -> None:
        self.dump((obj, self.classes))  # The list is complete by the time it is reached.

    def payload(self) -> Payload:
        return Payload(self.file.getvalue(), self.buffers, self.attachments, self.classes)  # type: ignore[attr-defined]

    def attach(self, obj: Any) -> tuple[Any, ...]:
        self.attachments.append(obj)
        return attached, (len(self.attachments) - 1,)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is types.CodeType:  # cloudpickle drops the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        if id(obj) in GLOBAL_GENERATORS:
            return pkgutil.resolve_name, (GLOBAL_GENERATORS[id(obj)],)
        if issubclass(cls, _DataPipeSerializationWrapper):  # It would use pickle or dill itself.
            return cls, (obj._datapipe,)
        if issubclass(cls, logging.Logger) and cls.__module__ != "logging":
            return _logger, (cls, obj.name)
        if issubclass(cls, _ATTACHED):
            _refuse_fork_only(obj)
            return self.attach(obj)
        return super().reducer_override(obj)

    def reduce_definition(self, obj: Any) -> Any:
        reduced = super().reduce_definition(obj)
        if reduced is not NotImplemented and issubclass(type(obj), type):
            self.classes.append(obj)
        return reduced

    def reduce_torch(self, obj: Any) -> Any:
        cls = type(obj)
        if issubclass(cls, torch.Tensor):
            return self.attach(obj) if has_process_reducer(obj) and obj.is_cuda else NotImplemented
        if issubclass(cls, torch.TypedStorage):
            return tensors.typed_storage, (obj._untyped_storage, obj.dtype)
        if obj.device.type != "cpu":
            return NotImplemented
        address, size = obj.data_ptr(), obj.nbytes()
        if size >= LARGE and not obj.resizable() and (mapped := recipe_for_memory(address, size)):
            return tensors.storage_over, (proxy_for(mapped),)
        return self.attach(obj) if obj.is_shared() else self.reduce_storage(obj)

    def reduce_other(self, obj: Any) -> Any:
        view = self.overlaps.reduce(obj) if issubclass(type(obj), np.ndarray) else NotImplemented
        return reducers.reduce(obj, for_worker=True) if view is NotImplemented else view

    def reduce_storage(self, storage: torch.UntypedStorage) -> tuple[Any, ...]:
        if (view := self.overlaps.reduce(storage)) is not NotImplemented:
            return view
        size = storage.nbytes()
        memory = pickle.PickleBuffer(
            tensors.memory_of(storage, storage.data_ptr(), size) if size else b""
        )
        return tensors.storage_over if size >= LARGE else tensors.storage_from, (memory,)


class AttachmentUnpickler(pickle.Unpickler):
    """Loads a payload's pickle, and puts its buffers and attachments back in."""

    def __init__(self, data: Any, buffers: Sequence[Any], attachments: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._attachments = attachments

    def find_class(self, module: str, name: str) -> Any:
        if name == "attached" and module == __name__:
            return self._attachments.__getitem__
        return super().find_class(module, name)


def attached(index: int) -> Any:
    raise pickle.UnpicklingError("This pickle needs the attachments that were made with it.")


P = TypeVar("P", bound=PayloadPickler)


def dump(obj: Any) -> Payload:
    return pickled(obj, PayloadPickler).payload()


def pickled(obj: Any, cls: type[P], for_child: bool = True) -> P:
    """A pickler of that class which has pickled ``obj``. Only a child can be handed locks."""

    def once(overlaps: views.Overlaps) -> P:
        pickler = cls(io.BytesIO(), overlaps)
        pickler.dump_payload(obj)
        return pickler

    with starting_a_process() if for_child else nullcontext():
        return views.keeping_views(once, to_process=True)


def load(head: Any, buffers: Sequence[Any], attachments: Sequence[Any]) -> tuple[Any, list[type]]:
    """The object, and this process's copies of the classes that came by value."""
    obj, *_, classes = AttachmentUnpickler(head, buffers, attachments).load()
    return obj, classes


@contextmanager
def starting_a_process() -> Iterator[None]:
    """Act as if a process were being started: queues and locks refuse to pickle otherwise."""
    outer = context.get_spawning_popen()
    context.set_spawning_popen(_AnyProcess())  # type: ignore[arg-type]
    try:
        yield
    finally:
        context.set_spawning_popen(outer)


class _AnyProcess:
    """Stands for the child that multiprocessing's reducers expect to be starting."""

    DupFd = Descriptor

    def duplicate_for_child(self, fd: int) -> int:
        return fd


def _in_band(large: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """pickle's ``buffer_callback``. A large buffer is added to ``large``, and not to the pickle."""
    if (raw := buffer.raw()).nbytes >= LARGE:
        large.append(raw)
    return raw.nbytes < LARGE


def _logger(cls: type, name: str) -> logging.Logger:
    """Loading ``cls`` has imported its library, which must be the one to make this logger."""
    return logging.getLogger(name)


def _refuse_fork_only(obj: Any) -> None:
    if sys.platform != "win32" and isinstance(obj, synchronize.SemLock) and not obj._semlock.name:  # type: ignore[attr-defined]
        raise Refusal(
            "This lock was made for forked processes only.",
            "Make it, or what holds it, with tango_safeloader.get_context(), "
            "as in get_context().Value('i').",
        )
