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
from tango_safeloader._util.inputs import integer, located, number, refuse_unknown


@dataclass(frozen=True)
class Crop:
    """The part of each sample to read: its shape, and where it lies."""

    shape: tuple[int, ...]
    at: str = "center"
    fields: tuple[str, ...] | None = None
    """The keys of the fields to crop. ``None`` is each that has enough axes."""
    count: int = 1
    """How many random crops there are of each sample."""
    overlap: tuple[int, ...] = ()
    """For each axis, what neighbouring tiles of a grid have in common."""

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
            refuse_unknown([at], ("center", "random", "grid"), "place")
            if keys is not None and not (isinstance(keys, Sequence) and keys):
                raise InputError(f"fields must be a list of the fields' keys; got {keys!r}.")
            lengths = tuple(integer("each length in shape", length, 1) for length in shape)
            for key, place in (("count", "random"), ("overlap", "grid")):
                if spec.get(key) is not None and at != place:
                    raise InputError(f"{key} goes with at: {place!r}, and this is at {at!r}.")
            keys = None if keys is None else tuple(sorted(set(map(str, keys))))
            count = 1 if spec.get("count") is None else integer("count", spec["count"], 1)
            return cls(lengths, at, keys, count, _overlap(spec.get("overlap") or 0, lengths))

    @property
    def multiplies(self) -> bool:
        """Whether a sample gives several crops."""
        return self.count > 1 or self.at == "grid"

    def spec(self) -> dict[str, Any]:
        """As pickles and step ids hold it."""
        spec: dict[str, Any] = {"shape": self.shape, "at": self.at, "fields": self.fields}
        spec |= {"count": self.count} if self.count > 1 else {}
        return spec | ({"overlap": self.overlap} if self.overlap else {})

    def check_keys(self, fields: Mapping[str, Field]) -> None:
        with located("crop"):
            refuse_unknown(self.fields or (), fields, "field")
            if not self.fields and (pictures := [key for key in fields if fields[key].decode]):
                raise InputError(
                    f"it cannot cut {pictures[0]!r}, which is decoded. Crop that in a transform, "
                    "or name the fields to crop."
                )
            for key in self.fields or ():
                if not _is_regular(fields[key]):
                    raise InputError(
                        f"{key!r} is ragged, an attr or an origin, or is decoded or from a table, "
                        "so has no region."
                    )


def _is_regular(field: Field) -> bool:
    return field.reads_dataset and not (field.offsets or field.decode)


def _overlap(given: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """From a length or a fraction of the tile's, for all axes or in a list for each."""
    each = given if isinstance(given, (list, tuple)) else [given] * len(shape)
    parsed = [number("overlap", value, "0 or more") for value in each]
    lengths = [
        int(v * n) if v < 1 else integer("overlap", v) for v, n in zip(parsed, shape, strict=False)
    ]
    if len(each) != len(shape) or any(map(int.__ge__, lengths, shape)):
        raise InputError(f"overlap must be less than {list(shape)} on each axis; got {given!r}.")
    return tuple(lengths) if any(lengths) else ()


class Cropper:
    """A crop that has been checked against every source that gives samples."""

    def __init__(self, crop: Crop, sources: Sources, samples: Samples) -> None:
        self.crop, self._sources = crop, sources
        self._window = samples.window
        self._slack = np.zeros((len(sources.layouts), len(crop.shape)), np.int64)
        """How far the crop can move along each axis, for each entry of ``sources.layouts``."""
        used = samples.sources[samples.counts > 0]
        if samples.is_filtered:
            blocks = (np.unique(sources.locate(firsts)[0]) for _, firsts in samples.blocks())
            used = np.concatenate([used[:0], *blocks])
        if sources.concatenate:
            used = np.arange(len(sources.groups))
        layouts, first_uses = np.unique(sources.layout_of[used], return_index=True)
        crop.check_keys(sources.fields)
        with located("crop"):
            self.keys = crop.fields or self._fields_with_enough_axes()
            for layout, source in zip(layouts, used[first_uses], strict=True):
                self._slack[layout] = np.subtract(self._extents(source), crop.shape)
        self._steps = np.subtract(crop.shape, crop.overlap or 0)
        self._tiles = -(-self._slack // self._steps) + 1
        """How many tiles of a grid there are along each axis, likewise."""
        self._ends: np.ndarray | None = None
        """For a grid, the number of crops up to and with each sample."""
        self.length = samples.length * crop.count
        if self.length >= 2**63:
            raise InputError(f"crop: {self.length:,} crops are more than len() can count.")
        if crop.at == "grid":
            tiles = self._tiles.prod(1)[sources.layout_of]
            counts = [tiles[sources.locate(firsts)[0]] for _, firsts in samples.blocks()]
            self._ends = np.concatenate([tiles[:0], *counts]).cumsum()
            self.length = int(self._ends.max(initial=0))

    def samples_of(self, indices: np.ndarray) -> np.ndarray:
        """The sample that each crop is taken from."""
        if self._ends is not None:
            return self._ends.searchsorted(indices, "right")
        return indices // self.crop.count

    def first_crops(self, samples: np.ndarray) -> np.ndarray:
        if self._ends is None:
            return samples * self.crop.count
        return np.where(samples > 0, self._ends[samples - 1], 0)

    def corners(self, indices: np.ndarray, sources: np.ndarray) -> np.ndarray:
        """Where each of these crops starts in its sample, which is from that source."""
        layouts = self._sources.layout_of[sources]
        slack = self._slack[layouts]
        if self.crop.at == "grid":
            tiles, places = indices - self.first_crops(self.samples_of(indices)), slack.copy()
            for axis in reversed(range(slack.shape[1])):
                tiles, places[:, axis] = np.divmod(tiles, self._tiles[layouts, axis])
            return np.minimum(places * self._steps, slack)  # The last tile ends at the edge.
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
        rows = self._sources.fields[key].part_of(self._window)[1]
        return (*([rows] if rows else []), *layouts[self._sources.track_of[key]].row_shape)

    def _check_axes(self, key: str, shape: tuple[int, ...]) -> None:
        field, kept = self._sources.fields[key], len(shape) - len(self.crop.shape)
        if self._sources.concatenate and not kept and field.part_of(self._window)[1]:
            raise InputError(
                f"with concatenate, it cannot cut the rows of a window, as it would for {key!r}. "
                "Name the fields to crop, or give a shape of fewer axes."
            )
        axis = field.normalize.axis if field.normalize else None
        if axis is not None and axis % len(shape) >= kept:
            raise InputError(f"it cuts axis {axis} of {key!r}, along which that is normalized.")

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
            self._check_axes(key, shape)
        extents = {shape[-len(wanted) :] for shape in shapes.values()}
        if len(extents) > 1:
            found = ", ".join(f"{key!r} has {shape}" for key, shape in shapes.items())
            raise InputError(
                f"the fields of {where} differ in their last {len(wanted)} axes, so they have no "
                f"region in common: {found}."
            )
        return extents.pop()
