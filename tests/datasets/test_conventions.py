"""Values are what the file's own library reads: netCDF4, MATLAB and anndata."""

import warnings

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from tango_safeloader import HDF5Dataset, SafeDataLoader
from tango_safeloader._util.errors import InputError

from .examples import column, columns, splits, step, write

pytestmark = pytest.mark.usefixtures("here")


def netcdf(kind, stored, fill_value=None, rows=None, **attributes):
    """Writes a.nc, and gives what netCDF4 reads from it, with NaN where it masks."""
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("time", rows or len(stored))
        variable = file.createVariable("x", kind, ("time",), fill_value=fill_value)
        variable.set_auto_maskandscale(False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            variable.setncatts(attributes)
        variable[: len(stored)] = stored
    with netCDF4.Dataset("a.nc") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return np.ma.filled(file["x"][:].astype(float), np.nan)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_random_cf_attributes(seed):
    generator = np.random.default_rng(seed)
    kind = str(generator.choice(["i1", "i2", "u2", "i4", "f4", "f8"]))
    number, stored = np.dtype(kind).type, generator.integers(0 if kind == "u2" else -9, 9, 24)
    choices = {
        "scale_factor": generator.choice([np.float32, np.float64])(0.25),
        "add_offset": np.float32(280),
        "fill_value": number(3),
        "missing_value": np.array([4, 5][: generator.integers(1, 3)], kind),
        "valid_min": number(1),
        "valid_max": number(7) if generator.random() < 0.7 or kind[0] == "f" else 6.5,
        "valid_range": np.array([0, 6], kind),
    } | ({"_Unsigned": "true"} if kind in ("i1", "i2") else {})
    attributes = {key: value for key, value in choices.items() if generator.random() < 0.35}
    unwritten = 0 if kind == "i1" or "_Unsigned" in attributes else 2
    wanted = netcdf(kind, stored.astype(kind), rows=24 + unwritten, **attributes)
    np.testing.assert_allclose(
        column(HDF5Dataset("a.nc", {"x": {"name": "x", "dtype": "f8"}})), wanted
    )
    np.testing.assert_allclose(
        [item["x"] for item in map(HDF5Dataset("a.nc", "x").__getitem__, range(24))], wanted[:24]
    )
    assert (
        column(HDF5Dataset("a.nc", {"x": {"name": "x", "unpack": False}}))[:24] == stored.tolist()
    )


def test_whole_numbers_stay_whole_and_refuse_a_gap():
    netcdf("i4", [1, 2], rows=3)
    dataset = HDF5Dataset("a.nc", "x")
    assert dataset[1]["x"].dtype == np.int32
    with pytest.raises(InputError, match="missing value, stored as -2147483647"):
        dataset[2]
    dataset.close()
    netcdf("i2", [1, -1], fill_value=-1)
    labels = {"x": {"name": "x", "dtype": "int64"}}
    assert column(HDF5Dataset("a.nc", labels, where={"name": "x", "none_of": [None]})) == [1]
    netcdf("i2", [1, 2], scale_factor=0.5)
    with pytest.raises(InputError, match=r"it is packed.*unpack: false"):
        HDF5Dataset("a.nc", labels)


def test_only_decoded_fields_get_an_id_of_their_own():
    def ids():
        return {
            step(path="a.nc", fields={"x": {"name": "x", "unpack": u}}).unique_id
            for u in (None, False)
        }

    netcdf("f4", [1, 2], fill_value=np.nan)
    assert len(ids()) == 1
    netcdf("i2", [1, 2], scale_factor=0.5)
    assert len(ids()) == 2
    netcdf("f4", [1, 2], rows=3)
    assert len(ids()) == 2


def test_a_bare_dimension_and_a_classic_file_are_named():
    netcdf("f4", [1, 2])
    with pytest.raises(InputError, match="dimension with no variable"):
        HDF5Dataset("a.nc", ["x", "time"])
    for form in ("NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"):
        netCDF4.Dataset(f"{form}.nc", "w", format=form).close()
        with pytest.raises(InputError, match=r"classic netCDF-3.*nccopy"):
            HDF5Dataset(f"{form}.nc", "x")


def test_matlabs_empty_arrays_and_objects():
    write(
        "a.mat",
        a__x=[[1.0], [2.0]],
        b__x=np.uint64([0, 0]),
        s=np.uint64([0, 0]),
        o=np.uint32([[7]]),
    )
    with h5py.File("a.mat", "a") as file:
        file["b/x"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_empty=np.uint8(1))
        file["s"].attrs.update(MATLAB_class=np.bytes_("char"), MATLAB_empty=np.uint8(1))
        file["o"].attrs.update(MATLAB_class=np.bytes_("string"), MATLAB_object_decode=np.int32(3))
    assert column(HDF5Dataset("a.mat", "x", groups="[ab]", window="all")) == [[[1], [2]], []]
    assert column(HDF5Dataset("a.mat", {"x": {"name": "s", "dtype": "str"}}, window="all")) == [""]
    with pytest.raises(InputError, match="empty MATLAB array, so it has no rows"):
        HDF5Dataset("a.mat", "x", groups="[ab]")
    with pytest.raises(InputError, match="MATLAB string, of which the file holds only a handle"):
        HDF5Dataset("a.mat", "o", window="all")


def cells(path, kinds, genes="abcde", form="csr", **options):
    generator = np.random.default_rng(len(kinds))
    counts = generator.poisson(0.6, (len(kinds), len(genes))).astype("f4")
    obs = {"kind": kinds, "n": pd.array([None, *range(1, len(kinds))], "Int64")}
    data = anndata.AnnData(
        counts if form == "dense" else getattr(scipy.sparse, f"{form}_matrix")(counts),
        pd.DataFrame(obs, index=[f"{path} {n}" for n in range(len(kinds))]),
        pd.DataFrame(index=list(genes)),
    )
    data.write_h5ad(path, **options)
    return anndata.read_h5ad(path)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.slow
def test_cells_are_what_anndata_reads(compression):
    files = [
        cells("a.h5ad", ["T", "B", "T", "NK", "B"], compression=compression),
        cells("b.h5ad", ["T", "T", "mono"], form="dense"),
        cells("c.h5ad", ["B", "T"]),
    ]
    both, fields = (
        anndata.concat(files),
        {"x": "X", "kind": "obs/kind", "n": "obs/n", "id": "obs/_index"},
    )
    dense = scipy.sparse.csr_matrix(both.X).toarray()
    dataset = HDF5Dataset("*.h5ad", fields | {"y": {"name": "obs/kind", "classes": True}})
    assert column(dataset) == dense.tolist()
    assert column(dataset, "kind") == list(both.obs.kind) and column(dataset, "id") == list(
        both.obs_names
    )
    np.testing.assert_equal(column(dataset, "n"), both.obs.n.to_numpy(float, na_value=np.nan))
    names = dataset.metadata["classes"]["y"]
    assert [names[n] for n in column(dataset, "y")] == list(both.obs.kind) and names == sorted(
        names
    )
    (batch,) = SafeDataLoader(dataset, 10, num_workers=1, start_method="forkserver")
    assert batch["x"].tolist() == dense.tolist()
    windows = HDF5Dataset(
        "a.h5ad", {"x": {"name": "X", "dtype": "f8"}}, window=2, crop={"shape": [3]}
    )
    assert column(windows) == [dense[n : n + 2, 1:4].tolist() for n in range(4)]
    where = {"name": "obs/kind", "equals": "T"}
    assert (
        columns(splits(path="*.h5ad", fields="X", where=where), "X")["train"]
        == dense[both.obs.kind == "T"].tolist()
    )


def test_a_missing_category_is_not_the_last_one():
    cells("a.h5ad", pd.Categorical(["T", None, "B"]))
    assert column(HDF5Dataset("a.h5ad", {"x": "obs/kind"})) == ["T", "", "B"]
    field = {"x": {"name": "obs/kind", "classes": True}}
    with pytest.raises(InputError, match="it has '', and its classes are 'B', 'T'"):
        HDF5Dataset("a.h5ad", field)
    assert column(HDF5Dataset("a.h5ad", field, where={"name": "x", "none_of": [None]})) == [1, 0]


def test_an_old_categorical_and_repeated_entries():
    write(
        "a.h5ad",
        obs__kind=np.int8([1, 0]),
        X__data=[1.0, 2, 3],
        X__indices=[1, 1, 0],
        X__indptr=[0, 3, 3],
    )
    with h5py.File("a.h5ad", "a") as file:
        file["obs/__categories/kind"] = ["B", "T"]
        file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": [2, 2]})
    dataset = HDF5Dataset("a.h5ad", {"x": "X", "kind": "obs/kind"})
    assert (column(dataset), column(dataset, "kind")) == ([[3, 3], [0, 0]], ["T", "B"])


def test_matrices_that_cannot_be_read_by_rows_or_together():
    (
        cells("a.h5ad", ["T", "T"]),
        cells("b.h5ad", ["T", "T"], "abced"),
        cells("c.h5ad", ["T", "T"], form="csc"),
    )
    with pytest.raises(InputError, match=r"other variables.*a\.h5ad.*b\.h5ad"):
        step(fields="X", splits={"train": "a.h5ad", "test": "b.h5ad"})
    with pytest.raises(InputError, match=r"CSC.*tocsr"):
        HDF5Dataset("c.h5ad", "X")


def test_long_ids_are_not_rounded():
    netcdf("i8", 2**60 + np.arange(3), fill_value=-1)
    with pytest.raises(InputError, match=r"a float would round.*'int64'"):
        HDF5Dataset("a.nc", "x")[0]
    assert column(HDF5Dataset("a.nc", {"x": {"name": "x", "dtype": "int64"}}))[1] == 2**60 + 1


def test_records_that_were_never_written():
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("x", "f4", ("time",))[:3] = 1
        file.createVariable("y", "f4", ("time",))[:5] = 1
    assert len(HDF5Dataset("a.nc", "y")) == 5
    with pytest.raises(InputError, match="only 3 of its 5 records"):
        HDF5Dataset("a.nc", "x")
