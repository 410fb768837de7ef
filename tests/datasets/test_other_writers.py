"""Files as PyTables, netCDF4 and MATLAB write them."""

import h5py
import numpy as np
import pytest
import torch

from tango_safeloader import HDF5Dataset, SafeDataLoader


def only_batch(dataset):
    (batch,) = SafeDataLoader(dataset, len(dataset))
    return {k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in batch.items()}


@pytest.mark.filterwarnings("ignore:object name is not a valid Python identifier")
def test_pytables(tmp_path):
    tables = pytest.importorskip("tables")
    rows = np.array([(1.5, b"mu", [1, 2]), (2.5, "τ".encode(), [3, 4])], "f4, S4, 2i2")
    rows.dtype.names = ("energy", "kind", "hits")
    with tables.open_file(path := tmp_path / "events.h5", "w") as file:
        for name in ("läuft_10", "läuft_9"):
            group = file.create_group("/", name)
            group._v_attrs.site, group._v_attrs.gain, group._v_attrs.note = "Genève", 2, ""
            file.create_table(
                group, "events", rows, filters=tables.Filters(1)
            ).cols.energy.create_index()
            file.create_array(group, "big", np.array([1, 2], ">i4"), byteorder="big")
            pulses = file.create_vlarray(group, "pulses", tables.Int16Atom())
            pulses.append([1])
            pulses.append([2, 3])
        file.create_table("/", "indexed", rows).cols.energy.create_index()
    fields = [
        *({"name": "events", "column": column} for column in ("energy", "hits")),
        {"name": "events", "column": "kind", "dtype": "str"},
        {"name": "pulses", "dtype": "float32"},
        *({"attr": name} for name in ("site", "gain", "note")),
        *("big", {"origin": "group"}),
    ]
    batch = only_batch(HDF5Dataset(path, fields, groups="*"))
    assert [(row.dtype, row.tolist()) for row in batch.pop("pulses")[:2]] == [
        ("f4", [1]),
        ("f4", [2, 3]),
    ]
    assert batch == {
        "energy": [1.5, 2.5] * 2,
        "hits": [[1, 2], [3, 4]] * 2,
        "kind": ["mu", "τ"] * 2,
        "site": ["Genève"] * 4,
        "gain": [2] * 4,
        "note": [""] * 4,
        "big": [1, 2] * 2,
        "group": ["/läuft_9"] * 2 + ["/läuft_10"] * 2,
    }


@pytest.fixture
def weather(tmp_path):
    """Two files, each packed in its own way, and the values as netCDF4 reads them."""
    netcdf = pytest.importorskip("netCDF4")
    wanted = []
    for year, scale in ((2001, 0.01), (2002, np.float32(0.5))):
        with netcdf.Dataset(tmp_path / f"{year}.nc", "w") as file:
            file.createDimension("time", None)
            file.createDimension("place", 2)
            file.year, file.station, file.comment = year, "Tromsø", ""
            dimensions = ("time", "place")
            heat = file.createVariable(
                "t2m", ">i2", dimensions, "zlib", fill_value=-999, endian="big"
            )
            heat.scale_factor, heat.add_offset, heat.units = scale, 273.0, "K"
            heat[:] = np.ma.masked_less([[274.0, 275.5], [0, 270.0], [273.0, 280.0]], 1)
            cloud = file.createVariable("cloud", "i1", ("time",))
            cloud.setncatts(
                {"_Unsigned": "true", "scale_factor": np.float32(0.5), "missing_value": np.int8(1)}
            )
            cloud.set_auto_maskandscale(False)
            cloud[:] = [-2, 1, 100]
            file.createVariable("wind", "f4", ("time",), fill_value=np.nan)[:] = [1, 2, 3]
            file["wind"].scale_factor = 1.0
        with netcdf.Dataset(tmp_path / f"{year}.nc") as file:
            wanted.append({name: file[name][:].filled(np.nan) for name in ("t2m", "cloud")})
    return tmp_path / "*.nc", {
        name: np.concatenate([w[name] for w in wanted]) for name in wanted[0]
    }


def test_netcdf_values_are_unpacked_as_netcdf4_does(weather):
    paths, wanted = weather
    fields = [{"name": name, "unpack": True} for name in wanted]
    fields += [{"attr": name} for name in ("year", "station", "comment")]
    batch = only_batch(HDF5Dataset(paths, [*fields, {"name": "t2m", "attr": "units"}]))
    for name, values in wanted.items():
        assert np.isnan(values).sum() == 2
        np.testing.assert_array_equal(batch.pop(name), values)
    assert batch == {
        "year": [2001] * 3 + [2002] * 3,
        "station": ["Tromsø"] * 6,
        "comment": [""] * 6,
        "units": ["K"] * 6,
    }


def test_a_packed_field_is_unpacked_unless_it_says_otherwise(weather):
    asked = HDF5Dataset(weather[0], {"x": {"name": "t2m", "unpack": True}})[0]["x"]
    for field in ("t2m", {"name": "t2m", "dtype": "float32"}):
        np.testing.assert_allclose(HDF5Dataset(weather[0], {"x": field})[0]["x"], asked)
    dataset = HDF5Dataset(weather[0], ["wind", {"name": "t2m", "unpack": False}])
    assert dataset[0]["t2m"].tolist() == [100, 250] != asked.tolist()


def test_matlab(tmp_path):
    """Version 7.3 has a text header, reversed axes, no scalars, and text as 16-bit numbers."""

    def put(group, name, matrix, kind="double"):
        stored = group.create_dataset(name, data=np.atleast_2d(matrix).T, compression=3)
        stored.attrs["MATLAB_class"] = np.bytes_(kind)

    def codes(*rows):
        return np.array([np.frombuffer(row.encode("utf-16-le"), "u2") for row in rows])

    with h5py.File(path := tmp_path / "trials.mat", "w", userblock_size=512) as file:
        file.create_group("#refs#")
        for number, subject in enumerate(["Zoë", "Ann", "Zoë", "Bo"]):
            trial = file.create_group(f"trial{number}")
            put(trial, "signal", number + np.arange(6.0).reshape(3, 2))
            put(trial, "state", codes("up  ", "down", "up  "), "char")
            put(trial, "subject", codes(subject), "char")
            put(trial, "rate", 250.0)
            put(trial, "spikes", [[5.0], [6.0], [7.0]])
    with open(path, "r+b") as raw:
        raw.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    subject = {"name": "subject", "dtype": "str"}
    fields = [{"name": "signal", "axis": 1}, {"name": "state", "axis": 1, "dtype": "str"}]
    rows = HDF5Dataset(path, fields, groups="*")
    assert only_batch(rows)["signal"][3:6] == [[1, 2], [3, 4], [5, 6]]
    assert only_batch(rows)["state"][:3] == ["up", "down", "up"]
    assert HDF5Dataset(path, fields, groups="*", window=2)[1]["state"].tolist() == ["down", "up"]
    whole_state = HDF5Dataset(path, [{"name": "state", "dtype": "str"}], groups="*", window="all")
    assert whole_state[0]["state"].tolist() == ["up", "down", "up"]
    for by in (subject, {"name": "subject"}):
        for dataset in (rows, HDF5Dataset(path, [subject, "rate"], groups="*", window="all")):
            sizes = [len(part) for part in dataset.split(dict.fromkeys("abc", 1 / 3), by).values()]
            assert sorted(sizes) == [len(dataset) // 4] * 2 + [len(dataset) // 2]
    whole = only_batch(HDF5Dataset(path, [subject, "rate"], groups="*", window="all"))
    assert whole == {"subject": ["Zoë", "Ann", "Zoë", "Bo"], "rate": [[[250]]] * 4}
