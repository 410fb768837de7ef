"""Dispatch, order and the life of workers, for safe loaders and for plain ones in a step."""

import collections
import multiprocessing
import os
import random
import sys

import h5py
import numpy as np
import pytest
import torch
import toy
from harness import CLEAN, wait_until
from tango import Step
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from tango_safeloader import SafeDataLoader, UnpicklableError

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="compares with torch's forked workers"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.timeout(120),
]


class Stock(Step):
    CACHEABLE = False

    def run(self, body):
        return body()


def in_a_stock_step(body):
    return Stock(body=body, step_unique_id_override="stock").result()


def draws(index):
    worker = get_worker_info()
    return [index, worker.id, worker.seed, random.random(), np.random.rand(), torch.rand(()).item()]


class Uneven(IterableDataset):
    def __iter__(self):
        return map(draws, range(3 + 4 * get_worker_info().id))


class Together(toy.Calls):
    def __getitems__(self, indices):
        return [draws(sum(indices))]


class Eager:
    def __iter__(self):
        return iter(torch.randperm(8).tolist())


LOADERS = {
    "shuffled": lambda: {"dataset": toy.Calls(draws, 11), "batch_size": 2, "shuffle": True},
    "stream": lambda: {"dataset": Uneven(), "batch_size": 2},
    "stream, drop_last": lambda: {"dataset": Uneven(), "batch_size": 2, "drop_last": True},
    "getitems": lambda: {"dataset": Together(None), "batch_size": 3},
    "eager sampler": lambda: {"dataset": toy.Calls(draws), "batch_size": None, "sampler": Eager()},
    "datapipe": lambda: {
        "dataset": IterableWrapper(range(12)).shuffle().sharding_filter().map(draws),
        "batch_size": 2,
        "shuffle": True,
    },
}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.slow
def test_the_batches_and_draws_are_those_of_torchs_workers(name, persistent):
    def epochs(cls, **options):
        torch.manual_seed(0)
        options |= {"num_workers": 3, "collate_fn": list, "persistent_workers": persistent}
        loader = cls(**LOADERS[name](), **options)
        return list(loader), list(loader), torch.rand(()).item()

    expected = epochs(DataLoader, multiprocessing_context="fork")
    assert epochs(SafeDataLoader) == expected
    assert in_a_stock_step(lambda: epochs(DataLoader)) == expected


def test_a_plain_loader_is_ours_only_in_a_step_and_without_a_context(rows_file):
    def is_patched(_):
        with h5py.File(rows_file) as file:
            return "_stored" in vars(file)

    def look(loader):
        return type(batches := iter(loader)).__module__.partition(".")[0], bool(next(batches))

    dataset = toy.Calls(is_patched, 1)
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True)
    named = DataLoader(dataset, num_workers=1, multiprocessing_context="fork")
    assert in_a_stock_step(lambda: look(loader)) == ("tango_safeloader", True)
    assert in_a_stock_step(lambda: look(named)) == ("torch", False)
    assert loader.multiprocessing_context is None
    loader.multiprocessing_context = "fork"
    assert look(loader) == ("torch", False)


def test_one_flag_is_enough_under_tango_run(project):
    project.add("one_flag.py")
    config = project.config(read={"type": "read"})
    assert "rows [0, 10, 20, 30]" in project.tango(config, "-i", "one_flag")
    assert "lambda" in project.tango(config, "-i", "one_flag", package=False, fails=True)


@pytest.mark.parametrize("cls", [SafeDataLoader, DataLoader])
def test_a_second_iter_disturbs_no_running_pass(cls):
    def body():
        dataset = toy.Calls(lambda index: (index, os.getpid()), 12)
        loader = cls(dataset, num_workers=2, persistent_workers=True, collate_fn=list)
        seen = []
        for ((index, _),) in loader:
            assert next(iter(loader))[0][0] == 0
            seen.append(index)
        pids = [{pid for ((_, pid),) in loader} for _ in range(2)]
        return seen, pids[0] == pids[1], len(multiprocessing.active_children())

    before = len(multiprocessing.active_children())
    seen, is_reused, children = in_a_stock_step(body)
    assert (seen, is_reused) == (list(range(12)), True)
    assert children <= before + 2


def test_persistent_workers_serve_a_loop_that_counts_or_leaves_early():
    dataset = toy.Calls(lambda index: (torch.full((100_000,), index), os.getpid()))
    loader = SafeDataLoader(dataset, None, num_workers=2, persistent_workers=True)
    kept = iter(loader)
    pids = {next(kept)[1] for _ in range(len(loader))}
    for stop in (1, 3, 8):
        batches = [batch for _, batch in zip(range(stop), loader, strict=False)]
        assert [int(rows[-1]) for rows, _ in batches] == list(range(stop))
        assert {pid for _, pid in batches} <= pids


@pytest.mark.parametrize("method", ["auto", CLEAN])
def test_local_classes_go_to_a_worker_and_back_as_themselves(method):
    key = collections.namedtuple("Key", "row")

    def item(index):
        made_here = collections.namedtuple("Made", f"field{index.row}")
        return index, type(index) is key, made_here(1)

    options = {"sampler": [key(0), key(1)], "collate_fn": lambda same: same, "start_method": method}
    items = list(SafeDataLoader(toy.Calls(item), None, num_workers=1, **options))
    assert [(type(index), is_same) for index, is_same, _ in items] == [(key, True)] * 2
    assert [made._fields for *_, made in items] == [("field0",), ("field1",)]


def test_an_index_that_cannot_reach_a_worker_is_named():
    class Spoiled:
        def __reduce__(self):
            return int, ("spoiled",)

    def read(index):
        return list(SafeDataLoader(toy.Calls(str), sampler=[index], num_workers=1))

    with pytest.raises(UnpicklableError, match=r"the sampler's index.* generator"):
        read(row for row in ())
    with pytest.raises(UnpicklableError, match=r"cannot load an index from the sampler.*spoiled"):
        read(Spoiled())


def test_no_rank_outlives_a_killed_parent(project):
    process = project.start(sys.executable, project.add("stuck_ranks.py"))
    try:
        wait_until(lambda: len(list(project.folder.glob("pids/*"))) == 2, 100)
    finally:
        process.kill()
    wait_until(lambda: not project.processes(), 15)
    project.finish(process, fails=True)
