"""From an index to what it selects on each axis, and from that to pieces of blocks.

Only what h5py certainly accepts is understood here. h5py reads, or refuses, all the rest.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Axis = range | np.ndarray
"""The indices that are selected along one axis. At most one axis has an array."""
Piece = tuple[int, tuple[Any, ...], tuple[Any, ...]]
"""A block's number, the index of a part of that block, and the index of its place in the output."""

INTEGERS = frozenset([int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])])


def is_basic(selection: Any) -> bool:
    """Whether numpy gives what h5py gives for this index, where numpy gives an array at all."""
    for item in selection if type(selection) is tuple else (selection,):
        kind = type(item)
        if not (kind in INTEGERS or (kind is slice and item.step is None) or item is ...):
            return False
    return True


def is_everything(selection: Any) -> bool:
    if type(selection) is slice:
        return selection.start is selection.stop is selection.step is None
    return selection is ... or (type(selection) is tuple and not selection)


def parse(selection: Any, shape: tuple[int, ...]) -> tuple[list[Axis], tuple[int, ...]] | None:
    """Each axis's indices and the result's shape; ``None`` if the selection is odd or empty."""
    items = list(selection) if type(selection) is tuple else [selection]
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    del items[at : at + 1]
    if len(items) > len(shape):
        return None
    items[at:at] = [slice(None)] * (len(shape) - len(items))
    axes: list[Axis] = []
    kept, listed = [], False
    for item, length in zip(items, shape, strict=True):
        kind = type(item)
        if kind in INTEGERS and -length <= int(item) < length:
            first = int(item) % length
            axes.append(range(first, first + 1))
            continue
        axis: Axis | None = None
        if kind is slice:
            axis = _stepped(item, length)
        elif kind in (list, np.ndarray) and not listed:
            axis, listed = _increasing(item, length), True
        if axis is None or not len(axis):
            return None
        axes.append(axis)
        kept.append(len(axis))
    return axes, tuple(kept)


def as_index(axes: Sequence[Axis]) -> tuple[Any, ...]:
    return tuple(slice(a.start, a.stop, a.step) if type(a) is range else a for a in axes)


def split(axes: Sequence[Axis], block: Sequence[int], strides: Sequence[int]) -> Iterator[Piece]:
    """The piece of each block that is touched. ``strides`` give the blocks their numbers."""
    for parts in itertools.product(*map(_split_axis, axes, block, strides)):
        numbers, in_block, in_output = zip(*parts, strict=True)
        yield sum(numbers), in_block, in_output


def in_cells(
    axes: Sequence[Axis], block: tuple[int, ...]
) -> tuple[Sequence[Axis], tuple[int, ...], int]:
    """The axes and a block's shape, both counted in cells, and the number of values in a cell.

    numpy is slow over a short last axis, so values that always move together are taken as one.
    """
    cell = 1
    while len(axes) > 1 and isinstance(axes[-1], range) and axes[-1] == range(block[-1]):
        axes, block, cell = axes[:-1], block[:-1], cell * block[-1]
    if not isinstance(last := axes[-1], range) or last.step != 1:
        return axes, block, cell
    run = math.gcd(last.start, last.stop, block[-1])
    axes = [*axes[:-1], range(last.start // run, last.stop // run)]
    return axes, (*block[:-1], block[-1] // run), cell * run


def runs(keys: np.ndarray) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of equal keys, of which there is at least one."""
    breaks = (np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist()
    return zip([0, *breaks], [*breaks, len(keys)], strict=True)


def _stepped(item: slice, length: int) -> range | None:
    try:
        indices = range(*item.indices(length))
    except (TypeError, ValueError):
        return None
    return indices if 0 < indices.step <= length else None


def _increasing(item: Any, length: int) -> np.ndarray | None:
    if type(item) is list and not INTEGERS.issuperset(map(type, item)):
        return None
    indices = np.asarray(item)
    if indices.dtype.kind not in "iu" or indices.ndim != 1 or not len(indices):
        return None
    in_order = indices[0] >= 0 and int(indices[-1]) < length and (indices[1:] > indices[:-1]).all()
    return indices.astype(np.int64) if in_order else None


def _split_axis(axis: Axis, length: int, stride: int) -> list[tuple[int, Any, Any]]:
    parts: list[tuple[int, Any, Any]] = []
    if isinstance(axis, range):
        done, total, step = 0, len(axis), axis.step
        while done < total:
            block, first = divmod(axis[done], length)
            count = min(total - done, (length - 1 - first) // step + 1)
            inside = slice(first, first + (count - 1) * step + 1, step)
            parts.append((block * stride, inside, slice(done, done + count)))
            done += count
        return parts
    order = axis.argsort(kind="stable")
    blocks, within = np.divmod(axis[order], length)
    for start, stop in runs(blocks):
        parts.append((int(blocks[start]) * stride, within[start:stop], order[start:stop]))
    return parts
