"""By default, workers are forks. What a fork breaks is seen, and clean workers take over."""

import logging
import os
import signal
import socket
import socketserver
import sqlite3
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import h5py
import handle_cases
import numpy as np
import pytest
import torch
import toy
from torch.utils.data import IterableDataset, get_worker_info

from tango_safeloader import SafeDataLoader, UnpicklableError, lazy
from tango_safeloader._loader.contents import search
from tango_safeloader._util.errors import SampleError, WorkerError
from tango_safeloader._util.lru import LRU
from tango_safeloader._workers.start import choice
from tango_safeloader._workers.start.fork import hangs

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.timeout(120),
]
PARENT = os.getpid()


@pytest.fixture(autouse=True)
def forget_failed_forks(monkeypatch):
    monkeypatch.setattr(choice, "_given_up", LRU(100))


def is_fork():
    return os.getppid() == PARENT


def rows(dataset, **options):
    loader = SafeDataLoader(dataset, 2, **{"num_workers": 2, "collate_fn": list, **options})
    return [row for batch in loader for row in batch]


def restarts(caplog):
    return [line for line in caplog.messages if "Starting clean workers" in line]


def test_nothing_is_pickled_and_all_state_is_there():
    class Table(toy.Calls):
        def __getstate__(self):
            raise AssertionError("It was pickled.")

    names = {f"class {number}" for number in range(20)}
    dataset = Table(lambda index: (list(names)[index], is_fork()))
    assert rows(dataset) == [(name, True) for name in list(names)[:8]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"in_order": False}], ids=str
)
def test_an_executor_that_the_parent_has_used(caplog, options):
    if "in_order" in options and torch.__version__ < (2, 6):
        pytest.skip("it needs torch 2.6")
    with ThreadPoolExecutor(1) as pool:
        dataset = toy.Calls(lambda index: pool.submit(abs, -index).result())
        assert dataset[3] == 3
        for _ in range(2):
            assert sorted(rows(dataset, **options)) == list(range(8))
    (line,) = restarts(caplog)
    assert "hangs" in line and 'start_method: "forkserver"' in line
    assert rows(toy.Calls(lambda _: is_fork(), 2)) == [True, True]  # Other code is still forked.


@pytest.mark.slow
@pytest.mark.parametrize("library", ["polars", "tensorstore", "sklearn", "fsspec", "timed wait"])
def test_a_library_whose_threads_the_parent_has_used(project, library):
    output = project.script("after_threads.py", library, env={"OMP_NUM_THREADS": "2"})
    assert output.count("right rows") == 2
    # OpenMP hangs only if the library has a copy of its own, which torch has not set to one thread.
    assert output.count("Starting clean workers") in ((0, 1) if library == "sklearn" else (1,))


@pytest.mark.slow
def test_a_dataset_that_hides_an_executors_timeout():
    def item(index):
        try:
            return pool.submit(abs, -index).result(timeout=1)
        except Exception:
            return -1

    with ThreadPoolExecutor(1) as pool:
        assert item(3) == 3
        assert rows(toy.Calls(item)) == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("shard", [None, True])
def test_a_stream_that_never_repeats_itself_is_not_taken_over_midway(shard):
    lock = threading.Lock()

    class Stream(IterableDataset):
        def __iter__(self):
            for place, row in enumerate(np.random.default_rng().permutation(1000)[:16]):
                with lock if place == 9 else threading.Lock():
                    yield int(row)

    with lock, pytest.raises(Exception, match="other batches each time"):
        rows(Stream(), shard=shard)


@pytest.mark.slow
def test_a_hang_late_in_an_epoch_loses_and_repeats_nothing(caplog):
    lock = threading.Lock()

    def item(index):
        with lock if index == 9 else threading.Lock():
            return index, np.random.rand()

    class Stream(IterableDataset):
        def __iter__(self):
            return (item(index) for index in range(get_worker_info().id, 16, 2))

    expected = rows(toy.Calls(item, 16), seed=1, num_workers=0), rows(Stream(), seed=1)
    with lock:
        assert rows(Stream(), seed=1) == expected[1]
        with pytest.raises(WorkerError, match=r"hangs .*in item.*start_method \"auto\""):
            rows(toy.Calls(item, 16), start_method="fork")
        dataset = toy.Calls(item, 16)
        assert rows(dataset, seed=1) == expected[0]
    assert len(restarts(caplog)) == 2


@pytest.mark.parametrize(
    "trouble",
    [
        os.abort,
        lambda: signal.raise_signal(signal.SIGTERM),
        lambda: exec("raise RuntimeError('Cannot re-initialize CUDA in forked subprocess.')"),
    ],
    ids=["abort", "terminate", "error"],
)
@pytest.mark.slow
def test_a_fork_that_dies_or_says_so_is_replaced(caplog, trouble):
    dataset = toy.Calls(lambda index: trouble() if get_worker_info() and is_fork() else index)
    assert rows(dataset, skip_errors=8) == list(range(8))
    assert len(restarts(caplog)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "wait",
    [
        lambda: time.sleep(2.5),
        lambda: threading.Event().wait(2.5),
        lambda: subprocess.run(["sleep", "2.5"], check=True),
        lambda: ThreadPoolExecutor(1).submit(time.sleep, 2.5).result(),
    ],
    ids=["sleep", "event", "process", "own thread"],
)
def test_a_slow_item_is_no_hang(wait):
    assert rows(toy.Calls(lambda _: [wait(), is_fork()][1], 1)) == [True]


@pytest.mark.slow
def test_items_that_each_wait_a_little_add_up_to_no_hang(monkeypatch):
    monkeypatch.setattr(hangs, "_PATIENCE_WITH_TIMEOUT", 1.5)
    assert all(rows(toy.Calls(lambda _: threading.Event().wait(0.2) or is_fork(), 30)))


def test_a_store_is_found_wherever_the_code_names_it(tmp_path, monkeypatch):
    settings = types.ModuleType("own_settings")
    monkeypatch.setitem(sys.modules, "own_settings", settings)

    def in_a_comprehension():
        return [settings.DB for _ in "a"]

    def by_import():
        from own_settings import DB

        return DB

    with closing(sqlite3.connect(tmp_path / "index.db")) as settings.DB:
        for function in (in_a_comprehension, by_import):
            assert "own_settings.DB is an open sqlite3" in search({"code": function}).fork_hazard


def test_an_ordinary_error_or_a_kill_is_no_reason_to_start_again(caplog):
    with pytest.raises(KeyError, match="forked"):
        rows(toy.Calls(lambda _: {}["forked"]))
    with pytest.raises(WorkerError, match="SIGKILL"):
        rows(toy.Calls(lambda _: os.kill(os.getpid(), signal.SIGKILL)))
    assert not restarts(caplog)


@pytest.mark.slow
def test_workers_start_clean_where_a_hang_cannot_be_seen(caplog, monkeypatch):
    monkeypatch.setattr(hangs, "_FUTEX", None)  # As on a kind of CPU that we do not know.
    assert not any(rows(toy.Calls(lambda _: get_worker_info() and is_fork())))
    assert "does not show" in restarts(caplog)[0]


class Doubler(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(b"%d\n" % (2 * int(line)))


@pytest.fixture
def address():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Doubler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server.server_address
        server.shutdown()


def ask(connection, number):
    connection.sendall(b"%d\n" % number)
    return int(connection.recv(100))


@pytest.mark.slow
def test_a_held_connection_is_refused_by_name_only_if_workers_use_it(address):
    with socket.create_connection(address) as connection:
        assert all(rows(toy.Calls(lambda _: is_fork(), client=connection)))
        dataset = toy.Calls(lambda index: ask(dataset.client, index), client=connection)
        with pytest.raises(UnpicklableError, match=r"dataset\.client .*\n.*lazy\(connect"):
            rows(dataset)
        with pytest.raises(WorkerError, match="used a connection"):
            rows(dataset, start_method="fork")
        assert ask(connection, 21) == 42
    client = lazy(socket.create_connection, address)
    assert ask(client, 1) == 2
    assert rows(toy.Calls(lambda index: ask(client, index))) == list(range(0, 16, 2))
    client.close()


@pytest.mark.slow
def test_a_read_that_hides_its_errors_is_seen_too():
    def item(index):
        try:
            return ours.recv(1)
        except OSError:
            return b""

    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(UnpicklableError):
        theirs.send(b"abcdefgh")
        rows(toy.Calls(item))


@pytest.mark.parametrize("kind", ["at import", "on first use", "pipe"])
def test_a_modules_connection_is_made_again_in_each_worker(project, address, kind):
    project.add("connected.py")
    output = project.script("uses_a_connection.py", kind, env={"PORT": str(address[1])})
    assert f"rows {list(range(0, 16, 2))} 18" in output
    assert output.count("used a connection") == 1


@pytest.mark.slow
def test_every_kind_of_handle_gives_its_data_and_is_not_disturbed(tmp_path):
    """Each in a loader of its own, since one unsafe store makes all of a dataset start clean."""
    wrong = {}
    for name, case in handle_cases.CASES.items():
        with handle_cases.cleanup:
            dataset = handle_cases.Cases({name: handle_cases.make(name, tmp_path / name)})
            ((_, value, pid),) = rows(dataset, num_workers=1)
            if [value, dataset[0][1]] != [case.expected] * 2 or pid == PARENT:
                wrong[name] = value
    assert wrong == {}


@pytest.mark.slow
def test_only_a_store_that_the_workers_would_hold_makes_them_start_clean(rows_file, caplog):
    database = sqlite3.connect(rows_file.with_suffix(".db"))
    with closing(database), h5py.File(rows_file, "r+") as writer:
        writer["y"][:8] = range(8)
        assert rows(toy.Calls(lambda _: is_fork(), 2)) == [True, True]

        def by_path(index):
            with h5py.File(rows_file) as file:
                return file["y"][index]

        assert rows(toy.Calls(by_path)) == list(range(8))
        for name, store in {"database": database, "labels": writer["y"]}.items():
            with caplog.at_level(logging.INFO, "tango_safeloader"):
                dataset = toy.Calls(lambda _: get_worker_info() and is_fork(), 2, **{name: store})
                assert rows(dataset) == [False, False]
            assert f"start clean, since dataset.{name}" in caplog.text


def test_a_running_generator_or_an_open_transaction_is_refused_by_name():
    with pytest.raises(UnpicklableError, match=r"dataset\.lines\['a'\] +generator"):
        rows(toy.Calls(int, lines={"a": (line for line in "ab")}))
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE t (x)")
        assert rows(toy.Calls(lambda _: is_fork(), 1, database=database)) == [True]
        database.execute("INSERT INTO t VALUES (1)")
        with pytest.raises(UnpicklableError, match=r"(?s)dataset\.database .*uncommitted"):
            rows(toy.Calls(int, database=database))


def test_a_file_that_is_open_for_updating_has_a_position_for_each_worker(tmp_path):
    with open(tmp_path / "data", "w+b", buffering=0) as file, open(tmp_path / "log", "a") as log:
        file.write(bytes(range(100)))
        file.seek(10)
        dataset = toy.Calls(lambda _: [print("read", file=log, flush=True), file.read(1)[0]][1], 4)
        assert (rows(dataset), file.tell()) == ([10, 11, 10, 11], 10)
    assert (tmp_path / "log").read_text() == "read\n" * 4


class Forgetful(toy.Calls):
    scale = 1

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "scale"}

    def __getitem__(self, index):
        return index * self.scale


@pytest.mark.slow
def test_a_fall_back_verifies_what_does_not_depend_on_the_worker(tmp_path):
    with closing(sqlite3.connect(tmp_path / "index.db")) as database:
        with pytest.raises(SampleError, match="differ at index 1, in item: 1 against 5"):
            rows(Forgetful(None, scale=5, database=database))
        own = toy.Calls(lambda _: (os.getpid(), bool(get_worker_info())), 4, database=database)
        assert len(set(rows(own))) == 2

        def set_scale(worker_id):
            get_worker_info().dataset.scale = 7

        dataset = Forgetful(None, 2, scale=5, database=database)
        assert rows(dataset, worker_init_fn=set_scale) == [0, 7]


@pytest.mark.parametrize("method", ["auto", "forkserver"])
def test_a_signal_that_the_script_handles_is_handled_once_and_ends_no_worker(project, method):
    output = project.script("handles_signals.py", method, start_new_session=True)
    assert output.splitlines() == ["handled SIGUSR1", "handled SIGTERM", f"rows {list(range(20))}"]


def test_a_record_reaches_a_loggers_own_handler_once(tmp_path):
    logger, handler = logging.getLogger("own"), logging.FileHandler(tmp_path / "log")
    logger.addHandler(handler)
    try:
        rows(toy.Calls(lambda index: logger.warning("row %d", index), 1))
    finally:
        logger.removeHandler(handler)
        handler.close()
    assert (tmp_path / "log").read_text() == "[worker 0] row 0\n"


@pytest.mark.slow
def test_clean_workers_that_take_over_do_not_repeat_the_forks_draws():
    def draw(index):
        if index == 3 and is_fork():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        return torch.rand(()).item()

    assert len(set(rows(toy.Calls(draw, 6), num_workers=1, prefetch_factor=1))) == 6
