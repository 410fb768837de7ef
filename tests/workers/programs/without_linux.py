import builtins
import fcntl
import mmap
import os
import select
import socket
import sys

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
from multiprocessing import reduction, resource_sharer  # noqa: E402

reduction.register(
    socket.socket,
    lambda end: (
        reduction._rebuild_socket,
        (resource_sharer.DupFd(end.fileno()), end.family, end.type, end.proto),
    ),
)
