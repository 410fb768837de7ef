"""The settings of the parent's process and of its libraries, for a child that is not its fork.

Each setting is a row of a table: how to read it, and how to set it.
"""

import functools
import locale
import logging
import os
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import wrapt

from tango_safeloader._hdf5.io.remote import credentials
from tango_safeloader._pickling.libraries import ALWAYS_LIBRARIES, is_library_folder, namespace
from tango_safeloader._util.patch import Patch

if sys.platform != "win32":
    import resource

_SCALARS = (type(None), bool, int, float, str)


class Setting(NamedTuple):
    """Both functions are given the module first."""

    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]
    compared: bool = True
    """Whether the child reads its own value first, and writes only if that differs."""


def _functions(module: str, read: str, write: str, keywords: bool = False) -> Setting:
    """A setting that a module has two functions for."""

    def call(owner: Any, value: Any) -> None:
        getattr(owner, write)(**value) if keywords else getattr(owner, write)(value)

    return Setting(module, lambda owner: getattr(owner, read)(), call)


def _attribute(module: str, name: str) -> Setting:
    return Setting(module, lambda m: getattr(m, name), lambda m, value: setattr(m, name, value))


def _fields(module: str, holder: Callable[[Any], Any], *names: str) -> Setting:
    """A setting that is some attributes of one object."""

    def write(owner: Any, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(holder(owner), name, value)

    return Setting(module, lambda m: {name: getattr(holder(m), name) for name in names}, write)


def _pandas_options(group: str, *names: str) -> Setting:
    def options(pandas: Any) -> dict[str, Any]:  # The public way warns of each deprecated one.
        return pandas._config.config._global_config[group]

    def read(pandas: Any) -> dict[str, Any]:
        return {name: value for name, value in options(pandas).items() if name in names}

    return Setting("pandas", read, lambda pandas, values: options(pandas).update(values))


def _plugin_folders(h5py: Any) -> list[bytes]:
    return list(map(h5py.h5pl.get, range(h5py.h5pl.size())))


def _add_plugin_folders(h5py: Any, folders: list[bytes]) -> None:
    for folder in folders:
        if folder not in _plugin_folders(h5py):
            h5py.h5pl.append(folder)


def set_environ(variables: dict[str, str]) -> None:
    present = dict(os.environ)
    for name in present.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - present.items())


def set_path(path: list[str]) -> None:
    sys.path[:] = path


def _umask(_: Any) -> int:
    with suppress(OSError, StopIteration), open("/proc/self/status", "rb") as lines:
        return next(int(line.split()[1], 8) for line in lines if line.startswith(b"Umask:"))
    os.umask(mask := os.umask(0o077))  # Elsewhere, it can be read only by setting it.
    return mask


def _limits(_: Any) -> dict[int, tuple[int, int]]:
    kinds = [kind for name, kind in vars(resource).items() if name.startswith("RLIMIT_")]
    return {kind: resource.getrlimit(kind) for kind in kinds}


def _set_limits(_: Any, limits: dict[int, tuple[int, int]]) -> None:
    for kind, limit in limits.items():
        with suppress(OSError, ValueError):
            resource.setrlimit(kind, limit)


def _log_levels(_: Any) -> dict[str, int]:
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: level for name, logger in loggers if (level := getattr(logger, "level", 0))}
    return {**levels, "": logging.root.level}


def _set_log_levels(_: Any, levels: dict[str, int]) -> None:
    """No logger is made here, as a library such as astropy must make its own, of its own class."""
    for name, level in levels.items():
        logger = logging.root.manager.loggerDict.get(name) if name else logging.root
        if not isinstance(logger, logging.Logger):
            _levels_to_come[name] = level
        elif logger.level != level:
            logger.setLevel(level)
    if not _new_loggers.active:
        _new_loggers.apply()


def _get_logger(stock: Callable[[str], logging.Logger], name: str) -> logging.Logger:
    logger = stock(name)
    logger.level = _levels_to_come.pop(name, logger.level)
    return logger


_levels_to_come: dict[str, int] = {}
_new_loggers = Patch(
    logging.root.manager, "getLogger", lambda stock: functools.partial(_get_logger, stock)
)


class _ByName(type):
    """Stands in a warning filter for a category whose module has not been imported here."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _name(cls) in map(_name, other.__mro__)


def _name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__name__


def _filters(_: Any) -> list[tuple[Any, ...]]:
    return [
        (action, text, _name(category), where, line)
        for action, text, categories, where, line in list(warnings.filters)
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]


def _set_filters(_: Any, filters: list[tuple[Any, ...]]) -> None:
    def category(module: str, name: str) -> Any:
        found = namespace(module).get(name)
        return found or _ByName(name, (Warning,), {"__module__": module})

    warnings.resetwarnings()
    warnings.filters[:] = [  # type: ignore[index]
        (action, text, category(*name), where, line) for action, text, name, where, line in filters
    ]


_PROCESS = (
    Setting("os", lambda _: dict(os.environ), lambda _, variables: set_environ(variables)),
    _functions("os", "getcwd", "chdir"),
    Setting("os", _umask, lambda _, mask: os.umask(mask)),
    Setting("os", lambda _: os.sched_getaffinity(0), lambda _, cpus: os.sched_setaffinity(0, cpus)),
    Setting("resource", _limits, _set_limits),
    # TZ came with the environment, but takes effect only at this call.
    Setting("time", lambda _: None, lambda *_: getattr(time, "tzset", tuple)(), compared=False),
    Setting("sys", lambda _: list(sys.path), lambda _, path: set_path(path)),
    _attribute("sys", "argv"),
    _attribute(tempfile.__name__, "tempdir"),
    _functions("sys", "getrecursionlimit", "setrecursionlimit"),
    _functions(socket.__name__, "getdefaulttimeout", "setdefaulttimeout"),
    Setting("logging", _log_levels, _set_log_levels, compared=False),
    Setting("logging", lambda m: m.root.manager.disable, lambda m, level: m.disable(level)),
    _functions("torch", "get_default_dtype", "set_default_dtype"),
    _functions("torch", "is_grad_enabled", "set_grad_enabled"),
    _functions(torch.multiprocessing.__name__, "get_sharing_strategy", "set_sharing_strategy"),
)
"""A rank does without these. It has most of them by inheritance, and Tango sets up the others."""

_LIBRARIES = (
    Setting("warnings", _filters, _set_filters),
    Setting(
        "locale",
        lambda _: locale.setlocale(locale.LC_ALL),
        lambda _, name: locale.setlocale(locale.LC_ALL, name),
    ),
    _functions("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    _functions("csv", "field_size_limit", "field_size_limit"),
    _fields("decimal", lambda m: m.getcontext(), "prec", "rounding"),
    _functions("numpy", "geterr", "seterr", keywords=True),
    _fields("h5py", lambda m: m.get_config(), "bool_names", "complex_names", "track_order"),
    Setting("h5py", _plugin_folders, _add_plugin_folders),
    Setting(credentials.__name__, lambda m: dict(m.table), lambda m, table: m.table.update(table)),
    _functions("cv2", "getNumThreads", "setNumThreads"),
    _functions("sklearn", "get_config", "set_config", keywords=True),
    _functions("torchvision", "get_image_backend", "set_image_backend"),
    _pandas_options("mode", "chained_assignment", "string_storage"),
    _pandas_options("future", "infer_string"),
)

_SWITCHBOARDS = (
    "PIL.Image",
    "PIL.ImageFile",
    "PIL.PngImagePlugin",
    "PIL.TiffImagePlugin",
    "pillow_heif.options",
    "pydicom.config",
)
"""Modules whose public scalars are all sent, even if only another library imports them."""

_TABLE = (*_PROCESS, *_LIBRARIES)


@dataclass
class Environment:
    """The settings as they were in the parent."""

    values: dict[int, Any]
    """By row of the table."""
    switches: dict[str, dict[str, Any]]
    """Scalars of libraries, by module and name."""

    @classmethod
    def capture(
        cls, libraries: Iterable[str], read: Iterable[tuple[str, str]], for_rank: bool = False
    ) -> "Environment":
        """``libraries`` give their scalars in capitals; ``read`` are those that code names."""
        values = {}
        for row in range(len(_PROCESS) if for_rank else 0, len(_TABLE)):
            if module := sys.modules.get(_TABLE[row].module):
                with suppress(AttributeError, KeyError, OSError):  # Not in this version or system.
                    values[row] = _TABLE[row].read(module)
        switches = {name: _scalars(name, str.isupper) for name in filter(_has_switches, libraries)}
        switches |= {name: _scalars(name, bool) for name in _SWITCHBOARDS}
        for name, switch in read:
            switches.setdefault(name, {})[switch] = namespace(name).get(switch)
        return cls(values, {name: scalars for name, scalars in switches.items() if scalars})

    def apply_before_imports(self) -> None:
        self._apply(range(len(_PROCESS)))
        for folder in sys.path:  # The server's listings of the project's folders may be old.
            if not is_library_folder(str(folder)):
                sys.path_importer_cache.pop(folder, None)

    def apply_after_imports(self) -> None:
        """The imports have set what they set in the parent, which may have changed it since."""
        self._apply(range(len(_TABLE)))

    def _apply(self, rows: range) -> None:
        """Set what differs. A library that is not imported yet is set when it is."""
        for row in rows:
            if row in self.values:
                setting = _TABLE[row]
                _when_imported(setting.module, functools.partial(_set, setting, self.values[row]))
        for name, scalars in self.switches.items():
            _when_imported(name, functools.partial(_set_switches, scalars))


def _has_switches(library: str) -> bool:
    package = library.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ALWAYS_LIBRARIES


def _scalars(module: str, is_wanted: Callable[[str], bool]) -> dict[str, Any]:
    return {
        name: value
        for name, value in list(namespace(module).items())
        if type(value) in _SCALARS and name[0] != "_" and is_wanted(name)
    }


def _when_imported(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        wrapt.register_post_import_hook(action, name)


def _set(setting: Setting, value: Any, module: Any) -> None:
    with suppress(OSError):  # The working directory or the allowed CPUs may be gone.
        if setting.compared and setting.read(module) == value:
            return
    with suppress(OSError):
        setting.write(module, value)


def _set_switches(scalars: dict[str, Any], module: Any) -> None:
    vars(module).update(scalars)
