"""What torch's loader does for a DataPipe: one seed for all who read it, and a shard for each."""

from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from tango_safeloader._loader.samplers.share import RankShare
from tango_safeloader._loader.seeds.seeding import draw_seed


def draw_shared_seed(dataset: Any, generator: torch.Generator | None) -> int | None:
    """Rank 0's draw, if the dataset needs one. Every rank must then make this call."""
    if not isinstance(dataset, IterDataPipe):
        return None
    shared = torch.tensor(draw_seed(generator), device="cpu")
    if dist.is_available() and dist.is_initialized():
        dist.broadcast(shared, src=0, group=dist.new_group(backend="gloo"))
    return int(shared)


def seed(dataset: Any, shared_seed: int | None) -> None:
    if shared_seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))


def shard(dataset: Any, share: RankShare, worker_id: int = 0, workers: int = 1) -> None:
    if isinstance(dataset, (IterDataPipe, MapDataPipe)):
        own = worker_id * share.ranks + share.rank
        graph_settings.apply_sharding(dataset, workers * share.ranks, own)
