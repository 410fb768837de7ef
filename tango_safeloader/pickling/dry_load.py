"""Loading a survey's pickle, whose reductions call these functions, past each failure."""

import mmap
from typing import Any

import numpy as np
import torch

from tango_safeloader.pickling import tensors
from tango_safeloader.pickling.payload import AttachmentUnpickler, PayloadPickler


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
        state, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
        if state:
            obj.__dict__.update(state)
        for name, value in (slots or {}).items():
            setattr(obj, name, value)


class DryLoad(AttachmentUnpickler):
    """Large data is read-only or all zeros, or if ``faithful`` a copy. The user's cannot change."""

    def __init__(self, data: bytes, pickler: PayloadPickler, faithful: bool) -> None:
        def harmless(obj: Any) -> Any:
            if type(obj) is torch.UntypedStorage and obj.nbytes():
                return (
                    obj.clone() if faithful else tensors.storage_over(mmap.mmap(-1, obj.nbytes()))
                )
            return obj.copy("K") if faithful and type(obj) is np.ndarray else obj

        buffers = [bytearray(b) if faithful else b.toreadonly() for b in pickler.buffers]
        attachments = list(map(harmless, pickler.attachments))
        super().__init__(data, buffers, attachments)
        self._failures: dict[int, BaseException] = {}

    def failures(self) -> dict[int, BaseException]:
        self.load()
        return self._failures

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        failures = self._failures

        def guarded(*args: Any) -> Any:
            try:
                return found(*args)
            except Exception as error:
                if "NotRebuilt" not in str(error) and type(args[0]) is not NotRebuilt:
                    key = args[0] if found is build else args[1][0]
                    failures.setdefault(key, LoadFailure(error.with_traceback(None)))
                return NotRebuilt()

        return guarded if found is build or found is fill else found
