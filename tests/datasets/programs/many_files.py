"""Reads 5,000 files of one number each, with few descriptors and in bounded memory."""

import resource

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

import psutil  # noqa: E402
from torch.utils.data import ConcatDataset  # noqa: E402

from tango_safeloader import HDF5Dataset, SafeDataLoader  # noqa: E402


def numbers(dataset, **options):
    for batch in SafeDataLoader(dataset, batch_size=100, **options):
        memory.append(psutil.Process().memory_info().rss)
        yield from batch["number"].tolist()


memory = []
assert list(numbers(HDF5Dataset("*.h5", "number"))) == list(range(5000))
# An open file takes about half a megabyte.
assert memory[-1] - memory[10] < 30e6, memory
each = ConcatDataset([HDF5Dataset(f"{number:04}.h5", "number") for number in range(1000)])
assert list(numbers(each, num_workers=2)) == list(range(1000))
