import resource

import numpy as np
import psutil

from tango_safeloader import HDF5Dataset

limit = psutil.Process().memory_info().vms + (4 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
dataset = HDF5Dataset("sparse.h5", "x")
value = dataset[-1]["x"][0]
np.empty(3 << 30, "uint8")
print(f"read {value}, and had room")
