"""What all our steps share: config keys that fit any ``run()``, and errors that name the step."""

import atexit
import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from inspect import Parameter
from typing import Any, ClassVar, TypeVar

from tango.common import logging as tango_logging
from tango.common.from_params import infer_constructor_params, infer_method_params
from tango.step import FunctionalStep, Step

from tango_safeloader._steps.arguments import steps_in
from tango_safeloader._util.errors import RunEnded, SafeLoaderError
from tango_safeloader._util.inputs import located, refuse_unknown

T = TypeVar("T")

_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_STEP_KEYS = set(inspect.signature(Step.__init__).parameters)
_errors_to_repeat: dict[str, None] = {}  # An ordered set.


class CheckedStep(Step[T]):
    """A step whose config keys and arguments are checked before any step runs."""

    _OPTIONAL_KEYS: ClassVar[Mapping[str, Any]] = {}
    """Config keys, and their types, that the step takes unless its ``run()`` does."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Give each class a constructor of its own, whose signature shows Tango its keys."""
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
            # For -j, Tango writes this default into a Python graph's config, then refuses it.
            del kwargs["cache_results"]
        known = {*inspect.signature(type(self).__init__).parameters, *parameters, *_STEP_KEYS}
        try:
            with located(f'step "{name}"'):
                if all(parameter.kind in _NAMED for parameter in parameters.values()):
                    refuse_unknown(kwargs, known - {"self", "kwargs", "unknown"})
                # First, as Tango's constructor may hash the arguments and fail without naming one.
                self._validate(name, kwargs)
                super().__init__(*args, **kwargs)
        except SafeLoaderError:
            if _under_tango_run():
                logging.root.addFilter(_drop_traceback)
            raise

    @classmethod
    def register(cls, name: str, constructor: str | None = None, exist_ok: bool = False) -> Any:
        """Registers with ``Step``, the only registry in which a config's steps are looked up."""
        return Step.register(name, constructor, exist_ok)

    @property
    def unique_id(self) -> str:
        if self.unique_id_cache is None:
            given = self.kwargs
            with located(f'step "{getattr(self, "name", self.class_name)}"'):
                self.kwargs = self._identity_of(given)
            try:
                return super().unique_id
            finally:
                self.kwargs = given
        return self.unique_id_cache

    def _identity_of(self, given: dict[str, Any]) -> dict[str, Any]:
        """What the result depends on, which Tango hashes in place of the arguments."""
        return given

    def log_failure(self, exception: BaseException | None = None) -> None:
        """Print our errors again at exit, since other steps' output and a table will follow."""
        if isinstance(exception, RunEnded):
            logging.root.addFilter(_drop_traceback)
            return
        super().log_failure(exception)
        if isinstance(exception, SafeLoaderError) and _under_tango_run():
            if not _errors_to_repeat:
                atexit.register(lambda: print(*_errors_to_repeat, sep="\n", file=sys.stderr))
            _errors_to_repeat[f"{type(exception).__name__}: {exception}"] = None

    def _validate(self, name: str, kwargs: dict[str, Any]) -> None:
        """Check the constructor's arguments, and take out those that are not for ``run()``."""

    def _ordered_dependencies(self) -> Iterator[Step[Any]]:
        # Tango's version looks into every iterable argument, and so reads a whole IterableDataset.
        yield from self.extra_dependencies
        yield from steps_in(self.kwargs)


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
    """The signature in which Tango finds a step's keys. It asserts that ``run()`` shares none.

    Tango follows ``**kwargs`` to one base class only, so all the bases' keys are gathered here. It
    deletes the parameter ``kwargs``, so ``**unknown`` is what brings misspelt keys to our check.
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


def _under_tango_run() -> bool:
    return sys.excepthook is tango_logging.excepthook


def _drop_traceback(record: logging.LogRecord) -> bool:
    """A log filter. Our errors are complete without the dozen frames that Tango would print."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, SafeLoaderError):
        record.msg, record.args = "The config cannot be run.", ()
        record.exc_text = f"{type(error).__name__}: {error}"
    return not isinstance(error, RunEnded)
