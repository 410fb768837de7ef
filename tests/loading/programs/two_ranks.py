"""Two ranks on the loopback interface, which fail if their loaders do not fit together."""

import itertools
import os
import sys
import time

import torch
import toy
from harness import free_port
from torch import distributed

from tango_safeloader import BalancedSampler, SafeDataLoader

ROWS = list(range(12))
EARLY = {
    "shuffle": SafeDataLoader(ROWS, 2, shuffle=True, collate_fn=list),
    "shard": SafeDataLoader(ROWS, 2, collate_fn=list, shard=True),
    "sampler": SafeDataLoader(
        ROWS, 2, sampler=BalancedSampler(ROWS, labels=[0, 1] * 6), collate_fn=list
    ),
}
"""Loaders that are made before the process group."""


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(12).tolist())


class AsksForItsRank(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS[distributed.get_rank() :: distributed.get_world_size()])


def gathered(value):
    values = [None, None]
    distributed.all_gather_object(values, value)
    return values


def in_step(loader):
    """The batches, each followed by a collective call, as in training."""
    batches = []
    for batch in loader:
        distributed.all_reduce(torch.ones(1))
        batches.append(batch)
    return batches


def skipping(rank):
    bad = {0, 2, 5, 12, 14}  # Rank 0 loses its first and last batches, and rank 1 one sample.

    def make(workers):
        dataset = toy.Calls(lambda index: index // (index not in bad), 16)
        return SafeDataLoader(
            dataset, 2, collate_fn=list, skip_errors=4, num_workers=workers, shard=True
        )

    expected = [[[4, 6], [8, 10], [4, 6], [4, 6]], [[1, 3], [7], [9, 11], [13, 15]]][rank]
    for workers in (0, 1):
        loader = make(workers)
        assert in_step(loader) == expected
        assert loader.skipped == [[0, 2, 12, 14], [5]][rank]
        batches = iter(loader)
        repeats = [batches.is_repeat for _ in itertools.islice(batches, 3)]
        assert repeats == [False, False, rank == 0]
        (resumed := make(1 - workers)).load_state_dict(loader.state_dict())
        assert in_step(resumed) == expected[3:]


def sharding(rank):
    def rows(loader):
        return [row for batch in loader for row in batch]

    def make(dataset, **options):
        return SafeDataLoader(dataset, 2, collate_fn=list, **options)

    torch.manual_seed(rank)
    split = [
        *EARLY.values(),
        make(ROWS, shuffle=True),
        make(ROWS, shard=True),
        make(Stream(), shard=True),
        make(Stream(), shard=True, num_workers=2, seed=1),
        make(AsksForItsRank(), num_workers=1),
    ]
    for number, loader in enumerate(split):
        zero, one = gathered(rows(loader))
        assert (len(zero), sorted(zero + one)) == (6, ROWS), number
    assert [len(loader) for loader in split[:5]] == [3] * 5
    if rank == 0:
        blocks = {"type": "safeloader::block_shuffle", "block_size": 2}
        assert rows(make(ROWS)) == ROWS
        for options in ({"shuffle": True}, {"sampler": blocks}):
            loader = make(ROWS, shard=False, **options)
            assert (len(loader), sorted(rows(loader))) == (6, ROWS)


def sampling(rank):
    items = [{"index": i, "y": int(i % 7 == 0), "tokens": [1] * (i % 9)} for i in range(41)]
    balanced = {"sampler": {"type": "safeloader::balanced", "field": "y"}, "batch_size": 4}
    bucket = {"batch_sampler": {"type": "safeloader::bucket", "field": "tokens", "batch_size": 4}}
    torch.manual_seed(rank)
    labels = [
        y for batch in in_step(SafeDataLoader(items, **balanced)) for y in batch["y"].tolist()
    ]
    assert (len(labels), sum(gathered(sum(labels)))) == (21, 21)
    indices = [
        i for batch in in_step(SafeDataLoader(items, **bucket)) for i in batch["index"].tolist()
    ]
    assert sorted(itertools.chain(*gathered(indices))) == list(range(41))

    # Lightning saves only rank 0's state, and gives it to every rank.
    for options in ({"shuffle": True}, {"sampler": torch.utils.data.DistributedSampler(range(40))}):
        batches = iter(loader := SafeDataLoader(range(40), 4, collate_fn=list, **options))
        next(batches)
        resumed = SafeDataLoader(range(40), 4, collate_fn=list, **options)
        resumed.load_state_dict(gathered(loader.state_dict())[0])
        assert list(resumed) == list(batches)

    for shuffle in (False, True):
        loader = SafeDataLoader(range(2**63 - 3), 50, shuffle, collate_fn=list, shard=True)
        both = gathered(next(iter(loader)))
        assert len(loader.sampler) == 2**62 - 1
        assert len({*both[0], *both[1]}) == 100
        assert shuffle or both[1][:2] == [1, 3]


if __name__ == "__main__":
    address = f"tcp://127.0.0.1:{free_port()}"
    child = os.fork()
    rank = int(child == 0)
    distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    for name in sys.argv[1:]:
        globals()[name](rank)
    distributed.barrier()
    time.sleep(0.3)  # torch 2.4 hangs if a thread of gloo still has to free a tensor.
    distributed.destroy_process_group()
    print("rank is done", flush=True)
    if child:
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
