"""``portable()``: a wrapper that any pickler can carry, as it pickles its content with ours."""

import copy
import io
import pickle
import sys
import types
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import numpy as np
import torch
from tango.common.det_hash import CustomDetHash

from tango_safeloader._handles import kind_table
from tango_safeloader._handles.proxy import Proxy, is_proxy, proxy_for, reduction
from tango_safeloader._handles.recipe import Recipe, bound_for_process
from tango_safeloader._pickling import tensors, views
from tango_safeloader._pickling.check.checker import problems_in
from tango_safeloader._pickling.check.problems import Cures
from tango_safeloader._pickling.pickler import Pickler, has_process_reducer
from tango_safeloader._util.errors import UnpicklableError

T = TypeVar("T")


def portable(dataset: T) -> T:
    """A proxy for ``dataset`` that plain ``pickle`` can carry, lambdas and handles included.

    >>> import pickle
    >>> pickle.loads(pickle.dumps(portable([lambda: 7])))[0]()
    7
    """
    if issubclass(type(dataset), _Portable):
        return dataset
    plain = proxy_for(Recipe("portable", parts=(dataset,), cls=type(dataset)))
    bases = (_Portable, type(plain))
    return type(f"Portable{type(dataset).__name__}", bases, {"__slots__": ()})(plain._proxy_slot)


def without_portable(obj: Any) -> Any:
    is_portable = is_proxy(obj) and obj._proxy_slot.recipe.kind == "portable"
    return obj.__wrapped__ if is_portable else obj


class _Portable(Proxy, CustomDetHash):
    """An object that any pickler can send, because it pickles itself with ours."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return reduction(Recipe("portable.pickled", parts=(_dumps(self.__wrapped__),)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return portable(copy.deepcopy(self.__wrapped__, memo))

    def det_hash_object(self) -> Any:
        return self.__wrapped__  # The pickle of a class by value differs from run to run.


class _PortablePickler(Pickler):
    """Pickles an object into ``stream``, noting the arrays that share memory."""

    def __init__(self, obj: Any, overlaps: views.Overlaps) -> None:
        self.stream, self._overlaps = io.BytesIO(), overlaps
        super().__init__(self.stream)
        self.dump(obj)

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented and issubclass(type(obj), (np.ndarray, torch.UntypedStorage)):
            reduced = self._overlaps.reduce(obj)
        return reduced

    def reduce_torch(self, obj: Any) -> Any:
        if isinstance(obj, torch.TypedStorage):  # Each tensor makes its own, which torch copies.
            storage = obj._untyped_storage
            if self._overlaps.reduce(storage) is not NotImplemented:
                return tensors.typed_storage, (storage, obj.dtype)
        shared = isinstance(obj, torch.Tensor) and obj.layout is torch.strided and obj.is_shared()
        if shared and bound_for_process() and has_process_reducer(obj):
            return pickle.loads, (bytes(ForkingPickler.dumps(obj)),)
        return NotImplemented

    def reduce_definition(self, obj: Any) -> Any:
        reduced = super().reduce_definition(obj)
        name, is_class = obj.__name__, type(obj) is not types.FunctionType
        is_of_main = is_class and obj.__module__ == "__main__" and _main().get(name) is obj
        if reduced is NotImplemented or not is_of_main:
            return reduced
        # Other picklers run the main script again, and will look for its own class by name.
        build, args, state, _, _, fill = reduced
        return _main_class, (name, build, args), (fill, state), None, None, _fill_main_class


def _main() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _main_class(name: str, build: Any, args: tuple[Any, ...]) -> type:
    found = _main().get(name)
    return found if isinstance(found, type) else build(*args)


def _fill_main_class(cls: type, parts: tuple[Any, Any]) -> None:
    fill, state = parts
    if _main().get(cls.__name__) is not cls:
        fill(cls, state)


def _dumps(obj: Any) -> bytes:
    try:
        return views.keeping_views(partial(_PortablePickler, obj)).stream.getvalue()
    except Exception:
        if problems := problems_in(obj, "dataset", Cures.LAZY):
            raise UnpicklableError.listing(problems) from None
        raise


def _loads(recipe: Recipe) -> Any:
    return portable(pickle.loads(recipe.parts[0]))


kind_table.add(kind_table.Kind("portable", open=lambda recipe: recipe.parts[0], is_data=False))
kind_table.add(kind_table.Kind("portable.pickled", open=_loads, eager=True))
