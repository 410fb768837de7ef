"""The multiprocessing context, which is torch's own way to say how a loader's workers start."""

import multiprocessing
import sys
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

from tango_safeloader._pickling.project import reach
from tango_safeloader._util.errors import InputError, did_you_mean
from tango_safeloader._workers.start.clean.process import CleanProcess

START_METHODS = ("auto", "forkserver", "spawn", "fork")


class SafeContext(BaseContext):
    """Starts processes by one method. For ``"auto"``, that is this system's clean one.

    Step ids follow an instance's attributes, so those of the class are set only where they differ.
    """

    tries_fork = False
    """Whether a loader's pool, which can start its workers again, forks them first."""
    fast_hdf5 = True
    """For a plain loader, which has no option of its own for this."""

    def __init__(self, start_method: str = "auto", step: str | None = None) -> None:
        method = read_start_method(start_method)
        self._name = _clean_method() if method == "auto" else method
        self._step = step

    @classmethod
    def for_loader(cls, start_method: str, step: str | None) -> "SafeContext":
        context = cls(start_method, step)
        if read_start_method(start_method) == "auto":
            context.tries_fork = True
        return context

    @property
    def start_method(self) -> str:
        """As a loader's option spells it."""
        return "auto" if self.tries_fork else self._name

    def Process(self, *args: Any, **kwargs: Any) -> BaseProcess:
        if self._name == "fork":
            return multiprocessing.get_context("fork").Process(*args, **kwargs)
        return CleanProcess(self._name, self._step, *args, **kwargs)

    def warm_up(self, *objects: Any) -> None:
        """Start the fork server, so that the imports for these objects overlap the user's set-up.

        The project's files are also read now, before they can be edited.
        """
        if self._name == "fork" or (self.tries_fork and sys.platform == "linux"):
            return
        imports = reach.imports_for(objects)
        if self._name == "forkserver":
            from tango_safeloader._workers.start.clean import server_client

            server_client.warm_up(imports.libraries)

    def __repr__(self) -> str:
        return f"tango_safeloader.get_context({self.start_method!r})"


def get_context(start_method: str = "auto") -> BaseContext:
    """A context for any loader's ``multiprocessing_context=``, whose workers start clean.

    Do not make it the program's default context.

    >>> from torch.utils.data import DataLoader
    >>> options = dict(collate_fn=lambda rows: sum(rows), multiprocessing_context=get_context())
    >>> list(DataLoader(range(4), 2, num_workers=1, **options))
    [1, 5]
    """
    return SafeContext(start_method)


def read_start_method(name: Any) -> str:
    method = name.strip().lower() if isinstance(name, str) else name
    if method not in START_METHODS:
        raise InputError(
            f"start_method must be one of {', '.join(START_METHODS)}; got {name!r}."
            + did_you_mean(name, START_METHODS)
        )
    if method != "auto" and method not in multiprocessing.get_all_start_methods():
        raise InputError(f"start_method {name!r} does not exist on this system. Use 'spawn'.")
    return method


def _clean_method() -> str:
    has_server = sys.platform == "linux" and "forkserver" in multiprocessing.get_all_start_methods()
    return "forkserver" if has_server else "spawn"
