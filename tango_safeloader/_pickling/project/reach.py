"""Which variables of the project's modules and classes some code can reach.

The search reads bytecode and runs nothing. It follows globals, ``module.name``, imports inside
functions, decorators, and every attribute of a class. What a variable's value holds is left to
the pickler, which shows the search each class and function that it meets.
"""

import builtins
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard

from tango_safeloader._pickling import modules
from tango_safeloader._pickling.libraries import is_library, namespace
from tango_safeloader._pickling.project.definitions import (
    cached_result,
    has_address,
    home,
    is_attribute_of_the_users,
    is_built_for_good,
    is_definition,
    is_made_by_import,
    is_special,
)
from tango_safeloader._util import bytecode, object_graph
from tango_safeloader._util.errors import WorkerError

_ABSENT = object()
_BY_COMPUTED_NAME = {"getattr", "vars", "__dict__", "attrgetter", "getmembers"}
_OWN_GLOBALS = {("globals",), ("eval",), ("exec",)}
_IMPORT_BY_NAME = {"import_module", "__import__", "modules"}


CACHED_RESULT = "<cached result>"
"""As a function's variable: what ``functools.cache`` holds for it."""


class Variable(NamedTuple):
    """A name and its present value."""

    owner: Any
    """A module's name, a class or a function."""
    name: str | None
    """``None`` stands for the list of the names that a class has."""
    value: Any


class Reach:
    """One search. ``add`` gives it code, and ``take`` gives the variables that are new."""

    def __init__(self, imports: modules.Imports) -> None:
        self.imports = imports
        self.switches: set[tuple[str, str]] = set()
        """The scalars that the code reads from libraries, as ``(module, name)``."""
        self.words: set[str] = set()
        """Every name, attribute and string in the code."""
        self.assigned: set[str] = set()
        """The globals and attributes that the code sets, outside constructors."""
        self._found: list[Variable] = []
        self._seen: dict[Any, Any] = {}
        self._pending: list[Any] = []
        self._unshared: list[types.FunctionType] = []
        """Functions that get copies of their globals, unless their module is needed later."""
        self._named_modules: set[str] = set()
        self._handed_modules: dict[str, bool] = {}
        """Project modules that are handled as objects, so that any code may take attributes of
        them. True if code could look one up by a computed name."""
        self._callable: set[type] = set()
        """The classes whose ``__init__`` counts."""

    def take(self) -> list[Variable]:
        """The variables that have been found since the last call."""
        while self._pending or self._search_again():
            self._follow(self._pending.pop())
        found, self._found = self._found, []
        return found

    def add(self, obj: Any) -> None:
        """Search a class, function or module that code can get hold of, and so may call."""
        self._queue(obj)
        for base in obj.__mro__ if issubclass(type(obj), type) else ():
            if base not in self._callable:
                self._callable.add(base)
                if "__init__" in vars(base) and has_address(base):
                    self._variable(base, "__init__", vars(base)["__init__"])

    def add_instance_of(self, cls: type) -> bool:
        """Search a class. Returns true for a dataset whose ``__init__`` a worker will not run."""
        is_built = is_built_for_good(cls)
        self._queue(cls) if is_built else self.add(cls)
        return is_built

    def add_inside(self, value: Any) -> None:
        """Search the code in a value that is not pickled, which the child has from its import."""
        for _, place in zip(range(10_000), object_graph.walk(value, _holdings), strict=False):
            if is_definition(place.obj):
                self.add(place.obj)
            if type(place.obj) is types.FunctionType:
                self.imports.add(home(place.obj))

    def shares_globals(self, function: types.FunctionType) -> bool:
        """Whether the child imports the module that defines ``function``."""
        return home(function) in self.imports.project

    def _queue(self, obj: Any) -> None:
        if id(obj) not in self._seen:
            self._seen[id(obj)] = obj
            self._pending.append(obj)

    def _follow(self, obj: Any) -> None:
        if type(obj) is types.FunctionType:
            self._follow_function(obj)
        elif issubclass(type(obj), type):
            self._follow_class(obj)
        elif _has_variables(name := modules.name_of(obj)):
            self.imports.add(name)
            # cloudpickle sends each module that a function names, though it is not handed on.
            self._handed_modules.setdefault(name, name not in self._named_modules)
        else:
            self.imports.add(name)

    def _follow_class(self, cls: type) -> None:
        module = vars(cls).get("__module__")
        if is_library(module):
            return self.imports.add(module)
        for other in (*cls.__bases__, type(cls)):
            self._queue(other)
        if not has_address(cls):  # It goes by value, with all its attributes.
            return
        self.imports.add(module)
        for name, value in list(vars(cls).items()):
            if name != "__init__" and is_attribute_of_the_users(cls, name, value):
                self._variable(cls, name, value)
        self._found.append(Variable(cls, None, list(vars(cls))))
        if "__subclasses__" in self.words:
            self._add_subclasses(cls)

    def _follow_function(self, function: types.FunctionType) -> None:
        name = function.__globals__.get("__name__", "builtins")
        if is_library(name):
            self.imports.add(name)
            if not is_library(function.__module__):  # A library's wrapper of the user's.
                held = object_graph.members(function, with_globals=False)
                self.add_inside([value for _, value in held])
            return
        if has_address(function):
            self.imports.add(name)
            self._own_variables(function)
        used, shared = bytecode.uses(function.__code__), self.shares_globals(function)
        if not shared and home(function):
            self._unshared.append(function)
        if "__subclasses__" in used.words - self.words:
            for known in list(self._seen.values()):
                if issubclass(type(known), type) and has_address(known):
                    self._add_subclasses(known)
        self.words |= used.words
        if function.__name__ != "__init__":
            self.assigned |= used.assigned
        for first, *attributes in used.chains:
            if first in function.__globals__ and first.isidentifier():
                value = function.__globals__[first]
                if shared:
                    self._variable(name, first, value)
                elif is_definition(value):
                    self.add(value)
                self._follow_attributes(value, attributes)
            elif first in vars(builtins) and not _is_builtin(first):
                self._variable("builtins", first, vars(builtins)[first])
        for statement in used.imports:
            self._follow_import(statement, function.__globals__.get("__package__"))
        if not used.words.isdisjoint(_IMPORT_BY_NAME):
            own = [name] if "__name__" in used.words else []
            for module in filter(_has_variables, (*own, *sys.modules.keys() & used.words)):
                self._hand_over(module)
        if shared and not _OWN_GLOBALS.isdisjoint(used.chains):
            self.words.add("vars")
            self._hand_over(name)

    def _own_variables(self, function: types.FunctionType) -> None:
        """Defaults may be the very objects that globals are, so they are sent with them."""
        if modules.is_from_source(function):  # The file may define that name more than once.
            self._found.append(Variable(function, "__code__", function.__code__))
        defaults = {
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
        }
        for name, value in {**vars(function), **defaults}.items():
            if value is not None or name not in defaults:
                self._variable(function, name, value)
        wrapper = function.__globals__.get(function.__qualname__)
        if object_graph.instance_dict(wrapper).get("__wrapped__") is function:
            for result in cached_result(wrapper):
                self._found.append(Variable(function, CACHED_RESULT, result))

    def _follow_attributes(self, value: Any, attributes: list[str]) -> None:
        """Follow ``value.a.b`` for as long as it leads through modules."""
        for attribute in attributes:
            if not (module := modules.name_of(value)):
                break
            self._named_modules.add(module)
            self.imports.add(module)
            value = namespace(module).get(attribute, _ABSENT)
            if _has_variables(module):
                if value is not _ABSENT:
                    self._variable(module, attribute, value)
                if attribute == "__dict__" or value is _ABSENT:  # It may have a __getattr__.
                    self._variable(module, "__getattr__")
                    self._hand_over(module, computed=attribute == "__dict__")
            elif type(value) in object_graph.ATOMS and not attribute.startswith("_"):
                self.switches.add((module, attribute))
            elif (inner := modules.name_of(value)) == f"{module}.{attribute}":
                self.imports.add(inner)
                if inner in self.imports.libraries:
                    self.imports.submodules[inner] = None
        else:
            if _has_variables(module := modules.name_of(value)):
                self._hand_over(module)

    def _follow_import(self, statement: bytecode.Import, package: str | None) -> None:
        self.imports.add_statement(statement, package)
        module = statement.absolute(package)
        for name in statement.names:
            self._follow_attributes(sys.modules.get(module), [name])
        while module and not statement.names:  # `import a.b` gives the code both a and a.b.
            if _has_variables(module):
                self._hand_over(module)
            module = module.rpartition(".")[0]

    def _hand_over(self, module: str, computed: bool = True) -> None:
        self.imports.add(module)
        self._handed_modules[module] = computed or self._handed_modules.get(module, False)

    def _search_again(self) -> bool:
        """Go back over what depends on later finds. Returns whether more is pending."""
        for function in list(filter(self.shares_globals, self._unshared)):
            self._unshared.remove(function)
            self._pending.append(function)
        computes_names, count = not self.words.isdisjoint(_BY_COMPUTED_NAME), None
        while count != (count := len(self._handed_modules)):
            for module, computed in list(self._handed_modules.items()):
                found = namespace(module)
                for name in list(found):
                    wanted = name in self.words or (computed and computes_names)
                    if wanted and not is_special(name) and (module, name) not in self._seen:
                        self._variable(module, name)
                        if name in self.words:
                            self._follow_attributes(found[name], [])
        return bool(self._pending)

    def _add_subclasses(self, cls: type) -> None:
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if has_address(subclass):
                self.imports.submodules[subclass.__module__] = None
                self.add(subclass)

    def _variable(self, owner: Any, name: str, value: Any = _ABSENT) -> None:
        key = (owner if type(owner) is str else id(owner), name)
        if value is _ABSENT:
            value = namespace(owner).get(name, _ABSENT)
        if key in self._seen or value is _ABSENT:
            return
        self._seen[key] = None
        if type(owner) is str and is_special(name) and not callable(value):
            return
        if is_definition(value) or (type(owner) is not str and modules.name_of(value)):
            self.add(value)
        if not is_made_by_import(owner, name, value):
            self._found.append(Variable(owner, name, value))
        elif not is_definition(value):
            self.add_inside(value)
        elif (
            issubclass(type(owner), type)
            and name == "__init__"
            and "__dataclass_fields__" in vars(owner)
        ):
            self.add_inside([f.default_factory for f in owner.__dataclass_fields__.values()])


def imports_for(objects: Iterable[Any]) -> modules.Imports:
    """A first guess at what a child will import for these objects, from their classes alone."""
    reach = Reach(modules.Imports.of_included())
    for obj in objects:
        reach.add(obj) if is_definition(obj) else reach.add_instance_of(type(obj))
        if type(obj).__module__ == "__main__":  # Only the pickler would show these methods.
            reach.add_inside(list(vars(type(obj)).values()))
    with suppress(WorkerError):  # An edited file is reported when workers start.
        reach.take()
    return reach.imports


def _holdings(obj: Any) -> Iterator[tuple[tuple[object_graph.Link, ...], Any]]:
    """What an object or an unnamed function holds. The search itself follows other definitions."""
    if issubclass(type(obj), type) or (type(obj) is types.FunctionType and has_address(obj)):
        return
    for step, child in object_graph.members(obj, with_globals=False):
        yield (step,), child


def _has_variables(module: Any) -> TypeGuard[str]:
    return module == "__main__" or modules.is_project(module)


def _is_builtin(name: str) -> bool:
    """Whether Python put this name into ``builtins``. Scripts put settings there too."""
    value = vars(builtins)[name]
    module = getattr(value, "__module__", None) if callable(value) else None
    return (
        name in ("NotImplemented", "Ellipsis")
        or name[0] == "_"
        or bool(module and is_library(module))
    )
