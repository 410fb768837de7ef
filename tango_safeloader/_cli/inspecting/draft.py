"""A first ``safeloader::hdf5`` step for a file, from its tree."""

import collections
import fnmatch
import glob
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from tango_safeloader._cli.inspecting.file_tree import Node
from tango_safeloader._dataset.files.conventions import BARE_DIMENSION
from tango_safeloader._dataset.splitting.time_order import is_split_name, stage_of

_MOST_FIELDS = 12
_FEWEST_UNITS = 5

Found = list[tuple[str, Node]]


def draft_step(root: Node, path: str, files: int) -> dict[str, Any] | None:
    """``None`` if the file has no layout that the step reads."""
    step: dict[str, Any] = {"type": "safeloader::hdf5", "path": path}
    splits = [node for node in root.children if node.kind == "group" and is_split_name(node.name)]
    splits.sort(key=lambda node: stage_of(node.name))  # The others must be like the training one.
    splits = [node for node in splits if node.outline == splits[0].outline]
    source, unit = splits[0] if splits else root, ("file", files) if files > 1 else None
    many = max(_folded_groups(source, ""), key=lambda pair: pair[2], default=None)
    if many and 2 * many[2] > source.nbytes:
        step["groups"], source, _, count = many
        unit = ("group", count * files)
    if str(root.attributes.get("encoding-type")) == "anndata":
        layout, rows = _of_anndata(root)
    else:
        layout, rows = _of_source(source, is_one_of_many=bool(unit))
    if not layout["fields"]:
        return None
    if splits:
        return step | layout | {"splits": {node.name: {"group": node.name} for node in splits}}
    if "groups" not in step and any("DIMENSION_LIST" in node.attributes for node in root.children):
        unit = ("order", rows * files) if "window" not in layout else unit
        layout |= {"concatenate": True} if files > 1 and "window" not in layout else {}
    if (unit[1] if unit else rows) >= _FEWEST_UNITS:
        layout |= {"split_by": unit[0]} if unit else {}
        layout["splits"] = {"train": 0.8, "test": 0.2}
    return step | layout


def _folded_groups(parent: Node, prefix: str) -> Iterator[tuple[Any, Node, int, int]]:
    """The innermost sets of like groups: the ``groups`` for each, its node, bytes and count."""
    names = [name for node in parent.children if node.kind == "group" for name in node.members]
    for node in (node for node in parent.children if node.kind == "group" and node.is_in_all):
        is_folded = len(node.members) > 1
        pattern = prefix + (node.name if is_folded else glob.escape(node.name))
        inner = list(_folded_groups(node, f"{pattern}/"))
        for groups, each, size, count in inner:
            yield groups, each, size * len(node.members), count * len(node.members)
        if is_folded and 2 * sum(each[2] for each in inner) * len(node.members) <= node.nbytes:
            is_exact = len(fnmatch.filter(names, node.name)) == len(node.members)
            groups = pattern if is_exact else [prefix + glob.escape(name) for name in node.members]
            yield groups, node, node.nbytes, len(node.members)


def _of_anndata(root: Node) -> tuple[dict[str, Any], int]:
    parts = {node.name: node for node in root.children}
    fields: dict[str, Any] = {"x": {"name": "X", "dtype": "float32"}} if "X" in parts else {}
    columns = parts["obs"].children if "obs" in parts else []
    for node in columns:
        if str(node.attributes.get("encoding-type")) == "categorical":
            fields[node.name] = f"obs/{node.name}"
    rows = [each.shape[0][0] for node in columns for each in (node, *node.children) if each.shape]
    return {"fields": dict(list(fields.items())[:_MOST_FIELDS])}, max(rows, default=0)


def _of_source(source: Node, is_one_of_many: bool) -> tuple[dict[str, Any], int]:
    """The keys that read one source, and its rows. It takes the datasets that hold most bytes."""
    found = [(name, node) for name, node in _datasets(source, "") if _has_values(node)]
    offsets = _offsets_in(found)
    rows = {
        name: _rows(offsets[name][1], 1) if name in offsets else _rows(node) for name, node in found
    }
    sizes: collections.Counter[Any] = collections.Counter()
    for name, node in found:
        sizes[rows[name]] += node.nbytes * bool(rows[name])
    length = sizes.most_common(1)[0][0] if sizes else None
    chosen = [(name, node) for name, node in found if rows[name] == length]
    # One dataset with a fixed length of its own, such as a picture beside a label.
    is_alone = len(chosen) == 1 and length and length[0] == length[1]
    is_whole = not length or (
        is_one_of_many and is_alone and "DIMENSION_LIST" not in chosen[0][1].attributes
    )
    used = {name for name, _ in offsets.values()}
    fields: dict[str, Any] = {}
    for name, node in sorted(found if is_whole else chosen, key=lambda pair: -pair[1].nbytes):
        if name not in used:
            extra = {"offsets": offsets[name][0]} if name in offsets else {}
            fields |= _fields_of(name, node, extra, bool(is_whole))
    if fields and is_one_of_many:
        plain = (k for k, v in source.attributes.items() if not (k[0] == "_" or np.ndim(v)))
        fields |= {key: {"attr": key} for key in plain if key not in fields}
    layout = {"fields": dict(list(fields.items())[:_MOST_FIELDS])}
    return ({"window": "all"} | layout, 1) if is_whole or not length else (layout, length[0])


def _datasets(group: Node, prefix: str) -> Iterator[tuple[str, Node]]:
    for node in (node for node in group.children if node.is_in_all and len(node.members) == 1):
        if node.kind == "dataset":
            yield prefix + node.name, node
        elif not node.name.startswith(("_i_", "_p_")):
            yield from _datasets(node, f"{prefix}{node.name}/")


def _has_values(node: Node) -> bool:
    is_bare = str(node.attributes.get("NAME")).startswith(BARE_DIMENSION)
    is_handle = node.attributes.keys() & {"MATLAB_object_decode", "MATLAB_empty"}
    return not (node.shape is None or is_bare or is_handle or h5py.check_ref_dtype(node.dtype))


def _rows(node: Node, spare: int = 0) -> tuple[int, int] | None:
    if not node.shape:
        return None
    least, most = node.shape[-1 if "MATLAB_class" in node.attributes else 0]
    return least - spare, most - spare


def _offsets_in(found: Found) -> dict[str, tuple[str, Node]]:
    """For each dataset of values that another's first and last entries span, that other."""
    spans = {node.ends[1]: (name, node) for name, node in found if node.ends and not node.ends[0]}
    lengths = {name: node.shape[0][0] for name, node in found if node.shape}
    return {
        name: spans[length]
        for name, length in lengths.items()
        if length in spans and 2 < lengths[spans[length][0]] < length
    }


def _fields_of(name: str, node: Node, extra: dict[str, Any], is_whole: bool) -> dict[str, Any]:
    assert node.dtype is not None
    key, spec = name.replace("/", "_"), {"name": name, **extra}
    if "MATLAB_class" in node.attributes:
        spec |= {} if is_whole else {"axis": -1}
        spec |= {"dtype": "str"} if node.attributes["MATLAB_class"] == "char" else {}
    if node.holds_pictures:
        return {key: spec | {"decode": "image"}}
    parts = {f"{key}_{c}": ({"column": c}, node.dtype[c]) for c in node.dtype.names or ()}
    fields = {}
    for each, (column, dtype) in (parts or {key: ({}, node.dtype)}).items():
        field = spec | column | ({"dtype": "str"} if h5py.check_string_dtype(dtype) else {})
        fields[each] = name if len(field) == 1 else field
    return fields
