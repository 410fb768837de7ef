"""Tasks and batches as bytes. Unlike in torch's queues, no tensor takes a file descriptor."""

import io
import itertools
import pickle
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tango_safeloader.pickling.payload import AttachmentUnpickler, attached
from tango_safeloader.pickling.pickler import Pickler, has_process_reducer
from tango_safeloader.pickling.tensors import memory_of
from tango_safeloader.storage.shared_memory import padded
from tango_safeloader.workers.batch_buffer import BatchBuffer

_INLINE = 1 << 12  # Above this, shared memory is cheaper than the socket.
_IN_PLACE = 1 << 18  # From this size, a tensor is not copied out of shared memory.
_PREFIX = struct.Struct("<QI")  # The slot, or 0; and the number of parts, whose sizes follow.
_DTYPE_NAMES = {dtype: name for name, dtype in vars(torch).items() if type(dtype) is torch.dtype}


class Codec:
    """Pickles messages. ``classes`` went to the worker by value; both ends list them alike."""

    def __init__(self, classes: Sequence[type], by_name: bool = False) -> None:
        self._classes = classes
        self._numbers = {id(cls): number for number, cls in enumerate(classes)}
        self._by_name = by_name

    def encode(self, obj: Any, batch_buffer: BatchBuffer | None = None) -> bytes:
        pickler = _MessagePickler(head := io.BytesIO(), self._numbers, self._by_name)
        pickler.dump(obj)
        parts: list[Any] = [head.getvalue(), *[buffer.raw() for buffer in pickler.raw.values()]]
        sizes = list(map(len, parts))
        total = sum(map(padded, sizes))
        start = batch_buffer.put(parts, total) if batch_buffer and total > _INLINE else 0
        prefix = struct.pack(f"<QI{len(sizes)}Q", start, len(sizes), *sizes)
        return prefix if start else b"".join([prefix, *parts])

    def decode(self, message: bytes, batch_buffer: BatchBuffer | None = None) -> Any:
        start, count = _PREFIX.unpack_from(message)
        sizes = struct.unpack_from(f"<{count}Q", message, _PREFIX.size)
        if not start or batch_buffer is None:
            data = memoryview(message)[_PREFIX.size + 8 * count :]
            bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            return self._load([data[begin:end] for begin, end in bounds])
        *places, total = itertools.accumulate(map(padded, sizes), initial=0)
        data = batch_buffer.view(start, total)
        borrowed = batch_buffer.borrow_view(start, total) if max(sizes) >= _IN_PLACE else None
        large = data if borrowed is None else borrowed
        spans = zip(places, sizes, strict=True)
        try:
            return self._load([(data if n < _IN_PLACE else large)[at : at + n] for at, n in spans])
        finally:
            if borrowed is None:
                batch_buffer.release_slot(start)

    def _load(self, parts: list[Any]) -> Any:
        if self._classes:
            return AttachmentUnpickler(parts[0], parts[1:], self._classes).load()
        return pickle.loads(parts[0], buffers=parts[1:])


class _MessagePickler(Pickler):
    def __init__(self, file: io.BytesIO, numbers: dict[int, int], by_name: bool) -> None:
        self._numbers, self._by_name = numbers, by_name
        raw: dict[int, pickle.PickleBuffer] = {}
        self.raw = raw
        # Other objects' buffers stay in the pickle: they might hold on to a slot that is reused.
        super().__init__(file, lambda buffer: id(buffer) not in raw)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if obj is _tensor or obj is _array:
            return NotImplemented
        if cls is torch.Tensor and _is_plain(obj):
            # A dense copy in the same order, since a layout such as channels-last affects rounding.
            dense = obj if obj.is_contiguous() else obj.clone()
            memory = self._out_of_band(memory_of(dense, dense.data_ptr(), dense.nbytes))
            return _tensor, (memory, _DTYPE_NAMES[dense.dtype], tuple(dense.shape), dense.stride())
        if cls is np.ndarray and obj.size and obj.dtype.kind in "biufc" and obj.flags.c_contiguous:
            return _array, (self._out_of_band(obj), obj.dtype.str, obj.shape)
        return super().reducer_override(obj)

    def reduce_definition(self, obj: Any) -> Any:
        # By value, the parent's own class would be overwritten with the worker's copy.
        if id(obj) in self._numbers:
            return attached, (self._numbers[id(obj)],)
        return NotImplemented if self._by_name else super().reduce_definition(obj)

    def reduce_torch(self, obj: Any) -> Any:
        on_gpu = issubclass(type(obj), torch.Tensor) and obj.is_cuda and has_process_reducer(obj)
        return self.reduce_for_process(obj) if on_gpu else NotImplemented

    def _out_of_band(self, memory: Any) -> pickle.PickleBuffer:
        buffer = pickle.PickleBuffer(memory)
        self.raw[id(buffer)] = buffer
        return buffer


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg() or vars(tensor))
        and tensor.numel() > 0
    )


def _tensor(memory: Any, dtype: str, shape: tuple[int, ...], stride: tuple[int, ...]) -> Any:
    if type(memory) is np.ndarray:  # From borrow_view().
        return torch.frombuffer(memory, dtype=getattr(torch, dtype)).as_strided_(shape, stride)
    tensor = torch.empty_strided(shape, stride, dtype=getattr(torch, dtype), device="cpu")
    memory_of(tensor, tensor.data_ptr(), len(memory))[:] = memory
    return tensor


def _array(memory: Any, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(memory, dtype).reshape(shape).copy()
