import anndata
import numpy as np
import scipy.sparse
import xarray
from probes import WithPid, json_step, summary
from tango import step
from tango.format import JsonFormat
from torch.utils.data import DataLoader

from tango_safeloader import SafeDataLoader

X = np.outer(np.arange(32), [1, -1]).astype("float32")


def backed_cells(name, sparse):
    cells = anndata.AnnData(scipy.sparse.csr_matrix(X) if sparse else X)
    cells.obs["label"] = np.arange(len(X))
    cells.write_h5ad(name)
    return WithPid(anndata.read_h5ad(name, backed="r"), read_cell)


def read_cell(cells, index):
    assert cells.isbacked
    row = cells.X[index]
    x = row.toarray()[0] if scipy.sparse.issparse(row) else row
    return {"x": x, "label": cells.obs["label"].iloc[index]}


@json_step
def cells(sparse: bool):
    return summary(SafeDataLoader(backed_cells(f"cells-{sparse}.h5ad", sparse), 4))


@step(format=JsonFormat())
def cells_unchanged():
    return summary(DataLoader(backed_cells("unchanged.h5ad", False), 4, num_workers=2))


@json_step
def grid():
    written = xarray.DataArray(X, {"time": np.arange(len(X))}, ("time", "place"), name="x")
    written.to_netcdf("grid.nc", engine="netcdf4")
    with xarray.open_dataset("grid.nc", engine="netcdf4", cache=False) as opened:
        assert opened["x"][1].values.tolist() == [1, -1]  # The parent has used the handle.
        rows = WithPid(opened["x"], lambda x, i: {"x": x[i].values, "label": x.time[i].item()})
        return summary(SafeDataLoader(rows, 4))
