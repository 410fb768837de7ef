"""A split of the result of ``safeloader::map``."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tango_safeloader._dataset.dataset import HDF5Dataset
from tango_safeloader._loader.collate import SafeCollator
from tango_safeloader._steps.storing.mapped_layout import dataset_name
from tango_safeloader._steps.storing.packing import restored

_SHAPE = "%s of "  # No key of a field begins so, since dataset_name quotes the sign.


class MappedDataset(HDF5Dataset):
    """Its items are equal to those that the transform gave, in their types too.

    :param keys: What ``ItemLayout.description`` gave.
    """

    def __init__(self, path: Path, keys: Mapping[str, Sequence[Any]]) -> None:
        fields: dict[str, Any] = {}
        for key, (_, is_ragged, is_flat) in keys.items():
            name = dataset_name(key)
            ragged = {"name": f"{name}/values", "offsets": f"{name}/offsets"}
            fields[name] = ragged if is_ragged else name
            if is_flat:
                fields[_SHAPE + name] = f"{name}/shapes"
        super().__init__([path], fields)
        self.path = path
        self.keys = {key: list(each) for key, each in keys.items()}
        self._fields = [
            (key, dataset_name(key), kind, is_flat) for key, (kind, _, is_flat) in keys.items()
        ]

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        items = [self._restored_item(row) for row in self._stored_items(indices)]
        return items if self.transform is None else [self.transform(item) for item in items]

    def _restored_item(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: restored(kind, row[name].reshape(row[_SHAPE + name]) if is_flat else row[name])
            for key, name, kind, is_flat in self._fields
        }

    def _has_own_items(self) -> bool:
        """False if a batch of the stored arrays is what collating the items would give."""
        return any(
            key != dataset_name(key)
            or is_flat
            or kind not in ("array", "scalar", "tensor", "number")
            or (is_ragged and kind == "tensor")
            for key, (kind, is_ragged, is_flat) in self.keys.items()
        )

    def _read_batch(self, rows: np.ndarray) -> dict[str, Any] | None:
        if (batch := super()._read_batch(rows)) is None:
            return None
        for key, _, kind, _ in self._fields:
            if kind == "number" and batch[key].is_floating_point():
                batch[key] = SafeCollator()._collate(batch[key].tolist())  # They become float32.
        return batch
