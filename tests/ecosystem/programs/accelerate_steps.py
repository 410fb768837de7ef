import json
import os
import socket
from pathlib import Path

import torch
from accelerate import Accelerator
from probes import Rows, json_step, summary

from tango_safeloader import BlockShuffleSampler, BucketBatchSampler, SafeDataLoader, get_context


@json_step
def one_process(path: str):
    loader = Accelerator(cpu=True).prepare(SafeDataLoader(Rows(path), 4, shuffle=True))
    return [summary(loader) for _ in range(2)]


def rank_main(rank, port, path):
    os.environ.update(MASTER_PORT=str(port), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.manual_seed(rank)  # Ranks must agree on the order though their generators differ.
    options = {"dataset": Rows(path), "batch_size": 4, "shuffle": True, "num_workers": 2}
    before = SafeDataLoader(**options)
    accelerator = Accelerator(cpu=True)
    plain = torch.utils.data.DataLoader(**options, multiprocessing_context=get_context())
    loaders = {
        "plain": plain,
        "built_before": before,
        "built_after": SafeDataLoader(**options),
        "seeded": SafeDataLoader(**options, seed=1),
    }
    rows, lengths = options["dataset"], list(range(32))
    for name, order in {
        "blocks": {"batch_size": 4, "sampler": BlockShuffleSampler(rows, block_size=4, seed=1)},
        "buckets": {"batch_sampler": BucketBatchSampler(rows, None, 4, lengths=lengths, seed=1)},
        "uneven": {"batch_sampler": BucketBatchSampler(rows, None, 5, lengths=lengths, seed=1)},
    }.items():
        loaders[name] = SafeDataLoader(rows, num_workers=2, **order)
    seen = {name: summary(accelerator.prepare(loader)) for name, loader in loaders.items()}
    Path(f"rank{rank}.json").write_text(json.dumps(seen))
    accelerator.wait_for_everyone()
    torch.distributed.destroy_process_group()


@json_step
def two_ranks(path: str):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(rank_main, (port, path), nprocs=2)
    return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2)]
