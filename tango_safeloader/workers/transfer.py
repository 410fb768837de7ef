"""Tasks and batches as bytes. No tensor takes a descriptor of its own."""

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
_LENT = 1 << 18  # From this size, a tensor is used where it lies.
_PREFIX = struct.Struct("<QI")
_DTYPE_NAMES = {dtype: name for name, dtype in vars(torch).items() if type(dtype) is torch.dtype}


class Codec:
    """One end's view of a connection. Both ends list the classes sent by value in one order."""

    def __init__(self, classes: Sequence[type], by_name: bool = False) -> None:
        self._classes = classes
        self._numbers = {id(cls): number for number, cls in enumerate(classes)}
        self._by_name = by_name

    def encode(self, obj: Any, batch_buffer: BatchBuffer | None = None) -> bytes:
        head = io.BytesIO()
        pickler = _MessagePickler(head, self._numbers, self._by_name)
        pickler.dump(obj)
        parts: list[Any] = [head.getvalue(), *[buffer.raw() for buffer in pickler.lent.values()]]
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
            ends = itertools.accumulate(sizes)
            return self._load(
                [data[end - size : end] for size, end in zip(sizes, ends, strict=True)]
            )
        *places, total = itertools.accumulate(map(padded, sizes), initial=0)
        data = batch_buffer.look(start, total)
        loan = batch_buffer.lend(start, total) if max(sizes) >= _LENT else None
        try:
            return self._load(
                [
                    (data if loan is None or size < _LENT else loan)[place : place + size]
                    for place, size in zip(places, sizes, strict=True)
                ]
            )
        finally:
            if loan is None:
                batch_buffer.free(start)

    def _load(self, parts: list[Any]) -> Any:
        if self._classes:
            return AttachmentUnpickler(parts[0], parts[1:], self._classes).load()
        return pickle.loads(parts[0], buffers=parts[1:])


class _MessagePickler(Pickler):
    def __init__(self, file: io.BytesIO, numbers: dict[int, int], by_name: bool) -> None:
        self._numbers, self._by_name = numbers, by_name
        self.lent: dict[int, pickle.PickleBuffer] = {}
        lent = self.lent
        # Only our own rebuilders know not to hold on to a slot that will be reused.
        super().__init__(file, lambda buffer: id(buffer) not in lent)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if obj is _tensor or obj is _array:
            return NotImplemented
        if cls is torch.Tensor and _is_plain(obj):
            # A dense copy in the same order, since a layout such as channels-last affects rounding.
            dense = obj if obj.is_contiguous() else obj.clone()
            memory = self._lend(memory_of(dense, dense.data_ptr(), dense.nbytes))
            return _tensor, (memory, _DTYPE_NAMES[dense.dtype], tuple(dense.shape), dense.stride())
        if cls is np.ndarray and obj.size and obj.dtype.kind in "biufc" and obj.flags.c_contiguous:
            return _array, (self._lend(obj), obj.dtype.str, obj.shape)
        return super().reducer_override(obj)

    def reduce_definition(self, obj: Any) -> Any:
        # By value, the parent's own class would be overwritten with the worker's copy.
        if id(obj) in self._numbers:
            return attached, (self._numbers[id(obj)],)
        return NotImplemented if self._by_name else super().reduce_definition(obj)

    def reduce_torch(self, obj: Any) -> Any:
        on_gpu = issubclass(type(obj), torch.Tensor) and obj.is_cuda and has_process_reducer(obj)
        return self.reduce_for_process(obj) if on_gpu else NotImplemented

    def _lend(self, memory: Any) -> pickle.PickleBuffer:
        buffer = pickle.PickleBuffer(memory)
        self.lent[id(buffer)] = buffer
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
    if type(memory) is np.ndarray:  # On loan.
        return torch.frombuffer(memory, dtype=getattr(torch, dtype)).as_strided_(shape, stride)
    tensor = torch.empty_strided(shape, stride, dtype=getattr(torch, dtype), device="cpu")
    memory_of(tensor, tensor.data_ptr(), len(memory))[:] = memory
    return tensor


def _array(memory: Any, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(memory, dtype).reshape(shape).copy()
