"""What all our steps share: config keys that fit any ``run()``, and errors that name the step."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from inspect import Parameter
from typing import Any, ClassVar, TypeVar

from tango.common.from_params import infer_constructor_params, infer_method_params
from tango.step import FunctionalStep, Step, StepIndexer

from tango_safeloader.inputs import refuse_unknown
from tango_safeloader.steps import reporting
from tango_safeloader.steps.arguments import leaves

T = TypeVar("T")

_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_STEP_KEYS = set(inspect.signature(Step.__init__).parameters)


class CheckedStep(Step[T]):
    _OPTIONAL_KEYS: ClassVar[Mapping[str, Any]] = {}
    """Config keys, and their types, that the step takes unless its ``run()`` does."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls).get("__init__")

        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            if own is None:
                super(cls, self).__init__(*args, **kwargs)
            else:
                own(self, *args, **kwargs)

        signature = _constructor_signature(cls)
        if own is not None:
            functools.update_wrapper(__init__, own)
        __init__.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        name = kwargs.get("step_name") or (args[0] if args else None) or self.class_name
        parameters = run_parameters(type(self))
        if kwargs.get("cache_results") and self.CACHEABLE is None and self.DETERMINISTIC:
            # The default. Tango writes it out for -j in a graph built in Python, then refuses it.
            del kwargs["cache_results"]
        with reporting.reading_config(name):
            if all(parameter.kind in _NAMED for parameter in parameters.values()):
                known = inspect.signature(type(self).__init__).parameters.keys() | parameters.keys()
                refuse_unknown(kwargs, (known | _STEP_KEYS) - {"self", "kwargs", "unknown"})
            # Before Tango's own, which may hash the arguments and fail without naming any.
            self._validate(name, kwargs)
            super().__init__(*args, **kwargs)

    @classmethod
    def register(cls, name: str, constructor: str | None = None, exist_ok: bool = False) -> Any:
        """Registers with ``Step``, the only registry in which a config's steps are looked up."""
        return Step.register(name, constructor, exist_ok)

    def log_failure(self, exception: BaseException | None = None) -> None:
        super().log_failure(exception)
        reporting.repeat_at_exit(exception)

    def _validate(self, name: str, kwargs: dict[str, Any]) -> None:
        """Check the constructor's arguments, and take out those that are not for ``run()``."""

    def _ordered_dependencies(self) -> Iterator[Step[Any]]:
        # Tango's iterates over every iterable argument, and so reads a whole IterableDataset.
        yield from self.extra_dependencies
        for _, value in leaves(self.kwargs, into_lazy=True):
            if issubclass(type(value), (Step, StepIndexer)):
                yield value if isinstance(value, Step) else value.step


def run_function(cls: Any) -> Callable[..., Any]:
    return getattr(cls, "WRAPPED_FUNC", cls.run) if issubclass(cls, FunctionalStep) else cls.run


def run_parameters(cls: type) -> dict[str, Parameter]:
    parameters = inspect.signature(run_function(cls)).parameters
    return {name: parameter for name, parameter in parameters.items() if name != "self"}


def with_defaults(cls: type, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = run_parameters(cls).items()
    defaults = {name: p.default for name, p in parameters if p.default is not Parameter.empty}
    return {**defaults, **kwargs}


def _constructor_signature(cls: Any) -> inspect.Signature:
    """Tango finds a step's keys in this signature, and asserts that ``run()`` shares none.

    It follows ``**kwargs`` to one base class only, so all the bases' keys are gathered here. It
    then deletes a parameter named ``kwargs``; by any other name, ``**`` brings us unknown keys.
    """
    # A class with no run() yet is a base, which must not pass on a key that a run() may want.
    offered = {} if run_function(cls) in (Step.run, FunctionalStep.run) else cls._OPTIONAL_KEYS
    keys = {
        name: Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in offered.items()
    }
    for base in reversed(cls.__mro__[: cls.__mro__.index(Step) + 1]):
        if "__init__" in vars(base):
            declared = dict(inspect.signature(base.__init__).parameters)
            with suppress(NameError):  # An annotation that Tango can resolve later.
                declared = infer_method_params(base, base.__init__, infer_kwargs=False)
            keys |= {
                n: p.replace(kind=p.KEYWORD_ONLY) for n, p in declared.items() if p.kind in _NAMED
            }
    taken = run_parameters(cls).keys() & cls._OPTIONAL_KEYS.keys()
    parameters = [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)]
    parameters += [p for name, p in keys.items() if name not in (*taken, "self", "kwargs")]
    parameters.append(Parameter("kwargs", Parameter.KEYWORD_ONLY, default=None))
    parent = next(base for base in cls.__mro__[1:] if issubclass(base, Step))
    if not taken or not taken & infer_constructor_params(parent).keys():
        parameters.append(Parameter("unknown", Parameter.VAR_KEYWORD))
    return inspect.Signature(parameters)
