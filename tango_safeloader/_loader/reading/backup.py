"""Undoing what reading a sample changes in place, as with ``x = self.rows[i]; x -= mean``.

A worker changes only its own copy. When the main process reads a sample to check a worker, the
change would be made to the user's data, and would reach the workers of every later epoch.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from tango_safeloader._handles.proxy import is_proxy
from tango_safeloader._loader.wrappers import innermost
from tango_safeloader._pickling.modules import is_library
from tango_safeloader._pickling.views import root_of
from tango_safeloader._util import object_graph

# Of a larger array, or a longer container, only the samples' rows are kept.
_WHOLE_BYTES, _WHOLE_LENGTH = 1 << 24, 64
_MAX_BYTES = 1 << 28  # For all the copies of one dataset's arrays.
_MAX_DEPTH = 4


@contextmanager
def samples_restored(dataset: Any, indices: Iterable[Any]) -> Iterator[None]:
    """Put back the arrays, records and file positions that reading these samples may change."""
    rows: dict[int, tuple[Any, list[Any]]] = {}
    for index in indices:
        inner, row = innermost(dataset, index)
        rows.setdefault(id(inner), (inner, []))[1].append(row)
    with ExitStack() as stack:
        for inner, its_rows in rows.values():
            backup = _Backup(its_rows, stack)
            for value in [inner] if type(inner) in object_graph.CONTAINERS else _attributes(inner):
                backup.add(value)
        yield


class _Backup:
    def __init__(self, rows: list[Any], stack: ExitStack) -> None:
        self._rows, self._stack = rows, stack
        self._seen: dict[int, Any] = {}
        self._room = _MAX_BYTES

    def add(self, value: Any, depth: int = 0) -> None:
        cls = type(value)
        if (
            cls in object_graph.ATOMS
            or depth > _MAX_DEPTH
            or id(value) in self._seen
            or is_proxy(value)
        ):
            return
        self._seen[id(value)] = value
        inner: Iterable[Any] = ()
        with suppress(Exception):  # Such as a closed file, or a sparse tensor.
            inner = self._keep(value)
        for part in inner:
            self.add(part, depth + 1)

    def _keep(self, value: Any) -> Iterable[Any]:
        """Have ``value`` itself restored. Returns what it holds."""
        cls = type(value)
        if cls is torch.Tensor:
            if value.is_shared():  # Other processes may write to it.
                return ()
            if not self._takes_whole(value.nbytes):
                return self._rows_of(value)
            self._undo(_restore_tensor, value.detach(), value.detach().clone())
        elif cls is np.ndarray:
            if value.dtype == object:
                return self._rows_of(value)
            if value.flags.writeable and _is_private(value):
                if not self._takes_whole(value.nbytes):
                    return self._rows_of(value, lambda row: (row, ...))
                self._undo(_restore_array, value, value.copy("K"))
        elif cls in (dict, list, tuple):
            if len(value) > _WHOLE_LENGTH:
                return self._rows_of(value)
            if cls is not tuple:
                self._undo(_restore_container, value, value.copy())
            return list(value.values() if cls is dict else value)
        elif issubclass(cls, io.BufferedReader | io.BytesIO):
            self._undo(value.seek, value.tell())
        elif not is_library(cls.__module__):
            return [object_graph.instance_dict(value)]
        return ()

    def _takes_whole(self, size: int) -> bool:
        fits = size <= min(_WHOLE_BYTES, self._room)
        self._room -= size * fits
        return fits

    def _rows_of(self, value: Any, key: Callable[[Any], Any] = lambda row: row) -> list[Any]:
        found = []
        for row in self._rows:
            with suppress(LookupError, TypeError):
                found.append(value[key(row)])
        return found

    def _undo(self, function: Callable[..., Any], *args: Any) -> None:
        def undo() -> None:
            with suppress(OSError, ValueError, RuntimeError):  # It was closed, or resized.
                function(*args)

        self._stack.callback(undo)


def _attributes(dataset: Any) -> list[Any]:
    return [] if is_proxy(dataset) else list(object_graph.instance_dict(dataset).values())


def _is_private(array: np.ndarray) -> bool:
    """Whether only this process can write to an array, unlike one over a file or shared memory."""
    root = root_of(array)
    if type(root) is torch.UntypedStorage:
        return not root.is_shared()
    return root is None or isinstance(root, np.ndarray | bytearray)


def _restore_array(array: np.ndarray, before: np.ndarray) -> None:
    if array.tobytes() != before.tobytes():
        array[...] = before


def _restore_tensor(tensor: torch.Tensor, before: torch.Tensor) -> None:
    if not ((tensor == before) | (tensor.isnan() & before.isnan())).all():
        tensor.copy_(before)


def _restore_container(container: Any, before: Any) -> None:
    if type(container) is list:
        container[:] = before
    else:
        if list(container) != list(before):
            container.clear()
        container.update(before)
