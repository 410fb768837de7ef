"""Each fault gives the right data or an error that names its cause, and leaves nothing behind."""

import ctypes
import logging
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings

import h5py
import numpy as np
import psutil
import pytest
import torch
import toy
from harness import wait_until

from tango_safeloader import HDF5Dataset, SafeDataLoader, UnpicklableError, get_context, lazy
from tango_safeloader._util.errors import HandleError, WorkerError

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and /proc"),
    pytest.mark.usefixtures("no_leaks"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def values(loader):
    return [batch.item() for batch in loader]


def fork_server():
    children = psutil.Process().children()
    (server,) = [child for child in children if "clean.fork_server" in " ".join(child.cmdline())]
    return server


def kill(process):
    process.kill()
    wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("method", "size"), [("forkserver", 1), ("forkserver", 10**7), ("spawn", 10**7)]
)
@pytest.mark.slow
def test_a_worker_fails_while_unpickling(method, size):
    class Fussy:
        def __reduce__(self):
            return __import__, ("a_module_that_workers_lack",)

    dataset = toy.Calls(int, fussy=Fussy(), ballast="x" * size)
    with pytest.raises(
        WorkerError, match=r"(?s)could not start:\nTraceback.*a_module_that_workers"
    ):
        list(SafeDataLoader(dataset, num_workers=2, start_method=method))


def test_a_worker_dies_while_unpickling_for_a_plain_loader():
    class Fatal:
        def __reduce__(self):
            return os._exit, (3,)

    dataset = toy.Calls(int, fatal=Fatal(), ballast="x" * 10**7)
    with pytest.raises(RuntimeError) as caught:
        list(
            torch.utils.data.DataLoader(
                dataset, num_workers=1, multiprocessing_context=get_context()
            )
        )
    assert "with code 3" in str(caught.value)


@pytest.mark.parametrize("method", ["forkserver", "fork"])
@pytest.mark.slow
def test_a_batch_cannot_be_pickled(method):
    dataset = toy.Calls(lambda index: {"x": index, "rows": (i for i in ())})
    batches = iter(SafeDataLoader(dataset, num_workers=2, start_method=method))
    with pytest.raises(
        UnpicklableError, match=r"(?s)back from .* worker.*batch\['rows'\]\[0\] +generator"
    ):
        next(batches)
    with pytest.raises(UnpicklableError):
        next(batches)


@pytest.mark.slow
def test_a_batch_cannot_be_unpickled():
    class Spoiled:
        def __reduce__(self):
            return int, ("spoiled",)

    with pytest.raises(WorkerError, match=r"cannot be unpickled.*spoiled"):
        list(SafeDataLoader(toy.Calls(lambda _: {"x": Spoiled()}), num_workers=1))


@pytest.mark.slow
def test_an_error_in_the_dataset_carries_its_traceback_and_ends_the_workers():
    def reciprocal(index):
        return 1 / (index - 3)

    try:
        list(SafeDataLoader(toy.Calls(reciprocal), num_workers=2))
    except ZeroDivisionError as error:
        text = str(error)
    assert "return 1 / (index - 3)" in text
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("method", ["forkserver", "spawn", "fork", "auto"])
@pytest.mark.slow
def test_a_worker_segfaults(method):
    def crash_here(index):
        return ctypes.string_at(0) if index == 3 else index

    with pytest.raises(WorkerError, match=r"(?s)worker 1 .* killed by SIGSEGV.*in crash_here"):
        list(SafeDataLoader(toy.Calls(crash_here), num_workers=2, start_method=method))


@pytest.mark.slow
def test_a_timeout_shows_where_the_worker_is_stuck():
    def stuck_here(index):
        return time.sleep(600) if index else index

    batches = iter(SafeDataLoader(toy.Calls(stuck_here), num_workers=1, timeout=5))
    next(batches)
    with pytest.raises(WorkerError, match=r"(?s)timed out.*Worker 0.*in stuck_here"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_stop_iteration_in_a_dataset_does_not_end_the_epoch(workers):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(SafeDataLoader(toy.Calls(lambda _: next(iter(()))), num_workers=workers))


def test_a_failed_worker_init_fn_fails_every_epoch():
    options = {"num_workers": 1, "persistent_workers": True}
    loader = SafeDataLoader(range(4), worker_init_fn=lambda _: 1 / 0, **options)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            list(loader)


def test_a_worker_is_killed_while_the_other_is_busy():
    def item(index):
        return os.getpid() if index == 0 else time.sleep(600)

    batches = iter(SafeDataLoader(toy.Calls(item), num_workers=2))
    os.kill(next(batches).item(), signal.SIGKILL)
    with pytest.raises(WorkerError, match=r"worker 0 .* killed by SIGKILL.*memory"):
        next(batches)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_the_fork_server_is_killed_between_epochs_or_within_one(persistent):
    loader = SafeDataLoader(
        range(20), num_workers=2, persistent_workers=persistent, start_method="forkserver"
    )
    assert values(loader) == list(range(20))
    kill(fork_server())
    assert values(loader) == list(range(20))
    if not persistent:
        batches = iter(loader)
        kill(fork_server())
        assert values(batches) == list(range(20))


@pytest.mark.slow
def test_a_persistent_worker_is_killed_between_epochs():
    loader = SafeDataLoader(
        toy.Calls(lambda _: os.getpid()), num_workers=2, persistent_workers=True
    )
    first = set(values(loader))
    assert set(values(loader)) == first
    kill(psutil.Process(min(first)))
    assert len(set(values(loader)) - first) == 2


def replace(path):
    copy = shutil.copy(path, f"{path}.new")
    os.replace(copy, path)


def corrupt(path):
    with open(path, "r+b") as file:
        file.write(bytes(600))


@pytest.mark.parametrize("holder", ["open", "lazy", "HDF5Dataset"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.remove, "deleted or replaced|No such file"),
        (replace, "replaced"),
        (lambda path: os.truncate(path, 700), "truncated"),
        (corrupt, "signature"),
    ],
    ids=["deleted", "replaced", "truncated", "corrupt"],
)
@pytest.mark.slow
def test_the_file_is_damaged_between_epochs(rows_file, holder, damage, cause):
    if holder == "HDF5Dataset":
        dataset = HDF5Dataset(rows_file, "x")
    else:
        file = h5py.File(rows_file) if holder == "open" else lazy(h5py.File, rows_file)
        dataset = toy.Calls(lambda index: {"x": file["x"][index]}, 40)
    # A fork reads on from the parent's open file, as h5py does.
    method = "forkserver" if holder == "open" else "auto"
    loader = SafeDataLoader(dataset, 20, num_workers=2, start_method=method)
    assert [batch["x"][0, 0].item() for batch in loader] == [0, 20]
    damage(rows_file)
    with pytest.raises((UnpicklableError, HandleError), match=f"(?s)rows.h5.*({cause})"):
        list(loader)


@pytest.mark.slow
def test_an_epoch_is_abandoned_200_times():
    loader = SafeDataLoader(toy.Calls(lambda index: torch.full((50_000,), index)), num_workers=2)
    next(iter(loader))  # From its first epoch, a loader keeps the memory of its workers' cache.
    before = psutil.Process().num_fds()
    for _ in range(200):
        for index, batch in enumerate(loader):
            assert batch[0, -1] == index
            if index == 3:
                break
    del batch
    assert psutil.Process().num_fds() <= before
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("method", "name", "to_group"),
    [
        ("forkserver", "SIGINT", True),
        ("forkserver", "SIGINT", False),
        ("forkserver", "SIGTERM", False),
        ("forkserver", "SIGKILL", False),
        ("spawn", "SIGKILL", False),
        ("auto", "SIGINT", True),
        ("auto", "SIGKILL", False),
    ],
)
def test_a_signal_reaches_the_parent(project, method, name, to_group):
    def as_from_a_terminal():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    script = project.add("stuck_workers.py")
    process = project.start(sys.executable, script, method, preexec_fn=as_from_a_terminal)
    try:
        wait_until(lambda: len(list(project.folder.glob("pids/*"))) == 2)
    finally:
        (os.killpg if to_group else os.kill)(process.pid, getattr(signal, name))
    output = project.finish(process, fails=True)
    assert output.count("Traceback") == (name == "SIGINT")
    assert not list(project.temporary.iterdir())


def test_every_batch_is_kept_with_few_descriptors(project):
    assert "right 1200" in project.script("keeps_every_batch.py")


def test_dev_shm_is_full(project):
    fill = "mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero > /dev/shm/full"
    apart = ("unshare", "--user", "--map-root-user", "--mount", "sh", "-c")
    if not shutil.which("unshare") or subprocess.run([*apart, fill], timeout=30).returncode:
        pytest.skip("cannot make a mount namespace")
    script = project.add("keeps_every_batch.py")
    assert "right 1200" in project.run(*apart, f'{fill} && exec "$0" "$1"', sys.executable, script)


def test_nothing_of_ours_is_open_to_other_users():
    dataset = toy.Calls(lambda index: torch.ones(100_000), array=np.ones(100_000))
    listening_before = {c.fd for c in psutil.Process().net_connections("all")}
    batches = iter(SafeDataLoader(dataset, num_workers=2, start_method="forkserver"))
    next(batches), next(batches)  # One from each worker, so that both have started.
    server, segments = fork_server(), 0
    for process in (psutil.Process(), server, *server.children()):
        sockets = process.net_connections("all")
        if process.pid == os.getpid():
            sockets = [entry for entry in sockets if entry.fd not in listening_before]
        assert sockets
        assert not any(entry.laddr for entry in sockets)
        for entry in os.scandir(f"/proc/{process.pid}/fd"):
            target = os.readlink(entry.path) if os.path.exists(entry.path) else ""
            assert not target.startswith("/dev/shm/tango")
            if "memfd:tango_safeloader" in target:
                segments += 1
                assert os.stat(entry.path).st_mode & 0o077 == 0
    assert segments


@pytest.mark.parametrize("method", ["forkserver", "fork"])
@pytest.mark.slow
def test_logs_and_warnings_reach_the_parents_handlers_and_filters(caplog, method):
    def chatty(index):
        logging.getLogger("mine").info("row %d is 100%%", index)
        logging.getLogger("mine").debug("hidden")
        warnings.warn(f"odd row {index}", FutureWarning, stacklevel=1)
        return index

    loader = SafeDataLoader(toy.Calls(chatty, 2), num_workers=2, start_method=method)
    with caplog.at_level(logging.INFO, "mine"), pytest.warns(FutureWarning) as caught:
        list(loader)
    assert sorted(caplog.messages) == [f"[worker {i}] row {i} is 100%" for i in range(2)]
    shown = {str(warning.message) for warning in caught if warning.category is FutureWarning}
    assert shown == {f"odd row {i} [worker {i}]" for i in range(2)}


def test_logs_and_warnings_reach_tangos_console_and_the_runs_log(project):
    project.add("chatty_steps.py")
    config = project.config(load={"type": "load", "num_workers": 2})
    console = project.tango(config, "-i", "chatty_steps", "-w", "space", "-n", "run")
    for text in (console, (project.folder / "space/runs/run/out.log").read_text()):
        for expected in (
            "[worker 1] skipped [bold]row[/] 1",
            "[worker 0] progress 0",
            "careful [worker 1]",
        ):
            assert text.count(expected) == 1, text


def test_batches_are_pinned_and_faults_come_at_once_and_a_healthy_exit_is_silent(project):
    output = project.script("pinning.py", env={"PYTHONWARNINGS": "ignore"})
    *lines, last = output.splitlines()
    assert lines[:2] == [f"pinned {list(range(100, 108))}"] * 2, output
    causes = ["worker 0 .* with code 3"] * 2 + ["cannot be unpickled.*spoiled"] * 2
    for line, cause in zip(lines[2:], causes, strict=True):
        assert re.match(f"prompt WorkerError.*{cause}", line), output
    assert last == "unfinished [100, 100, 100, 100]"
