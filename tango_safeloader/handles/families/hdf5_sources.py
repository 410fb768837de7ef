"""The files that a virtual dataset reads."""

import os
from typing import Any

import h5py

from tango_safeloader.errors import HandleError
from tango_safeloader.handles.families import hdf5_files


def source_files(dataset: h5py.Dataset) -> list[str]:
    """The other files that a virtual dataset reads, looked for as HDF5 does."""
    folder = os.path.dirname(dataset.file.filename)
    names = {source.file_name for source in dataset.virtual_sources()} - {"."}
    found = (filter(os.path.exists, (os.path.join(folder, name), name)) for name in sorted(names))
    return [os.path.abspath(path) for paths in found if (path := next(paths, None))]


def check_sources(obj: Any) -> None:
    """HDF5 may put fill values in place of a virtual dataset's source that it cannot open."""
    if not (isinstance(obj, h5py.Dataset) and obj.is_virtual):
        return
    if obj.file.driver == "fileobj":
        raise HandleError(
            f"The virtual dataset {obj.name} cannot reach its sources while its file is open for "
            "writing. Close the file, and open it with mode 'r'."
        )
    for path in source_files(obj):
        if not hdf5_files.can_follow(obj.file, path):
            raise HandleError(
                f"{path}, a source of the virtual dataset {obj.name}, is open for writing in "
                "another process, or is corrupt. Close it before the workers start."
            )
