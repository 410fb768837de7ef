"""Arrays, tensors and tuples as data that JSON and ``torch.load(weights_only=True)`` accept."""

from typing import Any

import numpy as np
import torch

_ATOMS = {type(None), bool, int, float, str}


def to_plain(value: Any) -> Any:
    """A copy that ``from_plain`` turns back. An object of any other class is left as it is."""
    if type(value) is list:
        return list(value if set(map(type, value)) <= _ATOMS else map(to_plain, value))
    if type(value) is tuple:
        return {"tuple": to_plain(list(value))}
    if isinstance(value, dict):
        return {"dict": [[to_plain(key), to_plain(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray):
        return {"array": [value.tolist(), value.dtype.str]}
    if isinstance(value, torch.Tensor):
        return {"tensor": [value.tolist(), str(value.dtype).removeprefix("torch.")]}
    return value.item() if isinstance(value, np.generic) else value


def from_plain(value: Any) -> Any:
    match value:
        case list():
            return list(value if set(map(type, value)) <= _ATOMS else map(from_plain, value))
        case {"tuple": items}:
            return tuple(from_plain(items))
        case {"dict": pairs}:
            return {from_plain(key): from_plain(item) for key, item in pairs}
        case {"array": [values, dtype]}:
            return np.array(values, dtype)
        case {"tensor": [values, dtype]}:
            return torch.tensor(values, dtype=getattr(torch, dtype), device="cpu")
    return value
