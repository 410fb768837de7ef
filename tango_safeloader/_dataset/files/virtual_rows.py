"""Which rows of other datasets a virtual dataset gives, so that splits cannot share them unseen."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from tango_safeloader._dataset.files.lookup import identity_of_places, object_identity
from tango_safeloader._dataset.files.paths import file_identity
from tango_safeloader._hdf5.external_files import virtual_sources


class RowSpan(NamedTuple):
    """Some rows of a source, and those of a stored dataset that they are."""

    identity: int
    here: range
    there: range


def virtual_spans(file: h5py.File, names: list[str]) -> list[RowSpan]:
    """``names`` are a source's largest fields. Only mappings of a solid block are followed."""
    spans = []
    for alike in zip(*(_mappings(file[name]) for name in names), strict=False):
        spans.append(RowSpan(identity_of_places([each[0] for each in alike]), *alike[0][1:]))
    return spans


def _mappings(dataset: Any) -> Iterator[tuple[Any, range, range]]:
    if not (isinstance(dataset, h5py.Dataset) and dataset.is_virtual):
        return
    paths = {named: path for named, path, _ in virtual_sources(dataset)}
    for mapping in dataset.virtual_sources():
        if path := paths.get(mapping.file_name):
            with h5py.File(path) as file:
                if isinstance(source := file.get(mapping.dset_name), h5py.Dataset):
                    here, there = _rows(mapping.vspace, dataset), _rows(mapping.src_space, source)
                    own = file_identity(os.path.abspath(path))
                    yield object_identity(file, mapping.dset_name, own), here, there


def _rows(space: Any, dataset: h5py.Dataset) -> range:
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return range(len(dataset) if dataset.shape else 0)
    if space.is_regular_hyperslab() and h5py.h5s.UNLIMITED in sum(
        space.get_regular_hyperslab(), ()
    ):
        return range(0)
    first, last = space.get_select_bounds()
    is_solid = space.get_select_npoints() == np.prod(np.subtract(last, first) + 1)
    return range(first[0], last[0] + 1) if is_solid else range(0)
