"""``HDF5Dataset``, under a name by which programs and configs import it."""

from tango_safeloader.datasets import HDF5Dataset

__all__ = ["HDF5Dataset"]
