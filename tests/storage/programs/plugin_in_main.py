"""Only the main script imports the package that has the filter, and the dataset never names it."""

import sys

import h5py
import hdf5plugin

from tango_safeloader import SafeDataLoader

path = sys.argv[1]
with h5py.File(path, "w") as file:
    file.create_dataset("x", data=[7] * 1000, **hdf5plugin.Zstd())


class Rows:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        with h5py.File(path) as file:
            return file["x"][index]


for fast in (True, False):
    assert list(SafeDataLoader(Rows(), num_workers=1, fast_hdf5=fast)) == [7]
