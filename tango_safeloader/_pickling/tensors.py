"""A tensor's bytes, seen and restored without a copy."""

import ctypes
from typing import Any

import torch

LARGE = 1 << 16
"""The size from which a buffer is shared with workers, not copied to each."""

_ANY_MEMORY = ctypes.c_char * (1 << 46)  # One type for all sizes: ctypes keeps each that it makes.


def memory_of(owner: Any, address: int, size: int) -> memoryview:
    """A buffer over ``owner``'s memory. ``Tensor.numpy()`` would make the storage unresizable."""
    memory = _ANY_MEMORY.from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")[:size]


def storage_over(buffer: Any) -> torch.UntypedStorage:
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def storage_from(buffer: Any) -> torch.UntypedStorage:
    if not len(buffer):
        return torch.UntypedStorage(0)
    return storage_over(buffer).clone()


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """Stored results of ``portable()`` name this function."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
