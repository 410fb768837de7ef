"""What "auto" makes of a machine. The cgroup files are real ones, in a folder of the test's own."""

import os
import sys

import pytest

from tango_safeloader.machine import available_memory, usable_cpus

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs"
)


@pytest.fixture(autouse=True)
def two_cpus(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM", "LOCAL_WORLD", "OMPI"))]:
        monkeypatch.delenv(name)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])
    yield
    os.sched_setaffinity(0, allowed)


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_affinity(tmp_path):
    assert usable_cpus(tmp_path) == 2
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    assert usable_cpus(tmp_path) == 1


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/job/task", {"job/task/cpu.max": "max 100000"}, 2),
        ("0::/job/task", {"job/task/cpu.max": "max 100000", "job/cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": "100", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("3:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 2),
    ],
)
def test_cgroup_quotas(tmp_path, cgroup, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert usable_cpus(machine(tmp_path, {"proc/self/cgroup": cgroup, **files})) == expected


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_CPUS_PER_TASK": "1"},
        {"SLURM_CPUS_ON_NODE": "2", "SLURM_NTASKS_PER_NODE": "2(x3)"},
        {"LOCAL_WORLD_SIZE": "2"},
        {"LOCAL_WORLD_SIZE": "8"},
    ],
)
def test_slurm_and_local_ranks(tmp_path, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert usable_cpus(tmp_path) == 1


def test_memory_is_what_the_container_has_left(tmp_path):
    files = {"proc/meminfo": "MemAvailable:   1000 kB", "proc/self/cgroup": "0::/"}
    assert available_memory(machine(tmp_path, files)) == 1_024_000
    limit = {
        "sys/fs/cgroup/memory.max": "5000",
        "sys/fs/cgroup/memory.stat": "anon 900\nfile 3000\nshmem 100",
    }
    assert available_memory(machine(tmp_path, limit)) == 4000
