"""One node under torchrun. It saves what each kind of loader gives it."""

import logging
import random

import torch
import toy

from tango_safeloader import BlockShuffleSampler, SafeDataLoader

logging.basicConfig(level=logging.INFO)
torch.distributed.init_process_group("gloo")
dataset = toy.Calls(lambda index: (index, random.random()), 11)


def read(**options):
    loader = SafeDataLoader(dataset, 3, collate_fn=list, **options)
    return [[item for batch in loader for item in batch] for _ in range(2)]


found = {
    "shuffled": read(shuffle=True, seed=1, num_workers=2),
    "no workers": read(shuffle=True, seed=1),
    "in order": read(shard=True),
    "unseeded": read(shuffle=True),
    "blocks": read(sampler=BlockShuffleSampler(dataset, 1, 3)),
    "own sampler": read(sampler=range(11)),
    "auto": SafeDataLoader(dataset, num_workers="auto").num_workers,
}
torch.save(found, f"rank{torch.distributed.get_rank()}.pt")
torch.distributed.destroy_process_group()
