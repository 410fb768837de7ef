"""What "auto" makes of a machine. The cgroup files are real ones, in a folder of the test's own."""

import os
import sys

import pytest

from tango_safeloader._util.machine import available_memory, has_stable_inodes, usable_cpus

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


@pytest.mark.parametrize(
    "stat",
    [
        "rss 1\nshmem 1\ncache 1\ntotal_cache 3100\ntotal_rss 900\ntotal_shmem 100",
        "total_cache 3100\ntotal_rss 900\ntotal_inactive_file 1000\ntotal_active_file 2000",
    ],
)
def test_shared_memory_counts_once_under_cgroup_version_1(tmp_path, stat):
    files = {
        "proc/meminfo": "MemAvailable:   1000 kB",
        "proc/self/cgroup": "4:memory:/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
        "sys/fs/cgroup/memory/memory.stat": stat,
    }
    assert available_memory(machine(tmp_path, files)) == 4000


@pytest.mark.parametrize(
    ("variables", "megabytes"),
    [
        ({"SLURM_MEM_PER_NODE": "900"}, 800),
        ({"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "4"}, 300),
        ({"SLURM_MEM_PER_NODE": "0"}, 2000),
    ],
)
def test_memory_is_what_slurm_has_left_of_the_jobs(tmp_path, monkeypatch, variables, megabytes):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    files = {"proc/meminfo": "MemAvailable: 2048000 kB", "proc/self/status": "RssAnon: 102400 kB"}
    assert available_memory(machine(tmp_path, files)) == megabytes << 20


def test_steps_that_run_at_once_share_the_budget(project):
    config = project.config(**{name: {"type": "budget", "name": name} for name in "abc"})
    project.add("budget_step.py")
    project.tango(
        config, "-i", "budget_step", "-w", "space", "-j", "2", env={"SLURM_MEM_PER_NODE": "2048"}
    )
    budgets = [int(path.read_text()) >> 20 for path in project.folder.glob("*.budget")]
    assert len(budgets) == 3 and all(128 < budget < 256 for budget in budgets)


def srun(tasks, **more):
    return {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_CPUS_ON_NODE": 48, **more}


@pytest.mark.parametrize(
    ("variables", "bound_to", "cpuset", "expected"),
    [
        (srun("4", SLURM_CPUS_PER_TASK=12), 12, "", 12),
        (srun("4", SLURM_CPUS_PER_TASK=6), 48, "", 6),
        (srun("4(x2),3", SLURM_NODEID=1), 48, "", 12),
        (srun("4(x2),3", SLURM_NODEID=2), 48, "", 16),
        (srun("1(x2)", SLURM_CPUS_PER_TASK=24, LOCAL_WORLD_SIZE=4), 24, "", 6),
        (srun("4", SLURM_CPUS_PER_TASK=12, LOCAL_WORLD_SIZE=4), 12, "", 12),
        ({"SLURM_TASKS_PER_NODE": 4, "SLURM_CPUS_ON_NODE": 48}, 48, "", 48),  # sbatch alone.
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 16, "", 16),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 32, "", 16),  # Bound to a socket.
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 64, "", 16),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 12, "0-7,32-34,40", 3),
        ({"MPI_LOCALNRANKS": 8}, 8, "", 8),
    ],
)
def test_a_launcher_on_a_machine_of_64_cpus(
    tmp_path, monkeypatch, variables, bound_to, cpuset, expected
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(bound_to))
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpuset.cpus.effective": cpuset}
    assert usable_cpus(machine(tmp_path, files)) == expected


def test_the_nearest_mount_says_whether_inodes_are_stable(tmp_path):
    mounts = "a / ext4 rw 0 0\nb /my\\040data fuse.sshfs rw 0 0\nc /my\\040data/local xfs rw 0 0"
    root = machine(tmp_path, {"proc/self/mounts": mounts})
    paths = ["/my data/a.h5", "/my data/local/a.h5", "/my database"]
    assert [has_stable_inodes(path, root) for path in paths] == [False, True, True]
