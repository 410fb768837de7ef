import gc
import multiprocessing
import os
import sqlite3
import sys
from contextlib import closing

import h5py
import numpy as np
import psutil
import pytest
import torch
import toy
from harness import CLEAN

from tango_safeloader import SafeDataLoader, UnpicklableError, get_context, lazy

pytestmark = pytest.mark.usefixtures("no_leaks")
METHODS = [m for m in ("forkserver", "spawn") if m in multiprocessing.get_all_start_methods()]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def in_worker(function, **options):
    options.setdefault("start_method", CLEAN)
    (item,) = SafeDataLoader(
        toy.Calls(lambda _: function(), 1), None, num_workers=1, collate_fn=lambda x: x, **options
    )
    return item


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_workers_see_the_parents_state_as_it_is_now(method, tmp_path, monkeypatch):
    (tmp_path / "added_late.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATE", "yes")
    monkeypatch.delenv("PATH")

    def look():
        value = __import__("added_late").VALUE
        return value, os.getcwd(), os.environ["SET_LATE"], "PATH" in os.environ, torch.ones(1).dtype

    torch.set_default_dtype(torch.float64)
    try:
        assert in_worker(look, start_method=method) == (7, os.getcwd(), "yes", False, torch.float64)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("method", METHODS)
def test_main_classes_come_back_as_the_parents_own(project, method):
    output = project.script(
        "main_classes.py",
        method,
    )
    assert "caught None" in output


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_what_is_shared_stays_shared(method):
    context = get_context(method)
    value, queue, event = context.Value("i", 0), context.Queue(), context.Event()
    shared, private = torch.zeros(1).share_memory_(), torch.zeros(1)
    many = [torch.full((1,), i).share_memory_() for i in range(300)]

    def touch():
        value.value = 1
        queue.put("hello")
        event.set()
        shared.add_(1), private.add_(1)
        return sum(map(int, many))

    assert in_worker(touch, start_method=method) == sum(range(300))
    assert (value.value, queue.get(timeout=30), event.is_set()) == (1, "hello", True)
    assert (shared.item(), private.item(), private.is_shared()) == (1, 0, False)
    queue.close()


@linux
def test_a_lock_made_for_fork_is_refused_by_name():
    dataset = toy.Calls(int, counter=multiprocessing.get_context("fork").Value("i"))
    with pytest.raises(UnpicklableError, match=r"dataset\.counter (.|\n)*get_context"):
        list(SafeDataLoader(dataset, num_workers=1, start_method=CLEAN))


@pytest.mark.slow
def test_ten_thousand_small_tensors_and_views_of_one():
    tensors, base = [torch.tensor([i]) for i in range(10_000)], torch.arange(100_000.0)
    view = base[10:]

    def look():
        base[10] = -1
        return sum(map(int, tensors)), view[0].item()

    assert in_worker(look) == (sum(range(10_000)), -1)
    assert base[10] == 10


@pytest.mark.slow
def test_the_dataset_is_pickled_once_an_epoch_and_changes_reach_new_workers():
    class Counted(toy.Calls):
        def __getstate__(self):
            self.pickled += 1
            return {**vars(self), "function": self.array.__getitem__}

    dataset = Counted(None, 3, array=np.zeros(100_000), pickled=0)
    loader = SafeDataLoader(dataset, num_workers=3, start_method=CLEAN)
    assert torch.cat(list(loader)).tolist() == [0, 0, 0]
    dataset.array += 1
    assert torch.cat(list(loader)).tolist() == [1, 1, 1]
    assert dataset.pickled == 2


@linux
@pytest.mark.slow
def test_a_large_array_is_mapped_and_not_copied():
    array, tensor = np.ones(50_000_000, "uint8"), torch.ones(50_000_000, dtype=torch.uint8)

    def private_memory():
        assert array[::4096].all() and tensor[::4096].all()
        with open("/proc/self/smaps_rollup") as lines:
            return next(int(line.split()[1]) for line in lines if line.startswith("Anonymous"))

    holding = in_worker(private_memory)
    array, tensor = array[:1].copy(), tensor[:1].clone()
    assert holding - in_worker(private_memory) < 20_000


def test_a_module_that_no_import_would_find_goes_by_value(tmp_path, monkeypatch):
    import importlib.util

    (tmp_path / "by-path.py").write_text("def triple(x):\n    return 3 * x")
    spec = importlib.util.spec_from_file_location("by_path", tmp_path / "by-path.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "by_path", module)
    triple = module.triple
    assert in_worker(lambda: triple(2) + module.triple(1)) == 9


@pytest.mark.parametrize("method", ["auto", CLEAN])
@pytest.mark.slow
def test_what_was_done_to_a_lazy_proxy_reaches_the_worker(tmp_path, method):
    (table := tmp_path / "table.csv").write_text("header\nrow\n")
    lines, database = lazy(open, table), lazy(sqlite3.connect, ":memory:")
    lines.readline()
    database.text_factory = bytes
    seen = in_worker(
        lambda: (lines.readline(), database.execute("select 'a'").fetchone()), start_method=method
    )
    assert seen == ("row\n", (b"a",))
    lines.close(), database.close()
    with pytest.raises(ValueError, match="mode 'r\\+'"):
        lazy(np.memmap, table)


@linux
@pytest.mark.slow
def test_the_handles_of_one_file_share_its_descriptors(rows_file):
    with h5py.File(rows_file) as file:
        handles = [file, file["x"], file["y"].attrs, file["/"], lazy(h5py.File, rows_file)]

        def open_files():
            assert list(map(len, handles))[:5] == [2, 40, 0, 2, 2]
            return [entry.path for entry in psutil.Process().open_files()].count(str(rows_file))

        few = in_worker(open_files)
        handles += [file["x"], file["y"], *(lazy(h5py.File, rows_file) for _ in range(5))]
        assert in_worker(open_files) <= few <= 3  # HDF5's, ours, and that of our memory map.


def test_a_plain_loader_and_a_plain_process_take_the_context(rows_file):
    context = get_context()
    with h5py.File(rows_file) as file:
        loader = torch.utils.data.DataLoader(
            toy.Rows(file), 20, num_workers=2, multiprocessing_context=context
        )
        assert torch.cat([batch["x"][:, 0] for batch in loader]).tolist() == list(range(40))
        process = context.Process(target=lambda: sys.exit(int(file["x"][7, 0])))
        process.start()
        process.join(60)
    assert process.exitcode == 7
    process.close()


@linux
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_fork_that_was_asked_for_inherits_everything_and_warns_of_unsafe_handles(rows_file):
    generator = (i for i in range(3))
    with closing(sqlite3.connect(rows_file.with_suffix(".db"))) as db, h5py.File(rows_file) as safe:
        dataset = toy.Calls(lambda _: next(generator), 1, safe=safe, db=db)
        with pytest.warns(UserWarning, match=r"dataset\.db is an open sqlite3\.Connection"):
            assert list(SafeDataLoader(dataset, None, num_workers=1, start_method="fork")) == [0]


@linux
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_forked_workers_each_have_their_own_position_in_a_file(tmp_path):
    (path := tmp_path / "numbers").write_bytes(bytes(range(100)))
    with open(path, "rb", buffering=0) as file:
        path.unlink()
        file.seek(10)
        dataset = toy.Calls(lambda _: file.read(1)[0], 6)
        loader = SafeDataLoader(dataset, None, num_workers=2, start_method="fork")
        assert list(loader) == [10, 10, 11, 11, 12, 12]
        assert file.tell() == 10


def test_a_worker_collects_garbage_though_its_server_imported_without():
    assert in_worker(lambda: gc.isenabled())


def test_portable_lets_plain_pickle_carry_a_dataset(project, rows_file):
    output = project.script("portable_dataset.py")
    assert "True [0.0, 1.0, 2.0, 3.0]" in output
