"""Which rows of other datasets a virtual dataset gives, so that splits cannot share them unseen."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py.h5s import UNLIMITED

from tango_safeloader._dataset.files.lookup import identity_of_places, object_identity
from tango_safeloader._dataset.files.paths import file_identity
from tango_safeloader._hdf5.external_files import virtual_sources


class RowSpan(NamedTuple):
    """Some rows of a source, and those of a stored dataset that they are."""

    identity: int
    here: range
    there: range


def virtual_spans(file: h5py.File, names: list[str], axis: int) -> list[RowSpan]:
    """``names`` are a source's largest fields. Only mappings of a solid block are followed."""
    spans = []
    for alike in zip(*(_mappings(file[name], axis) for name in names), strict=False):
        spans.append(RowSpan(identity_of_places([each[0] for each in alike]), *alike[0][1:]))
    return spans


def _mappings(dataset: Any, axis: int) -> Iterator[tuple[Any, range, range]]:
    if not (isinstance(dataset, h5py.Dataset) and dataset.is_virtual):
        return
    sources = {}
    for named, path, name in virtual_sources(dataset):
        with h5py.File(path) if path else nullcontext({}) as file:
            if isinstance(source := file.get(name), h5py.Dataset):
                own = file_identity(os.path.abspath(str(path)))
                sources[named, name] = object_identity(file, name, own), source.shape
    for mapping in dataset.virtual_sources():
        if found := sources.get((mapping.file_name, mapping.dset_name)):
            axis_there = axis if len(found[1]) == dataset.ndim else 0
            there = _rows(mapping.src_space, found[1], axis_there)
            yield found[0], _rows(mapping.vspace, dataset.shape, axis), there


def _rows(space: Any, shape: tuple[int, ...], axis: int) -> range:
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return range(shape[axis] if shape else 0)
    if space.is_regular_hyperslab() and UNLIMITED in sum(space.get_regular_hyperslab(), ()):
        return range(0)
    first, last = space.get_select_bounds()
    is_solid = space.get_select_npoints() == np.prod(np.subtract(last, first) + 1)
    return range(first[axis], last[axis] + 1) if is_solid else range(0)
