"""Imports all of storage/ without the package's __init__, and prints what came with it."""

import importlib
import pkgutil
import sys
import types

package = sys.modules["tango_safeloader"] = types.ModuleType("tango_safeloader")
package.__path__ = [f"{sys.argv[1]}/tango_safeloader"]
for module in pkgutil.iter_modules([f"{package.__path__[0]}/storage"]):
    importlib.import_module(f"tango_safeloader.storage.{module.name}")
print(*sorted(sys.modules.keys() & {"h5py", "torch", "tango"}))
