"""A number by which batches from different processes can be compared."""

import io
import pickle
from typing import Any

import torch
import xxhash


def batch_digest(batch: Any) -> int | None:
    """``None`` for a batch that cannot be pickled, and so cannot be compared."""
    stream = io.BytesIO()
    try:
        _ByValue(stream, pickle.HIGHEST_PROTOCOL).dump(batch)
    except Exception:
        return None
    return xxhash.xxh3_64_intdigest(stream.getbuffer())


class _ByValue(pickle.Pickler):
    """Gives equal bytes for equal tensors. torch's own pickle contains the storage's address."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return bytes, (obj.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy(),)
        if isinstance(obj, type) and "<locals>" in obj.__qualname__:
            return str, (obj.__qualname__,)
        return NotImplemented
