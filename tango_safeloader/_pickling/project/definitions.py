"""Which classes and functions of the project a new process gets by importing their module.

Such a definition has an *address*: its module and its dotted name. Everything else must be sent.
"""

import abc
import functools
import inspect
import sys
import types
from typing import Any

from tango_safeloader._pickling import modules
from tango_safeloader._pickling.libraries import is_library, namespace
from tango_safeloader._util import bytecode, object_graph

_METHOD_WRAPPERS = (classmethod, staticmethod, property)
_MADE_BY_PYTHON = (types.MemberDescriptorType, types.GetSetDescriptorType)
_CACHED_FUNCTION = type(functools.lru_cache(len))
_BUILDS_ANOTHER = {"__init__", "__class__", "type"}


def home(function: types.FunctionType) -> str | None:
    """The project module whose globals ``function`` uses."""
    name = function.__globals__.get("__name__")
    is_home = namespace(name) is function.__globals__ and modules.is_project(name)
    return name if is_home else None


def has_address(obj: Any) -> bool:
    """Whether ``definition()`` finds this class or function of the project, here and in a child."""
    module, name = obj.__module__, obj.__qualname__
    if type(obj) is types.FunctionType and not (
        home(obj) == module
        and obj.__code__.co_name == obj.__name__
        and "__wrapped__" not in vars(obj)
    ):
        return False
    return modules.is_project(module) and definition(module, name, strict=False) is obj


def definition(module: str, name: str, strict: bool = True) -> Any:
    """The class or function that a module defines under a dotted name, without its decorators."""
    if strict:
        __import__(module)
    obj: Any = sys.modules[module]
    for part in name.split("."):
        if (obj := getattr(obj, "__dict__", {}).get(part)) is None:
            if strict:
                raise AttributeError(
                    f"Importing {sys.modules[module]!r} does not define {name}. Define it at the "
                    "top level of the module, or use start_method 'fork'."
                )
            return None
    return undecorated(obj)


def undecorated(obj: Any) -> Any:
    for _ in range(100):
        if issubclass(type(obj), type):
            break
        is_method = type(obj) in (classmethod, staticmethod)
        inner = obj.__func__ if is_method else object_graph.instance_dict(obj).get("__wrapped__")
        if inner is None:
            break
        obj = inner
    return obj


def is_made_by_import(owner: Any, name: str, value: Any) -> bool:
    """Whether ``value`` is what the ``def`` or ``class`` of that name makes, here as in a child."""
    inner = undecorated(value)
    if not is_definition(inner) or type(owner) is types.FunctionType:
        return False
    place = (
        (owner, name) if type(owner) is str else (owner.__module__, f"{owner.__qualname__}.{name}")
    )
    if (inner.__module__, inner.__qualname__) != place:
        is_function = type(inner) is types.FunctionType
        return is_function and _is_generated(inner) and inner.__qualname__ == place[1] != name
    # A wrapper that the user wrote may have been put there since. A library's cannot be pickled.
    is_users = type(value) is types.FunctionType and not _is_generated(value)
    if type(inner) is not types.FunctionType:
        return has_address(inner) and not is_users
    if type(value) in (classmethod, staticmethod):
        return is_made_by_import(owner, name, value.__func__)
    return has_address(value) if is_users else True


def _is_generated(function: types.FunctionType) -> bool:
    """Whether a library wrote this function, as ``dataclass`` and ``attrs`` write methods."""
    module = function.__globals__.get("__name__")
    no_file = function.__code__.co_filename.startswith("<") and module != "__main__"
    return no_file or is_library(module)


def is_attribute_of_the_users(cls: type, name: str, value: Any) -> bool:
    """Whether an attribute is not the bookkeeping of Python, or of a metaclass such as Enum's."""
    if hasattr(type(vars(type).get(name) or vars(object).get(name)), "__set__"):
        return False  # Such as a property named __class__, which setattr() would not replace.
    if type(value) is types.FunctionType or type(value) in _METHOD_WRAPPERS:
        return True
    if is_special(name):
        return undecorated(value) is not value
    if type(value) in _MADE_BY_PYTHON or name == "_abc_impl":
        return False
    maker = str(type(cls).__module__).partition(".")[0]
    if type(cls) in (type, abc.ABCMeta) or not is_library(maker):
        return True
    is_sunder = name[0] == name[-1] == "_"
    return not is_sunder and str(type(value).__module__).partition(".")[0] != maker


def is_built_for_good(cls: type) -> bool:
    """Whether ``cls`` is a dataset that neither unpickling nor its own methods construct again."""
    if not has_address(cls):
        return False
    members = [
        item
        for base in cls.__mro__
        if not is_library(vars(base).get("__module__"))
        for item in vars(base).items()
    ]
    codes = [
        function.__code__
        for name, value in members
        if name != "__init__" and type(function := undecorated(value)) is types.FunctionType
    ]
    names = {name for name, _ in members}
    return (
        not names.isdisjoint(("__getitem__", "__iter__"))
        and names.isdisjoint(("__reduce__", "__reduce_ex__"))
        and all(bytecode.uses(code).words.isdisjoint(_BUILDS_ANOTHER) for code in codes)
    )


def cached_result(obj: Any) -> list[Any]:
    """What a project function with ``functools.cache`` and no parameters has cached, if anything.

    Such a function, as in ``get_settings()``, is a global in all but name.
    """
    if type(obj) is not _CACHED_FUNCTION or not obj.cache_info().currsize:
        return []
    function = obj.__wrapped__
    is_constant = type(function) is types.FunctionType and home(function)
    if not is_constant or function.__closure__ or "__wrapped__" in vars(function):
        return []
    return [] if inspect.signature(function).parameters else [obj()]


def is_definition(obj: Any) -> bool:
    return type(obj) is types.FunctionType or issubclass(type(obj), type)


def is_special(name: Any) -> bool:
    return type(name) is not str or name[:2] == name[-2:] == "__"
