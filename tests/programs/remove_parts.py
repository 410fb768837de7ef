"""Imports the package after taking away some private parts of other libraries."""

import multiprocessing.heap
import sys

import tango.integrations.torch
import torch

del multiprocessing.reduction.ForkingPickler._extra_reducers
del torch.utils.data.dataloader.DataLoader._get_iterator
sys.modules["torch.utils.data._utils.pin_memory"] = None
del tango.Step._run_with_work_dir


class Renamed:
    def __init__(self):
        self._constructor = self._constructor_extras = self._arguments = None


tango.common.lazy.Lazy = Renamed


def traced(method):
    return lambda *args, **kwargs: method(*args, **kwargs)


for name in ("__init__", "__iter__"):  # Wrapped, which is not missing.
    setattr(torch.utils.data.DataLoader, name, traced(getattr(torch.utils.data.DataLoader, name)))

try:
    import tango_safeloader  # noqa: F401
except ImportError as error:
    print(error)
