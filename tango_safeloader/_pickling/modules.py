"""Which modules a new process must import, and the code that it gets for the project's own.

Every module that has a source file, and is not a library's, is the *project's*. Its code is read
once, and sent from then on, so that editing the file during a run changes nothing.
"""

import functools
import importlib
import importlib.util
import marshal
import sys
import types
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

from tango.common.util import get_extra_imported_modules, resolve_module_name

from tango_safeloader._hdf5.chunks.filters import imported_plugins
from tango_safeloader._pickling.libraries import included_by_parent, is_library, namespace
from tango_safeloader._util import bytecode
from tango_safeloader._util.errors import SafeLoaderWarning, WorkerError, explain


def name_of(obj: Any) -> str | None:
    """The name of ``obj`` if it is a module in ``sys.modules``."""
    if not issubclass(type(obj), types.ModuleType):
        return None
    name = object.__getattribute__(obj, "__dict__").get("__name__")
    return name if type(name) is str and sys.modules.get(name) is obj else None


def is_project(name: Any) -> bool:
    """Whether this is a module of the user's that a new process can import."""
    found = namespace(name)
    if not found or name == "__main__" or found.get("__name__") != name or is_library(name):
        return False
    file = found.get("__file__")
    return (str(file).endswith(".py") if file else "__path__" in found) and not unimportable(name)


def unimportable(name: str) -> bool:
    """Whether a module was put into ``sys.modules`` by hand, so that no import would find it."""
    package = name.partition(".")[0]
    if package == "__main__" or name not in sys.modules:
        return False
    source = getattr(sys.modules[name], "__file__", None)
    if source is None:
        # Extension modules make file-less modules for their types, and remake them on import.
        functions = (v for v in vars(sys.modules[name]).values() if _is_python_code(v, name))
        return not _findable(package, tuple(sys.path)) and any(functions)
    return source.endswith(".py") and not _findable(package, tuple(sys.path))


def _is_python_code(obj: Any, module: str) -> bool:
    members = vars(obj).values() if issubclass(type(obj), type) else [obj]
    return any(type(m) is types.FunctionType and m.__module__ == module for m in members)


@functools.lru_cache(maxsize=1024)
def _findable(package: str, search_path: tuple[str, ...]) -> bool:
    return any(
        finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec")
    )


def included() -> list[str]:
    """The modules given to Tango's ``-i`` or ``include_package``, with their submodules."""
    own = _included(frozenset(get_extra_imported_modules()), len(sys.modules))
    return list(dict.fromkeys((*included_by_parent, *own)))


@functools.lru_cache(maxsize=1)
def _included(given: frozenset[str], _modules_imported: int) -> list[str]:
    # Tango keeps a set. The order is that of the command line, and then that of importing.
    loaded, ranked = list(sys.modules), []
    for entry in given:
        package = entry
        if "/" in entry or entry.endswith(".py"):
            package = Path(entry).stem
            with suppress(ValueError):  # The working directory has changed since.
                package = resolve_module_name(entry)[0]
        ranked += [
            (_place_in_command(entry), index, name)
            for index, name in enumerate(loaded)
            if f"{name}.".startswith(f"{package}.") and namespace(name).get("__spec__")
        ]
    return list(dict.fromkeys(name for *_, name in sorted(ranked)))


def extra_modules() -> list[str]:
    """What was given to ``-i``, as it was written and in that order. Tango keeps only a set."""
    loaded = {name: place for place, name in enumerate(sys.modules)}
    return sorted(
        get_extra_imported_modules(),
        key=lambda entry: (
            _place_in_command(entry),
            loaded.get(entry.removesuffix(".py"), 0),
            entry,
        ),
    )


def _place_in_command(entry: str) -> int:
    return sys.argv.index(entry) if entry in sys.argv else len(sys.argv)


class ModuleCode:
    """The code of a project module, as its file was when we first needed it."""

    def __init__(self, name: str) -> None:
        found = namespace(name)
        self.spec, self.file = found.get("__spec__"), found["__file__"]
        loader: Any = found.get("__loader__")
        sent = type(loader) is _SentLoader  # A rank passes on what its own parent gave it.
        code = (loader if sent else SourceFileLoader(name, self.file)).get_code(name)
        assert code is not None
        self.marshalled, self.imports = marshal.dumps(code), bytecode.imports(code)
        self.blocks = set(bytecode.blocks(code))
        # An import hook, such as pytest's, may have compiled something else than the file says.
        self.comparable = sent or type(loader) is SourceFileLoader


_sources: dict[str, ModuleCode] = {}


def source_of(name: str) -> ModuleCode | None:
    known, found = _sources.get(name), namespace(name)
    if known is None or known.spec is not found.get("__spec__"):  # A reload makes a new spec.
        _sources.pop(name, None)
        # A worker that cannot read the file either fails with Python's own message.
        with suppress(KeyError, TypeError, OSError, ImportError, SyntaxError):
            _sources[name] = ModuleCode(name)
    return _sources.get(name)


def is_from_source(function: types.FunctionType) -> bool:
    """Whether new processes get the file that defines a project function. Raises if it differs."""
    name, code = function.__globals__["__name__"], function.__code__
    source = source_of(name)
    if source is None or not source.comparable or code.co_filename != source.file:
        return False
    if code not in source.blocks:
        _sources.pop(name, None)  # IPython's autoreload changes functions without a reload.
        if (fresh := source_of(name)) is None or code not in fresh.blocks:
            raise WorkerError(
                f"{source.file} has changed since it was imported, so workers would not run the "
                f"same {function.__qualname__}() as this process. Start the program again, undo "
                "the change, or use start_method 'fork'."
            )
    return True


@dataclass
class Imports:
    """What a new process imports. It is filled in the parent, and run in the child."""

    included: list[str] = field(default_factory=list)
    libraries: dict[str, None] = field(default_factory=dict)
    """The library modules that will be needed, in order. A fork server imports them just once."""
    submodules: dict[str, None] = field(default_factory=dict)
    """Those that code uses without importing them: as ``package.submodule``, or HDF5's filters."""
    project: dict[str, tuple[str, list[str], bytes] | None] = field(default_factory=dict)
    """The file, ``__path__`` and code of each project module that will be needed."""
    used: dict[str, None] = field(default_factory=dict)
    """The project modules that the objects use themselves, not just through another's import."""

    @classmethod
    def of_included(cls) -> "Imports":
        """The modules given to ``-i`` and HDF5's filters, which every new process imports."""
        imports = cls(included(), submodules=dict.fromkeys(imported_plugins()))
        for name in (*imports.included, *imports.submodules):
            imports.add(name)
        return imports

    def add(self, name: Any, used: bool = True) -> None:
        """Note a module that this process has imported, and those that importing it imports."""
        self._add(name)
        if used and type(name) is str and name in self.project:
            self.used[name] = None

    def _add(self, name: Any) -> None:
        if type(name) is not str or name in self.project or name in self.libraries:
            return
        found = namespace(name)
        if is_library(name):
            if getattr(found.get("__spec__"), "name", None) == name:
                self.libraries[name] = None
        elif is_project(name):
            self.project[name] = None
            self._add(name.rpartition(".")[0])
            if source := source_of(name):
                self.project[name] = source.file, list(found.get("__path__", ())), source.marshalled
                for statement in source.imports:
                    self.add_statement(statement, found.get("__package__"), used=False)

    def add_statement(
        self, statement: bytecode.Import, package: str | None, used: bool = True
    ) -> None:
        self.add(module := statement.absolute(package), used)
        for name in statement.names:
            if f"{module}.{name}" in sys.modules:
                self.add(f"{module}.{name}", used)

    def run(self) -> None:
        sys.meta_path.insert(0, self)  # type: ignore[arg-type]
        included_by_parent[:] = self.included
        for name in (*self.included, *self.submodules):
            try:
                importlib.import_module(name)
            except (Exception, SystemExit) as error:  # The dataset may well not need it.
                message = f"{name} cannot be imported in a worker: {explain(error)}"  # type: ignore[arg-type]
                warnings.warn(message, SafeLoaderWarning, stacklevel=1)
        # An import may change another module's variables, so all come before any is assigned.
        for name in self.used:
            with suppress(Exception, SystemExit):  # Loading tries it again, and reports the error.
                importlib.import_module(name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """In the child this is the first finder on ``sys.meta_path``."""
        if (sent := self.project.get(name)) is None:
            return None
        file, folders, code = sent
        loader = _SentLoader(name, file)
        loader.marshalled = code
        return importlib.util.spec_from_file_location(
            name, file, loader=loader, submodule_search_locations=folders or None
        )


class _SentLoader(SourceFileLoader):
    """Runs the code that the parent sent, and not the file's."""

    marshalled: bytes

    def get_code(self, fullname: str) -> types.CodeType:
        return marshal.loads(self.marshalled)
