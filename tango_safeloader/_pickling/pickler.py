"""cloudpickle, joined with the handle table and with ``multiprocessing``'s reducers."""

import functools
import sys
import threading
import types
from multiprocessing.reduction import ForkingPickler
from typing import IO, Any

import cloudpickle
import torch

from tango_safeloader._handles.proxy import recipe_of, reduce_handle, reduction
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._pickling import reducers
from tango_safeloader._pickling.modules import unimportable
from tango_safeloader._util.patch import at_fork

_PROCESS_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
_BETTER_BY_DEFAULT = (types.MethodType, functools.partial)  # Than by multiprocessing's reducers.
_TORCH_DATA = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)

_by_value_lock = threading.Lock()
at_fork(after_in_child=lambda: globals().update(_by_value_lock=threading.Lock()))


class Pickler(cloudpickle.Pickler):
    """Subclasses choose how to send code, tensors and what belongs to a process."""

    def __init__(self, file: IO[bytes], buffer_callback: Any = None) -> None:
        super().__init__(file, reducers.PROTOCOL, buffer_callback)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)  # isinstance() would run a __class__ property.
        if cls is types.FunctionType or issubclass(cls, type):
            return self.reduce_definition(obj)
        if issubclass(cls, _TORCH_DATA):
            return self.reduce_torch(obj)
        if cls is types.ModuleType and unimportable(obj.__name__):
            return by_value(obj, self.dispatch_table[cls], obj)
        if recipe := recipe_of(obj):
            return self.reduce_recipe(obj, recipe)
        reducer = _PROCESS_REDUCERS.get(cls, reduce_handle)
        if reducer is not reduce_handle and cls not in _BETTER_BY_DEFAULT:
            return self.reduce_for_process(obj)
        return self.reduce_other(obj)

    def reduce_other(self, obj: Any) -> Any:
        return reducers.reduce(obj, for_worker=False)

    def reduce_definition(self, obj: Any) -> Any:
        """A class or function: by name if another process can import it, else by value."""
        module = getattr(obj, "__module__", None)
        if type(module) is str and unimportable(module):
            return by_value(sys.modules[module], super().reducer_override, obj)
        return super().reducer_override(obj)

    def reduce_recipe(self, obj: Any, recipe: Recipe) -> Any:
        return reduction(recipe)

    def reduce_torch(self, obj: Any) -> Any:
        """By value: torch's reducers would move the user's tensors into shared memory."""
        return NotImplemented

    def reduce_for_process(self, obj: Any) -> Any:
        return _PROCESS_REDUCERS[type(obj)](obj)


def has_process_reducer(obj: Any) -> bool:
    return type(obj) in _PROCESS_REDUCERS


def by_value(module: types.ModuleType, reducer: Any, obj: Any) -> Any:
    """Call one of cloudpickle's reducers as if no other process could import ``module``."""
    with _by_value_lock:
        if module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return reducer(obj)
        cloudpickle.register_pickle_by_value(module)
        try:
            return reducer(obj)
        finally:
            cloudpickle.unregister_pickle_by_value(module)
