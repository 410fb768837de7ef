import os

from observing import observe
from torch.utils.data import DataLoader

from tango_safeloader import safeloader_step


@safeloader_step()
def work():
    loader = DataLoader(range(8), num_workers=2, collate_fn=lambda rows: (*rows, os.getpid()))
    batches = iter(loader)
    first = next(batches)
    observe()  # While the loader's workers are alive.
    rows, pids = zip(first, *batches, strict=True)
    assert rows == tuple(range(8)) and len(set(pids) - {os.getpid()}) == 2
