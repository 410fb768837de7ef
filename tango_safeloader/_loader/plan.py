"""A loader's options as one value, which is all that the code of a pass may know of the loader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from tango_safeloader._loader.contents import holders_of
from tango_safeloader._loader.samplers.share import ALONE, RankShare, share_of_this_rank
from tango_safeloader._workers.start.context import SafeContext

PREFETCH = 2


@dataclass(frozen=True)
class PassPlan:
    """How one pass reads its dataset. The fields up to ``context`` are torch's options."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], Any] | None
    index_sampler: Any
    """It gives the indices of one batch at a time, or single indices if not ``batched``."""
    batched: bool
    batch_size: int | None
    drop_last: bool
    generator: torch.Generator | None
    num_workers: int
    prefetch_factor: int
    persistent_workers: bool
    in_order: bool
    timeout: float
    pin_memory: bool
    context: SafeContext
    is_plain: bool = False
    """True for torch's own loader, which gets our workers, and keeps its own order and seeds."""
    seed: int | None = None
    shard: bool | None = False
    skip_errors: int = 0
    verify: bool = False
    fast_hdf5: bool = True
    turn: RankShare | None = None
    """If set, the pass is seeded as in a process that is alone. Of a map-style dataset's batches,
    it makes only this rank's: every ``ranks``-th."""

    @classmethod
    def of(cls, loader: DataLoader[Any], context: SafeContext, **ours: Any) -> "PassPlan":
        return cls(
            loader.dataset,
            loader.collate_fn,
            loader.worker_init_fn,
            loader._index_sampler,
            loader.batch_sampler is not None,
            loader.batch_size,
            loader.drop_last,
            loader.generator,
            loader.num_workers,
            loader.prefetch_factor or PREFETCH,
            loader.persistent_workers,
            getattr(loader, "in_order", True),  # torch has had it since 2.6.
            loader.timeout,
            loader.pin_memory,
            context,
            **ours,
        )

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def share(self) -> RankShare:
        """The part of the data that is this process's, if the sampler or ``shard`` splits it."""
        return ALONE if self.shard is False else share_of_this_rank()

    @property
    def seeded_as(self) -> RankShare:
        """The rank whose random draws the pass makes."""
        return share_of_this_rank() if self.turn is None else ALONE

    @property
    def holders(self) -> dict[str, Any]:
        return holders_of(self.dataset, self.collate_fn)
