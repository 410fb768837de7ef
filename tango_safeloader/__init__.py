from tango_safeloader.handles import lazy, register_handle
from tango_safeloader.hdf5 import HDF5Dataset

__all__ = ["HDF5Dataset", "lazy", "register_handle"]
