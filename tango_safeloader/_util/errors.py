"""The package's exceptions, those of ``_hdf5`` among them, and the wording that they share."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from tango.common.exceptions import ConfigurationError

from tango_safeloader._util.file_errors import HandleError as HandleError
from tango_safeloader._util.file_errors import Refusal as Refusal
from tango_safeloader._util.file_errors import SafeLoaderWarning as SafeLoaderWarning
from tango_safeloader._util.file_errors import printable as printable

_FOLD_ABOVE = 5


@dataclass(frozen=True)
class Problem:
    """One object that cannot be sent: its ``path``, ``type_name``, ``reason`` and ``fix``."""

    path: str
    """A Python expression that evaluates to the object, such as ``dataset.readers['a']``."""
    type_name: str
    reason: str
    fix: str


def format_problems(problems: Sequence[Problem]) -> str:
    """Two lines for each problem. A run of like problems in one collection is shown once."""
    groups: dict[tuple[str, ...], list[Problem]] = {}
    for problem in problems:
        pattern = re.sub(r"\[[^]]*\]", "[]", problem.path)
        groups.setdefault((pattern, problem.type_name, problem.fix), []).append(problem)
    shown = []
    for group in groups.values():
        if len(group) > _FOLD_ABOVE:
            shown.append((group[0], f" (the first of {len(group):,} like it)"))
        else:
            shown.extend((problem, "") for problem in group)
    width = min(60, max((len(problem.path) for problem, _ in shown), default=0))
    return "\n".join(
        printable(line, one_line=True).rstrip()
        for problem, more in shown
        for line in (
            f"  {problem.path:<{width}}    {problem.type_name}{more}",
            f"      {problem.reason} {problem.fix}",
        )
    )


def did_you_mean(name: object, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; or nothing."""
    close = get_close_matches(str(name), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def explain(error: Exception) -> str:
    """An error's text, after its class unless it was written for users: a KeyError's is a key."""
    complete = isinstance(error, ConfigurationError)
    return printable(error if complete else f"{type(error).__name__}: {error}")


class SafeLoaderError(ConfigurationError):
    """A mistake that the user can mend. The message is complete without a traceback."""

    def __str__(self) -> str:
        return printable(self.message)


class UnpicklableError(SafeLoaderError):
    """Some objects cannot be sent to another process. ``problems`` lists them all."""

    def __init__(self, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.problems)

    @classmethod
    def listing(
        cls,
        problems: Sequence[Problem],
        step: str | None = None,
        action: str = "send {} to its DataLoader workers",
    ) -> "UnpicklableError":
        objects = f"{len(problems):,} object{'s' if len(problems) != 1 else ''}"
        subject = f'step "{step}"' if step else "this program"
        heading = f"{subject} cannot {action.format(objects)}."
        return cls(f"{heading}\n{format_problems(problems)}", problems)


class InputError(SafeLoaderError, ValueError):
    """An option, path or name is wrong. It is a ``ValueError`` too, as torch's would be."""


class MissingFileError(InputError, FileNotFoundError):
    """A path or glob names no file."""


class OpenForWriting(Refusal):
    """The handle writes to a plain file, which a copy could truncate."""


class ReadOnlyError(PermissionError):
    """Something tried to write through a proxy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class SampleError(RuntimeError):
    """Too many samples failed, or a worker gave another sample than the main process."""

    def __str__(self) -> str:
        return printable(super().__str__())


class WorkerError(RuntimeError):
    """A worker process died or could not start."""


class RunEnded(SystemExit):
    """Ends the whole run, where an error would let other steps go on. The cause has been logged."""
