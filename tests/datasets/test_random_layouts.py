"""Random files and options, compared with a plain reading through h5py."""

import copy
import itertools
import pickle
from collections import Counter

import h5py
import numpy as np
import pytest
import torch

from tango_safeloader import HDF5Dataset, SafeCollator
from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._util.errors import InputError

ORIGIN = {name: {"origin": name} for name in ("file", "group", "row")}
FIELDS = {
    "plain": "obs/plain",
    "cast": {"name": "obs/plain", "dtype": "float32"},
    "image": "image",
    "mask": {"name": "mask", "dtype": "int64"},
    "turned": {"name": "turned", "axis": 2},
    "last": {"name": "turned", "axis": -1, "dtype": "float64"},
    "energy": {"name": "events", "column": "energy"},
    "heat": {"name": "heat", "unpack": True},
    "tokens": {"name": "tokens", "offsets": "starts"},
    "floats": {"name": "tokens", "offsets": "starts", "dtype": "float32"},
    "varying": "varying",
    "bytes": "words",
    "text": {"name": "words", "dtype": "str"},
    "subject": {"attr": "subject"},
    "spacing": {"name": "image", "attr": "spacing"},
    "run": {"name": "/", "attr": "run", "dtype": "float32"},
    "speaker": "speaker",
}


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def write_source(group, rng, rows, storage, dtype, plane):
    def put(name, values):
        values = np.asarray(values)
        options = {}
        if storage != "contiguous" and values.size and rng.random() < 0.9:
            chunks = tuple(
                int(rng.integers(-(-length // 4), length + 1)) for length in values.shape
            )
            options = dict(chunks=chunks, compression="gzip" if storage == "gzip" else None)
        return group.create_dataset(name, data=values, **options)

    put("obs/plain", rng.integers(0, 100, (rows, 3)).astype(dtype))
    put("image", rng.random((rows, 2, *plane), "float32")).attrs["spacing"] = rng.random(3)
    put("mask", rng.integers(0, 4, (rows, *plane), "uint8"))
    put("turned", rng.integers(0, 999, (*plane, rows), "int16"))
    events = np.zeros(rows, [("id", "i2"), ("energy", ">f4")])
    events["energy"] = rng.random(rows)
    put("events", events)
    heat = put("heat", rng.integers(-3, 50, (rows, 2), "int16"))
    heat.attrs.update(scale_factor=pick(rng, 0.5, 0.25), add_offset=[10.0], _FillValue=np.int16(-1))
    starts = np.cumsum(rng.integers(0, pick(rng, 2, 6, 600), rows + 1))
    put("starts", starts.astype(pick(rng, "int64", ">u4", "float64")))
    put("tokens", rng.integers(0, 999, starts[-1] + 2, "int32"))
    varying = group.create_dataset("varying", (rows,), h5py.vlen_dtype("int16"))
    words = group.create_dataset("words", (rows,), h5py.string_dtype(length=pick(rng, None, 12)))
    for row in range(rows):
        varying[row], words[row] = np.arange(rng.integers(1, 5)), f"wörd {rng.integers(99)}"
    put("speaker", rng.integers(0, 12, rows + 1).repeat(pick(rng, 1, 7))[:rows])
    subject = f"s{rng.integers(8)}"
    group.attrs["subject"] = pick(rng, subject, np.bytes_(subject), [subject.encode()])


def write_files(folder, rng):
    """Returns the options that find the sources, and each source's path and group, in order."""
    storage, grouped = pick(rng, "contiguous", "chunked", "gzip"), rng.random() < 0.6
    uniform, rows = rng.random() < 0.5, int(rng.integers(6, 20))
    dtype, sources = pick(rng, "u1", ">i4", "f8", "u2"), []
    for number in range(pick(rng, 1, 2) if grouped else pick(rng, 1, 4, 5)):
        with h5py.File(path := folder / f"{number}.h5", "w") as file:
            file.attrs["run"], file["data/demo_total"] = number, 0
            numbers = sorted(rng.choice(120, pick(rng, 2, 4), replace=False))
            for name in [f"/data/demo_{n}" for n in numbers] if grouped else ["/"]:
                plane = (5, 6) if uniform else tuple(rng.integers(4, 8, 2).tolist())
                own_rows = rows if uniform else int(rng.integers(pick(rng, 0, 6, 6), 24))
                own_dtype = dtype if uniform else pick(rng, dtype, "f4")
                write_source(file.require_group(name), rng, own_rows, storage, own_dtype, plane)
                sources.append((path, name))
    return {"paths": folder / "*.h5", "groups": "data/demo_*" if grouped else None}, sources


def whole_source(path, name):
    """Every field of a source, with the rows along the first axis, and those that have no rows."""
    with h5py.File(path) as file:
        group = file[name]
        heat, starts, tokens = group["heat"], group["starts"][:].astype(int), group["tokens"][:]
        spans = [tokens[start:stop] for start, stop in itertools.pairwise(starts)]
        unpacked = heat[:] * heat.attrs["scale_factor"] + 10
        subject = np.ravel(group.attrs["subject"])[0]
        rows = {
            "plain": group["obs/plain"][:],
            "cast": group["obs/plain"][:].astype("float32"),
            "image": group["image"][:],
            "mask": group["mask"][:].astype("int64"),
            "turned": group["turned"][:].transpose(2, 0, 1),
            "last": group["turned"][:].transpose(2, 0, 1).astype("float64"),
            "energy": group["events"][:]["energy"],
            "heat": np.where(heat[:] == -1, np.nan, unpacked),
            "tokens": np.fromiter(spans, object),
            "floats": np.fromiter((span.astype("float32") for span in spans), object),
            "varying": group["varying"][:],
            "bytes": group["words"][:],
            "text": np.fromiter((word.decode() for word in group["words"][:]), object),
            "speaker": group["speaker"][:],
        }
        constants = {
            "subject": subject.decode() if isinstance(subject, bytes) else str(subject),
            "spacing": group["image"].attrs["spacing"],
            "run": np.float32(file.attrs["run"]),
            "file": path.name,
            "group": name,
        }
    return rows, constants


def plain_items(sources, window, stride):
    items = []
    for source in sources:
        rows, constants = whole_source(*source)
        count = len(rows["plain"])
        for first in [0] if window == "all" else range(0, count - (window or 1) + 1, stride):
            taken = (
                first
                if window is None
                else slice(first, None if window == "all" else first + window)
            )
            values = {key: column[taken] for key, column in rows.items()}
            items.append({**values, **constants, "row": np.int64(first)})
    return items


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        assert got.is_contiguous()
        assert_same(got.numpy(), wanted.numpy())
    elif isinstance(wanted, dict):
        assert list(got) == list(wanted)
        for key in wanted:
            assert_same(got[key], wanted[key])
    elif isinstance(wanted, list):
        for one, other in zip(got, wanted, strict=True):
            assert_same(one, other)
    elif isinstance(wanted, np.ndarray) and wanted.dtype == object:
        assert_same(list(got), list(wanted))
    elif isinstance(wanted, (np.ndarray, np.generic)):
        assert (got.dtype.name, got.shape) == (wanted.dtype.name, wanted.shape)
        np.testing.assert_array_equal(got, wanted)
    else:
        assert got == wanted


def cropped(item, crop, corner):
    region = tuple(slice(at, at + length) for at, length in zip(corner, crop["shape"], strict=True))
    return {k: value[(..., *region)] if k in crop["fields"] else value for k, value in item.items()}


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.slow
def test_samples_are_what_h5py_reads(tmp_path, seed):
    rng = np.random.default_rng(seed)
    where, sources = write_files(tmp_path, rng)
    for window in (None, pick(rng, 1, 3, 5), "all"):
        stride = 1 if window == "all" else pick(rng, 1, 1, 2, 4)
        fields = {key: spec for key, spec in (FIELDS | ORIGIN).items() if rng.random() < 0.8}
        fields |= {"image": "image", "mask": FIELDS["mask"]}
        everything = plain_items(sources, window, stride)
        wanted = [{key: item[key] for key in fields} for item in everything]
        named = {key: spec for key, spec in FIELDS.items() if isinstance(spec, str)}
        by_name = HDF5Dataset(**where, fields=named, window=window, stride=stride)
        assert_same(list(by_name), [{key: item[key] for key in named} for item in everything])
        crop = None
        if rng.random() < 0.5:
            shape = pick(rng, [3], [2, 4], [4, 1])
            crop = {"shape": shape, "at": "center", "fields": ["image", "mask"]}
            extents = [item["mask"].shape[-len(shape) :] for item in wanted]
            corners = (np.reshape(extents, (-1, len(shape))) - shape) // 2
            wanted = [cropped(item, crop, at) for item, at in zip(wanted, corners, strict=True)]
        options = dict(window=window, stride=stride, crop=crop, cache_bytes=pick(rng, 0, "auto"))
        dataset = HDF5Dataset(**where, fields=fields, **options)
        dataset = pick(rng, dataset, pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset))
        assert len(dataset) == len(wanted)
        if not wanted:
            continue
        for indices in (rng.integers(-len(wanted), len(wanted), 3), rng.permutation(len(wanted))):
            items = [wanted[index] for index in indices]
            assert_same(dataset[indices[0]], items[0])
            assert_same(dataset.__getitems__(indices.tolist()), items)
            assert_same(dataset._read_batch(indices), SafeCollator()(items))
        for key in {"tokens", "varying", "mask", "text"} & set(fields):
            assert dataset._field_lengths(key).tolist() == [len(item[key]) for item in wanted]
        for key in {"speaker", "subject", "tokens"} & set(fields):
            assert_same(list(dataset._field_values(key)), [item[key] for item in wanted])


@pytest.mark.parametrize("seed", range(4))
def test_a_random_crop_is_one_region_of_each_field(tmp_path, seed):
    rng = np.random.default_rng(seed)
    where, sources = write_files(tmp_path, rng)
    window = pick(rng, None, 2)
    crop = {"shape": [2, 3], "at": "random", "fields": ["image", "mask", "turned"]}
    fields = {key: FIELDS[key] for key in (*crop["fields"], "plain")}
    dataset = HDF5Dataset(**where, fields=fields, window=window, crop=crop)
    torch.manual_seed(seed)
    items = list(dataset)
    for item, whole in zip(items, plain_items(sources, window, 1), strict=True):
        first = item["image"].reshape(-1)[0]  # Random floats do not repeat.
        corner = np.argwhere(whole["image"] == first)[0][-2:]
        assert_same(item, cropped({key: whole[key] for key in fields}, crop, corner))
    torch.manual_seed(seed)
    assert_same(dataset._read_batch(np.arange(len(items))), SafeCollator()(items))


def rows_of(item, window):
    count = window if isinstance(window, int) else 1
    return {(item["file"], item["group"], item["row"] + row) for row in range(count)}


UNITS = {
    "row": lambda item, window: {(item["file"], item["group"], item["row"])},
    "file": lambda item, window: {item["file"]},
    "group": lambda item, window: {(item["file"], item["group"])},
    "order": rows_of,
    "subject": lambda item, window: {item["subject"]},
    "speaker": lambda item, window: set(np.ravel(item["speaker"]).tolist()),
}
"""For each way to split, what an item takes up that no other split may have."""


@pytest.mark.slow
def test_nothing_is_in_two_splits(tmp_path):
    tried = Counter()
    for seed in range(12):
        rng = np.random.default_rng(seed)
        (folder := tmp_path / str(seed)).mkdir()
        where, sources = write_files(folder, rng)
        fields = {key: FIELDS[key] for key in ("plain", "subject", "speaker")} | ORIGIN
        for window in (None, 3, "all"):
            dataset = HDF5Dataset(**where, fields=fields, window=window, concatenate=False)
            plain = {UNITS["row"](i, 1).pop(): i for i in plain_items(sources, window, 1)}
            for by, units_of in UNITS.items():
                stride = 1 if window == "all" else pick(rng, 1, 1, 2)
                splits = {"train": 0.5, "test": {"fraction": 0.3, "stride": stride}, "a": 0.2}
                split_by = {"subject": FIELDS["subject"], "speaker": {"name": "speaker"}}.get(
                    by, by
                )
                try:
                    parts = dataset.split(splits, split_by, seed, allow_overlap=by == "row")
                    parts = pickle.loads(pickle.dumps(parts))
                except InputError as error:
                    assert "would be empty" in str(error) or window == "all"
                    continue
                tried[by] += 1
                taken, found = [], []
                for part in parts.values():
                    items = part.__getitems__(list(range(len(part))))
                    found += [UNITS["row"](item, 1).pop() for item in items]
                    for item, key in zip(items, found[-len(items) :], strict=True):
                        assert_same(item, {name: plain[key][name] for name in fields})
                    taken.append(set().union(*(units_of(item, window) for item in items)))
                    rows = columnar_source(part).field_values("row")
                    assert rows.tolist() == [item["row"] for item in items]
                assert not any(a & b for a, b in itertools.combinations(taken, 2))
                assert len(set(found)) == len(found)
                if stride == 1 and (window != 3 or by not in ("order", "speaker")):
                    assert set(found) == set(plain)
    assert min(tried[by] for by in UNITS) >= 3, tried
