"""Tasks and batches as bytes. Unlike in torch's queues, no tensor takes a file descriptor.

A message's data is the values of its tensors and arrays, then a pickle that refers to them by
offset. The data lies in a slot of the worker's buffer, or else follows the header on the socket.
"""

import ctypes
import functools
import io
import mmap
import pickle
import struct
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch

from tango_safeloader._pickling import reducers
from tango_safeloader._pickling.payload import AttachmentUnpickler, attached
from tango_safeloader._pickling.pickler import Pickler, has_process_reducer
from tango_safeloader._pickling.tensors import memory_of
from tango_safeloader._pickling.views import root_of
from tango_safeloader._util.shared_memory import padded
from tango_safeloader._workers.batch_buffer import BatchBuffer

_SMALL = 1 << 12  # A pickle up to this size is cheaper to send through the socket.
_IN_PLACE = 1 << 18  # From this size, a tensor is not copied out of shared memory.
_ALIGNMENT = padded(1)  # As torch's own, since MKL rounds differently for other alignments.
_DTYPE_NAMES = {dtype: name for name, dtype in vars(torch).items() if type(dtype) is torch.dtype}
_NUMPY_NAMES = {
    getattr(torch, name): np.dtype(name).str
    for name in ("bool", "uint8", "int16", "int32", "int64", "float16", "float32", "float64")
}

_rebuilt: "weakref.WeakSet[type]" = weakref.WeakSet()
"""Classes that came by value. The other end may give the address of one to its next class."""

_HEADER = struct.Struct("<QQQ??")
"""The slot, or 0; where the pickle starts and ends in the data; whether a tensor can be used in
place; and whether the pickle refers to classes by number."""


class Codec:
    """Pickles messages, such that a class comes back as the very class that it was.

    ``classes`` went to a clean worker by value, and both ends list them alike. For a fork it is
    ``None``: there, a class has the same address at both ends.
    """

    def __init__(self, classes: Sequence[type] | None) -> None:
        self._classes = classes or ()
        self._numbers = None if classes is None else {id(c): n for n, c in enumerate(classes)}
        self._idle: list[_MessagePickler] = []  # Making a pickler costs as much as using it.

    def encode(self, obj: Any, batch_buffer: BatchBuffer | None = None) -> bytes:
        pickler = self._idle.pop() if self._idle else _MessagePickler(self._numbers)
        pickler.dump(obj)
        pickled, parts, offset = pickler.stream.getvalue(), pickler.parts, pickler.offset
        layout = offset, offset + len(pickled), pickler.has_large_tensor, pickler.has_classes
        if len(pickled) <= _SMALL:  # Reuse it only while its memo is small, and quick to clear.
            pickler.reset()
            self._idle.append(pickler)
            if not parts:
                return _HEADER.pack(0, *layout) + pickled
        parts.append(pickled)
        if batch_buffer and (slot := batch_buffer.put(parts, layout[1])):
            return _HEADER.pack(slot, *layout)
        aligned = (piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT)))
        return b"".join([_HEADER.pack(0, *layout), *aligned])

    def decode(self, message: bytes, batch_buffer: BatchBuffer | None = None) -> Any:
        slot, start, end, has_large_tensor, has_classes = _HEADER.unpack_from(message)
        buffer = batch_buffer if slot else None
        data = buffer.view(slot, end) if buffer else memoryview(message)[_HEADER.size :]
        borrowed = buffer.borrow_view(slot, end) if buffer and has_large_tensor else None
        try:
            if has_classes:
                return AttachmentUnpickler(
                    data[start:end], [(data, borrowed)], self._classes
                ).load()
            return pickle.loads(data[start:end], buffers=[(data, borrowed)])
        finally:
            if buffer and borrowed is None:
                buffer.release_slot(slot)

    def discard(self, message: bytes, batch_buffer: BatchBuffer) -> None:
        if slot := _HEADER.unpack_from(message)[0]:
            batch_buffer.view(slot, 0)  # Maps the slot, if it is a new one.
            batch_buffer.release_slot(slot)


class _MessagePickler(Pickler):
    """Leaves the values of tensors and arrays out of the pickle, in ``parts``."""

    def __init__(self, numbers: dict[int, int] | None) -> None:
        self._numbers = numbers
        self.stream = io.BytesIO()
        # pickle replaces this buffer with what decode() gives it. The list makes it do so once.
        placeholder = pickle.PickleBuffer(bytearray())
        self._data = [placeholder]
        # Other objects' buffers stay in the pickle: they might hold on to a slot that is reused.
        super().__init__(self.stream, lambda buffer: buffer is not placeholder)
        self.reset()

    def reset(self) -> None:
        self.clear_memo()
        self.stream.truncate(self.stream.seek(0))
        self.parts: list[Any] = []
        self.offset = 0
        self.has_large_tensor = self.has_classes = False

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is torch.Tensor and _is_plain(obj):
            return self._reduce_tensor(obj)
        if obj is _tensor or obj is _array:
            return NotImplemented
        if cls is np.ndarray or cls is np.memmap:
            return self._reduce_array(np.asarray(obj))
        return super().reducer_override(obj)

    def reduce_definition(self, obj: Any) -> Any:
        # By value, the parent's own class would be overwritten with the worker's copy.
        if self._numbers is None:
            if _has_name(obj):
                return NotImplemented
            if isinstance(obj, type):
                return _inherited_class, (id(obj), obj.__qualname__, _by_value(obj))
        elif id(obj) in self._numbers:
            self.has_classes = True
            return attached, (self._numbers[id(obj)],)
        return super().reduce_definition(obj)

    def reduce_torch(self, obj: Any) -> Any:
        on_gpu = issubclass(type(obj), torch.Tensor) and obj.is_cuda and has_process_reducer(obj)
        return self.reduce_for_process(obj) if on_gpu else NotImplemented

    def reduce_other(self, obj: Any) -> Any:
        return reducers.reduce(obj, for_worker=True)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        in_order = tensor.is_contiguous()
        # A dense copy in the same order, since a layout such as channels-last affects rounding.
        dense = tensor if in_order else tensor.clone()
        size, dtype = dense.nbytes, dense.dtype
        self.has_large_tensor |= size >= _IN_PLACE
        place = self._data, self._add(memory_of(dense, dense.data_ptr(), size)), size
        if in_order and dtype in _NUMPY_NAMES:
            return _tensor, (*place, tuple(dense.shape), _NUMPY_NAMES[dtype])
        return _tensor, (*place, tuple(dense.shape), _DTYPE_NAMES[dtype], dense.stride())

    def _reduce_array(self, array: np.ndarray) -> Any:
        """By value, even if it is a slice of a memory map: a batch must outlive its file."""
        if array.size and array.dtype.kind in "biufc" and array.flags.c_contiguous:
            offset = self._add(pickle.PickleBuffer(array).raw())  # type: ignore[arg-type]
            return _array, (self._data, offset, array.dtype.str, array.shape)
        is_mapped = isinstance(root_of(array), mmap.mmap)  # Then it may be read-only.
        return (array.copy("K") if is_mapped else array).__reduce_ex__(reducers.PROTOCOL)

    def _add(self, memory: memoryview) -> int:
        offset = self.offset
        self.parts.append(memory)
        self.offset += padded(len(memory))
        return offset


def _has_name(definition: Any) -> bool:
    found = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


@functools.lru_cache(maxsize=256)
def _by_value(cls: type) -> bytes:
    """For the other end to load if it lacks the class, which was then made after the fork."""
    try:
        return cloudpickle.dumps(cls)
    except Exception:
        return b""


@functools.lru_cache(maxsize=256)
def _inherited_class(address: int, name: str, by_value: bytes) -> type:
    classes: list[type] = [object]
    for cls in classes:
        if (id(cls), cls.__qualname__) == (address, name) and cls not in _rebuilt:
            return cls
        subclasses: list[type] = type.__subclasses__(cls)
        classes += (subclass for subclass in subclasses if subclass.__base__ is cls)
    if not by_value:
        raise pickle.UnpicklingError(f"The class {name} is not in both processes.")
    _rebuilt.add(cls := pickle.loads(by_value))
    return cls


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg() or vars(tensor))
        and tensor.numel() > 0
    )


def _tensor(source: Any, offset: int, size: int, shape: Any, dtype: str, stride: Any = None) -> Any:
    ((data, borrowed),) = source
    if borrowed is not None and size >= _IN_PLACE:
        memory = borrowed[offset : offset + size]
    else:
        room = np.empty(size + _ALIGNMENT, np.uint8).data
        skip = -ctypes.addressof(ctypes.c_char.from_buffer(room)) % _ALIGNMENT
        memory = room[skip : skip + size]
        memory[:] = data[offset : offset + size]
    if stride is None:  # The usual case, in which numpy's way is twice as fast.
        tensor = torch.from_numpy(np.ndarray(shape, dtype, memory))
    else:
        tensor = torch.frombuffer(memory, dtype=getattr(torch, dtype)).as_strided_(shape, stride)
    # Sharing a tensor or sending it on moves its values, and would free them under a .numpy() view.
    # That view holds the storage, so the storage holds the memory.
    tensor.untyped_storage()._received_in = memory  # type: ignore[attr-defined]
    return tensor


def _array(source: Any, offset: int, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, source[0][0], offset).copy()
