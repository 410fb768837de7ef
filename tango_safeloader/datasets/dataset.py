"""A map-style dataset over HDF5 files that reads a batch at a time."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tango_safeloader.datasets import shuffling
from tango_safeloader.datasets.open_file import path_shown
from tango_safeloader.datasets.paths import file_proxies
from tango_safeloader.datasets.store import Store, as_array
from tango_safeloader.errors import InputError
from tango_safeloader.handles.recipe import bound_for_process
from tango_safeloader.inputs import refuse_unknown
from tango_safeloader.loading.collate import SafeCollator
from tango_safeloader.loading.columnar import ColumnarDataset, empty_tensor
from tango_safeloader.storage import shared_memory
from tango_safeloader.storage.cache_budget import parse_cache_bytes
from tango_safeloader.storage.layout import Layout


class HDF5Dataset(ColumnarDataset):
    """Rows along axis 0 of HDF5 datasets, file after file. An item is a dict of h5py's values.

    :param paths: A path, a glob (its matches are sorted), an open ``h5py.File``, or a list of them.
    :param fields: The key in an item for each dataset's name, as in ``{"x": "/images"}``. A name
        or a list of names gives keys that are those names.
    :param transform: Called on each item. What it returns is the item.
    :param cache_bytes: The most memory for decoded chunks, which workers share. ``"auto"`` is up
        to a quarter of this rank's available memory, and 0 is no cache.
    """

    def __init__(
        self,
        paths: Any,
        fields: Mapping[str, str] | Sequence[str] | str,
        *,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        cache_bytes: int | float | str = "auto",
    ) -> None:
        if transform is not None and not callable(transform):
            raise InputError(f"transform must be a function of one item; got {transform!r}.")
        self.transform = transform
        names, size = parse_fields(fields), parse_cache_bytes(cache_bytes)
        self._hdf5 = Store.survey(file_proxies(paths), names, size)

    def __len__(self) -> int:
        return self._hdf5.length

    def __getitem__(self, index: int) -> Any:
        return self.__items(_as_rows([index]))[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        if type(self).__getitem__ is not HDF5Dataset.__getitem__:
            return [self[index] for index in indices]
        return self.__items(_as_rows(indices))

    def close(self) -> None:
        """Let go of the files and the cache. Reading again opens them again."""
        self._hdf5.close()

    def __repr__(self) -> str:
        store = self._hdf5
        more = f" and {len(store.files) - 1:,} more" if len(store.files) > 1 else ""
        where = f"{path_shown(store.files[0])}{more}"
        return f"<{type(self).__name__} of {store.length:,} rows: {store.fields} in {where}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_hdf5": self._hdf5.encode()}
        if bound_for_process() and shared_memory.in_memory():
            state["_hdf5_cache"] = self._hdf5.cache()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        state["_hdf5"] = Store.decode(state["_hdf5"], state.pop("_hdf5_cache", None))
        vars(self).update(state)

    def __items(self, rows: np.ndarray) -> list[Any]:
        if not len(rows):
            return []
        keys, columns = self._hdf5.fields, self._hdf5.read(rows, as_array)
        items = [dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True)]
        return items if self.transform is None else [self.transform(item) for item in items]

    def _read_batch(self, rows: np.ndarray) -> dict[str, Any] | None:
        cls = type(self)
        own_items = (
            cls.__getitem__ is not HDF5Dataset.__getitem__
            or cls.__getitems__ is not HDF5Dataset.__getitems__
        )
        if self.transform is not None or own_items or not len(rows):
            return None
        if batch := self._hdf5.select(rows):
            return batch
        batch = dict(zip(self._hdf5.fields, self._hdf5.read(rows, _as_tensor), strict=True))
        for key, column in batch.items():
            if type(column) in (list, np.ndarray):
                batch[key] = SafeCollator()([{key: value} for value in column])[key]
        return batch

    def _describe_sample(self, index: int) -> str:
        store = self._hdf5
        if not -store.length <= index < store.length:
            return "out of range"
        file = int(store.starts.searchsorted(index % store.length, "right")) - 1
        row = index % store.length - store.starts[file]
        return f"row {row} of group '/' in {path_shown(store.files[file])}"

    def _field_values(self, key: str, rows: np.ndarray | None = None) -> np.ndarray:
        store = self._hdf5
        refuse_unknown([key], store.fields, "field")
        one = Store.survey(list(store.files), {key: store.fields[key]}, 0)
        values = one.read(np.arange(len(self)) if rows is None else rows, as_array)[0]
        return values if isinstance(values, np.ndarray) else np.fromiter(values, object)

    def _field_lengths(self, key: str, rows: np.ndarray | None = None) -> np.ndarray:
        return np.fromiter(map(len, self._field_values(key, rows)), np.int64)

    def _block_starts(self) -> np.ndarray:
        starts = shuffling.block_starts(self._hdf5)
        return starts[starts < len(self)]  # A subclass may be shorter.

    def _shuffle_advice(self, rows: np.ndarray | None = None) -> str | None:
        return shuffling.advice(self._hdf5, rows)


# Cached results and step ids contain this name, so it stays whichever file holds the class.
HDF5Dataset.__module__ = "tango_safeloader"


def _as_tensor(count: int, layout: Layout) -> tuple[Any, np.ndarray]:
    tensor = empty_tensor((count, *layout.row_shape), layout.dtype)
    return as_array(count, layout) if tensor is None else (tensor, tensor.numpy())


def _as_rows(indices: Iterable[int]) -> np.ndarray:
    try:
        return np.fromiter(map(operator.index, indices), np.int64)
    except OverflowError:
        raise IndexError(f"An index is out of range: {indices!r}") from None
    except TypeError as error:
        raise TypeError(f"An HDF5Dataset is indexed by integers: {error}.") from None


def parse_fields(fields: Any) -> dict[str, str]:
    names = [fields] if isinstance(fields, str) else fields
    pairs: list[tuple[Any, Any]] = []
    if isinstance(names, Mapping):
        pairs = list(names.items())
    elif isinstance(names, Iterable) and not isinstance(names, (set, frozenset)):
        pairs = [(name, name) for name in names]
    if not pairs or not all(isinstance(text, str) and text for pair in pairs for text in pair):
        raise InputError(
            'fields must give a dataset\'s name for each key, as in {"x": "images"}, or be a name '
            f"or a list of names; got {fields!r}."
        )
    return dict(pairs)
