"""The path of macOS and Windows. On Linux, what they lack is taken away from every process."""

import json
import os
import sys

import pytest


@pytest.fixture
def seen(project):
    if sys.platform == "linux":
        project.add("without_linux.py").rename(project.folder / "sitecustomize.py")
    project.add("load_step.py")
    command = (sys.executable, "-m", "tango", "run", project.config(load={"type": "load"}))
    project.run(*command, "-i", "tango_safeloader", "-i", "load_step")
    return json.loads((project.folder / "seen.json").read_text())


def test_spawned_workers_need_nothing_that_only_linux_has(seen):
    assert not seen["parent"]["linux"]
    assert seen["hdf5"]["method"] == "spawn"
    assert 1 <= seen["auto"] <= os.cpu_count()

    in_process, with_workers = seen["hdf5"]["epochs"]["0"], seen["hdf5"]["epochs"]["2"]
    for read in (*with_workers, seen["handles"]):
        assert len(set(read["pid"]) - {seen["parent"]["pid"]}) == 2
        assert not any(read["linux"])

    assert seen["handles"]["values"] == [[i] * 4 for i in range(8)]
    assert with_workers[0]["row"] != with_workers[1]["row"]
    for epoch, expected in zip(with_workers, in_process, strict=True):
        assert sorted(epoch["row"]) == list(range(64)) and all(epoch["right"])
        assert len(set(epoch["noise"])) == 64
        assert (epoch["row"], epoch["noise"]) == (expected["row"], expected["noise"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_shared_by_a_python_built_without_memfd_create(project):
    """As conda's are."""
    project.write("sitecustomize.py", "import os; vars(os).pop('memfd_create', None)")
    output = project.script("batch_region.py")
    assert "False /memfd:tango_safeloader" in output
