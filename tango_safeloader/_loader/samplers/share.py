"""Which part of the data is this process's."""

import sys
from typing import NamedTuple

from tango_safeloader._util.machine import rank_and_world_size


class RankShare(NamedTuple):
    """One of ``ranks`` equal parts."""

    rank: int
    ranks: int


ALONE = RankShare(0, 1)


def share_of_this_rank() -> RankShare:
    return RankShare(*rank_and_world_size())


def accelerate_deals_batches() -> bool:
    """Whether accelerate runs on several ranks. Its ``prepare()`` deals a sampler's batches out."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    return bool(getattr(state, "_shared_state", None)) and rank_and_world_size()[1] > 1


def share_for_another_loader() -> RankShare:
    """For a sampler that is not iterated by a safe loader. A second split would lose rows."""
    return ALONE if accelerate_deals_batches() else share_of_this_rank()
