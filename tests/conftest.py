import gc
import os
import sys
import time

import h5py
import hdf5plugin  # noqa: F401  (Before netCDF4, whose Blosc filter HDF5 would otherwise take.)
import numpy as np
import psutil
import pytest
from harness import Project, common_environment
from warm_start import WarmStart

# Without keys and an endpoint, an AWS client would ask a metadata address and the real service.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL="http://127.0.0.1:9")
os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "project" in item.fixturenames:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # The leak checks collect often, and need not look at the libraries each time.


@pytest.fixture(autouse=True)
def private_settings(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("TANGO_SAFELOADER_NUM_WORKERS", raising=False)


@pytest.fixture(scope="session")
def warm_starts():
    if sys.platform == "linux" and "TEST_COLD_START" not in os.environ:
        Project.warm_starts = [WarmStart(common_environment()) for _ in range(2)]
    yield
    while Project.warm_starts:
        Project.warm_starts.pop().close()


@pytest.fixture
def project(tmp_path, request, warm_starts):
    """An empty folder in which to run real commands. They must leave nothing behind."""
    project = Project(tmp_path, request.path.parent / "programs")
    yield project
    project.assert_nothing_left()


@pytest.fixture
def rows_file(tmp_path):
    """Forty rows, where x[i] is [i, i, i] and y[i] is i % 2."""
    path = tmp_path / "rows.h5"
    with h5py.File(path, "w") as file:
        file["x"] = np.arange(40, dtype="float32").repeat(3).reshape(40, 3)
        file["y"] = np.arange(40) % 2
    return path


def resources():
    """Without the fork server and its socket, which the first test to need them leaves for all."""
    from tango_safeloader._workers.start.clean.server_client import _server

    me = psutil.Process()
    held = {"workers": set(), "descriptors": me.num_fds() if os.name == "posix" else 0}
    held["descriptors"] -= _server._control is not None
    for child in me.children(recursive=True):
        try:
            command = " ".join(child.cmdline())
            helper = "clean.fork_server" in command or "resource_tracker" in command
            if not (helper and child.ppid() == me.pid):
                held["workers"].add(child.pid)
        except psutil.NoSuchProcess:
            pass
    if sys.platform == "linux":
        with open("/proc/self/maps") as maps:
            held["shared"] = sum("/memfd:" in line or "/dev/shm" in line for line in maps)
    return held


@pytest.fixture
def no_leaks():
    """Afterwards a new loader works, and no process, descriptor or shared memory is left."""
    from multiprocessing import resource_tracker, sharedctypes

    from tango_safeloader import SafeDataLoader

    def new_loader_works():
        assert [b.item() for b in SafeDataLoader(range(4), num_workers=2)] == [0, 1, 2, 3]

    sharedctypes.RawValue("i")  # multiprocessing keeps its first heap, and its tracker, for good.
    if os.name == "posix":
        resource_tracker.ensure_running()
    new_loader_works()
    gc.collect()
    before = resources()
    yield
    new_loader_works()

    def settled(now):
        return all(now[name] <= before[name] for name in before)

    for _ in range(50):
        gc.collect()
        if settled(resources()):
            return
        time.sleep(0.1)
    assert resources() == before
