"""Backed AnnData, and xarray over netCDF."""

import pytest

STEPS = {
    "anndata_dense": {"type": "cells", "sparse": False, "num_workers": 2},
    "anndata_sparse": {"type": "cells", "sparse": True, "num_workers": 2},
    "anndata_in_a_stock_step": {"type": "cells_unchanged"},
    "xarray": {"type": "grid", "num_workers": 2},
}


@pytest.fixture(scope="module")
def result(run_program):
    return run_program("array_steps", **STEPS)


@pytest.mark.parametrize("step", STEPS)
def test_workers_read_the_rows_from_the_file(result, step):
    rows = list(range(32))
    assert result(step) == {"x": [[i, -i] for i in rows], "label": rows, "workers": 2}
