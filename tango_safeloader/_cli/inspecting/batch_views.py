"""What a batch holds, as figures and as a picture."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tango_safeloader._util.errors import InputError, printable
from tango_safeloader._util.inputs import import_extra

_DRAWN = 8
_CHANNELS = (1, 3, 4)


def parts_of(batch: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each field of a batch by its name: an array, or a list with a value for each sample."""
    if isinstance(batch, Mapping):
        for key, value in batch.items():
            yield from parts_of(value, f"{name}.{key}" if name else str(key))
    elif isinstance(batch, (list, tuple)) and not name and any(map(_is_collated, batch)):
        for number, value in enumerate(batch):
            yield from parts_of(value, f"[{number}]")
    else:
        yield name or "batch", batch


def figures_of(value: Any) -> dict[str, Any]:
    """Its shape and type, and the range of its numbers or else its first values."""
    is_list = isinstance(value, (list, tuple))
    arrays = [_as_array(each) for each in (value if is_list else [value])]
    shapes = zip(*(array.shape for array in arrays), strict=False)
    shape = [each[0] if len(set(each)) == 1 else f"{min(each)} to {max(each)}" for each in shapes]
    first = value[0] if is_list and value else value
    kind = str(getattr(first, "dtype", type(first).__name__)).removeprefix("torch.")
    found = {"shape": [len(value), *shape] if is_list else shape, "dtype": kind}
    if not (arrays and all(array.dtype.kind in "biuf" for array in arrays)):
        return found | {
            "examples": [_as_text(each)[:40] for each in (value if is_list else [value])[:3]]
        }
    numbers = np.concatenate([array.reshape(-1) for array in arrays])
    if len(finite := numbers[np.isfinite(numbers)]):
        found |= {"min": finite.min().item(), "max": finite.max().item()}
        found["mean"] = finite.mean(dtype=float).item()
    return found | {"not_finite": len(numbers) - len(finite)}


def figure_class() -> Any:
    return import_extra("matplotlib.figure", "plot", "--plot").Figure


def draw(batch: Any, path: str, classes: Mapping[str, list[Any]]) -> None:
    """A column for each sample and a row for each array. Single values head their column."""
    fields = {
        name: [_as_array(each) for each in value[:_DRAWN]]
        for name, value in parts_of(batch)
        if isinstance(value, (list, tuple)) or np.ndim(_as_array(value))
    }
    arrays = {
        n: v for n, v in fields.items() if any(a.size > 1 and a.dtype.kind in "biuf" for a in v)
    }
    count, rows = max(map(len, fields.values()), default=1), max(1, len(arrays))
    size = (2 * count, 2 * rows + 0.25 * (len(fields) - len(arrays)))
    figure = figure_class()(figsize=size, layout="constrained")
    axes = figure.subplots(rows, count, squeeze=False)
    for row, (name, samples) in zip(axes, arrays.items(), strict=False):
        row[0].set_ylabel(printable(name, one_line=True), parse_math=False)
        for axis, sample in zip(row, samples, strict=False):
            _draw_one(axis, sample.astype(float))
    for column, axis in enumerate(axes[0]):
        lines = [
            printable(f"{name}: {_text(samples[column], classes.get(name))}"[:28], one_line=True)
            for name, samples in fields.items()
            if name not in arrays and column < len(samples)
        ]
        axis.set_title("\n".join(lines), fontsize=9, parse_math=False)
        if not arrays:
            axis.set_axis_off()
    try:
        figure.savefig(path, dpi=90)
    except ValueError as error:  # Such as an ending that names no format.
        raise InputError(f"--plot {path}: {error}") from None


def _draw_one(axis: Any, values: np.ndarray) -> None:
    """A line for few series, and otherwise a picture. A volume shows its middle slice."""
    values = np.atleast_1d(values.squeeze())
    while values.ndim > 3 or (values.ndim == 3 and not {*values.shape[::2]} & {*_CHANNELS}):
        values = values[len(values) // 2]
    axis.tick_params(labelsize=7)
    if not values.size or values.ndim == 1 or (values.ndim == 2 and values.shape[1] <= 4):
        axis.plot(values, linewidth=1)
        return
    if values.ndim == 3:
        values = values if values.shape[2] in _CHANNELS else np.moveaxis(values, 0, 2)
        values = np.nan_to_num(values[..., :3], posinf=0, neginf=0)
        values = (values - values.min()) / (np.ptp(values) or 1)
    is_oblong = max(values.shape[:2]) > 3 * min(values.shape[:2])
    axis.imshow(values, aspect="auto" if is_oblong else "equal", interpolation="nearest")
    axis.set(xticks=[], yticks=[])


def _text(value: np.ndarray, names: list[Any] | None) -> str:
    single = value.item() if value.size == 1 else value.tolist()
    if names and type(single) is int and 0 <= single < len(names):
        return str(names[single])
    return f"{single:.4g}" if isinstance(single, float) else _as_text(single)


def _as_text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _is_collated(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, list, tuple, Mapping))


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy()
    return np.asarray(
        value if isinstance(value, (np.ndarray, np.generic, int, float)) else _as_text(value)
    )
