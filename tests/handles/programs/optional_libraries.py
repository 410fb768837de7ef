"""Prints the optional libraries that the package imported, then uses one imported later."""

import pickle
import sys
import threading

import h5py

import tango_safeloader

tango_safeloader.check([h5py.File("a.h5", "w"), open("a.h5", "rb"), threading.Lock()])
print(*{"lmdb", "tables", "netCDF4", "pyarrow", "pandas", "hdf5plugin"} & set(sys.modules))

import lmdb  # noqa: E402

print(pickle.loads(pickle.dumps(lmdb.open("store"))).stat()["entries"])
