"""`load` is the safe loader with the start method in argv[1], or torch's own for "stock"."""

import functools
import sys

from torch.utils.data import DataLoader

if sys.argv[1] == "stock":
    load = functools.partial(DataLoader, num_workers=2, multiprocessing_context="spawn")
else:
    from tango_safeloader import SafeDataLoader

    load = functools.partial(SafeDataLoader, num_workers=2, start_method=sys.argv[1])
