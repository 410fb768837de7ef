"""Comparing held-out data with the training split, where one step has not made them both."""

from dataclasses import replace
from typing import Any

import numpy as np

from tango_safeloader._dataset.choosing.matching import label, shown
from tango_safeloader._dataset.dataset import HDF5Dataset
from tango_safeloader._dataset.splitting import overlap
from tango_safeloader._dataset.table import Table
from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._util.errors import InputError

_ONE_STEP = "Make them splits of one step, or"


def refuse_other_figures(trained: Any, held_out: Any, name: str) -> None:
    """Refuse held-out data whose numbers mean something else than in training.

    Classes and statistics that a config writes out are taken to be meant.
    """
    if not ((ours := _table_of(trained)) and (theirs := _table_of(held_out))):
        return
    for key, field in theirs.sources.fields.items():
        before = ours.sources.fields.get(key)
        where = f"the field {key!r} of the split {name!r}"
        if before and before.classes and field.classes is True:
            known, own = (list(map(label, each.figures_of(key))) for each in (ours, theirs))
            if set(known) & set(own) and known[: len(own)] != own[: len(known)]:
                raise InputError(
                    f"{where} numbers its classes as {shown(own)}, but training numbered them as "
                    f"{shown(known)}. {_ONE_STEP} give that field the list: classes: [...]."
                )
        is_measured = before and before.normalize and field.normalize and not field.normalize.std
        if is_measured and (figures := ours.figures_of(key)) != theirs.figures_of(key):
            raise InputError(
                f"{where} is normalized by other figures than the training split. {_ONE_STEP} "
                f"write out in normalize those that you want. Training had {figures!s:.400}."
            )
        variables = ours.sources.variables.get(key, {}) | theirs.sources.variables.get(key, {})
        if len(variables) > 1 and not _dataset_of(held_out).transform:
            raise InputError(
                f"{where} has other variables than in training, or another order of them: see "
                f"{shown(variables.values())}. Write it with the same var, or give it a transform."
            )


def refuse_shared_rows(trained: Any, held_out: Any, name: str) -> None:
    """Only for the datasets of steps, since only a step can say ``allow_overlap``."""
    ours, theirs = _table_of(trained), _table_of(held_out)
    if ours and theirs and ours.made_by and theirs.made_by and ours.made_by[0] != theirs.made_by[0]:
        tables = {ours.made_by[1]: _part(trained, ours)}
        tables[f"{name} (held out)" if name in tables else name] = _part(held_out, theirs)
        overlap.refuse_overlap(tables, set(), "They come from different steps. ")


def _dataset_of(split: Any) -> Any:
    return (columnar_source(split) or [None])[0]


def _table_of(split: Any) -> Table | None:
    return dataset._hdf5 if isinstance(dataset := _dataset_of(split), HDF5Dataset) else None


def _part(split: Any, table: Table) -> Table:
    """The samples of its table that a split has, which may be a ``Subset``."""
    _, rows = columnar_source(split) or (None, None)
    if rows is None or table.length != table.samples.count():  # Crops have multiplied them.
        return table
    is_taken = np.zeros(table.samples.count(), bool)
    is_taken[rows] = True
    return replace(table, samples=table.samples.at(is_taken))
