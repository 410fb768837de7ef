"""Keeps 1,200 batches under a limit of 256 descriptors, and prints how many are right."""

import resource

import torch
import toy

from tango_safeloader import SafeDataLoader, get_context

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
dataset = toy.Calls(lambda index: (torch.full((20_000,), index), torch.tensor(index)), 600)
plain = torch.utils.data.DataLoader(dataset, num_workers=2, multiprocessing_context=get_context())
kept = [*SafeDataLoader(dataset, num_workers=2), *plain]
print("right", sum(bool((x == y).all() and y == i % 600) for i, (x, y) in enumerate(kept)))
