"""What this process may really use of the machine: CPUs, memory and descriptors."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_LOCAL_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_UNKNOWN_MEMORY = 4 << 30


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")  # Not imported: storage/ uses this module.
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def local_ranks() -> int:
    """How many ranks of this job are on this machine. Tango's ``device_count`` puts all here."""
    counts = filter(None, map(_environment_count, _LOCAL_RANK_COUNTS))
    return next(counts, rank_and_world_size()[1])


def usable_cpus(root: Path = Path("/")) -> int:
    """This rank's share of the CPUs that affinity, cgroups and Slurm allow."""
    total = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    machine = [total, *_cpu_quotas(root), _environment_count("SLURM_CPUS_ON_NODE") or total]
    task = min(allowed, _environment_count("SLURM_CPUS_PER_TASK") or allowed)
    # Ranks that srun starts are tasks, each with CPUs of its own. Other ranks share one task's.
    own_task = (_environment_count("SLURM_NTASKS_PER_NODE") or 1) >= local_ranks()
    return max(1, min(task if own_task else task // local_ranks(), min(machine) // local_ranks()))


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this machine's ranks can still use, within their container's limit."""
    meminfo = re.search(r"MemAvailable:\s+(\d+)", _read(root / "proc/meminfo"))
    limits = [int(meminfo[1]) * 1024 if meminfo else _physical_memory() // 2]
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # Page cache counts as usage, but gives way.
            held = re.findall(
                r"^(?:anon|total_rss|(?:total_)?shmem) (\d+)", _read(folder / "memory.stat"), re.M
            )
            limits.append(int(limit) - sum(map(int, held)))
    return max(0, min(limits))


def descriptor_limit() -> int:
    if sys.platform == "win32":
        return 512
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit if limit > 0 else sys.maxsize


def _environment_count(name: str) -> int | None:
    match = re.match(r"\d+", os.environ.get(name, ""))  # Slurm writes "4(x2)".
    return int(match[0]) if match else None


def _cpu_quotas(root: Path) -> Iterator[int]:
    for folder in _cgroup_folders(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        quota = _read(folder / "cpu.max").split() or [_read(folder / name) for name in names]
        if all(value.isdigit() for value in quota):
            yield math.ceil(int(quota[0]) / int(quota[1]))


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
