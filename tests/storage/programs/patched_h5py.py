"""A plugin for pytest, which has h5py's own tests run as a worker's code does."""

from pathlib import Path

from tango_safeloader._hdf5 import worker_setup
from tango_safeloader._hdf5.io import file_version

setup = worker_setup.for_workers(True)
setup()
find, found = file_version.find, []


def find_and_wait(path, wait, *held):
    """Those tests read what they have just written, which a worker would leave to h5py."""
    found.append((version := find(path, True, *held)).number)
    return version


file_version.find = find_and_wait


def pytest_sessionfinish():
    Path("openings.txt").write_text(str(sum(map(bool, found))))
