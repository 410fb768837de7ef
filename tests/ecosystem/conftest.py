"""These tests need the `ecosystem` extra. `make test-ecosystem` installs it and runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from tango.format import JsonFormat

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """The path of an HDF5 file of 32 rows, in which row i of "x" is [i, -i]."""
    path = tmp_path_factory.mktemp("table") / "table.h5"
    with h5py.File(path, "w") as file:
        file["x"] = np.outer(np.arange(32), [1, -1]).astype("float32")
    return str(path)


@pytest.fixture(scope="session")
def run_program(tmp_path_factory):
    """Runs steps from one module of `programs/` under the real `tango run`.

    It returns a function from a step's name to its result, so a failed step fails only its tests.
    """

    def run(module, **steps):
        folder = tmp_path_factory.mktemp(module)
        (folder / "config.json").write_text(json.dumps({"steps": steps}))
        command = [sys.executable, "-m", "tango", "run", "config.json", "-w", "workspace"]
        done = subprocess.run(
            [*command, "--name", "test", "-i", "tango_safeloader", "-i", module],
            cwd=folder,
            env={
                **os.environ,
                "PYTHONPATH": str(PROGRAMS),
                "HF_HOME": str(folder / "huggingface"),
                "HF_HUB_OFFLINE": "1",
                "CUDA_VISIBLE_DEVICES": "",
                "MASTER_ADDR": "127.0.0.1",
                "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=540,
        )

        def result(step):
            cached = folder / "workspace" / "runs" / "test" / step
            if not (cached / "data.json").exists():
                pytest.fail(f"{step} has no result:\n{done.stdout}", pytrace=False)
            return JsonFormat().read(cached)

        return result

    return run
