"""A map-style dataset over HDF5 files that reads a batch at a time."""

import copy
import operator
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tango_safeloader._dataset import provenance, shuffling, stored_form
from tango_safeloader._dataset.choosing.conditions import Chooser
from tango_safeloader._dataset.dataset_spec import DatasetSpec, log_unused_rows, made_ready
from tango_safeloader._dataset.reading.columns import as_array
from tango_safeloader._dataset.samples import Samples
from tango_safeloader._dataset.showing import Metadata, summary
from tango_safeloader._dataset.splitting.division import Rule
from tango_safeloader._dataset.splitting.split_specs import read_splits
from tango_safeloader._dataset.splitting.splits import (
    keys_to_measure,
    make_splits,
    measure,
    with_figures,
)
from tango_safeloader._dataset.table import Table
from tango_safeloader._dataset.transforms import Transform, as_transform
from tango_safeloader._handles.recipe import bound_for_process
from tango_safeloader._loader.collate import SafeCollator
from tango_safeloader._loader.columnar import ColumnarDataset, ColumnarSubset, empty_tensor
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located


class HDF5Dataset(ColumnarDataset):
    """Samples from HDF5 files, source after source. An item is a dict of its fields' values.

    :param paths: A path, URL or glob, an open ``h5py.File``, or a list of those.
    :param fields: For each key of an item, a dataset's name, as in ``{"x": "images"}``, or a dict
        with ``name``, ``attr``, ``table`` or ``origin``. Or a list of names, which are then the
        keys.
    :param groups: A glob or a list of names: each file's sources. By default, its root.
    :param window: The number of consecutive rows in a sample, or ``"all"``. By default, a row.
    :param stride: The rows from one sample to the next.
    :param crop: The region of a sample to read, as in ``{"shape": [64, 64], "at": "random"}``.
    :param where: The rows to keep, as in ``{"name": "quality", "min": 0.5}``, or a list of those.
    :param table: A table to join, as in ``{"path": "labels.csv", "key": "id"}``.
    :param concatenate: Whether the sources continue each other, so that windows cross them.
    :param transform: A function from an item to an item, or a list of them to call in turn.
    :param cache_bytes: The most memory for decoded chunks, which workers share. 0 is no cache.
    :param storage_options: What fsspec needs to open URLs.

    >>> dataset = HDF5Dataset("scans.h5", {"x": "images", "y": "labels"}, window=4)
    >>> dataset[0]["x"].shape
    (4, 8, 8)
    """

    metadata = Metadata()

    def __init__(
        self,
        paths: Any,
        fields: Mapping[str, Any] | Sequence[Any] | str,
        *,
        groups: str | Sequence[str] | None = None,
        window: int | str | None = None,
        stride: int | str = 1,
        crop: Mapping[str, Any] | None = None,
        where: Any = None,
        table: Mapping[str, Any] | None = None,
        concatenate: bool | None = None,
        transform: Transform | Sequence[Transform] | None = None,
        cache_bytes: int | float | str = "auto",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        spec, chooser = DatasetSpec.parse(locals()), Chooser()
        self.transform = as_transform(transform)
        opened = spec.open(paths, chooser)
        chooser.require_all_matched()
        (self._hdf5,) = made_ready({"": replace(opened, crop=spec.crop)}).values()
        if where or table or any(each.classes or each.normalize for each in spec.fields.values()):
            opened.sources.require_same_content()
        log_unused_rows(self._hdf5)

    def __len__(self) -> int:
        return self._hdf5.length

    def __getitem__(self, index: int) -> Any:
        item = self._hdf5.read_one(index if type(index) is int else _as_indices([index]).item())
        return item if self.transform is None else self.transform(item)

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        # A transform's draws must come between those of the crops, as they do item by item.
        interleaved = self._draws and self.transform is not None
        if interleaved or type(self).__getitem__ is not _GETITEM:
            return [self[index] for index in indices]
        items = self._stored_items(indices)
        return items if self.transform is None else [self.transform(item) for item in items]

    def split(
        self,
        splits: Mapping[str, Any] | None = None,
        split_by: Any = None,
        seed: int | str = 0,
        *,
        stratify: Any = None,
        folds: int | None = None,
        fold: int | None = None,
        allow_overlap: bool = False,
    ) -> dict[str, Any]:
        """Divide the samples, and give a dict of datasets.

        :param splits: For each name, a fraction, or a dict with a ``fraction`` or a ``where``, and
            the split's own ``limit``, ``transform``, ``crop`` or ``stride``.
        :param split_by: What the fractions divide: ``"row"``, ``"file"``, ``"group"``, ``"order"``,
            or a field whose equal values stay together, such as ``{"attr": "subject"}``.
        :param seed: The seed of the division.
        :param stratify: A field whose classes keep their shares in each split, fold and limit.
        :param folds: Divides what ``splits`` leaves over into ``train`` and ``validation``.
        :param fold: Which of the folds validates, from 0.
        :param allow_overlap: Whether a row may be in two splits.
        """
        table, rule = self._hdf5, Rule.parse(locals())
        wanted = read_splits(
            "", splits, rule, table.samples.window, table.samples.stride, table.crop
        )
        if any(split.path or split.group or "groups" in split.own for split in wanted.values()):
            raise InputError(
                f"splits must give a fraction or a where for each name; got {splits!r}."
            )
        if type(self).__len__ is not HDF5Dataset.__len__ and len(self) != table.length:
            raise InputError(
                f"split() divides the {table.length:,} stored samples, but this "
                f"{type(self).__name__} has {len(self):,}. Use torch's Subset or random_split."
            )
        uncropped = replace(table, crop=None)
        made = make_splits(dict.fromkeys(wanted, uncropped), wanted, rule, Chooser())
        table.sources.require_same_content()
        parts = {}
        for name, part in with_figures(made, measure(made)).items():
            if (
                part.samples.ranges is not table.samples.ranges
                or part.samples.stride != table.samples.stride
            ):
                log_unused_rows(part, name)
            with located(f"split {name!r}"):
                own = wanted[name].own
                transform = as_transform(own["transform"]) if "transform" in own else self.transform
            parts[name] = dataset_of(part, table, transform, self)
        return parts

    def close(self) -> None:
        """Let go of the files and the cache. Reading again opens them again."""
        self._hdf5.sources.close()

    def __repr__(self) -> str:
        return self._summary()

    def __getstate__(self) -> dict[str, Any]:
        self._measure()
        state = {**vars(self), "_hdf5": stored_form.encode(self._hdf5)}
        if bound_for_process():
            state["_hdf5_live"] = self._hdf5.sources.for_workers()
        elif self._hdf5.made_by and provenance.step_cache.get():
            state["_hdf5_made_by"] = self._hdf5.made_by
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        (text, *files), made_by = state["_hdf5"], state.pop("_hdf5_made_by", None)
        if step_cache := provenance.step_cache.get():
            files = step_cache.files_now(files, made_by)
        table = state["_hdf5"] = stored_form.decode(text, files)
        table.made_by = made_by
        if live := state.pop("_hdf5_live", None):
            table.sources.from_parent(*live)
        vars(self).update({sys.intern(key): value for key, value in state.items()})  # As pickle.

    def __copy__(self) -> "HDF5Dataset":
        return self._restored(object.__new__(type(self)), self.__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> "HDF5Dataset":
        memo[id(self)] = blank = object.__new__(type(self))
        return self._restored(blank, copy.deepcopy(self.__getstate__(), memo))

    def _restored(self, blank: "HDF5Dataset", state: dict[str, Any]) -> "HDF5Dataset":
        """Unlike a pickle, a copy knows which step made it, so it too follows a moved project."""
        blank.__setstate__(state)
        blank._hdf5.made_by = self._hdf5.made_by
        return blank

    @property
    def _draws(self) -> bool:
        return self._hdf5.draws

    def _prepare_for_workers(self) -> None:
        self._hdf5.sources.learn_groups()
        self._measure()

    def _measure(self) -> None:
        """Find the figures that a dataset which is no split takes from its own rows."""
        for key in keys_to_measure(self._hdf5.sources.fields):
            self._hdf5.figures_of(key)

    def _summary(self, rows: Any = None) -> str:
        return f"<{type(self).__name__} of {summary(self._hdf5, rows)}>"

    def _read_batch(self, rows: np.ndarray) -> dict[str, Any] | None:
        table, own_items = self._hdf5, type(self) is not HDF5Dataset and self._has_own_items()
        if self.transform is not None or own_items or not len(rows):
            return None
        return {
            key: _collated(each) for key, each in table.read_as_tensors(rows, _as_tensor).items()
        }

    def _stored_items(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        if not len(wanted := _as_indices(indices)):
            return []
        keys, columns = self._hdf5.sources.fields, self._hdf5.read(wanted, as_array)
        return [dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True)]

    def _expect(self, rows: np.ndarray) -> None:
        if len(self) == self._hdf5.length:  # A subclass of another length has indices of its own.
            self._hdf5.expect(rows)

    def _has_own_items(self) -> bool:
        cls = type(self)
        return cls.__getitem__ is not _GETITEM or cls.__getitems__ is not _GETITEMS

    def _fields_are_as_stored(self) -> bool:
        return not self._has_own_items() and len(self) == self._hdf5.length

    def _describe_sample(self, index: int) -> str:
        return self._hdf5.describe(index)

    def _field_values(self, key: str, rows: np.ndarray | None = None) -> np.ndarray:
        return self._hdf5.values(key, rows)

    def _field_lengths(self, key: str, rows: np.ndarray | None = None) -> np.ndarray:
        return self._hdf5.lengths(key, rows)

    def _block_starts(self) -> np.ndarray:
        starts = shuffling.block_starts(self._hdf5)
        return starts[starts < len(self)]  # A subclass may be shorter.

    def _shuffle_advice(self, rows: np.ndarray | None = None) -> str | None:
        return shuffling.advice(self._hdf5, rows)


_GETITEM, _GETITEMS = HDF5Dataset.__getitem__, HDF5Dataset.__getitems__


def dataset_of(
    part: Table, whole: Table, transform: Transform | None, like: HDF5Dataset | None = None
) -> Any:
    """A split that was taken from ``whole``. With ``like``, it has that one's class and attributes.

    Samples that were picked from all are a ``Subset``, in which a subclass gets its own indices.
    """
    samples, indices = part.samples, None
    is_subset = samples.picked is not None and not whole.samples.is_filtered
    if is_subset and not any(each.crop and each.crop.multiplies for each in (part, whole)):
        with suppress(InputError):  # The samples that it leaves out may not fit its crop.
            every = Samples(samples.starts, samples.ranges, samples.window, samples.stride)
            part, indices = replace(part, samples=every), samples.picked
    dataset = object.__new__(HDF5Dataset if like is None else type(like))
    vars(dataset).update({} if like is None else vars(like), transform=transform, _hdf5=part)
    if indices is None:
        return dataset
    if like is not None and transform is like.transform and not part.figures:
        forms = [
            (id(each.samples.ranges), each.samples.stride, each.crop) for each in (part, whole)
        ]
        dataset = like if forms[0] == forms[1] else dataset
    return ColumnarSubset(dataset, indices.astype(np.int64))  # type: ignore[arg-type]


def _as_tensor(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, np.ndarray]:
    tensor = empty_tensor(shape, dtype)
    return as_array(shape, dtype) if tensor is None else (tensor, tensor.numpy())


def _collated(column: Any) -> Any:
    """What ``SafeCollator`` would make of a column's values."""
    if type(column) is np.ndarray:
        if (tensor := empty_tensor(column.shape, column.dtype)) is not None:
            tensor.numpy()[...] = column
            return tensor
    elif type(column) is not list:
        return column
    first, last = column[0], column[-1]
    ragged = type(first) is type(last) is np.ndarray and first.shape != last.shape
    if ragged or type(first) is str:  # These stay lists, which need not be looked through.
        return list(column)
    return SafeCollator()([{"": value} for value in column])[""]


def _as_indices(indices: Iterable[int]) -> np.ndarray:
    try:
        return np.fromiter(map(operator.index, indices), np.int64)
    except OverflowError:
        raise IndexError(f"An index is out of range: {indices!r}") from None
    except TypeError as error:
        raise TypeError(f"An HDF5Dataset is indexed by integers: {error}.") from None
