"""DataLoader workers for AI2 Tango that accept any dataset.

Importing this package registers its steps and its loader, and lets open handles be pickled, and
gives the plain loaders of any step our workers.

No folder below has an ``__init__.py``. For each that had one, ``tango run -i`` would also import a
top-level module of the same name, and so run a file of the user's.
"""

from tango_safeloader._util import compat  # noqa: F401  (First, as it checks what the rest uses.)

# isort: split
from tango_safeloader import _stored_names
from tango_safeloader._dataset.dataset import HDF5Dataset
from tango_safeloader._handles import builtin as _builtin
from tango_safeloader._handles import registration as _registration
from tango_safeloader._handles.custom import lazy, register_handle
from tango_safeloader._loader.collate import PadCollator, SafeCollator
from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._loader.running.plain import serve_plain_loaders as _serve_plain_loaders
from tango_safeloader._loader.samplers.by_field import BalancedSampler, BucketBatchSampler
from tango_safeloader._loader.samplers.ordered import BlockShuffleSampler
from tango_safeloader._pickling.check.checker import Report, check
from tango_safeloader._pickling.portable import portable
from tango_safeloader._steps import tango_fixes as _tango_fixes
from tango_safeloader._steps.files_read import guard_stock_steps as _guard_stock_steps
from tango_safeloader._steps.mixin import SafeLoaderStep, safeloader_step
from tango_safeloader._steps.mixin import serve_stock_steps as _serve_stock_steps
from tango_safeloader._util.errors import Problem, UnpicklableError
from tango_safeloader._workers.start.context import get_context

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

_stored_names.install()  # It imports every step, and so registers it.
_registration.install(_builtin.KINDS)
_tango_fixes.apply()
_serve_plain_loaders()
_serve_stock_steps()
_guard_stock_steps()
