import os

import pytest

from tango_safeloader._hdf5.io import pace
from tango_safeloader._util import machine


@pytest.fixture(autouse=True)
def _own_cache_and_paces(tmp_path, monkeypatch):
    monkeypatch.setenv("TANGO_SAFELOADER_CACHE", str(tmp_path / "remote cache"))
    yield
    pace.slow.clear()
    pace._paces.clear()


@pytest.fixture
def as_on_a_mount(tmp_path, monkeypatch):
    """Files are read by position, and ahead, though they are on the local disk."""
    monkeypatch.setitem(machine._local_devices, os.stat(tmp_path).st_dev, False)
    monkeypatch.setattr(pace, "_SLOW_SECONDS", -1)
    monkeypatch.setattr(pace, "_TRIAL_EVERY", float("inf"))  # A trial read is not made ahead.
