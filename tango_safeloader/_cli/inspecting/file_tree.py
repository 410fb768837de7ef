"""A file as a tree, in which members that are alike are one node. Only some of those are opened."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import h5py
import numpy as np

from tango_safeloader._dataset.files.paths import natural_order
from tango_safeloader._dataset.reading.values import attribute
from tango_safeloader._dataset.splitting.time_order import is_split_name

_OPENED = 48  # Of members that are alike. Those within them share this number.
_MOST_LISTED = 200
_DEEPEST = 24
_MOST_ATTRIBUTES = 64
_PICTURES = (b"\x89PNG", b"\xff\xd8\xff")


@dataclass
class Node:
    """A group, a dataset or a broken link, or several that are alike."""

    name: str
    """For several, a glob."""
    kind: str
    members: list[str]
    """The names that it stands for."""
    attributes: dict[str, Any] = field(default_factory=dict)
    children: list["Node"] = field(default_factory=list)
    shape: tuple[tuple[int, int], ...] | None = None
    """The least and the greatest length of each axis."""
    dtype: np.dtype[Any] | None = None
    storage: str = ""
    ends: tuple[int, int] | None = None
    """The first and last value of a list of whole numbers, which may be offsets."""
    holds_pictures: bool = False
    is_in_all: bool = True
    """Whether each of the opened groups that its parent stands for has it."""

    @property
    def nbytes(self) -> int:
        own = self.dtype.itemsize if self.dtype is not None else 0
        own *= math.prod(most for _, most in self.shape or ())
        return len(self.members) * (own + sum(child.nbytes for child in self.children))

    @property
    def outline(self) -> Any:
        return self.kind, str(self.dtype), sorted((c.name, c.outline) for c in self.children)


def read_tree(file: h5py.File) -> Node:
    return _node(file, "/", _OPENED, ())


def _node(parent: h5py.Group, name: str, budget: int, above: tuple[Any, ...]) -> Node:
    if (found := parent.get(name)) is None:
        return Node(name, "broken link", [name], storage=repr(parent.get(name, getlink=True)))
    keys = list(found.attrs)[:_MOST_ATTRIBUTES]
    node = Node(name, type(found).__name__.lower(), [name], {k: _attribute(found, k) for k in keys})
    if isinstance(found, h5py.Dataset):
        return _with_values(node, found)
    if isinstance(found, h5py.Group):
        node.kind = "group"
        if found.id in above or len(above) > _DEEPEST:
            node.storage = "a link to a group above it" if found.id in above else "not looked into"
        else:
            node.children = _children(found, budget, (*above, found.id))
    return node


def _attribute(owner: h5py.HLObject, key: str) -> Any:
    try:
        return attribute(owner.attrs[key])
    except (OSError, TypeError):  # h5py has no type for it.
        return "?"


def _with_values(node: Node, dataset: h5py.Dataset) -> Node:
    shape, dtype = dataset.shape, dataset.dtype
    node.shape, node.dtype = None if shape is None else tuple((n, n) for n in shape), dtype
    chunks = dataset.chunks and f"chunks {dataset.chunks}"
    node.storage = ", ".join(
        filter(None, (chunks, dataset.compression, "virtual" * dataset.is_virtual))
    )
    try:
        if dataset.ndim == 1 and dataset.size and dtype.kind in "iu":
            node.ends = int(dataset[0]), int(dataset[-1])
        elif dataset.ndim == 1 and dataset.size and dtype.kind in "OSV" and not dtype.names:
            first = dataset[0]
            data = first if isinstance(first, bytes) else np.asarray(first).tobytes()
            node.holds_pictures = data.startswith(_PICTURES)
    except OSError:
        node.storage += ", which h5py cannot read"
    return node


def _children(group: h5py.Group, budget: int, above: tuple[Any, ...]) -> list[Node]:
    by_pattern: dict[str, list[str]] = defaultdict(list)
    for name in group:
        if isinstance(name, str) and not name.startswith("#"):  # MATLAB keeps its own records so.
            by_pattern[re.sub(r"\d+", "*", name)].append(name)
    if len(by_pattern) > _MOST_LISTED:  # Such as ids that are hashes.
        by_pattern = {"*": [name for names in by_pattern.values() for name in names]}
    nodes = []
    for pattern, names in by_pattern.items():
        names.sort(key=natural_order if len(names) <= 10_000 else None)
        places = np.unique(np.linspace(0, len(names) - 1, min(len(names), max(budget, 2))).round())
        share = max(1, budget // max(len(places), len(by_pattern)))
        opened = [_node(group, names[int(place)], share, above) for place in places]
        are_fields = len(opened) == len(names) and any(node.kind != "group" for node in opened)
        is_split = len(opened) == len(names) and is_split_name(names[0])
        nodes += opened if are_fields or is_split else [_merged(opened, pattern, names)]
    return _with_like_groups_merged(nodes)


def _with_like_groups_merged(nodes: list[Node]) -> list[Node]:
    """For groups with names of their own, such as those of people."""
    alike: dict[str, list[Node]] = defaultdict(list)
    for number, node in enumerate(nodes):
        is_plain = node.kind == "group" and node.children and "encoding-type" not in node.attributes
        alike[repr(node.outline if is_plain and not is_split_name(node.name) else number)].append(
            node
        )
    merged = []
    for same in alike.values():
        names = [name for node in same for name in node.members]
        merged += [_merged(same, "*", names)] if len(same) > 2 else same
    return merged


def _merged(nodes: list[Node], name: str, members: list[str]) -> Node:
    if len(members) == 1 and len(nodes) == 1:
        return nodes[0]
    kinds = [node.kind for node in nodes]
    nodes = [node for node in nodes if node.kind == max(kinds, key=kinds.count)]
    first, children = nodes[0], defaultdict(list)
    for child in (child for node in nodes for child in node.children):
        children[child.name].append(child)
    shapes = [node.shape or () for node in nodes]
    shape = tuple(
        (min(axis)[0], max(most for _, most in axis)) for axis in zip(*shapes, strict=False)
    )
    return replace(
        first,
        name=name,
        members=members,
        attributes={
            k: v for k, v in first.attributes.items() if all(k in n.attributes for n in nodes)
        },
        shape=first.shape and shape,
        ends=first.ends if len(nodes) == 1 else None,
        children=[
            replace(
                _merged(same, key, same[0].members),
                is_in_all=len(same) == len(nodes) and all(n.is_in_all for n in same),
            )
            for key, same in children.items()
        ],
    )


def type_text(dtype: np.dtype[Any]) -> str:
    if h5py.check_string_dtype(dtype):
        return "text"
    if (element := h5py.check_vlen_dtype(dtype)) is not None:
        return f"rows of {np.dtype(element).name}"
    if dtype.names:
        return "records of " + ", ".join(dtype.names)
    return "references" if dtype.hasobject else dtype.name


def shape_text(node: Node) -> str:
    lengths = (
        str(least) if least == most else f"{least} to {most}" for least, most in node.shape or ()
    )
    return (
        "empty" if node.shape is None else f"({', '.join(lengths)}{',' * (len(node.shape) == 1)})"
    )
