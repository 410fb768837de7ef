"""The one test of whether a module is a library's or the user's own.

A *library* comes with Python, or was installed from an index. A package that was installed from a
folder or a repository, or that is given to ``tango run -i``, is the user's project wherever it is.
"""

import functools
import json
import os
import sys
import sysconfig
import types
from importlib import metadata
from typing import Any

from tango.common.util import get_extra_imported_modules

# Libraries even when they are run from a checkout: their state is not the user's.
ALWAYS_LIBRARIES = {"tango_safeloader", "tango", "torch", "numpy", "h5py"}

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_LIBRARY_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")

included_by_parent: list[str] = []
"""In a clean process: the modules that were given to its parent's ``-i``."""


def namespace(name: Any) -> dict[str, Any]:
    """The globals of an imported module, or nothing. A module that loads lazily is not woken."""
    module = sys.modules.get(name) if type(name) is str else None
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def is_library(name: Any) -> bool:
    package = name.partition(".")[0] if type(name) is str else "builtins"
    if package in ALWAYS_LIBRARIES:
        return True
    found = namespace(package)
    place = next(iter(found.get("__path__") or ()), None) or found.get("__file__")
    if type(place) is not str:
        return package in sys.stdlib_module_names
    if package == "__main__" or not _is_from_an_index(package, os.path.dirname(place)):
        return False
    included = (*get_extra_imported_modules(), *included_by_parent)
    return not any(module.partition(".")[0] == package for module in included)


def is_library_folder(folder: str) -> bool:
    folder += os.sep
    return folder.startswith(_STANDARD_LIBRARY) or any(part in folder for part in _LIBRARY_FOLDERS)


@functools.lru_cache(maxsize=4096)
def _is_from_an_index(package: str, folder: str) -> bool:
    if is_library_folder(folder):
        return package not in _installed(folder, from_source=True)
    return package in _installed(folder, from_source=False)  # As by ``pip install --target``.


@functools.lru_cache(maxsize=256)
def _installed(folder: str, from_source: bool) -> set[str]:
    """The top-level names that installers put in a folder: from source, or else from an index."""
    return {
        line.partition(",")[0].partition("/")[0].partition(".")[0]
        for distribution in metadata.distributions(path=[folder])
        if _is_from_source(distribution) == from_source
        for line in (distribution.read_text("RECORD") or "").splitlines()
    }


def _is_from_source(distribution: metadata.Distribution) -> bool:
    """By PEP 610's record. conda's packages have one too, which names where they were built."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    is_source = "dir_info" in origin or "vcs_info" in origin
    return is_source and (distribution.read_text("INSTALLER") or "").strip() != "conda"
