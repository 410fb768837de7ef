"""Started with HDF5_USE_FILE_LOCKING=TRUE. It fails if a file that was closed is still locked."""

import fcntl
import os
import sys

import h5py

path, os.environ["HDF5_USE_FILE_LOCKING"] = sys.argv[1:]

from tango_safeloader import SafeDataLoader  # noqa: E402


class Labels:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with h5py.File(path) as file:
            label = file["labels"][index]
        with open(path) as other:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return label


assert len(list(SafeDataLoader(Labels(), num_workers=1, start_method="fork"))) == 4
