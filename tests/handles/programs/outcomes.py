"""Prints what other picklers make of each handle, before and after the package is imported."""

import contextlib
import copy
import json
import sys
from multiprocessing.reduction import ForkingPickler

import handle_cases
from tango.common.det_hash import det_hash

ways = {
    "hash": det_hash,
    "spawn": lambda obj: det_hash(bytes(ForkingPickler.dumps(obj))),
    "copy": lambda obj: type(copy.deepcopy(obj)).__name__,
}


def outcomes():
    found = {}
    for name, handle in handles.items():
        for way, attempt in ways.items():
            if way == "copy" and name.startswith(("pytables", "pandas")):
                continue  # The remains of a failed copy would close the original.
            with contextlib.suppress(Exception):
                found[f"{name}/{way}"] = attempt(handle)
    return found


names = [name for name in handle_cases.CASES if "lazy" not in name]
handles = {name: handle_cases.make(name, name) for name in names}
before = outcomes()
assert "tango_safeloader" not in sys.modules
import tango_safeloader  # noqa: E402, F401

print(json.dumps([before, outcomes()]))
handle_cases.cleanup.close()
