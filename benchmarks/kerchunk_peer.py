"""The best other way to read an HDF5 file at a URL: kerchunk's index, read by zarr."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

_REQUESTS_AT_ONCE = 32


class Kerchunk:
    """Reads a batch at a time. The index is made from a local copy, which is not timed."""

    def __init__(self, folder: Path, url: str) -> None:
        from kerchunk.hdf import SingleHdf5ToZarr

        with (folder / "0.h5").open("rb") as file:
            self.references = SingleHdf5ToZarr(file, f"{url}/0.h5").translate()

    @cached_property
    def arrays(self) -> tuple[Any, np.ndarray]:
        import fsspec
        import zarr

        zarr.config.set({"async.concurrency": _REQUESTS_AT_ONCE})
        options = {"remote_protocol": "http", "remote_options": {"asynchronous": True}}
        files = fsspec.filesystem("reference", fo=self.references, asynchronous=True, **options)
        group: Any = zarr.open_group(zarr.storage.FsspecStore(files, True, ""), mode="r")
        return group["x"], group["y"][:]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        x, y = self.arrays
        return [{"x": a, "y": b} for a, b in zip(x.oindex[indices], y[indices], strict=True)]
