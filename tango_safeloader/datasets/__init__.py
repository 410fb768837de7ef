"""``HDF5Dataset``: which part of which file each sample is. ``storage/`` does the reading."""

from tango_safeloader.datasets.dataset import HDF5Dataset

__all__ = ["HDF5Dataset"]
