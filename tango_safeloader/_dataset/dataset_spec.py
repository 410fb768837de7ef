"""The keys that say what a dataset's samples are, read and checked; and opening them."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tango_safeloader._dataset.choosing.conditions import Chooser, Condition, parse_where
from tango_safeloader._dataset.choosing.joins import JoinSpec
from tango_safeloader._dataset.cropping import Crop
from tango_safeloader._dataset.fields import Field, parse_fields
from tango_safeloader._dataset.files.paths import file_proxies, list_files, parse_storage_options
from tango_safeloader._dataset.files.sources import (
    Sources,
    Surveys,
    parse_cache_bytes,
    parse_groups,
)
from tango_safeloader._dataset.reading import finishing
from tango_safeloader._dataset.samples import ALL, Samples, Window, parse_stride, parse_window
from tango_safeloader._dataset.table import Table, class_names
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import flag, located

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetSpec:
    """``HDF5Dataset``'s keywords. Making one reads any table and lists, and no HDF5 file."""

    fields: dict[str, Field]
    groups: tuple[str, ...] | None
    window: Window
    stride: int
    crop: Crop | None
    where: tuple[Condition, ...]
    table: JoinSpec | None
    concatenate: bool | None
    cache_bytes: int | str
    storage_options: Mapping[str, Any] | None = dataclasses.field(repr=False)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "DatasetSpec":
        fields, window = parse_fields(given["fields"]), parse_window(given["window"])
        concatenate = given["concatenate"]
        spec = cls(
            fields,
            parse_groups(given["groups"]),
            window,
            parse_stride(given["stride"], window),
            Crop.parse(given["crop"]),
            parse_where(given["where"]),
            JoinSpec.parse(given["table"]),
            None if concatenate is None else flag("concatenate", concatenate),
            parse_cache_bytes(given["cache_bytes"]),
            parse_storage_options(given["storage_options"]),
        )
        if spec.concatenate and window == ALL:
            raise InputError(
                "concatenate does not go with window 'all', where a source is one sample."
            )
        for key, field in fields.items():
            with located(f"field {key!r}"):
                field.check_window(window)
                if field.table and not spec.table:
                    raise InputError("it needs the key table, which says where its column is.")
                if field.decode:
                    finishing.pillow()
        return spec

    def files_in(self, paths: Any) -> list[Any]:
        return list_files(paths, bool(self.concatenate), self.storage_options)

    def open(self, paths: Any, chooser: Chooser, surveys: Surveys | None = None) -> Table:
        """The samples that ``where`` keeps, with no crop yet: only those that stay must fit it."""
        options = {"cache_bytes": self.cache_bytes, "concatenate": self.concatenate}
        files, whole = file_proxies(self.files_in(paths)), self.window == ALL
        sources = Sources.survey(files, self.groups, self.fields, whole, options, surveys)
        samples = Samples(sources.starts, sources.ranges, self.window, self.stride)
        join = self.table.join(sources) if self.table else None
        table = chooser.choose(Table(sources, samples, None, join), self.where)
        if not (join and self.table and self.table.drops):
            return table
        complete = table.keeping(join.complete(sources))
        if not complete.samples.has_any():
            with located("no sample is left"):
                join.require_complete(sources, table.samples)
        return complete


def made_ready(tables: dict[str, Table]) -> dict[str, Table]:
    """The tables of one dataset, checked against each other, and with the classes of them all."""
    every = list(tables.values())
    fields = every[0].sources.fields
    for key in fields:
        sets = {k: v for t in every for k, v in t.sources.variables.get(key, {}).items()}
        if len(sets) > 1:
            raise InputError(
                f"The columns of {key!r} are other variables, or are in another order, in "
                f"{' and '.join([*sets.values()][:2])}. Write the files again with the same var."
            )
    classes = {}
    for key in (key for key, field in fields.items() if field.classes):
        with located(f"field {key!r}"):
            classes[key] = every[0].figures.get(key) or class_names(every, key)
    for name, table in tables.items():
        with located(f"split {name!r}" if len(tables) > 1 else None):
            _require_values(table, classes)
    return {
        name: replace(t, figures=dict(classes)) if t.figures or classes else t
        for name, t in tables.items()
    }


def _require_values(table: Table, classes: dict[str, list[Any]]) -> None:
    if table.join:
        table.join.require_complete(table.sources, table.samples)
    for key, field in table.sources.fields.items():
        with located(f"field {key!r}"):
            if field.origin == "crop" and not table.crop:
                raise InputError("it gives the corner of a crop, and there is no crop.")
            if field.classes:
                number = finishing.numbering(field, classes[key])
                for column in table.scan(key):
                    # Arrays, such as masks, are too large to read twice: they are checked later.
                    if number(column)[0].size > 1:
                        break


def log_unused_rows(table: Table, split: str | None = None) -> None:
    """Say how many rows no window covers."""
    samples = table.samples
    if samples.span == 1 or samples.picked is not None:
        return
    unused, rows = samples.count_uncovered()
    short = samples.sources[samples.counts == 0]
    detail = ""
    if (
        len(short)
        and not table.sources.concatenate
        and len(set(samples.sources)) == len(samples.sources)
    ):
        first = samples.ranges[samples.counts == 0][0]
        detail = (
            f" {len(short):,} of {len(samples.counts):,} sources are shorter than the window of "
            f"{samples.span} rows, and give no samples. The first is "
            f"{table.sources.where(first[0])}, with {first[2] - first[1]}."
        )
    if unused or detail:
        whose = f" of split {split!r}" if split else ""
        windows = f"no window of {samples.span} at a stride of {samples.stride}"
        logger.warning("%s", f"{unused:,} of {rows:,} rows{whose} are in {windows}.{detail}")
