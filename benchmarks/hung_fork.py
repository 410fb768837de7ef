"""Prints the seconds to the first batch of a dataset whose held lock hangs a forked worker."""

import sys
import threading
import time

from tango_safeloader import SafeDataLoader


class Locked:
    def __init__(self) -> None:
        self.lock = threading.Lock()

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> int:
        with self.lock:
            return index


if __name__ == "__main__":
    dataset = Locked()
    dataset.lock.acquire()
    start = time.perf_counter()
    batch = next(iter(SafeDataLoader(dataset, 4, num_workers=2, start_method=sys.argv[1])))
    print(time.perf_counter() - start)
    if batch.tolist() != [0, 1, 2, 3]:
        raise RuntimeError(f"The first batch is {batch}.")
