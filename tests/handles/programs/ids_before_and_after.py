"""Compares step ids from before the package is imported with those after."""

import io
import logging
import multiprocessing
import threading
import zipfile

import h5py
import numpy as np
from tango import Step
from tango.common import Lazy, Params
from tango.integrations.torch import DataLoader


class Takes(Step):
    def run(self, value): ...


np.arange(8.0).tofile("raw")
with zipfile.ZipFile("a.zip", "w") as archive:
    archive.writestr("a", "b")
values = [
    np.memmap("raw", mode="r"),
    np.arange(3),
    h5py,
    open("raw", "rb"),
    open("raw"),
    threading.Lock(),
    logging.getLogger("a"),
    zipfile.ZipFile("a.zip"),
    len,
    lambda: 1,
    io.BytesIO(b"a"),
    Lazy(DataLoader, Params({"num_workers": 2})),
]
before = [Takes(value=value).unique_id for value in values]
import tango_safeloader  # noqa: E402, F401

assert [Takes(value=value).unique_id for value in values] == before
assert multiprocessing.get_start_method(allow_none=True) is None
print("compared", len(set(before)))
