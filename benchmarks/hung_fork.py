"""Prints the seconds to the first batch of a dataset whose thread pool hangs a forked worker."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tango_safeloader import SafeDataLoader


class ThroughThreads:
    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(1)

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> int:
        return self.pool.submit(abs, index).result()


if __name__ == "__main__":
    dataset = ThroughThreads()
    dataset[0]
    start = time.perf_counter()
    batch = next(iter(SafeDataLoader(dataset, 4, num_workers=2, start_method=sys.argv[1])))
    print(time.perf_counter() - start)
    if batch.tolist() != [0, 1, 2, 3]:
        raise RuntimeError(f"The first batch is {batch}.")
