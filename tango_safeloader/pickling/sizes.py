"""Which parts of an object make its pickle large."""

import collections
import pickle
from typing import Any

from tango_safeloader.pickling import paths
from tango_safeloader.pickling.dry_run import DryRun
from tango_safeloader.pickling.paths import Place


def heaviest(dry_run: DryRun, name: str) -> list[tuple[str, int]]:
    """The paths and bytes of the three largest parts, each narrowed to what weighs in it."""
    weights: collections.Counter[int] = collections.Counter()
    heaviest_child: dict[int, Place] = {}
    for place in reversed(dry_run.places):  # Children come after their parents.
        weights[id(place)] += dry_run.sizes.get(id(place.obj)) or _own_size(place.obj)
        if (parent := place.parent) is not None:
            weights[id(parent)] += weights[id(place)]
            rival = heaviest_child.setdefault(id(parent), place)
            if weights[id(place)] > weights[id(rival)]:
                heaviest_child[id(parent)] = place

    def narrowed(place: Place) -> Place:
        child = heaviest_child.get(id(place))
        named = child and child.steps[0][0] in (paths.ATTRIBUTE, paths.ITEM)
        return (
            narrowed(child)
            if child and named and weights[id(child)] > 0.9 * weights[id(place)]
            else place
        )

    top = {place.path(name): weights[id(place)] for place in map(narrowed, _top(dry_run))}
    top |= {
        t.format(name, k): len(v)
        for (t, k), v in paths.members(dry_run.root)
        if type(v) in (str, bytes)
    }
    return collections.Counter(top).most_common(3)


def _top(dry_run: DryRun) -> list[Place]:
    return [place for place in dry_run.places if place.depth == 1]


def _own_size(obj: Any) -> int:
    if type(obj) in paths.CONTAINERS and paths.is_flat(obj):
        return len(pickle.dumps(obj))
    return sum(len(v) for _, v in paths.members(obj) if type(v) in (str, bytes, bytearray))
