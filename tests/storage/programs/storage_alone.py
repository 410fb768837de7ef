"""Imports all of ``storage`` without running the package's ``__init__``."""

import importlib
import importlib.util
import pkgutil
import sys

spec = importlib.util.find_spec("tango_safeloader")
sys.modules["tango_safeloader"] = importlib.util.module_from_spec(spec)
storage = importlib.import_module("tango_safeloader.storage")
for module in pkgutil.iter_modules(storage.__path__, "tango_safeloader.storage."):
    importlib.import_module(module.name)
assert "tango_safeloader.storage.arrays" in sys.modules
assert not {"torch", "tango", "tango_safeloader.errors"} & sys.modules.keys()
