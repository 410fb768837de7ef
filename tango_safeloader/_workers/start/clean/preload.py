"""Importing libraries in the fork server, which must stay fit to be forked.

A thread would be missing in each worker, with whatever lock it held. An open file or socket would
be shared by all of them. A library that leaves either behind is left to the workers to import.
"""

import importlib
import os
import stat
import sys
import threading
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from tango_safeloader._workers.start.clean import environment

_VARIABLE = "TANGO_SAFELOADER_PRELOAD"
_KNOWN_TO_START_THREADS = ("polars",)  # Naming them here saves the server a restart.
# pandas imports both of these libraries, which start threads unless told not to.
_NO_THREADS = {"JE_ARROW_MALLOC_CONF": "background_thread:false", "NUMEXPR_NUM_THREADS": "1"}


@dataclass
class Preloader:
    """What the server has been asked to import. It outlives a restart of the server."""

    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    path: list[str] = field(default_factory=lambda: list(sys.path))
    wanted: dict[str, None] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)

    def add(self, environ: dict[str, str], path: list[str], names: Iterable[str]) -> None:
        self.environ, self.path = environ, path
        given = self._given()
        self.refused.update(name[1:] for name in given if name.startswith("-"))
        self.refused.update(_KNOWN_TO_START_THREADS)
        for name in (*(name for name in given if not name.startswith("-")), *names):
            self.wanted.update(dict.fromkeys(_with_packages(name)))

    def run(self) -> bool:
        """Import what is missing. Returns false if that has made this process unfit."""
        environment.set_environ({**self.environ, **_NO_THREADS})
        environment.set_path(self.path)
        importlib.invalidate_caches()
        fit = True
        for name in self.wanted:
            if name not in sys.modules and self.refused.isdisjoint(_with_packages(name)):
                fit &= self._import(name)
        environment.set_environ(self.environ)
        return fit

    def _import(self, name: str) -> bool:
        threads, files, loaded = _threads(), _files(), set(sys.modules)
        fault, fit = None, True
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            fault = repr(error)
            # Python keeps the submodules of a package that failed, which spoils the next attempt.
            packages = {new.rpartition(".")[0] for new in sys.modules.keys() - loaded}
            fit = packages - {""} <= sys.modules.keys()
        if opened := _files() - files:
            fault, fit = "it keeps a file or socket open", False
            for descriptor in opened:
                os.set_inheritable(descriptor, False)  # So that the restart closes it.
        elif _has_new_threads(threads):
            fault, fit = "it starts a thread", False
        if fault:
            self.refused.add(name)
            if name in self._given():
                print(f"{_VARIABLE}: cannot import {name}: {fault}", file=sys.stderr, flush=True)
        return fit

    def _given(self) -> list[str]:
        return self.environ.get(_VARIABLE, "").replace(",", " ").split()


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # BLAS ends its threads at a fork.
        return os.fork()


def _with_packages(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _threads() -> set[str]:
    with suppress(OSError):
        return set(os.listdir("/proc/self/task"))
    return {thread.name for thread in threading.enumerate()}


def _has_new_threads(before: set[str]) -> bool:
    if _threads() <= before:
        return False
    if (pid := fork()) == 0:  # Threads that their library ends at a fork do no harm.
        os._exit(0)
    os.waitpid(pid, 0)
    for _ in range(20):  # A thread is listed for a moment after it has ended.
        if _threads() <= before:
            return False
        time.sleep(0.005)
    return True


def _files() -> set[int]:
    """The open descriptors, but for devices such as /dev/urandom, which have no position."""
    found = set()
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                    found.add(descriptor)
    return found
