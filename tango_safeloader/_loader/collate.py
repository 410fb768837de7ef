"""The default collator, and one that pads."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from tango.integrations.torch import DataCollator
from torch.utils.data._utils import collate as stock

from tango_safeloader._loader.columnar import empty_tensor
from tango_safeloader._loader.seeds.seeding import default_device
from tango_safeloader._util.errors import InputError, did_you_mean
from tango_safeloader._util.inputs import Raw, flag, located, number

_SMALL_BYTES = 2048  # Up to this size of one value, a second copy costs less than Python's checks.
_EXACT_IN_FLOAT32 = 1 << 24
_FORM = attrgetter("dtype", "shape")
_MASKED = frozenset({np.ma.MaskedArray, type(np.ma.masked)})
_INT64 = np.dtype(np.int64)


@DataCollator.register("safeloader::collate")
class SafeCollator(DataCollator[Any]):
    """The default collator: Tango's for dicts, with numpy values stacked too, and else torch's.

    In a dict, tensors, numbers and numpy values become tensors. Ragged arrays and anything else
    stay lists. Python floats stay ``float64`` if one is beyond 2**24, such as a time. What is
    masked becomes NaN.

    :param nested: Collate dicts inside an item too, as torch does, and not keep them in a list.
    """

    nested = False  # Not set on an instance unless it is true, so that step ids stay as they were.

    def __init__(self, nested: Raw[bool | str] = False) -> None:
        if flag("nested", nested):
            self.nested = True

    def __call__(self, items: list[Any]) -> Any:
        first = items[0]
        if type(first) is dict or isinstance(first, Mapping):
            return {key: self._collate(_unmasked([item[key] for item in items])) for key in first}
        if first is None:
            raise InputError(
                "The dataset returned None as an item. Does its __getitem__ lack a return?"
            )
        functions = {cls: _QUICKER.get(f, f) for cls, f in stock.default_collate_fn_map.items()}
        return stock.collate(items, collate_fn_map=functions)

    @classmethod
    def check_arguments(cls, **arguments: Any) -> None:
        cls(**arguments)

    def _from_columns(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The finished batch, from what ``SafeCollator()`` makes of the items."""
        return batch

    def _collate(self, values: list[Any]) -> Any:
        first = values[0]
        if isinstance(first, (np.ndarray, np.generic)):
            return _stack_numpy(values)
        if isinstance(first, torch.Tensor):
            return torch.stack(values)
        if isinstance(first, (int, float)):
            return _stack_numbers(values, _wide_enough(values))
        if self.nested and isinstance(first, Mapping):
            return {key: self._collate(_unmasked([each[key] for each in values])) for key in first}
        return values


@DataCollator.register("safeloader::pad")
class PadCollator(SafeCollator):
    """Pads the first axis of some fields to the batch's longest, and collates the rest as usual.

    :param fields: The keys to pad. For each key ``x``, the batch also gets ``x_length``.
    :param value: What to pad with: one number, or a number for each field by its name.

    >>> PadCollator(["x"])([{"x": [7]}, {"x": [8, 9]}])["x"].tolist()
    [[7, 0], [8, 9]]
    """

    def __init__(
        self,
        fields: Raw[Sequence[str] | str],
        value: Raw[float | Mapping[str, float]] = 0,
        nested: Raw[bool | str] = False,
    ) -> None:
        super().__init__(nested)
        names = [fields] if isinstance(fields, str) else fields
        if not (isinstance(names, Sequence) and names and all(type(n) is str for n in names)):
            raise InputError(
                f"fields must be a key of the items or a list of keys; got {fields!r}."
            )
        values = dict(value) if isinstance(value, Mapping) else dict.fromkeys(names, value)
        if strays := [name for name in values if name not in names]:
            raise InputError(f"value names {strays[0]!r}, which is not one of the fields {names}.")
        self.values = {name: _pad_value(values.get(name, 0)) for name in names}

    def __call__(self, items: list[Any]) -> Any:
        if not isinstance(items[0], Mapping):
            raise InputError(
                f"Padding needs items that are dicts; got a {type(items[0]).__name__}."
            )
        columns = {key: _unmasked([item[key] for item in items]) for key in items[0]}
        return self._from_columns(
            {
                key: each if key in self.values else self._collate(each)
                for key, each in columns.items()
            }
        )

    def _from_columns(self, batch: dict[str, Any]) -> dict[str, Any]:
        for name, value in self.values.items():
            with located(f"Cannot pad {name!r}"):
                if name not in batch:
                    keys = [str(key) for key in batch]
                    raise InputError(f"the items' keys are {keys}.{did_you_mean(name, keys)}")
                if f"{name}_length" in batch:
                    raise InputError(f"the items already have a key '{name}_length'. Rename it.")
                batch[name], batch[f"{name}_length"] = _pad(batch[name], value)
        return batch


def reads_columns(collate_fn: Any) -> bool:
    """Whether a columnar dataset may make whole batches, as nothing needs to see the items."""
    return type(collate_fn) in (SafeCollator, PadCollator)


def _unmasked(values: list[Any]) -> list[Any]:
    """With NaN for what is masked, as netCDF4's gaps are. A tensor would show the fill value."""
    if _MASKED.isdisjoint(map(type, values)):
        return values
    gaps = [each for each in values if np.ma.is_masked(each)]
    if any(each.dtype.kind in "biu" for each in gaps):
        raise InputError(
            "An item has a masked array of whole numbers, and a tensor has no mark for its gaps. "
            "Say what they are in the dataset, with .filled(value)."
        )
    return [
        each.filled(np.nan) if np.ma.is_masked(each) and each.dtype.kind in "fc" else each
        for each in values
    ]


def _stack_numpy(values: list[Any]) -> Any:
    """A tensor, or the list itself if the values are ragged or torch has no such type."""
    first = values[0]
    if first.dtype.kind not in "biufc":
        return values
    if first.nbytes <= _SMALL_BYTES:
        try:
            stacked = np.array(values)
        except ValueError:
            return values
        return _as_tensor(stacked, stacked.shape, stacked.dtype, values)
    arrays = list(map(np.asarray, values))
    dtypes = {array.dtype for array in arrays}
    if len({array.shape for array in arrays}) > 1 or any(d.kind not in "biufc" for d in dtypes):
        return values
    return _as_tensor(arrays, (len(values), *first.shape), np.result_type(*dtypes), values)


def _as_tensor(values: Any, shape: tuple[int, ...], dtype: Any, otherwise: Any = None) -> Any:
    if (tensor := empty_tensor(shape, dtype)) is None:
        return otherwise
    tensor.numpy()[...] = values
    return tensor


def _stack_numbers(values: Sequence[Any], dtype: torch.dtype | None) -> torch.Tensor:
    """``torch.tensor(values, dtype=dtype)``, through numpy, which reads a list much faster."""
    kinds = set(map(type, values))
    if kinds == {int} or kinds == {float}:
        tensor = torch.empty(len(values), dtype=dtype or (torch.int64 if int in kinds else None))
        with suppress(OverflowError, TypeError):  # Too large, or on a device that numpy lacks.
            tensor.numpy()[:] = values
            return tensor
    return torch.tensor(values, dtype=dtype)


def _wide_enough(values: Sequence[Any]) -> torch.dtype | None:
    """``float64`` for Python floats so large that ``float32`` loses whole units, as of a time."""
    if float not in set(map(type, values)):
        return None
    is_large = (type(v) in (int, float) and _EXACT_IN_FLOAT32 < abs(v) < math.inf for v in values)
    return torch.float64 if any(is_large) else None


def _stack_alike(fallback: Any, values: Sequence[Any], **options: Any) -> Any:
    """torch converts numpy values one by one, which is needed only if they are not all alike."""
    first, tensor = values[0], None
    # torch keeps a layout such as channels-last, which affects rounding.
    plain = type(first) is np.ndarray or isinstance(first, np.generic)
    if plain and first.flags.c_contiguous and len(set(map(type, values))) == 1:
        forms = list(map(_FORM, values))
        if forms.count(forms[0]) == len(forms):
            tensor = _as_tensor(values, (len(values), *first.shape), first.dtype)
    return fallback(values, **options) if tensor is None else tensor.to(default_device())


# For torch's own functions, ones that give the same. A user's replacements are left as they are.
_QUICKER: dict[Any, Any] = {
    stock.collate_numpy_array_fn: partial(_stack_alike, stock.collate_numpy_array_fn),
    stock.collate_numpy_scalar_fn: partial(_stack_alike, stock.collate_numpy_scalar_fn),
    stock.collate_int_fn: lambda values, **_: _stack_numbers(values, None),
    stock.collate_float_fn: lambda values, **_: _stack_numbers(values, torch.float64),
}


def _pad_value(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in ("nan", "inf", "-inf"):  # jsonnet has none.
        return float(value)
    if isinstance(value, (bool, float)):  # NaN and infinity are fair padding.
        return value
    return number("value", value, least=-np.inf)


def _pad(rows: Any, value: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """``rows`` is a list of arrays, tensors or lists, or a tensor if they are all of one length."""
    try:
        lengths = [rows.shape[1]] * len(rows) if torch.is_tensor(rows) else list(map(len, rows))
    except (TypeError, IndexError):
        raise InputError("it is a single value, with no axis to pad.") from None
    try:
        padded = rows if torch.is_tensor(rows) else _padded(rows, lengths, value)
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise InputError(f"its values must be numbers of one kind: {error}") from None
    _require_room(padded.dtype, value)  # Whether or not this batch needed padding.
    return padded, _as_tensor(lengths, (len(lengths),), _INT64)


def _padded(rows: list[Any], lengths: list[int], value: Any) -> torch.Tensor:
    if not isinstance(rows[0], (np.ndarray, torch.Tensor)):
        joined, ends = _joined(rows), itertools.accumulate(lengths)
        rows = [joined[end - length : end] for end, length in zip(ends, lengths, strict=True)]
    # An empty row may have been made with another type or shape than the rest.
    filled = list(itertools.compress(rows, lengths)) or rows[:1]
    dtypes, others = {row.dtype for row in filled}, {tuple(row.shape[1:]) for row in filled}
    if len(others) > 1:
        raise InputError(f"its rows must be alike but for their first axis; got {sorted(others)}.")
    shape = (len(rows), max(lengths), *others.pop())
    if isinstance(filled[0], torch.Tensor):
        padded = target = filled[0].new_empty(shape, dtype=reduce(torch.promote_types, dtypes))
    elif (tensor := empty_tensor(shape, np.result_type(*dtypes))) is not None:
        padded, target = tensor, tensor.numpy()  # type: ignore[assignment]
    else:
        raise InputError(f"its values must be numbers; got {dtypes.pop()}.")
    _require_room(padded.dtype, value)
    target[...] = value
    for place, length in enumerate(lengths):
        if length:
            target[place, :length] = rows[place]
    return padded


def _joined(rows: list[Any]) -> Any:
    """The values of Python's lists end to end, in the type that collating them would give."""
    values = [value for row in rows for value in row]
    if values and isinstance(values[0], torch.Tensor):
        return torch.stack(values)
    if values and isinstance(values[0], (np.ndarray, np.generic)):
        return np.array(values)
    return torch.tensor(
        values, dtype=_wide_enough(values) if values else torch.int64, device="cpu"
    ).numpy()


def _require_room(dtype: torch.dtype, value: Any) -> None:
    if not (dtype.is_floating_point or dtype.is_complex):
        limits = None if dtype is torch.bool else torch.iinfo(dtype)
        least, most = (limits.min, limits.max) if limits else (0, 1)
        if not least <= value <= most or value != int(value):
            raise InputError(f"it is {dtype}, which cannot hold the value {value}.")
