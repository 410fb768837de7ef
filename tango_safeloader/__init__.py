"""DataLoader workers for AI2 Tango that accept any dataset.

Importing this package registers its steps and its loader, and lets open handles be pickled.
"""

from tango_safeloader import compat  # noqa: F401
from tango_safeloader.datasets.dataset import HDF5Dataset
from tango_safeloader.errors import Problem, UnpicklableError
from tango_safeloader.handles import lazy, register_handle
from tango_safeloader.loading.collate import PadCollator, SafeCollator
from tango_safeloader.loading.field_samplers import BalancedSampler, BucketBatchSampler
from tango_safeloader.loading.loader import SafeDataLoader
from tango_safeloader.loading.samplers import BlockShuffleSampler
from tango_safeloader.pickling.checker import Report, check
from tango_safeloader.pickling.portable import portable
from tango_safeloader.steps import hdf5_step, predict, tango_fixes, torch_steps  # noqa: F401
from tango_safeloader.steps.mixin import SafeLoaderStep, safeloader_step
from tango_safeloader.workers.context import get_context

__all__ = [
    "BalancedSampler",
    "BlockShuffleSampler",
    "BucketBatchSampler",
    "HDF5Dataset",
    "PadCollator",
    "Problem",
    "Report",
    "SafeCollator",
    "SafeDataLoader",
    "SafeLoaderStep",
    "UnpicklableError",
    "check",
    "get_context",
    "lazy",
    "portable",
    "register_handle",
    "safeloader_step",
]

tango_fixes.apply()
