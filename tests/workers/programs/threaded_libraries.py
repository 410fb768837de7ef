"""Libraries whose threads hang a forked child, once the parent has used them."""

import asyncio

import fsspec
import fsspec.asyn
import pandas
import polars
import psutil
import tensorstore

from tango_safeloader import SafeDataLoader


class Stores:
    def __init__(self):
        self.frame = polars.DataFrame({"key": [0, 1] * 500, "value": range(1000)})
        spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": "array"}}
        self.array = tensorstore.open(spec, create=True, shape=[4], dtype="int32").result()
        self.array.write([0, 1, 2, 3]).result()
        self.files, self.series = fsspec.filesystem("file"), pandas.Series(range(4))

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return [
            self.frame.group_by("key").len().height,
            int(self.array[index].read().result()),
            fsspec.asyn.sync(fsspec.asyn.get_loop(), asyncio.sleep, 0, index),
            self.files.exists("array"),
            int(self.series[index]),
        ]


if __name__ == "__main__":
    dataset = Stores()
    expected = [[dataset[index]] for index in range(4)]
    loader = SafeDataLoader(dataset, num_workers=2, collate_fn=list)
    assert list(loader) == list(loader) == expected
    (server,) = psutil.Process().children()
    libraries = " ".join(region.path for region in server.memory_maps())
    print("threads", server.num_threads(), "pandas" in libraries, "polars" in libraries)
