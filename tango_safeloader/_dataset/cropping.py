"""Crops: the same region of several fields, chosen for each sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tango_safeloader._dataset.fields import Field
from tango_safeloader._dataset.files.sources import Sources
from tango_safeloader._dataset.samples import Samples
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import integer, located, refuse_unknown


@dataclass(frozen=True)
class Crop:
    """The part of each sample to read: its shape, and where it lies."""

    shape: tuple[int, ...]
    at: str = "center"
    fields: tuple[str, ...] | None = None
    """The keys of the fields to crop. ``None`` is each that has enough axes."""

    @classmethod
    def parse(cls, spec: Any) -> "Crop | None":
        if spec is None or isinstance(spec, cls):
            return spec
        if not isinstance(spec, Mapping):
            raise InputError(f"crop must be an object, as in {{shape: [64, 64]}}; got {spec!r}.")
        with located("crop"):
            refuse_unknown(spec, cls.__annotations__)
            shape, at, keys = spec.get("shape"), str(spec.get("at", cls.at)), spec.get("fields")
            keys = [keys] if isinstance(keys, str) else keys
            if not isinstance(shape, (list, tuple)) or not shape:
                raise InputError(f"shape must be a list of lengths; got {shape!r}.")
            refuse_unknown([at], ("center", "random"), "place")
            if keys is not None and not (isinstance(keys, Sequence) and keys):
                raise InputError(f"fields must be a list of the fields' keys; got {keys!r}.")
            lengths = tuple(integer("each length in shape", length, 1) for length in shape)
            return cls(lengths, at, None if keys is None else tuple(sorted(set(map(str, keys)))))

    def check_keys(self, fields: Mapping[str, Field]) -> None:
        with located("crop"):
            refuse_unknown(self.fields or (), fields, "field")
            for key in self.fields or ():
                if not _is_regular(fields[key]):
                    raise InputError(f"{key!r} is ragged, an attr or an origin, so has no region.")


def _is_regular(field: Field) -> bool:
    return field.reads_dataset and not field.offsets


class Cropper:
    """A crop that has been checked against every source that gives samples."""

    def __init__(self, crop: Crop, sources: Sources, samples: Samples) -> None:
        self.crop, self._sources = crop, sources
        self._row_axis = (samples.window,) if isinstance(samples.window, int) else ()
        self._slack = np.zeros((len(sources.layouts), len(crop.shape)), np.int64)
        """How far the crop can move along each axis, for each entry of ``sources.layouts``."""
        used = samples.sources[samples.counts > 0]
        layouts, first_uses = np.unique(sources.layout_of[used], return_index=True)
        crop.check_keys(sources.fields)
        with located("crop"):
            self.keys = crop.fields or self._fields_with_enough_axes()
            for layout, source in zip(layouts, used[first_uses], strict=True):
                self._slack[layout] = np.subtract(self._extents(source), crop.shape)

    def corners(self, sources: np.ndarray) -> np.ndarray:
        """Where the crop starts in a sample of each of these sources."""
        slack = self._slack[self._sources.layout_of[sources]]
        if self.crop.at == "center":
            return slack // 2
        # One number for each axis of each sample, so a batch draws as its items would one by one.
        draws = torch.rand(slack.shape, dtype=torch.float64, device="cpu").numpy()
        return (draws * (slack + 1)).astype(np.int64)

    def _fields_with_enough_axes(self) -> tuple[str, ...]:
        regular = (key for key, field in self._sources.fields.items() if _is_regular(field))
        shapes = {key: self._shape(key, 0) for key in regular}
        keys = tuple(key for key, shape in shapes.items() if len(shape) >= len(self.crop.shape))
        if not keys:
            raise InputError(
                f"no field has enough axes for the shape {self.crop.shape}. In "
                f"{self._sources.where(0)}, their samples have the shapes {shapes}."
            )
        return keys

    def _shape(self, key: str, source: int) -> tuple[int, ...]:
        layouts = self._sources.layouts[self._sources.layout_of[source]]
        return (*self._row_axis, *layouts[self._sources.track_of[key]].row_shape)

    def _extents(self, source: int) -> tuple[int, ...]:
        """The lengths of the cropped axes, on which the cropped fields must agree."""
        wanted, where = self.crop.shape, self._sources.where(source)
        shapes = {key: self._shape(key, source) for key in self.keys}
        for key, shape in shapes.items():
            last = shape[-len(wanted) :]
            if len(last) < len(wanted) or any(map(int.__lt__, last, wanted)):
                raise InputError(
                    f"the shape {wanted} does not fit in the last axes of the field {key!r} in "
                    f"{where}, whose samples have the shape {shape}."
                )
        extents = {shape[-len(wanted) :] for shape in shapes.values()}
        if len(extents) > 1:
            found = ", ".join(f"{key!r} has {shape}" for key, shape in shapes.items())
            raise InputError(
                f"the fields of {where} differ in their last {len(wanted)} axes, so they have no "
                f"region in common: {found}."
            )
        return extents.pop()
