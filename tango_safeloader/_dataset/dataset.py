"""A map-style dataset over HDF5 files that reads a batch at a time."""

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset

from tango_safeloader._dataset import provenance, shuffling
from tango_safeloader._dataset.cropping import Crop
from tango_safeloader._dataset.files.paths import path_shown
from tango_safeloader._dataset.reading.columns import as_array
from tango_safeloader._dataset.samples import parse_stride
from tango_safeloader._dataset.splitting import division
from tango_safeloader._dataset.splitting.split_specs import read_fractions
from tango_safeloader._dataset.table import Table
from tango_safeloader._handles.recipe import bound_for_process
from tango_safeloader._loader.collate import SafeCollator
from tango_safeloader._loader.columnar import ColumnarDataset, empty_tensor
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import integer, located

Transform = Callable[[dict[str, Any]], Any]


class HDF5Dataset(ColumnarDataset):
    """Samples from HDF5 files, source after source. An item is a dict of h5py's values.

    A *source* is one group of one file. A *sample* is a row of a source, a window of its rows, or
    all of it. A *field* says what to read for each sample.

    :param paths: A path, a glob (its matches are sorted), an open ``h5py.File``, or a list of them.
    :param fields: For each key of an item, a dataset's name, as in ``{"x": "images"}``, or a dict:
        ``name`` with ``dtype``, ``column``, ``axis``, ``unpack`` or ``offsets``; or ``attr``; or
        ``origin``. A name or a list of names gives keys that are those names.
    :param groups: A glob or a list of names: each file's sources. By default, its root.
    :param window: The number of consecutive rows in a sample, or ``"all"``. By default, a row.
    :param stride: The rows from one sample to the next.
    :param crop: ``{"shape": [64, 64], "at": "random" or "center", "fields": [...]}`` reads only
        that region of those fields' last axes.
    :param transform: Called on each item. What it returns is the item.
    :param cache_bytes: The most memory for decoded chunks, which workers share. ``"auto"`` is up
        to a quarter of this rank's available memory, and 0 is no cache.
    """

    def __init__(
        self,
        paths: Any,
        fields: Mapping[str, Any] | Sequence[Any] | str,
        *,
        groups: str | Sequence[str] | None = None,
        window: int | str | None = None,
        stride: int | str = 1,
        crop: Mapping[str, Any] | None = None,
        transform: Transform | None = None,
        cache_bytes: int | float | str = "auto",
    ) -> None:
        self.transform = _checked(transform)
        self._hdf5 = Table.open(paths, fields, groups, window, stride, crop, cache_bytes)
        self._hdf5.log_short_sources()

    def __len__(self) -> int:
        return self._hdf5.samples.length

    def __getitem__(self, index: int) -> Any:
        item = self._hdf5.read_one(index if type(index) is int else _as_indices([index]).item())
        return item if self.transform is None else self.transform(item)

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        # A transform's draws must come between those of the crops, as they do item by item.
        interleaved = self._draws and self.transform is not None
        if interleaved or type(self).__getitem__ is not _GETITEM:
            return [self[index] for index in indices]
        if not len(wanted := _as_indices(indices)):
            return []
        keys, columns = self._hdf5.sources.fields, self._hdf5.read(wanted, as_array)
        items = [dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True)]
        return items if self.transform is None else [self.transform(item) for item in items]

    def split(
        self, splits: Mapping[str, Any], split_by: Any = None, seed: int | str = 0
    ) -> dict[str, Any]:
        """Divide the samples, as the same keys of ``safeloader::hdf5`` do.

        :param splits: For each name, a fraction, or a dict with ``fraction`` and the split's own
            ``transform``, ``crop`` or ``stride``.
        :param split_by: What the fractions divide: ``"row"``, ``"file"``, ``"group"``, ``"order"``,
            or a field whose equal values stay together, such as ``{"attr": "subject"}``.
        """
        table, wanted = self._hdf5, read_fractions(splits)
        if len(self) != table.samples.length:
            raise InputError(
                f"split() divides the {table.samples.length:,} stored samples, but this "
                f"{type(self).__name__} has {len(self):,}. Use torch's Subset or random_split."
            )
        strides = {}
        for name, split in wanted.items():
            with located(f"split {name!r}"):
                stride = split.own.get("stride", table.samples.stride)
                strides[name] = parse_stride(stride, table.samples.window)
        fractions = {name: split.fraction or 0 for name, split in wanted.items()}
        shares = division.divide(table, fractions, strides, split_by, integer("seed", seed))
        parts = {}
        for name, share in shares.items():
            with located(f"split {name!r}"):
                own = wanted[name].own
                part = self
                if own or share.ranges is not table.ranges or share.stride != table.samples.stride:
                    crop = Crop.parse(own.get("crop", table.crop))
                    selected = Table(
                        table.sources, table.samples.window, share.stride, crop, share.ranges
                    )
                    selected.made_by = table.made_by
                    part = object.__new__(type(self))
                    transform = _checked(own.get("transform", self.transform))
                    vars(part).update(vars(self), transform=transform, _hdf5=selected)
                parts[name] = part if share.indices is None else Subset(part, share.indices)  # type: ignore[arg-type]
        return parts

    def close(self) -> None:
        """Let go of the files and the cache. Reading again opens them again."""
        self._hdf5.sources.close()

    def __repr__(self) -> str:
        samples, sources = self._hdf5.samples, self._hdf5.sources
        unit = "rows" if samples.window is None else "samples"
        fields = {key: field.spec() for key, field in sources.fields.items()}
        groups = f"{len(sources.groups):,} groups of " if sources.has_groups else ""
        more = f" and {len(sources.files) - 1:,} more" if len(sources.files) > 1 else ""
        where = f"{groups}{path_shown(sources.files[0])}{more}"
        return f"<{type(self).__name__} of {samples.length:,} {unit}: {fields} in {where}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_hdf5": self._hdf5.encode()}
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
        table = state["_hdf5"] = Table.decode(text, files)
        table.made_by = made_by
        if live := state.pop("_hdf5_live", None):
            table.sources.from_parent(*live)
        vars(self).update(state)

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

    def _read_batch(self, rows: np.ndarray) -> dict[str, Any] | None:
        table, own_items = self._hdf5, type(self) is not HDF5Dataset and self._has_own_items()
        if self.transform is not None or own_items or not len(rows):
            return None
        if table.selector and (batch := table.selector.select(rows)):
            return batch
        columns = table.read(rows, _as_tensor)
        return dict(zip(table.sources.fields, map(_collated, columns), strict=True))

    def _has_own_items(self) -> bool:
        cls = type(self)
        return cls.__getitem__ is not _GETITEM or cls.__getitems__ is not _GETITEMS

    def _fields_are_as_stored(self) -> bool:
        return not self._has_own_items() and len(self) == self._hdf5.samples.length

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


def dataset_of(table: Table, transform: Transform | None) -> HDF5Dataset:
    """A dataset over a table that is open already."""
    dataset = object.__new__(HDF5Dataset)
    dataset.transform, dataset._hdf5 = _checked(transform), table
    return dataset


def _checked(transform: Any) -> Transform | None:
    if transform is not None and not callable(transform):
        raise InputError(f"transform must be a function of one item; got {transform!r}.")
    return transform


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
