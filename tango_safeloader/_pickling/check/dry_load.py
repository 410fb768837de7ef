"""Loading the pickle of a dry run, whose reductions call these functions, past each failure."""

import mmap
from typing import Any

import numpy as np
import torch

from tango_safeloader._pickling import payload, reducers, tensors, views
from tango_safeloader._pickling.payload import PayloadPickler
from tango_safeloader._util.library_errors import mentions_class


class LoadFailure(Exception):
    """Wraps an error that came only when the object was rebuilt."""


class NotRebuilt:
    """Takes the place of an object that was not rebuilt. Errors that name it are not reported."""

    def __init__(self, cls: type = object) -> None:
        self._cls = cls

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._cls


def build(key: int, function: Any, args: tuple[Any, ...]) -> Any:
    """What pickle does with the first two parts of a reduction. ``key`` is the original's id."""
    return function(*args)


def ignore(obj: Any, parts: tuple[Any, ...]) -> None:
    pass


def fill(obj: Any, parts: tuple[Any, ...]) -> None:
    """What pickle does with the last four parts of a reduction."""
    _, state, items, pairs, setter = parts
    if items:
        obj.extend(items) if hasattr(obj, "extend") else list(map(obj.append, items))
    for key, value in pairs or ():
        obj[key] = value
    if state is None:
        return
    if setter is not None:
        setter(obj, state)
    elif (setstate := getattr(obj, "__setstate__", None)) is not None:
        setstate(state)
    else:
        reducers.set_state(obj, state)


class DryLoad(payload.AttachmentUnpickler):
    """Goes on past failures. Large data is read-only, zeros or a copy: never the user's own."""

    def __init__(self, data: bytes, pickler: PayloadPickler, copy_data: bool) -> None:
        held = [obj for obj in pickler.attachments if issubclass(type(obj), np.ndarray)]
        safe_arrays = iter(views.copies(held)) if copy_data else map(_read_only, held)

        def harmless(obj: Any) -> Any:
            if type(obj) is torch.UntypedStorage and obj.nbytes():
                size = obj.nbytes()
                return obj.clone() if copy_data else tensors.storage_over(mmap.mmap(-1, size))
            return next(safe_arrays) if issubclass(type(obj), np.ndarray) else obj

        buffers = [bytearray(b) if copy_data else b.toreadonly() for b in pickler.buffers]
        super().__init__(data, buffers, list(map(harmless, pickler.attachments)))
        self._failures: dict[int, BaseException] = {}

    def failures(self) -> dict[int, BaseException]:
        self.load()
        return self._failures

    def find_class(self, module: str, name: str) -> Any:
        found, failures = super().find_class(module, name), self._failures

        def guarded(*args: Any) -> Any:
            try:
                return found(*args)
            except Exception as error:
                if not mentions_class(error, NotRebuilt) and type(args[0]) is not NotRebuilt:
                    key = args[0] if found is build else args[1][0]
                    failures.setdefault(key, LoadFailure(error.with_traceback(None)))
                return NotRebuilt()

        return guarded if found is build or found is fill else found


def _read_only(array: np.ndarray) -> np.ndarray:
    view = np.ndarray.view(array)
    view.setflags(write=False)
    return view
