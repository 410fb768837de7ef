"""Tell other picklers about handles, as each library is imported.

A pickler learns only of types that it refuses, so nothing that worked before changes.
"""

import copy
import copyreg
from collections.abc import Iterable
from functools import partial
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from types import ModuleType

import wrapt

from tango_safeloader._handles import kind_table
from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.proxy import copy_handle, reduce_handle


def install(kinds: Iterable[Kind]) -> None:
    for kind in kinds:
        kind_table.add(kind)
        if isinstance(kind.cls, str):
            wrapt.register_post_import_hook(partial(_on_import, kind), kind.cls.partition(":")[0])
        elif kind.cls is not None:
            _enable(kind.cls, kind)


def enable_subclass(cls: type) -> None:
    """Other picklers look up the exact class, so they must be told of each subclass."""
    if kind := kind_table.describer(cls):
        _tell_picklers(cls, kind)


def _on_import(kind: Kind, module: ModuleType) -> None:
    try:
        cls = attrgetter(str(kind.cls).partition(":")[2])(module)
    except AttributeError:  # This version of the library has no such class.
        return
    _enable(cls, kind)


def _enable(cls: type, kind: Kind) -> None:
    kind_table.bind(cls, kind)
    if kind.describe:
        _tell_picklers(cls, kind)


def _tell_picklers(cls: type, kind: Kind) -> None:
    if kind.audience < Audience.PROCESSES or cls in copyreg.dispatch_table:
        return
    ForkingPickler._extra_reducers.setdefault(cls, reduce_handle)  # type: ignore[attr-defined]
    # Not through pickle: a deep copy stays in this process, so needs no digest of its file.
    getattr(copy, "_deepcopy_dispatch", {}).setdefault(cls, copy_handle)
    if kind.audience is Audience.EVERYWHERE:
        copyreg.pickle(cls, reduce_handle)
