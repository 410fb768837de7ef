"""``HDF5Dataset``, its readers, and the cache of decoded chunks that workers share.

dataset -> store -> open_file -> readers (h5py, a memory map)
             |          '------> chunks -> filters
             '-> cache -> ring -> arena
"""

from tango_safeloader.hdf5.dataset import HDF5Dataset

__all__ = ["HDF5Dataset"]
