"""A table as pickles and step ids hold it: one JSON text, and its files.

Each table is written in the oldest format that can hold it, so that its id stays as released.

| Format | Adds |
| 1 | Rows of named datasets, with one source for each file |
| 2 | Groups, windows, strides, crops, ranges of rows, and fields written as objects |
| 3 | Filters, joined tables, figures, decoded fields and all other keys |
"""

import base64
import io
import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tango_safeloader._dataset.choosing.joins import Join
from tango_safeloader._dataset.choosing.scans import RowMap
from tango_safeloader._dataset.choosing.text_files import Sheet
from tango_safeloader._dataset.cropping import Crop
from tango_safeloader._dataset.files.sources import Sources
from tango_safeloader._dataset.samples import ALL, Samples
from tango_safeloader._dataset.table import Table
from tango_safeloader._handles.recipe import read_stored

FORMAT = 3
_FORMAT_2_KEYS = {
    *("format", "fields", "lengths", "layouts", "layout_of_file", "cache_bytes", "groups"),
    *("name", "dtype", "column", "axis", "unpack", "offsets", "attr", "origin"),
}
"""Those of a table, and those of a field."""


def encode(table: Table) -> tuple[Any, ...]:
    """The plain data is one new string, so that pickle's memo cannot change a step id."""
    sources, samples, crop = table.sources, table.samples, table.crop
    data = {"format": 1, **sources.as_json()}
    if samples.kept is not None:
        data["kept"] = _packed(np.packbits(samples.kept))
    if samples.picked is not None:
        data["picked"] = _packed(np.diff(samples.picked, prepend=samples.picked.dtype.type(0)))
    if columns := [field.table for field in sources.fields.values() if field.table]:
        assert table.join is not None
        rows = table.join.rows
        data["join"] = [table.join.sheet.only(columns), _packed(rows.values), rows.by_source]
    if table.figures:
        data["figures"] = table.figures
    specs = [field.spec() for field in sources.fields.values()]
    keys = {*data, *(key for spec in specs if isinstance(spec, dict) for key in spec)}
    origins = {field.origin for field in sources.fields.values()}
    is_later = keys - _FORMAT_2_KEYS or (crop and (crop.multiplies or "crop" in origins))
    is_named = all(type(spec) is str for spec in specs)
    if is_later or crop or sources.has_groups or not (is_named and table.is_all_rows):
        data |= {
            "format": FORMAT if is_later else 2,
            "window": samples.window,
            "stride": samples.stride,
            "crop": crop and crop.spec(),
            "ranges": None if samples.ranges is sources.ranges else samples.ranges.tolist(),
        }
    return (json.dumps(data), *sources.files)


def decode(text: str, files: Sequence[Any]) -> Table:
    data = read_stored(text, "HDF5Dataset", FORMAT)
    window, ranges = data.get("window"), data.get("ranges")
    sources = Sources.from_json(data, files, window == ALL)
    ranges = sources.ranges if ranges is None else np.array(ranges, np.int64).reshape(-1, 3)
    kept = picked = join = None
    if "kept" in data:
        kept = np.unpackbits(_unpacked(data["kept"]), count=sources.starts[-1]).view(bool)
    if "picked" in data:
        steps = _unpacked(data["picked"])
        picked = steps.cumsum(dtype=steps.dtype)
    if "join" in data:
        columns, rows, by_source = data["join"]
        sheet = Sheet("the stored dataset's table", columns)
        join = Join(sheet, RowMap(_unpacked(rows), by_source))
    samples = Samples(sources.starts, ranges, window, data.get("stride", 1), kept, picked)
    return Table(sources, samples, Crop.parse(data.get("crop")), join, data.get("figures", {}))


def _packed(array: np.ndarray) -> str:
    np.save(stream := io.BytesIO(), array)
    return base64.b64encode(zlib.compress(stream.getbuffer(), 1)).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.load(io.BytesIO(zlib.decompress(base64.b64decode(text))))
