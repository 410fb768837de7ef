"""The keys of a ``safeloader::hdf5`` step, read once for its datasets and for its id."""

import json
import os
import posixpath
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import xxhash

from tango_safeloader._dataset.choosing.conditions import Chooser, Condition
from tango_safeloader._dataset.dataset_spec import DatasetSpec
from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.files.links import files_behind
from tango_safeloader._dataset.files.lookup import full_name
from tango_safeloader._dataset.files.paths import expand_paths, file_proxies
from tango_safeloader._dataset.files.sources import (
    Surveys,
    parse_groups,
    resolve_field,
    survey_field,
    survey_file,
)
from tango_safeloader._dataset.samples import ALL
from tango_safeloader._dataset.splitting import time_order
from tango_safeloader._dataset.splitting.division import Rule
from tango_safeloader._dataset.splitting.split_specs import Split, read_splits
from tango_safeloader._dataset.splitting.splits import keys_to_measure, make_splits, training_split
from tango_safeloader._dataset.table import Table
from tango_safeloader._util.errors import InputError, MissingFileError
from tango_safeloader._util.inputs import located


class Reading(NamedTuple):
    """What one split's values come from."""

    files: list[str]
    """Each file that HDF5 opens for it."""
    corrected: list[str]
    """The fields whose values the files' attributes make other than those that are stored."""


class HDF5Plan:
    """Making one checks all that can be checked without the HDF5 files, and opens none."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._path, spec, self._rule = given["path"], DatasetSpec.parse(given), Rule.parse(given)
        self.splits = read_splits(
            self._path, given["splits"], self._rule, spec.window, spec.stride, spec.crop
        )
        self.paths = {name: split.path for name, split in self.splits.items()}
        self._specs = {}
        for name, split in self.splits.items():
            with located(f"split {name!r}" if split.own else None):
                self._specs[name] = self._spec_of(split, spec)
                if split.crop:
                    split.crop.check_keys(spec.fields)
        if keys_to_measure(spec.fields):
            training_split(self.splits)
        if any(split.is_dealt for split in self.splits.values()):
            self._rule.require_choice(bool(spec.groups or spec.window), 1, None)

    def list_files(self, place: Callable[[Any], Any] = lambda path: path) -> None:
        """Replace each split's path with the files that ``place(path)`` matches now."""
        listed: dict[int, list[Any]] = {}
        for name, split in self.splits.items():
            with located(f"split {name!r}" if self._is_named(split) else None):
                try:
                    if id(split.path) not in listed:
                        listed[id(split.path)] = self._specs[name].files_in(place(split.path))
                except MissingFileError as error:
                    if self._path is not None and split.path is not self._path:
                        error.message += " For groups of the step's path, write {groups: ...}."
                    raise
            self.paths[name] = listed[id(split.path)]

    def open(self, cache_bytes: Any, surveys: Surveys) -> tuple[dict[str, Table], dict[str, Table]]:
        """Each split, still with no statistics; and the table that each was taken from."""
        chooser, wholes = Chooser(), {}
        opened: dict[Any, Table] = {}
        for name, split in self.splits.items():
            spec = replace(self._specs[name], cache_bytes=cache_bytes)
            if (key := self._key_of(name)) not in opened:
                with located(f"split {name!r}" if self._is_named(split) else None):
                    opened[key] = spec.open(self.paths[name], chooser, surveys)
            wholes[name] = opened[key]
        return make_splits(wholes, self.splits, self._rule, chooser), wholes

    def readings(self, surveys: Surveys) -> dict[str, Reading]:
        found: dict[Any, Reading] = {}
        for name in self.splits:
            if (key := self._key_of(name)) not in found:
                sharing = (s for n, s in self.splits.items() if self._key_of(n) == key)
                conditions = tuple(each for split in sharing for each in split.where)
                found[key] = self._reading(name, conditions, surveys)
        return {name: found[self._key_of(name)] for name in self.splits}

    def identity(self, readings: Mapping[str, Reading], digests: Mapping[str, str]) -> str:
        """What the datasets hold, but for their transforms, spelled in one way only."""
        data: dict[str, Any] = {}
        for name, split in self.splits.items():
            spec, files = self._specs[name], [digests[file] for file in readings[name].files]
            specs = {key: field.spec() for key, field in spec.fields.items()}
            fields = _names_in("", spec.fields) if _is_plain(spec) else specs
            data[name] = {"files": files, "fields": fields, "fraction": split.fraction}
            options = self._options(name) | {"corrected": readings[name].corrected}
            data[name] |= {key: value for key, value in options.items() if value}
        is_random = any(split.is_dealt or split.limit for split in self.splits.values())
        return json.dumps([data, self._rule.seed if is_random else None], sort_keys=True)

    def _spec_of(self, split: Split, spec: DatasetSpec) -> DatasetSpec:
        fields, own = spec.fields, split.own
        groups = parse_groups(own["groups"]) if "groups" in own else spec.groups
        if split.group and groups:
            groups = tuple(full_name(split.group, pattern) for pattern in groups)
        elif split.group and _are_names(fields) and not self._key_fields(spec, split.where):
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
        return replace(spec, fields=fields, groups=groups)

    def _is_named(self, split: Split) -> bool:
        """Whether an error about its files should say which split they are for."""
        return len(self.splits) > 1 and not split.is_dealt

    def _key_of(self, name: str) -> tuple[Any, ...]:
        """Equal for splits that are taken from the same sources."""
        spec = self._specs[name]
        return id(self.splits[name].path), spec.groups, tuple(spec.fields.items())

    def _key_fields(self, spec: DatasetSpec, own: tuple[Condition, ...]) -> list[Field]:
        """The fields that samples are chosen, joined or divided by."""
        chosen_by = [condition.field for condition in (*spec.where, *own)]
        others = (spec.table and spec.table.match, self._rule.by, self._rule.stratify)
        return chosen_by + [field for field in others if isinstance(field, Field)]

    def _options(self, name: str) -> dict[str, Any]:
        """Each is false at its default, so that configs which use none keep their released ids."""
        spec, split, rule = self._specs[name], self.splits[name], self._rule
        fields = (*spec.fields.values(), *self._key_fields(spec, split.where))
        named = any(field.origin == "file" for field in fields)
        fractions = [name for name, each in self.splits.items() if each.fraction]
        table, by = spec.table, rule.by
        return {
            "groups": spec.groups,
            "window": spec.window,
            "stride": split.stride != 1 and split.stride,
            "crop": split.crop and split.crop.spec(),
            "split_by": {"field": by.spec()} if isinstance(by, Field) else by != "row" and by,
            "file_names": named and list(map(os.path.basename, expand_paths(self.paths[name]))),
            "in_time_order": by == "order" and time_order.differs_from_format_2(fractions),
            "where": [condition.identity() for condition in spec.where],
            "own_where": [condition.identity() for condition in split.where],
            "table": table
            and [
                table.key.casefold(),
                table.match.spec(),
                table.drops,
                _digest(table.sheet.columns),
            ],
            "concatenate": spec.concatenate,
            "stratify": rule.stratify and rule.stratify.spec(),
            "folds": rule.folds and [rule.folds, rule.fold],
            "limit": split.limit,
        }

    def _reading(self, name: str, own: tuple[Condition, ...], surveys: Surveys) -> Reading:
        spec, files, corrected = self._specs[name], [], set()
        for path in expand_paths(self.paths[name]):
            (file,) = file_proxies(path)
            seen = [survey_file(file, spec.groups, spec.fields, spec.window == ALL, surveys)]
            groups = seen[0].groups
            for field in self._key_fields(spec, own):
                field = resolve_field(file, groups[0], field, spec.fields)
                if field.name or field.attr:
                    seen.append(survey_field(file, groups, field, surveys))
            names = list(_names_in("", spec.fields).values()) if _is_plain(spec) else []
            names += [each.dataset for each in (*spec.where, *own) if each.dataset]
            files += files_behind(path, names + [n for each in seen for n in each.linked_names])
            corrected |= seen[0].corrected
            corrected |= {f"by {n}" for n, survey in enumerate(seen[1:]) if survey.corrected}
            corrected |= self._kept_as_stored(file, spec, surveys)
        return Reading(files, sorted(corrected))

    def _kept_as_stored(self, file: Any, spec: DatasetSpec, surveys: Surveys) -> set[str]:
        """The fields that say ``unpack: false``, where nothing else in the id would show it."""
        asked = {k: replace(f, unpack=None) for k, f in spec.fields.items() if f.unpack is False}
        with suppress(InputError):  # Without it they are refused, so that no id is theirs.
            if asked:
                survey = survey_file(file, spec.groups, asked, True, surveys)
                return {f"{key} as stored" for key in survey.decoded - survey.corrected}
        return set()


def with_text_files(given: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A step's keys, with ``change`` applied to the path of its table and of each list."""

    def changed(value: Any, key: str) -> Any:
        if type(value) in (list, tuple):
            return [changed(each, key) for each in value]
        if not isinstance(value, Mapping):
            return value
        return {
            k: change(v) if k == key else v if k == "transform" else changed(v, key)
            for k, v in value.items()
        }

    splits = given["splits"]
    if isinstance(splits, Mapping):
        splits = {
            n: changed(s, "file") if isinstance(s, Mapping) and "where" in s else s
            for n, s in splits.items()
        }
    where, table = changed(given["where"], "file"), changed(given["table"], "path")
    return {**given, "where": where, "table": table, "splits": splits}


def _digest(columns: Mapping[str, list[str]]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(columns, sort_keys=True).encode())


def _is_plain(spec: DatasetSpec) -> bool:
    return spec.groups is None and _are_names(spec.fields)


def _are_names(fields: Mapping[str, Field]) -> bool:
    return all(type(field.spec()) is str for field in fields.values())


def _names_in(group: str, fields: Mapping[str, Field]) -> dict[str, str]:
    return {
        key: posixpath.join("/", group, str(field.name).lstrip("/"))
        for key, field in fields.items()
    }
