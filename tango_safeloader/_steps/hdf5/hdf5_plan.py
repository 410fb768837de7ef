"""The keys of a ``safeloader::hdf5`` step, read once for its datasets and for its id."""

import json
import os
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from tango_safeloader._dataset.cropping import Crop
from tango_safeloader._dataset.dataset import dataset_of
from tango_safeloader._dataset.fields import Field, parse_fields
from tango_safeloader._dataset.files.links import files_behind
from tango_safeloader._dataset.files.lookup import full_name
from tango_safeloader._dataset.files.paths import expand_paths, file_proxies
from tango_safeloader._dataset.files.sources import Surveys, parse_groups, survey_field, survey_file
from tango_safeloader._dataset.samples import ALL, parse_stride, parse_window
from tango_safeloader._dataset.splitting.division import parse_split_by, require_split_by
from tango_safeloader._dataset.splitting.split_specs import Split, read_splits
from tango_safeloader._dataset.table import Table
from tango_safeloader._util.errors import InputError, MissingFileError
from tango_safeloader._util.inputs import integer, located


class SplitPlan(NamedTuple):
    """One split, with the step's options wherever it has none of its own."""

    path: Any
    fields: dict[str, Field]
    groups: tuple[str, ...] | None
    stride: int
    crop: Crop | None
    fraction: float | None
    transform: Any
    """As it is written: a function, or a config's name for one."""


class HDF5Plan:
    """Making one checks all that can be checked without the files, and opens none."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self._fields, self._groups = parse_fields(given["fields"]), parse_groups(given["groups"])
        self._window = parse_window(given["window"])
        self._stride = parse_stride(given["stride"], self._window)
        self._crop = Crop.parse(given["crop"])
        self._seed, self._split_by = (
            integer("seed", given["seed"]),
            parse_split_by(given["split_by"]),
        )
        self._written = read_splits(given["path"], given["splits"])
        self.splits = {}
        for name, split in self._written.items():
            with located(f"split {name!r}" if split.own else None):
                self.splits[name] = self._plan_split(split)
        self._divides = any(split.fraction for split in self.splits.values())
        if self._divides:
            require_split_by(self._split_by, bool(self._groups or self._window))
        elif self._split_by is not None:
            raise InputError(
                "split_by says what the fractions in splits divide, and there are none. "
                "Write, for example, splits: {train: 0.8, test: 0.2}."
            )

    def _plan_split(self, split: Split) -> SplitPlan:
        fields, own = self._fields, split.own
        groups = parse_groups(own["groups"]) if "groups" in own else self._groups
        if split.group and groups:
            groups = tuple(full_name(split.group, pattern) for pattern in groups)
        elif split.group and _are_names(fields):
            names = _names_in(split.group, fields)
            fields = {key: replace(field, name=names[key]) for key, field in fields.items()}
        elif split.group:
            # As among names alone, a plain name is within the split's group even after a "/".
            groups = (split.group,)
            fields = {
                key: replace(field, name=name.lstrip("/"))
                if type(name := field.spec()) is str
                else field
                for key, field in fields.items()
            }
        stride = parse_stride(own.get("stride", self._stride), self._window)
        if crop := Crop.parse(own.get("crop", self._crop)):
            crop.check_keys(fields)
        transform = own.get("transform", self._given["transform"])
        return SplitPlan(split.path, fields, groups, stride, crop, split.fraction, transform)

    def move(self, place: Callable[[Any], Any]) -> None:
        """Replace each split's path with ``place(path)``."""
        self.splits = {
            n: split._replace(path=place(split.path)) for n, split in self.splits.items()
        }

    def open(
        self,
        build: Callable[[Any], Any],
        surveys: Surveys,
        step_id: str | None = None,
        log: bool = False,
    ) -> dict[str, Any]:
        """The datasets. ``build`` turns a transform as it is written into a function."""
        shared = build(self._given["transform"])
        own = {
            name: {"transform": build(split.own["transform"])} if "transform" in split.own else {}
            for name, split in self._written.items()
        }

        def dataset(name: str, stride: int, crop: Crop | None, transform: Any) -> Any:
            path, fields, groups, *_ = self.splits[name]
            size = self._given["cache_bytes"]
            try:
                table = Table.open(path, fields, groups, self._window, stride, crop, size, surveys)
            except MissingFileError as error:
                if self._given["path"] not in (None, self._written[name].path):
                    error.message += " For groups of the step's path, write {groups: ...}."
                raise
            table.made_by = (step_id, name) if step_id else None
            if log:
                table.log_short_sources()
            return dataset_of(table, transform)

        if not self._divides:
            datasets = {}
            for name, split in self.splits.items():
                with located(f"split {name!r}" if len(self.splits) > 1 else None):
                    transform = own[name].get("transform", shared)
                    datasets[name] = dataset(name, split.stride, split.crop, transform)
                    if self._window is not None:
                        datasets[name]._hdf5.samples.require_some(name)
            return datasets
        # Each split gets its crop only once its sources are known, as only those need to fit it.
        splits = {
            name: {"fraction": split.fraction, **own[name]}
            | ({"stride": split.stride} if split.stride != self._stride else {})
            | ({"crop": split.crop} if split.crop else {})
            for name, split in self.splits.items()
        }
        whole = dataset(min(self.splits), self._stride, None, shared)
        return whole.split(splits, self._split_by, self._seed)

    def identity(self, digests: Callable[[list[str]], list[str]], surveys: Surveys) -> str:
        """What the datasets hold, but for their transforms, spelled in one way only."""
        data: dict[str, Any] = {}
        for name, split in self.splits.items():
            plain = split.groups is None and _are_names(split.fields)
            if not (self._divides and data):
                files = digests(self._files_read(split, plain, surveys))
            specs = {key: field.spec() for key, field in split.fields.items()}
            fields = _names_in("", split.fields) if plain else specs
            data[name] = {"files": files, "fields": fields, "fraction": split.fraction}
            data[name] |= {key: value for key, value in self._options(split).items() if value}
        return json.dumps([data, self._seed if self._divides else None], sort_keys=True)

    def _options(self, split: SplitPlan) -> dict[str, Any]:
        """Each is false at its default, so that configs which use none keep their released ids."""
        by = self._split_by
        named = any(
            getattr(field, "origin", None) == "file" for field in (*split.fields.values(), by)
        )
        return {
            "groups": split.groups,
            "window": self._window,
            "stride": split.stride != 1 and split.stride,
            "crop": split.crop and asdict(split.crop),
            "split_by": {"field": by.spec()} if isinstance(by, Field) else by != "row" and by,
            "file_names": named and list(map(os.path.basename, expand_paths(split.path))),
        }

    def _files_read(self, split: SplitPlan, plain: bool, surveys: Surveys) -> list[str]:
        found = []
        for path in expand_paths(split.path):
            names = list(_names_in("", split.fields).values()) if plain else []
            if not plain or isinstance(self._split_by, Field):
                (file,) = file_proxies(path)
                seen = [survey_file(file, split.groups, split.fields, self._window == ALL, surveys)]
                if isinstance(self._split_by, Field):
                    seen.append(survey_field(file, seen[0].groups, self._split_by, surveys))
                names += [name for survey in seen for name in survey.linked_names]
            found += files_behind(path, names)
        return found


def _are_names(fields: Mapping[str, Field]) -> bool:
    return all(type(field.spec()) is str for field in fields.values())


def _names_in(group: str, fields: Mapping[str, Field]) -> dict[str, str]:
    return {
        key: posixpath.join("/", group, str(field.name).lstrip("/"))
        for key, field in fields.items()
    }
