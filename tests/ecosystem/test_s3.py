"""s3fs, against a bucket on loopback."""

import sys

import h5py
import numpy as np
import pytest
from harness import ROOT

sys.path.append(str(ROOT))
from benchmarks.simulated.object_store import served
from tango_safeloader import HDF5Dataset, SafeDataLoader


def test_a_glob_of_objects_in_workers_and_one_that_changes(tmp_path, monkeypatch):
    def write(name, first):
        with h5py.File(tmp_path / "bucket" / name, "w") as file:
            file["x"] = np.arange(first, first + 50).repeat(4096).reshape(50, -1)

    (tmp_path / "bucket").mkdir()
    write("a.h5", 0)
    write("b.h5", 50)
    with served(tmp_path, password="dummy-id") as (url, _):
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "other")
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("TANGO_SAFELOADER_CACHE", str(tmp_path / "cache"))
        options = {"key": "dummy-id", "secret": "dummy-secret", "endpoint_url": url}
        dataset = HDF5Dataset("s3://bucket/*.h5", "x", storage_options=options)
        loader = SafeDataLoader(dataset, 8, sampler=range(80), num_workers=2)
        assert [row for batch in loader for row in batch["x"][:, -1].tolist()] == list(range(80))
        write("b.h5", 0)
        with pytest.raises(OSError, match=r"s3://bucket/b\.h5 has changed"):
            dataset[99]
        with pytest.raises(FileNotFoundError, match=r"no object s3://bucket/c\.h5"):
            HDF5Dataset("s3://bucket/c.h5", "x", storage_options=options)
        with pytest.raises(ValueError, match=r"Cannot read s3://bucket/a\.h5: PermissionError"):
            HDF5Dataset("s3://bucket/a.h5", "x", storage_options={"endpoint_url": url})
