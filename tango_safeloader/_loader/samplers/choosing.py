"""Which sampler a loader gets from its options, and how many batches that gives."""

import logging
from typing import Any

from tango.common.logging import cli_logger
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler

from tango_safeloader._loader.components import build_sampler
from tango_safeloader._loader.samplers.ordered import (
    Shard,
    Shuffle,
    is_ordered,
    row_sampler,
    shuffle_by_generator,
)
from tango_safeloader._loader.samplers.share import (
    RankShare,
    accelerate_deals_batches,
    share_of_this_rank,
)
from tango_safeloader._loader.seeds.seeding import derive
from tango_safeloader._loader.step_defaults import require_length
from tango_safeloader._util.errors import InputError

logger = logging.getLogger("tango_safeloader")

_SPLITTING = (DistributedSampler, Shuffle)


def choose_sampler(options: dict[str, Any], seed: int | None, shard: bool | None) -> None:
    """Build the samplers that ``options`` name, or put in one for ``shuffle`` and ``shard``."""
    dataset = options["dataset"]
    for name in ("sampler", "batch_sampler"):
        options[name] = build_sampler(name, options[name], dataset)
    own = options["sampler"] if options["batch_sampler"] is None else options["batch_sampler"]
    if shard and own is not None and not isinstance(row_sampler(own), _SPLITTING):
        raise InputError(
            f"shard cannot split a {type(own).__name__}, as the ranks may not agree on its order. "
            "Use shuffle, a sampler of this package, or a DistributedSampler."
        )
    if own is not None or isinstance(dataset, IterableDataset):
        return
    require_length(dataset)
    shuffle, (rank, ranks) = bool(options["shuffle"]), share_of_this_rank()
    splits_now = ranks > 1 and not accelerate_deals_batches() and shard is not False
    if splits_now if shuffle else shard:
        options.update(sampler=Shard(dataset, shuffle, seed), shuffle=None)
        if rank == 0 and splits_now:
            log = logger if cli_logger.disabled or not cli_logger.handlers else cli_logger
            log.info("Splitting %d rows among %d ranks", len(dataset), ranks)
    elif shuffle and (seed is not None or options["generator"] is None):
        if options["generator"] is not None:
            seed = derive(seed, options["generator"].initial_seed())
        options.update(sampler=Shuffle(dataset, seed), shuffle=None)
    elif shuffle and (sampler := shuffle_by_generator(dataset, options["generator"])) is not None:
        options.update(sampler=sampler, shuffle=None)


def refuse_unsplit_shuffle(sampler: Any) -> None:
    """For a loader that shuffles. With only a ``generator``, it has torch's own sampler."""
    if type(sampler) is RandomSampler and share_of_this_rank().ranks > 1:
        raise InputError(
            "This loader cannot split its rows among the ranks, since it shuffles by a generator "
            "and was made before the process group. Give it a seed, or set shard=False."
        )


def batch_count(index_sampler: Any, share: RankShare) -> int:
    rows = row_sampler(index_sampler)
    if not is_ordered(rows):
        return len(index_sampler)
    if rows is index_sampler:
        return rows.length(share)
    whole, rest = divmod(rows.length(share), index_sampler.batch_size)
    return whole + bool(rest and not index_sampler.drop_last)
