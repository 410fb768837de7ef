"""Dealing units out at random, in given fractions. numpy never changes ``RandomState``'s stream."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tango_safeloader._dataset.samples import BLOCK, index_type


class Strata(NamedTuple):
    """The classes whose shares are to be kept."""

    of_unit: np.ndarray
    purity: np.ndarray | None = None
    """For units that hold several classes, how much of each is of the class that it counts as."""


def deal(count: int, fractions: Sequence[float], seed: int, strata: Strata | None) -> np.ndarray:
    """The part of each unit: a place in ``fractions``, or one past them if it is left over."""
    parts = np.full(count, len(fractions), np.min_scalar_type(len(fractions)))
    order = shuffled(count, seed)
    if strata is None:
        _give(parts, order, np.diff(np.rint(np.cumsum(fractions) * count).astype(int), prepend=0))
        return parts
    shares = np.append(fractions, max(0, 1 - sum(fractions)))
    given = np.zeros(len(shares), int)
    for members in _by_stratum(order, strata.of_unit):
        sizes = _sizes(len(members), shares, shares * (given.sum() + len(members)) - given)
        given += sizes
        if strata.purity is None:
            _give(parts, members, sizes)
            continue
        # Each part takes units at even steps from the least pure to the purest.
        steps = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
        by_purity = members[strata.purity[members].argsort(kind="stable")]
        parts[by_purity] = np.arange(len(sizes)).repeat(sizes)[steps.argsort(kind="stable")]
    return parts


def first_few(count: int, wanted: int, seed: int, classes: np.ndarray | None) -> np.ndarray:
    """Whether each is among ``wanted`` random ones, which are among those of any larger number."""
    order = shuffled(count, seed)
    if classes is not None:  # Each class comes at its own even pace.
        turns = np.empty(count, np.float32)
        for members in _by_stratum(order, classes):
            turns[members] = np.arange(len(members), dtype=np.float32) / len(members)
        order = order[turns[order].argsort(kind="stable")]
    is_taken = np.zeros(count, bool)
    is_taken[order[:wanted]] = True
    return is_taken


def shuffled(count: int, seed: int) -> np.ndarray:
    """``RandomState.permutation``, in half the memory."""
    order = np.arange(count, dtype=index_type(count))
    np.random.RandomState(seed % 2**32).shuffle(order)
    return order


def counted(codes: np.ndarray) -> np.ndarray:
    """``np.bincount``, which would first copy all the codes into wider integers."""
    counts = np.zeros(int(codes.max(initial=0)) + 1, int)
    for start in range(0, len(codes), BLOCK):
        counts += np.bincount(codes[start : start + BLOCK], minlength=len(counts))
    return counts


def _by_stratum(order: np.ndarray, strata: np.ndarray) -> list[np.ndarray]:
    """The members of each, the smallest first, in that order. It is a sort by counting."""
    sizes = counted(strata)
    ends, grouped = np.cumsum(sizes), np.empty_like(order)
    filled = ends - sizes
    for start in range(0, len(order), BLOCK):
        units = order[start : start + BLOCK]
        units = units[strata[units].argsort(kind="stable")]
        own = strata[units]
        counts = np.bincount(own, minlength=len(sizes))
        grouped[(filled - (np.cumsum(counts) - counts))[own] + np.arange(len(units))] = units
        filled += counts
    return [grouped[ends[n] - sizes[n] : ends[n]] for n in sizes.argsort(kind="stable") if sizes[n]]


def _sizes(count: int, shares: np.ndarray, owed: np.ndarray) -> np.ndarray:
    """Each part's share of one stratum. What rounding leaves goes to those that are owed most."""
    sizes = np.floor(shares * count + 1e-9).astype(int)
    spare = np.where(shares * count - sizes > 1e-9, owed - sizes, -np.inf)
    sizes[(-spare).argsort(kind="stable")[: count - sizes.sum()]] += 1
    if count >= len(shares) - 1:  # Each part but what is left over gets at least one.
        for part in np.flatnonzero(sizes[:-1] == 0):
            sizes[np.argmax(sizes - (np.arange(len(sizes)) < len(sizes) - 1))] -= 1
            sizes[part] = 1
    return sizes


def _give(parts: np.ndarray, order: np.ndarray, sizes: np.ndarray) -> None:
    for part, units in enumerate(np.split(order, np.cumsum(sizes))[: len(sizes)]):
        parts[units] = part
