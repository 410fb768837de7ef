"""Noticing an ``IterableDataset`` that gives every worker the same rows."""

import io
import pickle
from typing import Any

import torch
import xxhash

from tango_safeloader._util.errors import InputError

_ROUNDS = 3  # Batches that are compared from each worker. One could be equal by chance.


class DuplicateCheck:
    """Raises if the first batches of all workers are the same."""

    def __init__(self, dataset: Any, workers: int) -> None:
        self._name = dataset.__class__.__name__
        self._digests: list[list[int]] = [[] for _ in range(workers)]

    def see(self, worker_id: int, batch: Any) -> None:
        if self._digests and len(own := self._digests[worker_id]) < _ROUNDS:
            try:
                own.append(_digest(batch))
            except Exception:  # A batch that cannot be pickled cannot be compared.
                self._digests = []
            if all(len(each) == _ROUNDS for each in self._digests):
                self.conclude()

    def conclude(self) -> None:
        digests, self._digests = self._digests, []
        if any(digests) and all(each == digests[0] for each in digests):
            raise InputError(
                f"{self._name} gives each of its {len(digests)} workers the same rows, so every "
                f"row would be seen {len(digests)} times. Set shard=True on a safe loader, which "
                "then deals the batches out, or split the rows in __iter__ by "
                "torch.utils.data.get_worker_info(). If the repeats are meant, set shard=False."
            )


class _ByValue(pickle.Pickler):
    """Gives equal bytes for equal tensors. torch's own pickle contains the storage's address."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return bytes, (obj.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy(),)
        if isinstance(obj, type) and "<locals>" in obj.__qualname__:
            return str, (obj.__qualname__,)
        return NotImplemented


def _digest(batch: Any) -> int:
    stream = io.BytesIO()
    _ByValue(stream, pickle.HIGHEST_PROTOCOL).dump(batch)
    return xxhash.xxh3_64_intdigest(stream.getbuffer())
