"""What is done to a field's values once they are read: pictures, classes and normalizing."""

import io
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from tango_safeloader._dataset.choosing.matching import Matcher, label, plain_label, shown
from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.reading.values import objects, stacked
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import import_extra

Finish = Callable[[Any], Any]
"""From a column, which is an array or a list of the samples' values, to another."""

_MODES = {"L": "L", "1": "L", "LA": "LA", "RGBA": "RGBA", "PA": "RGBA"}


def pillow() -> Any:
    return import_extra("PIL.Image", "images", "decode: 'image'")


def decode_images(column: Any, has_window: bool) -> list[np.ndarray]:
    def is_several(value: Any) -> bool:
        return has_window or (
            isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "OSV"
        )

    return [
        stacked(list(map(_image, each))) if is_several(each) else _image(each) for each in column
    ]


def _image(encoded: Any) -> np.ndarray:
    data = encoded if isinstance(encoded, bytes) else np.asarray(encoded).tobytes()
    try:
        picture = pillow().open(io.BytesIO(data))
        if picture.mode.startswith(("I", "F")):
            raise ValueError(f"its mode {picture.mode} has more than 8 bits, so decode it yourself")
        mode = _MODES.get(picture.mode, "RGB")
        pixels = np.asarray(picture if mode == picture.mode else picture.convert(mode))
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(
            f"{len(data):,} bytes that begin {data[:8]!r} give no picture: {error}."
        ) from None
    return np.atleast_3d(pixels).transpose(2, 0, 1).copy()


def class_names(columns: Iterable[Any]) -> list[Any]:
    """The sorted values that occur, without the missing one."""
    names: set[Any] = set()
    for values in (array for column in columns for array in _arrays(column)):
        if values.dtype.kind in "biuf":
            names.update(np.unique(values[values == values]).tolist())
        else:
            names.update(map(plain_label, set(values.flat)))
    return sorted(names - {""}, key=lambda name: (isinstance(name, str), name))


def numbering(field: Field, names: list[Any]) -> Finish:
    matcher, dtype = Matcher(names, field.origin), field.dtype if field.dtype != "str" else None
    if dtype and np.array(len(names) - 1).astype(dtype) != len(names) - 1:
        raise InputError(f"{dtype} cannot hold the numbers of {len(names):,} classes.")

    def number(values: np.ndarray) -> np.ndarray:
        numbers = matcher.find(values)
        if numbers.min(initial=0) < 0:
            others = [label(value).replace("nan", "") for value in values[numbers < 0]]
            raise InputError(
                f"it has {shown(others)}, and its classes are {shown(matcher.texts)}. Leave such "
                "rows out with where and none_of, in which null is a missing value."
            )
        return numbers.astype(dtype or np.int64, copy=False)

    return lambda column: _each(number, column)


def statistics(columns: Iterable[Any], axis: int | None) -> dict[str, Any]:
    """The mean and deviation without NaN: of all values, or at each index of a negative axis."""
    count = mean = squares = np.zeros(())
    for values in (array for column in columns for array in _arrays(column)):
        if values.dtype.kind not in "biuf":
            raise InputError(
                f"normalize needs numbers, and it has {shown(map(label, values.flat))}."
            )
        values = values.astype(float)
        values = values.reshape(1, -1) if axis is None else np.moveaxis(values, axis, 0)
        if count.ndim and len(count) != len(values):
            raise InputError(f"normalize: its axis has the lengths {len(count)} and {len(values)}.")
        if np.isinf(values).any():
            raise InputError("normalize: it has an infinite value, so it has no mean.")
        others, is_number = tuple(range(1, values.ndim)), values == values
        added = is_number.sum(others)
        # From one of the values, so that a constant has a deviation of exactly 0.
        base = np.nan_to_num(np.fmax.reduce(values, others, keepdims=True, initial=np.nan))
        values = np.where(is_number, values - base, 0)
        shift = values.sum(others) / np.maximum(added, 1)
        own_squares = np.square(values).sum(others) - added * shift**2
        step, share = base.reshape(-1) + shift - mean, added / np.maximum(count + added, 1)
        squares = squares + own_squares + step**2 * count * share
        count, mean = count + added, mean + step * share
    deviation = np.sqrt(np.maximum(squares, 0) / np.maximum(count, 1))
    if not deviation.any():
        values_seen = f"only {shown(map(label, mean[count > 0]))}" if count.any() else "no number"
        raise InputError(f"normalize: the training rows have {values_seen}, so no deviation.")
    deviation[deviation == 0] = 1  # Such an index, like a pixel of the border, becomes 0.
    if axis is None:
        return {"mean": mean.item(), "std": deviation.item()}
    return {"mean": mean.tolist(), "std": deviation.tolist()}


def normalizing(field: Field, figures: dict[str, Any]) -> Finish:
    mean, deviation = np.array(figures["mean"]), np.array(figures["std"])
    axis = field.normalize.axis if field.normalize else None

    @cache
    def prepared(dtype: np.dtype[Any], sample: tuple[int, ...]) -> tuple[Any, Any, Any]:
        """The figures in the type that is calculated in, and the type of the result."""
        shape: Any = ()
        if axis is not None:
            if not -len(sample) <= axis < len(sample) or sample[axis] != len(mean):
                raise InputError(
                    f"normalize has {len(mean)} figures for axis {axis}, and a sample has the "
                    f"shape {sample}."
                )
            shape = (-1, *[1] * (len(sample) - 1 - axis % len(sample)))
        if dtype.kind not in "biuf":
            raise InputError("normalize needs numbers.")
        exact = np.result_type(dtype, np.float32)
        result = field.dtype or (exact if dtype.kind == "f" else np.float32)
        return (
            mean.astype(exact).reshape(shape),
            deviation.astype(exact).reshape(shape),
            result,
        )

    def normalize(values: np.ndarray) -> np.ndarray:
        """The first axis counts samples. It works in place where the type allows."""
        shift, scale, dtype = prepared(values.dtype, () if axis is None else values.shape[1:])
        values = values.astype(shift.dtype, copy=False)
        values -= shift
        values /= scale
        return values.astype(dtype, copy=False)

    return lambda column: _each(normalize, column)


def casting(dtype: str) -> Finish:
    return lambda column: _each(lambda values: values.astype(dtype), column)


def _is_nested(values: np.ndarray) -> bool:
    return values.dtype == object and any(isinstance(each, np.ndarray) for each in values.flat)


def _arrays(column: Any) -> Iterator[np.ndarray]:
    """A column as arrays whose first axis counts samples."""
    if _is_nested(values := stacked(column)):
        for each in values.flat:
            yield from _arrays(np.asarray(each)[None])
    else:
        yield values


def _each(change: Callable[[np.ndarray], np.ndarray], column: Any) -> Any:
    """A column with ``change`` applied to ``_arrays`` of it."""
    if not _is_nested(values := stacked(column)):
        return change(values)
    changed = objects(_each(change, np.asarray(each)[None])[0] for each in values.flat)
    return list(changed) if type(column) is list else changed.reshape(values.shape)
