"""Imports all of _hdf5/ without the package's __init__, and prints what came with it."""

import importlib
import sys
import types
from pathlib import Path

package = sys.modules["tango_safeloader"] = types.ModuleType("tango_safeloader")
package.__path__ = [f"{sys.argv[1]}/tango_safeloader"]
for path in Path(package.__path__[0], "_hdf5").rglob("*.py"):
    importlib.import_module(".".join(path.relative_to(sys.argv[1]).with_suffix("").parts))
print(*sorted(sys.modules.keys() & {"h5py", "torch", "tango"}))
