"""Reads chunks of 16 MB and of 4 GB, with 1 GB of address space to spare."""

import resource

import psutil

from tango_safeloader import HDF5Dataset
from tango_safeloader._util.errors import HandleError

limit = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for name in ("large", "giant"):
    try:
        print(f"{name}:", [float(item[name]) for item in HDF5Dataset("giant.h5", name)])
    except HandleError as error:
        print(error)
