"""The default collator."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tango.integrations.torch import DataCollator
from torch.utils.data import default_collate

from tango_safeloader.errors import InputError
from tango_safeloader.loading.columnar import empty_tensor


@DataCollator.register("safeloader::collate")
class SafeCollator(DataCollator[Any]):
    """Tango's collator for dicts, with numpy values stacked too, and torch's for other items.

    In a dict, tensors, numbers and numpy values become tensors. Ragged arrays and anything else
    stay lists.
    """

    def __call__(self, items: list[Any]) -> Any:
        if items[0] is None:
            raise InputError(
                "The dataset returned None as an item. Does its __getitem__ lack a return?"
            )
        if not isinstance(items[0], Mapping):
            return default_collate(items)
        return {key: _collate_values([item[key] for item in items]) for key in items[0]}


def _collate_values(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, torch.Tensor):
        return torch.stack(values)
    if isinstance(first, (np.ndarray, np.generic)):
        return _stack_numpy(values)
    if isinstance(first, (int, float)):
        return torch.tensor(values)
    return values


def _stack_numpy(values: list[Any]) -> Any:
    try:
        forms = {(value.shape, value.dtype) for value in values}
    except AttributeError:  # Python numbers among numpy's.
        forms = {(array.shape, array.dtype) for array in map(np.asarray, values)}
    shapes, dtypes = map(set, zip(*forms, strict=True))
    if len(shapes) > 1 or any(dtype.kind not in "biufc" for dtype in dtypes):
        return values
    batch = empty_tensor((len(values), *shapes.pop()), np.result_type(*dtypes))
    if batch is None:
        return values
    batch.numpy()[...] = values
    return batch
