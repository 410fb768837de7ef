import inspect
import os
import pickle
import random
import typing

import h5py
import numpy as np
import pytest
import torch
import toy
from tango import Step
from tango.common import Lazy, Params
from tango.common.det_hash import det_hash
from tango.common.exceptions import ConfigurationError
from tango.integrations.torch import DataLoader
from torch.utils.data import get_worker_info

import tango_safeloader
from tango_safeloader import HDF5Dataset, SafeDataLoader, SafeLoaderStep, portable
from tango_safeloader._util.machine import usable_cpus


def from_config(dataset, **keys):
    return Lazy(DataLoader, Params({"type": "safeloader", **keys})).construct(dataset=dataset)


def test_it_takes_torchs_arguments_in_torchs_order():
    theirs = list(inspect.signature(torch.utils.data.DataLoader).parameters)
    ours = inspect.signature(SafeDataLoader).parameters
    assert list(ours)[: len(theirs)] == theirs
    assert all(p.annotation is not p.empty and p.kind is not p.VAR_KEYWORD for p in ours.values())


@pytest.mark.parametrize(("given", "count"), [("4", 4), (4.0, 4), (" 2 ", 2), (np.int64(1), 1)])
def test_counts_are_read_as_configs_spell_them(given, count):
    assert from_config(range(4), num_workers=given).num_workers == count


def test_auto_is_the_usable_cpus():
    expected = usable_cpus()
    assert from_config(range(4), num_workers="Auto").num_workers == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_workers": -1}, "num_workers must be .* got -1"),
        ({"num_workers": 1.5}, "got 1.5"),
        ({"num_workers": True}, "got True"),
        ({"num_workers": "many"}, "got 'many'"),
        ({"batch_size": 0}, "batch_size must be a whole number, 1 or more; got 0"),
        ({"shuffle": "maybe"}, "true or false"),
        ({"timeout": -1}, "timeout"),
        ({"start_method": "spwan"}, "Did you mean 'spawn'"),
        ({"start_method": "spawn", "multiprocessing_context": "forkserver"}, "together"),
        ({"shuffle": True, "sampler": "torch::SequentialSampler"}, "together"),
        ({"sampler": "torch::RandomSampeler"}, "Did you mean 'torch::RandomSampler'"),
        ({"sampler": {"type": "torch::RandomSampler", "replacment": 1}}, "mean 'replacement'"),
        ({"collate_fn": "toy.missing"}, "cannot import 'toy.missing'"),
        ({"worker_init_fn": 3}, "must be callable"),
    ],
)
def test_bad_options_are_named(keys, message):
    with pytest.raises(ConfigurationError, match=message):
        from_config(range(4), **keys)


def test_no_workers_is_valid_with_every_worker_option():
    loader = SafeDataLoader(
        range(3), prefetch_factor=4, persistent_workers=True, timeout=5, start_method="spawn"
    )
    assert [batch.item() for batch in loader] == [0, 1, 2]


def test_a_config_sets_a_batch_sampler_and_a_worker_init_fn(no_leaks):
    batches = {"type": "torch::BatchSampler", "sampler": {"type": "torch::SequentialSampler"}}
    loader = from_config(
        toy.Calls(lambda index: f"{index} by {os.environ['TEST_WORKER']}", 5),
        batch_sampler={**batches, "batch_size": 2, "drop_last": True},
        worker_init_fn={"type": "toy.mark_worker", "prefix": "no."},
        collate_fn="builtins.sorted",
        generator=3,
        num_workers=2,
    )
    assert list(loader) == [["0 by no. 0", "1 by no. 0"], ["2 by no. 1", "3 by no. 1"]]


def test_the_dataset_is_the_users_own(no_leaks):
    dataset = toy.Calls(lambda index: type(get_worker_info().dataset).__name__, 2)
    loader = SafeDataLoader(dataset, batch_size=None, num_workers=1)
    assert loader.dataset is dataset
    assert list(loader) == ["Calls", "Calls"]


def test_a_loader_can_be_pickled_and_given_workers_later(no_leaks):
    loader = pickle.loads(pickle.dumps(SafeDataLoader(range(4), 2, True, seed=1)))
    expected = torch.cat(list(SafeDataLoader(range(4), 2, True, seed=1)))
    loader.num_workers = 2
    assert torch.equal(torch.cat(list(loader)), expected)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 3, "shuffle": True},
        lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
        lambda: {"batch_size": None, "shuffle": True},
        lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(2)},
        lambda: {"batch_size": 4, "sampler": torch.utils.data.WeightedRandomSampler([1] * 8, 8)},
    ],
)
@pytest.mark.slow
def test_without_a_seed_it_equals_torchs_loader(options, workers):
    dataset = toy.Calls(
        lambda i: torch.tensor([i, random.random(), np.random.rand(), torch.rand(())])
    )

    def two_epochs(loader):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [batch.tolist() for _ in range(2) for batch in loader], torch.rand(()).item()

    context = tango_safeloader.get_context() if workers else None
    theirs = torch.utils.data.DataLoader(
        dataset, num_workers=workers, multiprocessing_context=context, **options()
    )
    assert two_epochs(SafeDataLoader(dataset, num_workers=workers, **options())) == two_epochs(
        theirs
    )


def test_a_custom_collator_gets_a_list_of_items(rows_file):
    subset = torch.utils.data.Subset(HDF5Dataset(rows_file, {"x": "x"}), [5, 3])
    (items,) = SafeDataLoader(subset, 2, collate_fn=lambda items: items)
    assert type(items) is list
    assert [item["x"].tolist() for item in items] == [[5] * 3, [3] * 3]
    (batch,) = SafeDataLoader(subset, 2)
    assert batch["x"].tolist() == [[5] * 3, [3] * 3]


def test_a_layout_that_makes_shuffling_slow_draws_one_warning(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4096, 1024), "uint8", chunks=(256, 1024), compression="gzip")
    dataset = HDF5Dataset(tmp_path / "a.h5", "x", cache_bytes=0)
    shuffled, in_order = SafeDataLoader(dataset, shuffle=True), SafeDataLoader(dataset)
    with pytest.warns(UserWarning, match="BlockShuffleSampler") as caught:
        for loader in (shuffled, shuffled, in_order):
            next(iter(loader))
    assert len(caught) == 1


@pytest.mark.parametrize("keys", [{"num_workers": 1025}, {"prefetch_factor": 10**9}], ids=str)
def test_limits_hold_when_it_is_made_and_when_it_is_set_later(keys):
    ((name, value),) = keys.items()
    with pytest.raises(ValueError, match=f"{name} can be at most"):
        SafeDataLoader(range(4), **keys)
    loader = SafeDataLoader(range(4))
    setattr(loader, name, value)
    with pytest.raises(ValueError, match=f"{name} can be at most"):
        iter(loader)


def test_a_huge_batch_size_is_all_of_a_dataset_but_is_refused_for_a_stream():
    assert [len(batch) for batch in SafeDataLoader(range(5), 10**15, True)] == [5]
    with pytest.raises(ValueError, match="batch_size can be at most"):
        SafeDataLoader(torch.utils.data.ChainDataset([]), 10**15)
    with pytest.raises(ValueError, match="batch_size is too large"):
        SafeDataLoader(range(10**14), 10**15)


def test_the_class_takes_an_item_type():
    class Counts(SafeDataLoader[int]):
        pass

    assert typing.get_args(SafeDataLoader[int]) == (int,)
    assert [batch.tolist() for batch in Counts(range(3), 2)] == [[0, 1], [2]]


@pytest.mark.parametrize("base", [Step, SafeLoaderStep])
def test_a_config_reaches_an_argument_that_is_annotated_with_an_item_type(base):
    class Lengths(base):
        CACHEABLE = False

        def run(self, lazy: Lazy[SafeDataLoader[int]], built: SafeDataLoader[int] | None = None):
            return len(lazy.construct(dataset=range(6))), len(built)

    config = {"lazy": {"batch_size": 2}, "built": {"dataset": [1, 2, 3], "batch_size": 3}}
    Step.register("lengths", exist_ok=True)(Lengths)
    step = Step.from_params({"type": "lengths", **config})
    assert step.unique_id
    assert step.result() == (3, 1)


def test_running_and_unused_options_leave_no_trace_in_its_hash():
    used, fresh = (SafeDataLoader(range(4), seed=1, skip_errors=0) for _ in range(2))
    list(used), used.state_dict()
    used.set_epoch(0)
    assert used.waited_seconds > 0 == fresh.waited_seconds
    assert det_hash(used) == det_hash(fresh) == det_hash(SafeDataLoader(range(4), seed=1))
    assert det_hash(fresh) != det_hash(SafeDataLoader(range(4), seed=1, skip_errors=1))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_seeded_loader_draws_on_the_cpu_whatever_the_default_device(workers):
    def batches():
        dataset = toy.Calls(lambda index: (index, torch.rand(())), 6)
        sampler = torch.utils.data.RandomSampler(dataset)
        loaders = [{"shuffle": True}, {"sampler": sampler}]
        return [list(SafeDataLoader(dataset, 3, seed=1, num_workers=workers, **o)) for o in loaders]

    expected = batches()
    torch.set_default_device("meta")
    try:
        got = batches()
    finally:
        torch.set_default_device(None)
        vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # torch 2.4 leaves it unusable.
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


class Returns(SafeLoaderStep):
    CACHEABLE = False

    def run(self, loader):
        return loader, [np.asarray(batch).tolist() for batch in loader]


def test_what_was_set_on_a_ready_made_loader_holds_in_a_step():
    defaults = {
        "num_workers": 2,
        "worker_options": {"prefetch_factor": 3, "timeout": 50, "verify": True},
    }
    loader = SafeDataLoader(range(8), 2, shuffle=True, seed=1, verify=False)
    loader.collate_fn, loader.num_workers, loader.timeout, loader.note = sum, 1, 70, "mine"
    loader.set_epoch(4)
    inside, batches = Returns(loader=loader, **defaults).result()
    assert batches == list(loader)
    assert (inside.num_workers, inside.timeout, inside.note, inside.verify) == (
        1,
        70,
        "mine",
        False,
    )
    assert inside.prefetch_factor == 3

    loader = SafeDataLoader(
        range(8), 8, sampler=torch.utils.data.DistributedSampler(range(8), 1, 0)
    )
    loader.sampler.set_epoch(3)
    inside, batches = Returns(loader=loader, **defaults).result()
    assert batches == [list(loader.sampler)]
    assert (inside.num_workers, inside.verify, inside.seed is None) == (2, True, False)


@pytest.mark.parametrize(
    ("change", "batches"),
    [
        (lambda loader: vars(loader.batch_sampler).update(batch_size=4), [[0, 1, 2, 3], [4]]),
        (lambda loader: vars(loader.batch_sampler).update(drop_last=True), [[0, 1], [2, 3]]),
        (lambda loader: vars(loader.batch_sampler).update(sampler=[4, 2, 0]), [[4, 2], [0]]),
        (lambda loader: vars(loader).update(batch_sampler=[[3], [1, 2]]), [[3], [1, 2]]),
    ],
    ids=["batch_size", "drop_last", "sampler", "batch_sampler"],
)
def test_changes_to_a_ready_made_loaders_batching_hold_in_a_step(change, batches):
    change(loader := SafeDataLoader(range(5), 2))
    assert Returns(loader=loader).result()[1] == batches


class ByEpoch(toy.Calls):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_set_epoch_reaches_datasets_inside_the_users_wrappers():
    class Holding:
        def __init__(self, inner):
            self.inner = inner

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return index

    class Forwarding(Holding):
        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Slotted(torch.utils.data.Dataset):
        __slots__ = ("inner",)

    class Halving(Holding):
        def set_epoch(self, epoch):
            self.inner.set_epoch(epoch // 2)

    class Sample:
        def __getitem__(self, key):
            raise KeyError(key)

    inner = [ByEpoch(int) for _ in range(2000)]
    (slotted := Slotted()).inner = inner[0]
    (hidden := Sample()).inner = inner[5]
    parts = {
        "a": Forwarding(inner[1]),
        "b": [slotted, (portable(inner[2]),)],
        "c": Halving(inner[3]),
    }
    dataset = Holding(parts)
    dataset.many, dataset.samples, dataset.cycle = inner[6:], [Sample()] * 10**6 + [hidden], dataset
    dataset.other = torch.utils.data.Subset(Holding(inner[4]), [0])
    SafeDataLoader(dataset).set_epoch(6)
    assert [part.epoch for part in inner[:7]] == [6, 6, 6, 3, 6, None, 6]
    assert inner[-1].epoch == 6


def test_persistent_workers_are_a_steps_option_but_not_for_a_stream():
    class Persists(SafeLoaderStep):
        CACHEABLE = False

        def run(self):
            stream = self.dataloader(torch.utils.data.ChainDataset([]), num_workers=1)
            return self.dataloader(range(2)).persistent_workers, stream.persistent_workers

    step = Persists(num_workers=1, worker_options={"persistent_workers": True})
    assert (step.result(), step.unique_id) == ((True, False), Persists().unique_id)


def test_a_copy_or_a_pickle_keeps_the_start_method():
    for given, expected in ((None, "auto"), ("auto", "auto"), ("spawn", "spawn")):
        loader = pickle.loads(pickle.dumps(SafeDataLoader([0], num_workers=1, start_method=given)))
        assert loader.start_method == loader.multiprocessing_context.start_method == expected
