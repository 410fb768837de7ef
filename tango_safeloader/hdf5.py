"""``HDF5Dataset``, under a name by which programs and configs import it."""

from tango_safeloader.datasets.dataset import HDF5Dataset

__all__ = ["HDF5Dataset"]
