"""An error from a dataset or collator: who is to blame, and how it reaches the user's code."""

import copy
import io
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any

from tango.common.exceptions import ConfigurationError

from tango_safeloader._util.errors import SampleError, printable
from tango_safeloader._util.library_errors import is_sqlite_read_only

_MOST_KINDS = 8  # Items of more kinds than this are all unlike, and none of them is the odd one.


@dataclass
class Failure:
    """An error of the user's code, and the samples that it came from."""

    event: str
    """A sentence that says what failed, and for which samples."""
    indices: Sequence[Any]
    """The samples that must be read to make it happen again."""
    error: "Exception | PackedError"
    in_collator: bool = False

    def summary(self) -> str:
        text = self.error.text if isinstance(self.error, PackedError) else _last_line(self.error)
        return printable(f"{self.event} {text}", one_line=True)

    def exception(self, diagnosis: str = "") -> Exception:
        """The user's error, of its own class, and now saying which sample failed."""
        error, trace = self.error, ""
        if isinstance(error, PackedError):
            trace, error = error.trace, error.unpack()
        _annotate(error, f"{self.event} {diagnosis}".rstrip(), trace)
        return error


class PackedError:
    """An exception on its way from a worker, to be rebuilt without calling its constructor.

    Pickle and torch both call the constructor, and lose the class if that takes other arguments.
    """

    def __init__(self, error: Exception, worker_id: int) -> None:
        self._class = cls = type(error)
        self.text = _last_line(error)
        self.trace = (
            f"Caught {cls.__name__} in DataLoader worker process {worker_id}.\n"
            f"Original {''.join(traceback.format_exception(error)).rstrip()}"
        )
        self.refused_a_write = any(map(_refused_a_write, chain_of(error)))
        """If so, the main process must not try it: there the handle can write."""
        _, args, *state = _built_in_base(cls).__reduce__(error)
        self._args = pickle.dumps([arg if _survives(arg) else repr(arg) for arg in args])
        self._message = _text(error)
        attributes = {**dict(*state), **dict(_slots(error))}.items()
        self._state = pickle.dumps({name: value for name, value in attributes if _survives(value)})

    def unpack(self) -> Exception:
        cls = self._class
        try:
            error = self._rebuild(cls)
            if self._message and not _text(error):  # Its __str__ needs a dropped attribute.
                error = self._rebuild(_with_message(cls, self._message))
        except Exception:  # A class written in C may have a layout that only it can fill.
            with suppress(Exception):
                return cls(self.text)
            return RuntimeError(self.text)
        return error

    def _rebuild(self, cls: type) -> Exception:
        base, args = _built_in_base(cls), pickle.loads(self._args)
        error = base.__new__(cls, *args)
        base.__init__(error, *args)
        for name, value in pickle.loads(self._state).items():
            BaseException.__setattr__(error, name, value)  # The class may be frozen.
        return error


def failing_alone(items: Sequence[Any], collate: Callable[[Any], Any]) -> dict[int, Exception]:
    """The items that the collator refuses even by themselves, by their place in the batch.

    If it refuses them all, the fault is taken to be the collator's, and there are none.
    """
    errors = {place: _error_of(collate, [item]) for place, item in enumerate(items)}
    failing = {place: error for place, error in errors.items() if error is not None}
    return failing if len(failing) < len(items) else {}


def unlike_the_rest(items: Sequence[Any], collate: Callable[[Any], Any]) -> list[int]:
    """The places of the items that cannot be collated with the majority, if there is one."""
    kinds: list[list[int]] = []
    for place, item in enumerate(items):
        for kind in kinds:
            pair = [items[kind[0]], item]
            # Both ways, as a collator may heed only the first item's keys.
            if not (_error_of(collate, pair) or _error_of(collate, pair[::-1])):
                kind.append(place)
                break
        else:
            kinds.append([place])
            if len(kinds) > _MOST_KINDS:
                return []
    usual = set(max(kinds, key=len, default=()))
    return sorted(set(range(len(items))) - usual) if 2 * len(usual) > len(items) else []


def _error_of(collate: Callable[[Any], Any], items: list[Any]) -> Exception | None:
    with suppress(Exception):  # Many collators change their items, as by popping the labels.
        items = copy.deepcopy(items)
    try:
        collate(items)
    except Exception as error:
        return error
    return None


def _annotate(error: Exception, note: str, trace: str) -> None:
    """Add to the error's message if that is plain text, and else in a note."""
    if note in _text(error) or note in getattr(error, "__notes__", ()):
        return  # The dataset keeps one exception, and has raised it again.
    if isinstance(error, ConfigurationError) and type(getattr(error, "message", None)) is str:
        error.message = f"{error.message}\n{note}\n{trace}".rstrip()
        return
    if type(error).__str__ in (BaseException.__str__, OSError.__str__, AttributeError.__str__):
        message = _text(error)
        if error.args in ((), (message,)):
            args = error.args
            BaseException.__setattr__(error, "args", (f"{message}\n{note}\n{trace}".strip(),))
            if note in _text(error):
                return
            BaseException.__setattr__(error, "args", args)
    vars(error).setdefault("__notes__", []).append(note)
    # Python 3.10 shows no notes, and nor does Tango's log. Both show the chain of causes.
    cause = SampleError(f"{note}\n{trace}".rstrip())
    BaseException.__setattr__(chain_of(error)[-1], "__cause__", cause)


def chain_of(error: BaseException) -> list[BaseException]:
    """The error, and then the earlier ones that its traceback shows."""
    chain = [error]
    while (earlier := _shown_before(chain[-1])) and all(earlier is not link for link in chain):
        chain.append(earlier)
    return chain


def _refused_a_write(error: BaseException) -> bool:
    with suppress(Exception):  # Its __str__ may fail.
        classes = (PermissionError, io.UnsupportedOperation)
        return isinstance(error, classes) or is_sqlite_read_only(error)
    return False


def _shown_before(error: BaseException) -> BaseException | None:
    earlier = error.__cause__ if error.__suppress_context__ else error.__context__
    return None if earlier is sys.exc_info()[1] else earlier  # That one is the trainer's own.


def _text(error: Exception) -> str:
    with suppress(Exception):
        return str(error)
    return ""


def _last_line(error: Exception) -> str:
    return f"{type(error).__name__}: {_text(error)}".removesuffix(": ")


def _built_in_base(cls: type) -> Any:
    """The class, among Python's own, whose fields an exception of this class has."""
    while cls.__module__ != "builtins" or cls.__name__ not in vars(sys.modules["builtins"]):
        cls = cls.__base__  # type: ignore[assignment]
    return cls if issubclass(cls, BaseException) else Exception


def _slots(error: Exception) -> Iterator[tuple[str, Any]]:
    """The attributes in ``__slots__``, as of numpy's ``AxisError``. Pickling leaves them out."""
    for cls in type(error).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(member, MemberDescriptorType) and hasattr(error, name):
                yield name, getattr(error, name)


def _with_message(cls: type, message: str) -> type:
    """A subclass of the same name, which ``except`` clauses still catch."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls,), {**names, "__str__": lambda self: message})


def _survives(value: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True
