"""The sources of a dataset: each chosen group of each file, with what is known of it."""

import math
import pickle
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from tango_safeloader._dataset.fields import Field, parse_fields
from tango_safeloader._dataset.files.lookup import (
    find_groups,
    naming_damage,
    opened,
    place,
    release,
)
from tango_safeloader._dataset.files.paths import path_shown
from tango_safeloader._dataset.files.survey import FileSurvey, RowLayout, Track, tracks_of
from tango_safeloader._dataset.files.virtual_rows import RowSpan, virtual_spans
from tango_safeloader._dataset.reading.values import is_matlab_text
from tango_safeloader._handles.kinds.hdf5_proxies import stored_file
from tango_safeloader._hdf5.chunks.cache import ChunkCache, cache_for
from tango_safeloader._hdf5.hdf5_file import HDF5File
from tango_safeloader._util import shared_memory
from tango_safeloader._util.errors import HandleError, InputError
from tango_safeloader._util.patch import at_fork

Surveys = dict[Any, FileSurvey]
"""Earlier surveys, which spare a second look into a file that has not changed."""


def parse_groups(groups: Any) -> tuple[str, ...] | None:
    if groups is None:
        return None
    names = [groups] if isinstance(groups, str) else groups
    listed = isinstance(names, (list, tuple, np.ndarray)) and len(names)
    if not listed or not all(isinstance(name, str) and name for name in names):
        raise InputError(
            f"groups must be a glob, as in 'data/demo_*', or a list of names; got {groups!r}."
        )
    return tuple(map(str, names))


def parse_cache_bytes(value: Any) -> int | str:
    """``"auto"`` or a whole number, from the forms in which a config may give it."""
    if isinstance(value, str) and value == "auto":
        return "auto"
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return int(float(value))
    raise InputError(
        f'cache_bytes must be "auto" or a number of bytes, such as 2e9, or 0 for no cache; '
        f"got {value!r}."
    )


class Sources:
    """Sources are numbered through the files, in order.

    What is *stored* says which samples there are, and goes into pickles and step ids. What is
    *learnt* holds for one version of a file, and is found again when needed.
    """

    def __init__(
        self, files: Sequence[Any], fields: dict[str, Field], whole: bool, stored: Mapping[str, Any]
    ) -> None:
        self.files, self.whole = files, whole
        self.decoded: list[str] = stored.get("decoded", [])
        self.fields = {
            key: field if field.unpack or key in self.decoded else replace(field, unpack=False)
            for key, field in fields.items()
        }
        """Each says ``unpack: false`` unless some source has something to unpack."""
        self.is_encoded: bool = stored.get("encoded", False)
        self.concatenate: bool | None = stored.get("concatenate")
        self.cache_bytes = stored["cache_bytes"]
        self.tracks: list[Track] = []
        self.track_of: dict[str, int] = {}
        """The number of the first track of each field that has any."""
        for key, field in fields.items():
            if tracks := tracks_of(field, whole):
                self.track_of[key] = len(self.tracks)
                self.tracks += tracks
        self.lengths = np.array(stored["lengths"], np.int64)
        self.starts = np.append(0, np.cumsum(self.lengths))
        numbers = np.arange(len(self.lengths))
        self.ranges = np.column_stack([numbers, np.zeros_like(numbers), self.lengths])
        """All rows, as ``Samples`` takes them."""
        if self.concatenate:
            self.ranges = np.array([[0, 0, self.starts[-1]]])
        self.layouts = [tuple(map(RowLayout.from_json, each)) for each in stored["layouts"]]
        """Each distinct way in which a source stores the tracks."""
        self.layout_of = np.array(stored["layout_of_file"], np.intp)
        """The number of each source's entry in ``layouts``."""
        groups = stored.get("groups") or [["/"]] * len(files)
        self.groups = [group for of_file in groups for group in of_file]
        self.file_of = np.repeat(np.arange(len(files)), list(map(len, groups)))
        self._versions: list[int | None] = [None] * len(files)
        self.offsets = np.zeros((len(self.tracks), len(self.groups)), np.int64)
        self.details: dict[str, list[Any]] = {key: [None] * len(self.groups) for key in fields}
        self._identities = np.zeros(len(self.groups), np.uint64)
        self._may_be_virtual: dict[int, list[str]] = {}
        self.variables: dict[str, dict[int, str]] = {}
        """By a field's key, each set of an AnnData matrix's columns, and a file that has it."""
        self._stored_files: list[HDF5File | None] = [None] * len(files)
        self._earlier: Surveys | None = None
        self._cache: ChunkCache | None = None
        self._needs_cache = self._uses_cache()
        _all_sources.add(self)

    @classmethod
    def survey(
        cls,
        files: list[Any],
        groups: tuple[str, ...] | None,
        fields: dict[str, Field],
        whole: bool,
        options: Mapping[str, Any],
        earlier: Surveys | None = None,
    ) -> "Sources":
        """Look into every file, and leave none open. ``options`` are those that are stored."""
        if not whole and not any(
            field.reads_dataset and not field.whole for field in fields.values()
        ):
            raise InputError(
                "No field names a dataset, so there are no rows. Add one that is not whole, or "
                "use window 'all'."
            )
        surveys = [survey_file(file, groups, fields, whole, earlier) for file in files]
        if doubt := next((doubt for survey in surveys for doubt in survey.doubts), None):
            raise InputError(doubt)
        sources = cls._of(surveys, files, fields, whole, options)
        if sources.concatenate:
            sources._require_rows_alike()
        sources._earlier = earlier
        return sources

    def with_field(self, field: Field) -> "Sources":
        """The same sources with one other field, of which a sample takes all."""
        field = resolve_field(self.files[0], self.groups[0], field, self.fields)
        surveys = [
            survey_field(file, self.groups[self.in_file(number)], field, self._earlier)
            for number, file in enumerate(self.files)
        ]
        return self._of(surveys, self.files, {_key_of(field): field}, True, {"cache_bytes": 0})

    @classmethod
    def _of(
        cls,
        surveys: list[FileSurvey],
        files: Sequence[Any],
        fields: dict[str, Field],
        whole: bool,
        options: Mapping[str, Any],
    ) -> "Sources":
        numbers: dict[tuple[RowLayout, ...], int] = {}
        layout_of = [numbers.setdefault(x, len(numbers)) for s in surveys for x in s.layouts]
        stored = {
            "lengths": [length for survey in surveys for length in survey.lengths],
            "layouts": [list(map(astuple, layouts)) for layouts in numbers],
            "layout_of_file": layout_of,
            "groups": [survey.groups for survey in surveys],
            "decoded": sorted(set().union(*(survey.decoded for survey in surveys))),
            "encoded": any(survey.is_encoded for survey in surveys),
            **options,
        }
        sources = cls(files, fields, whole, stored)
        for number, survey in enumerate(surveys):
            sources._learn(number, survey)
        return sources

    @classmethod
    def from_json(cls, data: Mapping[str, Any], files: Sequence[Any], whole: bool) -> "Sources":
        return cls(files, parse_fields(dict(data["fields"])), whole, data)

    def as_json(self) -> dict[str, Any]:
        """The keys and their order are those of format 1, where each file is one source."""
        data = {
            "fields": [(key, field.spec()) for key, field in self.fields.items()],
            "lengths": self.lengths.tolist(),
            "layouts": [list(map(astuple, layouts)) for layouts in self.layouts],
            "layout_of_file": self.layout_of.tolist(),
            "cache_bytes": self.cache_bytes,
        }
        if self.has_groups:
            data["groups"] = [self.groups[self.in_file(file)] for file in range(len(self.files))]
        later = {"decoded": self.decoded, "encoded": self.is_encoded}
        data |= {key: value for key, value in later.items() if value}
        return data if self.concatenate is None else {**data, "concatenate": self.concatenate}

    def locate(self, positions: Any) -> tuple[np.ndarray, np.ndarray]:
        """The source and the row at each position among the rows of all."""
        sources = self.starts.searchsorted(positions, "right") - 1
        return sources, positions - self.starts[sources]

    def identities(self) -> np.ndarray:
        """A number for each source. Those that read the same rows, by any link, have the same."""
        for file in np.unique(self.file_of[self._identities == 0]).tolist():
            self._versions[file] = None
            self.open(file)
            release(self.files[file])
        return self._identities

    @cached_property
    def virtual_spans(self) -> dict[int, list[RowSpan]]:
        """For each source that is a virtual dataset, the stored rows that it gives."""
        self.identities()
        fields = [each for each in self.fields.values() if each.reads_dataset and not each.whole]
        axes, spans = {each.axis or 0 for each in fields}, {}
        if len(axes) == 1 and not any(each.offsets for each in fields):  # Rows are that axis.
            for source, names in self._may_be_virtual.items():
                with opened(self.files[self.file_of[source]]) as file:
                    spans[source] = virtual_spans(file, names, min(axes))
        return spans

    def require_same_content(self, digests: Mapping[str, str] | None = None) -> None:
        """From now on, refuse a file that changes. What was chosen from it would be wrong."""
        for file in self.files:
            slot = file._proxy_slot
            stamps = (each.fixed((digests or {}).get(each.path)) for each in slot.recipe.files)
            slot.recipe = replace(slot.recipe, files=tuple(stamps))

    @cached_property
    def has_groups(self) -> bool:
        return any(group != "/" for group in self.groups)

    def for_workers(self) -> tuple[Any, ...]:
        """What is learnt, or each worker would survey again in every epoch; and the cache."""
        self.learn_groups()
        learnt = pickle.dumps((self._versions, self.offsets, self.details))
        return learnt, self.cache() if shared_memory.in_memory() else None

    def from_parent(self, learnt: bytes, cache: ChunkCache | None) -> None:
        self._versions, self.offsets, self.details = pickle.loads(learnt)
        if cache is not None:
            self._cache, self._needs_cache = cache, False

    def cache(self) -> ChunkCache | None:
        """Made when first needed, so that copies which are never read reserve nothing."""
        if self._needs_cache:  # Two threads may each make one, and the loser's is dropped.
            self._cache, self._needs_cache = cache_for(self.cache_bytes), False
        return self._cache

    def _uses_cache(self) -> bool:
        return any(layout.chunks for layouts in self.layouts for layout in layouts)

    def _drop_cache(self) -> None:
        self._cache, self._needs_cache = None, self._uses_cache()

    def learn_groups(self) -> None:
        """Survey the files of groups that are not learnt yet, as after a read from a pickle."""
        for file, version in enumerate(self._versions if self.has_groups else ()):
            if version is None:
                with suppress(HandleError):  # The first read of this file reports it.
                    self.open(file)
                release(self.files[file])

    def open(self, file: int) -> HDF5File:
        """A file, checked against what is stored. What is learnt of it is up to date."""
        stored = self._stored_files[file]
        if stored is None:
            stored = self._stored_files[file] = stored_file(self.files[file])
        if stored.version() != self._versions[file]:
            self._learn(file, self._survey_again(file, stored))
        return stored

    def close(self) -> None:
        for file in self.files:
            release(file)
        # Version 0 is that of a file with a writer, whose changes cannot be seen.
        self._versions = [version or None for version in self._versions]
        self._drop_cache()

    def where(self, source: Any) -> str:
        return place(path_shown(self.files[self.file_of[source]]), self.groups[source])

    def in_file(self, file: int) -> slice:
        return slice(*self.file_of.searchsorted([file, file + 1]).tolist())

    def _learn(self, file: int, survey: FileSurvey) -> None:
        sources = self.in_file(file)
        self.offsets[:, sources] = np.reshape(survey.offsets, (len(survey.groups), -1)).T
        for key, details in survey.details.items():
            self.details[key][sources] = details
        self._identities[sources] = survey.identities
        self._may_be_virtual |= {sources.start + n: at for n, at in survey.may_be_virtual.items()}
        for key, digest in survey.variables.items():
            self.variables.setdefault(key, {}).setdefault(digest, path_shown(self.files[file]))
        self._versions[file] = survey.version

    def _require_rows_alike(self) -> None:
        for number, track in enumerate(self.tracks):
            shapes = [layouts[number].row_shape for layouts in self.layouts]
            other = next((n for n, shape in enumerate(shapes) if shape != shapes[0]), None)
            if other is not None and not track.whole:
                raise InputError(
                    f"concatenate needs rows of one shape, but {track.name!r} has {shapes[0]} in "
                    f"{self.where(0)}, and {shapes[other]} in "
                    f"{self.where(int(np.argmax(self.layout_of == other)))}."
                )

    def _survey_again(self, file: int, stored: HDF5File) -> FileSurvey:
        sources, path = self.in_file(file), path_shown(self.files[file])
        cure = "when this HDF5Dataset was made. Make the dataset again."
        try:
            with naming_damage(path):
                survey = FileSurvey(stored, path, self.groups[sources], self.fields, self.whole)
        except InputError as error:
            raise HandleError(f"{error} That was not so {cure}") from None
        for source, length, layouts in zip(
            range(sources.start, sources.stop), survey.lengths, survey.layouts, strict=True
        ):
            before = self.layouts[self.layout_of[source]]
            for track, now, then in zip(self.tracks, layouts, before, strict=True):
                if now != then or length < self.lengths[source]:
                    raise HandleError(
                        f"{track.name!r} in {self.where(source)} has another shape, type or "
                        f"chunking than {cure}"
                    )
        return survey


def survey_file(
    file: Any,
    groups: tuple[str, ...] | None,
    fields: dict[str, Field],
    whole: bool,
    earlier: Surveys | None,
) -> FileSurvey:
    path, stored = path_shown(file), stored_file(file)
    key = (path, groups, tuple(fields.items()), whole)
    with opened(file):
        survey = (earlier or {}).get(key)
        if survey is None or not survey.version or survey.version != stored.version():
            names = find_groups(stored, groups, path) if groups else ["/"]
            survey = FileSurvey(stored, path, names, fields, whole)
    if earlier is not None:
        earlier[key] = survey
    return survey


def survey_field(
    file: Any, groups: Sequence[str], field: Field, earlier: Surveys | None
) -> FileSurvey:
    return survey_file(file, tuple(groups), {_key_of(field): field}, True, earlier)


def resolve_field(file: Any, group: str, field: Field, fields: Mapping[str, Field]) -> Field:
    """The field that samples are chosen or divided by. A name may also be a key of ``fields``."""
    if not (field.reads_dataset and field.name):
        return field
    with opened(file) as real:
        found = real[group].get(field.name)
        if found is None and type(field.spec()) is str and field.name in fields:
            keyed = replace(fields[field.name].as_read, row=None, rows=None)
            if keyed.offsets or keyed.whole or keyed.origin == "crop":
                raise InputError(f"the field {field.name!r} does not have one value for a row.")
            return resolve_field(file, group, keyed, {})
        # MATLAB's text would pass for rows of numbers.
        is_text = isinstance(found, h5py.Dataset) and is_matlab_text(found)
    return replace(field, dtype="str") if is_text else field


def _key_of(field: Field) -> str:
    return field.attr or field.name or "origin"


def _before_fork() -> None:
    """Forked workers can share only a cache that exists already."""
    if shared_memory.in_memory():
        for sources in list(_all_sources):
            sources.cache()


def _after_fork() -> None:
    for sources in list(_all_sources):
        if sources._cache and not sources._cache.shared:
            sources._drop_cache()


_all_sources: "weakref.WeakSet[Sources]" = weakref.WeakSet()

at_fork(before=_before_fork, after_in_child=_after_fork)
