"""Noticing an ``IterableDataset`` that gives every worker the same rows."""

from typing import Any

from tango_safeloader._loader.reading.batch_digest import batch_digest
from tango_safeloader._util.errors import InputError

_ROUNDS = 3  # Batches that are compared from each worker. One could be equal by chance.


class DuplicateCheck:
    """Raises if the first batches of all workers are the same."""

    def __init__(self, dataset: Any, workers: int) -> None:
        self._name = dataset.__class__.__name__
        self._digests: list[list[int | None]] = [[] for _ in range(workers)]

    def see(self, worker_id: int, batch: Any) -> None:
        if self._digests and len(own := self._digests[worker_id]) < _ROUNDS:
            own.append(batch_digest(batch))
            if own[-1] is None:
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
