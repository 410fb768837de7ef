import os

import psutil
import torch
import toy

from tango_safeloader import SafeDataLoader

dataset = toy.Calls(lambda index: torch.full((500_000,), hasattr(os, "memfd_create")))
batch = next(iter(SafeDataLoader(dataset, num_workers=1)))
for region in psutil.Process().memory_maps(grouped=False):
    start, end = (int(address, 16) for address in region.addr.split("-"))
    if start <= batch.data_ptr() < end:
        print(batch.any().item(), region.path)
