"""Arrays and tensors that share memory, pickled so that they still do.

pickle copies each array's values, so a view would stop following its base, and a broadcast or a
sliding window would grow to its full size. Which arrays overlap is known only once all have been
met. So a first pickle notes them, and if any do overlap, a second sends each region of memory once,
with the arrays as views of it. All other arrays are pickled as usual, without their bases.
"""

import bisect
import functools
import itertools
import pickle
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from tango_safeloader._pickling import tensors

P = TypeVar("P", bound=pickle.Pickler)

_COPY_BUDGET = 1 << 25  # Past this many bytes of views, the first pickle only takes notes.
_ALIGNMENT = 16
_MAX_COMPARED = 64  # More sparse views of one region than this are taken to overlap.


class _Span(NamedTuple):
    """The addresses from an array's or a storage's first byte to just after its last."""

    start: int
    end: int
    obj: Any


class _Region(NamedTuple):
    """Memory that is sent once. Only the first ``width`` bytes of each ``step`` are in use."""

    start: int
    end: int
    memory: Any
    step: int = 1
    width: int = 1


def keeping_views(dump: Callable[["Overlaps"], P], to_process: bool = False) -> P:
    """Call ``dump`` once or twice, and return the pickler that it made last.

    With ``to_process``, an array over memory that processes share stays over that memory.
    """
    overlaps = Overlaps(to_process)
    pickler = dump(overlaps)
    if not overlaps.plan(functools.cache(pickler.memo.copy)):  # Copied only if it is needed.
        return pickler
    del pickler  # It may hold much memory.
    return dump(overlaps)


class Overlaps:
    """A pickler offers it each array and CPU storage that it would otherwise copy."""

    def __init__(self, to_process: bool = False) -> None:
        self._to_process = to_process
        self._met: list[Any] = []
        self._copied = 0
        self._regions: list[_Region] | None = None
        self._starts: list[int] = []

    def reduce(self, obj: Any) -> Any:
        """A reduction, or ``NotImplemented`` if the usual one is right."""
        if not is_plain(obj):
            return NotImplemented
        if self._regions is not None:
            return self._reduce_to_view(obj)
        self._met.append(obj)
        if isinstance(obj, np.ndarray) and obj.base is not None:
            by_reference = self._to_process and obj.flags.forc and obj.nbytes >= tensors.LARGE
            self._copied += 0 if by_reference else obj.nbytes
            if self._copied > _COPY_BUDGET:
                return tuple, ()
        return NotImplemented

    def plan(self, pickled: Callable[[], Container[int]] = tuple) -> bool:
        """End the first pickle, which holds the ids ``pickled()``. Whether a second is needed."""
        roots = {id(root): root for root in map(root_of, self._met) if root is not None}
        owners = [root for root in roots.values() if self._travels_itself(root, pickled)]
        if all(isinstance(root, np.ndarray | bytes) for root in roots.values()):
            # Then an array that owns its memory can overlap only its own views.
            self._met = [obj for obj in self._met if id(obj) in roots or _may_overlap(obj)]
        spans = sorted(map(_span, self._met + owners), key=lambda span: span[:2])
        owner_ids = set(map(id, owners))
        found = (_region(group, owner_ids) for group in _touching(spans))
        self._regions = [region for region in found if region]
        self._starts = [region.start for region in self._regions]
        return bool(self._regions) or self._copied > _COPY_BUDGET

    def _travels_itself(self, root: Any, pickled: Callable[[], Container[int]]) -> bool:
        """Whether views must be rebuilt over this very object, and not over a copy of its bytes."""
        if isinstance(root, np.ndarray | bytes):
            return False
        if type(root) is torch.UntypedStorage:
            return self._to_process and root.is_shared()
        with suppress(TypeError, ValueError), memoryview(root) as view:
            from_multiprocessing = self._to_process and hasattr(root, "_wrapper")  # Array, Value.
            return view.c_contiguous and (from_multiprocessing or id(root) in pickled())
        return False

    def _reduce_to_view(self, obj: Any) -> Any:
        if not self._regions:
            return NotImplemented
        start, end, _ = _span(obj)
        region = self._regions[bisect.bisect_right(self._starts, start) - 1]
        if obj is region.memory or not region.start <= start < end <= region.end:
            return NotImplemented
        if type(obj) is torch.UntypedStorage:
            return storage_in, (region.memory, start - region.start, end - start)
        rows, rest = divmod(_address(obj) - region.start, region.step)
        offset = rows * region.width + rest
        strides = (s if s % region.step else s // region.step * region.width for s in obj.strides)
        layout = obj.shape, obj.dtype, offset, tuple(strides)
        return array_in, (region.memory, type(obj), *layout, obj.flags.writeable)


# Stored results of portable() name these two functions.
def array_in(
    memory: Any, cls: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool
) -> np.ndarray:
    array = np.ndarray.__new__(cls, shape, dtype, _buffer(memory), offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def storage_in(memory: Any, offset: int, size: int) -> torch.UntypedStorage:
    return tensors.storage_over(np.frombuffer(_buffer(memory), np.uint8, size, offset))


def is_plain(array: Any) -> bool:
    """Whether an array or a storage has values, and is no more than their bytes and layout."""
    cls = type(array)
    if cls is torch.UntypedStorage:
        return array.device.type == "cpu" and array.nbytes() > 0
    if cls is not np.ndarray:
        hooks = ("__reduce__", "__reduce_ex__", "__setstate__")
        if any(getattr(cls, hook) is not getattr(np.ndarray, hook) for hook in hooks):
            return False
        if cls is not np.memmap and getattr(array, "__dict__", None):
            return False
    return array.nbytes > 0 and not array.dtype.hasobject


def root_of(obj: Any) -> Any:
    """What owns the memory of a view. ``None`` for an array or a storage that owns its own."""
    if type(obj) is torch.UntypedStorage:
        return None if obj.resizable() else obj
    root = obj.base
    while True:
        if isinstance(root, torch.Tensor):
            return root.untyped_storage()
        if isinstance(root, memoryview):
            base = root.obj
        elif isinstance(root, np.ndarray) or type(root).__name__ == "DummyArray":
            base = root.base  # as_strided() puts a DummyArray between a view and its base.
        else:
            return root
        if base is None:
            return root
        root = base


def size_sent(array: np.ndarray) -> int:
    """The bytes that an array needs, which for a broadcast or a window is less than ``nbytes``."""
    if array.flags.forc:
        return array.nbytes
    start, end, _ = _span(array)
    return min(array.nbytes, end - start)


def copies(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Copies that overlap as the originals do, and so take no more memory."""
    overlaps = Overlaps()
    for array in arrays:
        overlaps.reduce(array)
    overlaps.plan()
    memory = {id(region.memory): region.memory.copy() for region in overlaps._regions or ()}
    return [
        array.copy("K")
        if view is NotImplemented
        else array_in(memory[id(view[1][0])], *view[1][1:])
        for array, view in zip(arrays, map(overlaps.reduce, arrays), strict=True)
    ]


def _may_overlap(obj: Any) -> bool:
    return type(obj) is torch.UntypedStorage or obj.base is not None


def _buffer(memory: Any) -> Any:
    if type(memory) is torch.UntypedStorage:
        return tensors.memory_of(memory, memory.data_ptr(), memory.nbytes())
    return memory


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _span(obj: Any) -> _Span:
    if type(obj) is torch.UntypedStorage:
        return _Span(obj.data_ptr(), obj.data_ptr() + obj.nbytes(), obj)
    array = obj if isinstance(obj, np.ndarray) else np.frombuffer(obj, np.uint8)
    first = _address(array)
    if array.flags.forc:
        return _Span(first, first + array.nbytes, obj)
    reach = _reach(array)
    back, forward = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
    return _Span(first + back, first + forward + array.itemsize, obj)


def _reach(array: np.ndarray) -> list[int]:
    """For each axis, the distance in bytes from its first element to its last."""
    return [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]


def _touching(spans: list[_Span]) -> Iterator[list[_Span]]:
    """Sorted spans, in groups that have no address in common with each other."""
    group: list[_Span] = []
    end = 0
    for span in spans:
        if group and span.start >= end:
            yield group
            group = []
        group.append(span)
        end = max(end, span.end)
    if group:
        yield group


def _region(group: list[_Span], owner_ids: set[int]) -> _Region | None:
    """What to send for a group of spans, or ``None`` if each is best sent by itself."""
    for span in group:
        if id(span.obj) in owner_ids:
            return _Region(*span)
    start, end = group[0].start, max(span.end for span in group)
    arrays = [span.obj for span in group if isinstance(span.obj, np.ndarray)]
    step, width = 1, 1
    if len(arrays) == len(group):
        if len(arrays) == 1 and arrays[0].flags.forc:
            return None
        step, width = _narrowest_band(group)
        if not _share_values(arrays, (end - start) // step * width + (end - start) % step):
            return None
    holders = [span.obj for span in group]  # They keep the memory alive.
    if step == width:
        start -= start % _ALIGNMENT  # This stays within the page, and keeps the views aligned.
    memory = np.frombuffer(tensors.memory_of(holders, start, end - start), np.uint8)
    if step > width:
        whole = len(memory) - len(memory) % step
        band, last_row = memory[:whole].reshape(-1, step)[:, :width], memory[whole:]
        memory = np.concatenate([band, last_row], axis=None)
    return _Region(start, end, memory, step, width)


def _narrowest_band(group: list[_Span]) -> tuple[int, int]:
    """A row's length, and how much of each row is in use: a few columns need not bring the rest."""
    best = 1, 1
    for step in {abs(s) for _, _, array in group for s in array.strides if abs(s) > array.itemsize}:
        width = max(
            (start - group[0].start) % step
            + sum(
                abs(reach)
                for reach, s in zip(_reach(array), array.strides, strict=True)
                if s % step
            )
            + array.itemsize
            for start, _, array in group
        )
        if width / step < min(0.5, best[1] / best[0]):
            best = step, width
    return best


def _share_values(arrays: list[np.ndarray], region_size: int) -> bool:
    """Whether a value is in two places. The columns of a table interleave, but share none."""
    if sum(array.nbytes for array in arrays) > region_size or len(arrays) > _MAX_COMPARED:
        return True
    try:
        pairs = itertools.combinations(arrays, 2)
        return any(np.shares_memory(a, b, max_work=10_000) for a, b in pairs)  # type: ignore[arg-type]
    except RuntimeError:  # numpy's TooHardError.
        return True
