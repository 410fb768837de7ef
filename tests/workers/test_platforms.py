"""The path of macOS and Windows. On Linux, what they lack is taken away from every process."""

import json
import os
import sys

import pytest

SITECUSTOMIZE = """
import builtins, fcntl, mmap, os, select, socket, sys

# The Linux builds of these libraries insist on these calls.
kept = {("torch", "register_at_fork"): os.register_at_fork, ("asyncio", "sysconf"): os.sysconf}

def for_those_alone(name):
    caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
    if (caller, name) in kept:
        return kept[caller, name]
    raise AttributeError(f"module 'os' has no attribute {name!r}")

os.__getattr__ = for_those_alone

for module, names in {
    os: "memfd_create sched_getaffinity sched_setaffinity posix_fallocate posix_fadvise fork "
    "register_at_fork pread preadv pwrite sysconf",
    socket: "send_fds recv_fds",
    fcntl: "ioctl lockf",
    select: "epoll poll",
    mmap: "MADV_REMOVE MAP_POPULATE",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.pop("selectors", None)  # It has already looked for poll().

def refuse_proc(path):
    if isinstance(path, (str, os.PathLike)) and str(path).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(2, "No such file or directory", path)

sys.addaudithook(lambda event, args: event in ("open", "os.listdir") and refuse_proc(args[0]))
readlink = os.readlink
os.readlink = lambda path, **options: refuse_proc(path) or readlink(path, **options)

# Only the package is told of another system: the other libraries must load their Linux builds.
other_sys = type(sys)("sys")
other_sys.platform, other_sys.__getattr__ = "darwin", lambda name: getattr(sys, name)

def importing(name, globals=None, *args, stock=builtins.__import__, **options):
    ours = name == "sys" and (globals or {}).get("__name__", "").startswith("tango_safeloader")
    return other_sys if ours else stock(name, globals, *args, **options)

builtins.__import__ = importing

# On Windows a child does not inherit a socket. It asks the parent, and must know its authkey.
from multiprocessing import reduction, resource_sharer

reduction.register(socket.socket, lambda end: (
    reduction._rebuild_socket,
    (resource_sharer.DupFd(end.fileno()), end.family, end.type, end.proto),
))
"""
STEP = """
import json, os, pathlib, random
import h5py, numpy as np, torch
from tango_safeloader import HDF5Dataset, SafeDataLoader, safeloader_step

def facts():
    linux = hasattr(os, "memfd_create") or hasattr(os, "sched_getaffinity")
    return {"pid": os.getpid(), "linux": linux}

def columns(batches):
    return {key: [v for batch in batches for v in batch[key].tolist()] for key in batches[0]}

def hdf5():
    images = np.random.default_rng(0).integers(256, size=(64, 256, 256), dtype="uint8")
    with h5py.File("scans.h5", "w") as file:
        file.create_dataset("images", data=images, chunks=(4, 256, 256), compression="gzip")
        file["rows"] = np.arange(64)
    draw = lambda item: {
        **item, **facts(), "noise": random.random() + np.random.rand() + torch.rand(()).item()
    }
    dataset = HDF5Dataset("scans.h5", {"image": "images", "row": "rows"}, transform=draw)
    seen = {}
    for workers in (0, 2):
        loader = SafeDataLoader(
            dataset, 16, shuffle=True, seed=1, num_workers=workers, persistent_workers=True
        )
        seen[workers] = []
        for _ in range(2):
            batches = list(loader)  # A megabyte each, far more than a socket holds.
            for batch in batches:
                batch["right"] = (batch.pop("image").numpy() == images[batch["row"]]).all((1, 2))
            seen[workers].append(columns(batches))
    return {"epochs": seen, "method": loader.start_method}

def handles():
    np.save("numbers.npy", np.arange(8))
    pathlib.Path("bytes.bin").write_bytes(bytes(range(8)))

    class Stores(torch.utils.data.Dataset):
        def __init__(self):
            self.rows, self.file = h5py.File("scans.h5")["rows"], open("bytes.bin", "rb")
            self.mapped, self.large = np.load("numbers.npy", mmap_mode="r"), np.arange(1 << 20)

        def __len__(self):
            return 8

        def __getitem__(self, i):
            self.file.seek(i)
            values = [self.rows[i], self.file.read(1)[0], self.mapped[i], self.large[i]]
            return {"values": np.array(values), **facts()}

    return columns(list(SafeDataLoader(Stores(), 2, num_workers=2)))

@safeloader_step()
def load():
    automatic = SafeDataLoader(range(4), num_workers="auto").num_workers
    seen = {"parent": facts(), "auto": automatic, "hdf5": hdf5(), "handles": handles()}
    pathlib.Path("seen.json").write_text(json.dumps(seen))
"""


@pytest.fixture
def seen(project):
    if sys.platform == "linux":
        project.write("sitecustomize.py", SITECUSTOMIZE)
    project.write("load_step.py", STEP)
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
    output = project.python(
        """
        import os, psutil, torch, toy
        from tango_safeloader import SafeDataLoader

        dataset = toy.Calls(lambda index: torch.full((500_000,), hasattr(os, "memfd_create")))
        batch = next(iter(SafeDataLoader(dataset, num_workers=1)))
        for region in psutil.Process().memory_maps(grouped=False):
            start, end = (int(address, 16) for address in region.addr.split("-"))
            if start <= batch.data_ptr() < end:
                print(batch.any().item(), region.path)
        """
    )
    assert "False /memfd:tango_safeloader" in output
