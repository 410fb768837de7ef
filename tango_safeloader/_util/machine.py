"""What this process may really use of the machine: CPUs, memory, descriptors, file systems."""

import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Each launcher's variables for the number of its processes on this machine, and in the whole job.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),
    ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS"),
    ("SLURM_NTASKS_PER_NODE", "SLURM_NTASKS"),
)
_REMOTE_FILE_SYSTEMS = ("fuse", "nfs", "cifs", "smb", "9p", "virtiofs", "drvfs", "vboxsf", "davfs")
_LOCAL_FILE_SYSTEMS = (
    *("", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs"),
    *("tmpfs", "ramfs", "rootfs", "overlay"),
)
_UNKNOWN_MEMORY = 4 << 30
STEPS_AT_ONCE = "TANGO_SAFELOADER_STEPS_AT_ONCE"
"""The variable by which ``tango run -j`` tells each step how many share the machine."""

_local_devices: dict[int, bool] = {}


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")  # Not imported: _hdf5 uses this module.
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def local_ranks() -> int:
    """How many ranks of this job are on this machine. Tango's ``device_count`` puts all here."""
    tasks, all_tasks = _launched_tasks()
    stated = _environment_count("LOCAL_WORLD_SIZE")
    if stated is None:
        return tasks * max(1, rank_and_world_size()[1] // all_tasks)
    return max(stated, tasks)


def usable_cpus(root: Path = Path("/")) -> int:
    """This rank's share of the CPUs that affinity, cgroups and Slurm allow."""
    total = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    machine = [total, *_cpu_limits(root), _environment_count("SLURM_CPUS_ON_NODE") or total]
    # srun and mpirun may bind each task to CPUs of its own. Ranks that a task starts share them.
    task = min(allowed, _environment_count("SLURM_CPUS_PER_TASK") or allowed)
    ranks = local_ranks()
    return max(1, min(task // math.ceil(ranks / _launched_tasks()[0]), min(machine) // ranks))


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this machine's ranks can still use, within their container or job."""
    meminfo = re.search(r"MemAvailable:\s+(\d+)", _read(root / "proc/meminfo"))
    limits = [int(meminfo[1]) * 1024 if meminfo else _physical_memory() // 2]
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit) - _memory_held(folder))
    if stated := _slurm_memory():
        own = re.search(r"RssAnon:\s+(\d+)", _read(root / "proc/self/status"))
        limits.append(stated - (int(own[1]) * 1024 * local_ranks() if own else 0))
    return max(0, min(limits))


def memory_share() -> int:
    """This process's part of ``available_memory``, beside other ranks and other steps."""
    return available_memory() // local_ranks() // (_environment_count(STEPS_AT_ONCE) or 1)


def descriptor_limit() -> int:
    if sys.platform == "win32":
        return 512
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit if limit > 0 else sys.maxsize


def has_stable_inodes(path: str, root: Path = Path("/")) -> bool:
    """False on FUSE and network file systems, where an unchanged file may get a new number."""
    return not _file_system_of(path, root).startswith(_REMOTE_FILE_SYSTEMS)


def is_local(path: str, device: int) -> bool:
    """Whether a file is on a disk of this machine's own. Only Linux tells of any that is not."""
    if device not in _local_devices:
        _local_devices[device] = _file_system_of(path, Path("/")) in _LOCAL_FILE_SYSTEMS
    return _local_devices[device]


def _file_system_of(path: str, root: Path) -> str:
    path, found = os.path.realpath(path), ("", "")
    for line in _read(root / "proc/self/mounts").splitlines():
        _, escaped, kind, *_ = line.split(" ")
        mount = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
        if Path(path).is_relative_to(mount) and len(mount) >= len(found[0]):
            found = mount, kind
    return found[1]


def _slurm_memory() -> int | None:
    """What Slurm has given this job on this machine. By default no cgroup shows that limit."""
    cpus = _environment_count("SLURM_CPUS_ON_NODE") or 1
    stated = _environment_count("SLURM_MEM_PER_NODE")
    megabytes = stated or (_environment_count("SLURM_MEM_PER_CPU") or 0) * cpus
    return megabytes << 20 if megabytes else None


def _launched_tasks() -> tuple[int, int]:
    """How many processes srun or mpirun started on this machine, and in all."""
    for here, everywhere in _LAUNCHERS:
        if tasks := _environment_count(here):
            return tasks, _environment_count(everywhere) or max(tasks, rank_and_world_size()[1])
    return 1, 1


def _environment_count(name: str) -> int | None:
    """Slurm may give one for each node: "4(x2),3" is 4 on the first two, and 3 on the third."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(name, ""))
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return counts[min(int(node) if node.isdigit() else 0, len(counts) - 1)] if counts else None


def _cpu_limits(root: Path) -> Iterator[int]:
    for folder in _cgroup_folders(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        quota = _read(folder / "cpu.max").split() or [_read(folder / name) for name in names]
        if all(value.isdigit() for value in quota):
            yield math.ceil(int(quota[0]) / int(quota[1]))
    for folder in _cgroup_folders(root, "cpuset"):
        listed = _read(folder / "cpuset.cpus.effective") or _read(folder / "cpuset.effective_cpus")
        if spans := re.findall(r"(\d+)(?:-(\d+))?", listed):
            yield sum(int(last or first) - int(first) + 1 for first, last in spans)


def _memory_held(cgroup: Path) -> int:
    """The bytes that cannot be reclaimed. Cached files can; shared memory, though cache, cannot."""
    lines = re.findall(r"^(?:total_)?(\w+) (\d+)", _read(cgroup / "memory.stat"), re.M)
    stat = Counter({name: int(size) for name, size in lines})  # Version 1 lists its totals last.
    # Older kernels list no shmem. It is then the part of the cache that is not on the file lists.
    shared = stat.get("shmem", max(0, stat["cache"] - stat["active_file"] - stat["inactive_file"]))
    return stat["anon"] + stat["rss"] + shared


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in version 1 or 2: a limit on any of them binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _physical_memory() -> int:
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _UNKNOWN_MEMORY


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
