"""Runs the real pinning thread with no accelerator, and prints what each fault gives.

It ends with epochs unfinished, so that pinning threads are still there when Python exits.
"""

import atexit
import os
import time

atexit.register(time.sleep, 0.5)  # It runs last, and gives those threads time to complain.

import torch  # noqa: E402
import toy  # noqa: E402

from tango_safeloader import SafeDataLoader, get_context  # noqa: E402

torch.cuda.is_available = lambda: True
torch.cuda.current_device = torch.cuda.set_device = lambda *_: 0
if hasattr(torch, "accelerator"):
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda: torch.device("cuda")
    torch.accelerator.current_device_index = torch.accelerator.set_device_index = lambda *_: 0
torch.Tensor.pin_memory = lambda tensor, *_: tensor + 100


class Spoiled:
    def __reduce__(self):
        return int, ("spoiled",)


def dies(index):
    return os._exit(3) if index == 2 else time.sleep(600) if index == 3 else index


def loaders(function, **options):
    dataset, options = toy.Calls(function), {"num_workers": 2, "pin_memory": True, **options}
    yield SafeDataLoader(dataset, None, collate_fn=collate, **options)
    context = get_context()
    yield torch.utils.data.DataLoader(
        dataset, None, collate_fn=collate, multiprocessing_context=context, **options
    )


def collate(item):
    return torch.tensor(item) if type(item) is int else item


for loader in loaders(int):
    print("pinned", [batch.item() for batch in loader])
for fault in (dies, lambda index: Spoiled() if index == 2 else index):
    for loader in loaders(fault):
        batches = iter(loader)
        next(batches)
        start = time.monotonic()
        try:
            list(batches)
        except Exception as error:
            print("prompt" if time.monotonic() - start < 4.5 else "late", repr(error))
unfinished = [iter(loader) for loader in (*loaders(int), *loaders(int, persistent_workers=True))]
print("unfinished", [next(batches).item() for batches in unfinished])
