"""Noticing an ``IterableDataset`` that gives every worker the same rows."""

import io
import pickle
import warnings
from typing import Any

import torch
import xxhash

from tango_safeloader.errors import SafeLoaderWarning

_ROUNDS = 3  # One equal batch could be chance, as with a batch size of 1.


class ShardingCheck:
    """Compares the workers' first batches, which arrive from each worker in turn."""

    def __init__(self, loader: Any) -> None:
        self._workers, self._name = loader.num_workers, loader.dataset.__class__.__name__
        self._in_turn = getattr(loader, "in_order", True)
        self._digests: list[int] | None = []

    def see(self, batch: Any) -> None:
        if self._digests is None:
            return
        try:
            self._digests.append(_digest(batch))
        except Exception:
            self._digests = None
            return
        if len(self._digests) == _ROUNDS * self._workers:
            self.conclude()

    def conclude(self) -> None:
        digests, self._digests = self._digests, None
        if not digests or not self._in_turn:
            return
        streams = {tuple(digests[worker :: self._workers]) for worker in range(self._workers)}
        if len(streams) == 1:
            warnings.warn(
                f"{self._name} gives each of its {self._workers} workers the same rows, so every "
                f"row is seen {self._workers} times. Shard it in __iter__: with worker = "
                "torch.utils.data.get_worker_info(), yield only "
                "itertools.islice(rows, worker.id, None, worker.num_workers).",
                SafeLoaderWarning,
                stacklevel=4,
            )


class _ByValue(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):  # torch's pickle contains the storage's address.
            return bytes, (obj.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy(),)
        return NotImplemented


def _digest(batch: Any) -> int:
    stream = io.BytesIO()
    _ByValue(stream, pickle.HIGHEST_PROTOCOL).dump(batch)
    return xxhash.xxh3_64_intdigest(stream.getbuffer())
