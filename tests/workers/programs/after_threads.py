"""Reads two epochs through a library whose threads this process has started."""

import sys

import numpy as np

from tango_safeloader import SafeDataLoader


def polars():
    import polars

    frame = polars.DataFrame({"key": np.arange(200_000) % 8})
    return lambda index: frame.lazy().filter(polars.col("key") < index).unique().collect().height


def tensorstore():
    def read(index):
        import tensorstore

        spec = {"driver": "zarr", "kvstore": "memory://"}
        array = tensorstore.open(spec, create=True, dtype="int64", shape=[1]).result()
        array.write([index]).result()
        return int(array[0].read().result())

    return read


def sklearn():
    def read(index):
        from sklearn.neighbors import NearestNeighbors

        points = np.arange(4000.0).repeat(30).reshape(-1, 30)
        search = NearestNeighbors(n_neighbors=1, algorithm="brute").fit(points)
        return int(search.kneighbors(points)[1][index, 0])

    return read


def fsspec():
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
    from fsspec.implementations.local import LocalFileSystem

    with open("bytes", "wb") as file:
        file.write(bytes(range(8)))
    files = AsyncFileSystemWrapper(LocalFileSystem(), asynchronous=False)
    return lambda index: files.cat_file("bytes")[index]


def timed_wait():
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(1)
    return lambda index: pool.submit(abs, index).result(timeout=3)


class Rows:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.read(index)


dataset = Rows(globals()[sys.argv[1].replace(" ", "_")]())
assert dataset[3] == 3
for _ in range(2):
    assert [batch.item() for batch in SafeDataLoader(dataset, num_workers=2)] == [0, 1, 2, 3]
    print("right rows")
