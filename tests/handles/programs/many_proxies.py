"""Reads 5,000 files through proxies, with 256 descriptors."""

import json
import resource

import h5py
import psutil

from tango_safeloader import lazy

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
files = [lazy(h5py.File, f"{index}.h5") for index in range(5000)]
early, total, process = files[0]["x"], 0, psutil.Process()
for index, file in enumerate(files):
    total += int(file["x"][1])
    if index == 1000:
        memory = process.memory_info().rss
evicted = not any(held.path.endswith("/0.h5") for held in process.open_files())
print(json.dumps([total, evicted, early[:].tolist(), process.memory_info().rss - memory]))
