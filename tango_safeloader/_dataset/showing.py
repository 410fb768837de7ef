"""What a dataset tells of itself: its ``repr`` and its ``metadata``."""

import copy
from typing import Any

from tango_safeloader._dataset.files.paths import path_shown
from tango_safeloader._dataset.table import Table


def metadata_of(table: Table) -> dict[str, Any]:
    """``classes`` and ``statistics``, each by a field's key, where there are any."""
    found: dict[str, Any] = {}
    for key, field in table.sources.fields.items():
        if field.classes or field.normalize:
            of_kind = found.setdefault("classes" if field.classes else "statistics", {})
            of_kind[key] = copy.deepcopy(table.figures_of(key))
    return found


class Metadata:
    """A dataset's ``metadata_of``. Unlike a property, it lets a subclass set one of its own."""

    def __get__(self, dataset: Any, owner: type) -> Any:
        return self if dataset is None else metadata_of(dataset._hdf5)


def summary(table: Table, rows: Any) -> str:
    """The size, each field's form, and the files, of these rows or of all. It reads nothing."""
    sources, count = table.sources, table.length if rows is None else len(rows)
    is_rows = table.samples.window is None and not (table.crop and table.crop.multiplies)
    fields = ", ".join(f"{key!r}: {_form(table, key)}" for key in sources.fields)
    groups = f"{len(sources.groups):,} groups of " if sources.has_groups else ""
    more = f" and {len(sources.files) - 1:,} more" if len(sources.files) > 1 else ""
    where = f"{groups}{path_shown(sources.files[0])}{more}"
    return f"{count:,} {'rows' if is_rows else 'samples'}: {{{fields}}} in {where}"


def _form(table: Table, key: str) -> str:
    """The type and shape of a sample's value, with "?" for a length that varies."""
    sources, field = table.sources, table.sources.fields[key]
    if field.classes and key in table.figures:
        return f"one of {len(table.figures[key]):,} classes"
    if not field.reads_dataset or field.column or field.decode:
        return repr(field.spec())
    layouts = [each[sources.track_of[key]] for each in sources.layouts]
    rows = field.part_of(table.samples.window)[1]
    shapes = [
        (*[rows] * bool(rows), *["?"] * bool(field.offsets), *each.row_shape) for each in layouts
    ]
    lengths = [each[0] if len(set(each)) == 1 else "?" for each in zip(*shapes, strict=False)]
    if table.cropper and key in table.cropper.keys:
        lengths[-len(table.cropper.crop.shape) :] = table.cropper.crop.shape
    stored = layouts[0].dtype
    kind = field.dtype or (stored.name if layouts[0].typestr else "text or records")
    if not field.dtype and layouts[0].typestr and stored.kind != "f":
        kind = (
            "float32" if field.normalize else kind if field.unpack is False else f"decoded {kind}"
        )
    return f"{kind} {tuple(lengths)}".replace("'", "") if lengths else kind
