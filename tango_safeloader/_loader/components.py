"""Building the objects that a config names: functions, collators and samplers."""

import inspect
import pkgutil
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from types import GenericAlias
from typing import Any

from tango.common import FromParams, Params, Registrable, RegistrableFunction
from tango.common.exceptions import ConfigurationError
from tango.common.from_params import create_kwargs, infer_constructor_params
from tango.common.lazy import Lazy
from tango.integrations.torch import Sampler

from tango_safeloader._loader.samplers import by_field  # noqa: F401  (It registers their names.)
from tango_safeloader._util.errors import InputError, did_you_mean
from tango_safeloader._util.inputs import located, refuse_unknown


class ClassAlias(GenericAlias):
    """``Class[Item]``, which passes for a subclass, so that Tango's ``Lazy`` heeds its keys."""

    def __getattribute__(self, name: str) -> Any:
        if name == "__bases__":
            return (self.__origin__,)
        return type if name == "__class__" else super().__getattribute__(name)


def is_spec(value: Any) -> bool:
    """Whether a value is a config's way to name an object: ``"name"`` or ``{type: "name"}``."""
    return type(value) in (str, dict, Params)


def resolve(name: str, spec: Any, registry: type[Registrable]) -> tuple[Any, dict[str, Any]]:
    """The class or function that a spec names, and its arguments, whose keys are checked."""
    arguments = {"type": spec} if isinstance(spec, str) else _plain(spec)
    choice = arguments.pop("type", registry.default_implementation)
    with located(name):
        if not isinstance(choice, str):
            raise InputError(f"needs a type; got {spec!r}.")
        target = resolve_type(choice, registry)
        if not callable(target):
            raise InputError(f"{choice!r} is not a function or class.")
        if (keys := _keys(target)) is not None:
            refuse_unknown(arguments, keys)
    return target, arguments


def check_arguments(name: str, spec: Any, registry: type[Registrable]) -> None:
    """Check a spec's keys and, for our samplers and collators, its values. Needs no dataset."""
    target, arguments = resolve(name, spec, registry)
    if getattr(target, "__module__", "").startswith("tango_safeloader."):
        with located(name):
            try:
                getattr(target, "check_arguments", dict)(**arguments)
            except TypeError as error:  # A key that has no default is missing.
                raise InputError(str(error)) from None
    _refuse_wrong_kind(name, target)


def _refuse_wrong_kind(name: str, target: Any) -> None:
    gives_batches = getattr(target, "_gives_batches", None)
    if gives_batches is not None and gives_batches != (name == "batch_sampler"):
        gives, other = ("batches", "batch_sampler") if gives_batches else ("indices", "sampler")
        raise InputError(f"{name}: {target.__name__} gives {gives}, so it goes under {other}.")


def build_callable(name: str, value: Any, registry: type[Registrable] = RegistrableFunction) -> Any:
    """A class is called with the spec's other keys; a function is given them on each call."""
    if isinstance(value, Lazy):
        return value.construct()
    if not is_spec(value):
        if value is not None and not callable(value):
            raise InputError(f"{name} must be callable, or name something that is; got {value!r}.")
        return value
    target, arguments = resolve(name, value, registry)
    if _is_registered_function(target):
        return partial(target(), **arguments) if arguments else target()
    if not inspect.isclass(target):
        return partial(target, **arguments) if arguments else target
    if issubclass(target, registry):
        with located(name):
            return registry.from_params(_as_params(value))
    if issubclass(target, FromParams):
        return target(**create_kwargs(target.__init__, target, Params(arguments)))  # type: ignore[arg-type]
    return target(**arguments)


def build_sampler(name: str, value: Any, dataset: Any) -> Any:
    if is_spec(value):
        check_arguments(name, value, Sampler)
        value = Lazy(Sampler, _as_params(value))
    if isinstance(value, Lazy):
        with located(name):
            value = value.construct(data_source=dataset, dataset=dataset)
    _refuse_wrong_kind(name, type(value))
    return value


def _plain(spec: Mapping[str, Any]) -> dict[str, Any]:
    return dict(spec.as_dict(quiet=True) if isinstance(spec, Params) else spec)


def _as_params(spec: Any) -> Params:
    return Params({"type": spec} if isinstance(spec, str) else deepcopy(_plain(spec)))


def _is_registered_function(target: Any) -> bool:
    return inspect.isclass(target) and hasattr(target, "WRAPPED_FUNC")


def resolve_type(choice: str, registry: type[Registrable]) -> Any:
    # Tango answers an unknown name by importing every file in the working directory.
    if choice in registry.list_available():
        cls, constructor = registry.resolve_class_name(choice)
        return getattr(cls, constructor) if constructor else cls
    if "." in choice:
        try:
            return pkgutil.resolve_name(choice)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot import {choice!r}: {error}") from None
    hint = did_you_mean(choice, registry.list_available())
    if "::" in choice and not hint:
        with suppress(ConfigurationError):
            return registry.resolve_class_name(choice)[0]  # One of Tango's integrations.
    hint = hint or " Use a registered name (import its module with -i), or 'module.name'."
    raise InputError(f"unknown type {choice!r}.{hint}")


def _keys(target: Any) -> set[str] | None:
    """The keyword arguments that ``target`` takes, or ``None`` if it may take any."""
    if _is_registered_function(target):
        target = target.WRAPPED_FUNC
    try:
        if inspect.isclass(target) and target.__init__ is object.__init__:
            return set()
        if inspect.isclass(target) and issubclass(target, FromParams):
            parameters: Mapping[str, inspect.Parameter] = infer_constructor_params(target)
        else:
            parameters = inspect.signature(target).parameters
    except (TypeError, ValueError, NameError):
        return None
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return None if takes_any else set(parameters) - {"self"}
