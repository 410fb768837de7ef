import collections
import inspect
import os
import pickle
import random

import h5py
import numpy as np
import pytest
import torch
import toy
from tango.common import Lazy, Params
from tango.common.exceptions import ConfigurationError
from tango.integrations.torch import ConcatTensorDictsCollator, DataLoader
from torch.utils.data import default_collate, get_worker_info

import tango_safeloader
from tango_safeloader import BlockShuffleSampler, HDF5Dataset, SafeCollator, SafeDataLoader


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
    expected = tango_safeloader.machine.usable_cpus()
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


def test_the_collator_gives_tangos_result_for_tensors_and_numbers():
    items = [{"t": torch.ones(2) * i, "i": i, "f": i / 2, "b": bool(i), "s": "a"} for i in range(2)]
    ours, tangos = SafeCollator()(items), ConcatTensorDictsCollator()(items)
    assert ours.pop("s") == tangos.pop("s")
    torch.testing.assert_close(ours, tangos, rtol=0, atol=0)


def test_the_collator_stacks_numpy_values_and_leaves_ragged_ones():
    items = [
        {"a": np.full(2, i, ">f4"), "n": np.int16(i), "r": np.zeros(i), "s": np.bytes_(b"a")}
        for i in (1, 2)
    ]
    batch = SafeCollator()(items)
    torch.testing.assert_close(batch["a"], torch.tensor([[1.0, 1.0], [2.0, 2.0]]))
    torch.testing.assert_close(batch["n"], torch.tensor([1, 2], dtype=torch.int16))
    assert [len(row) for row in batch["r"]] == [1, 2]
    assert batch["s"] == [b"a", b"a"]


def test_the_collator_treats_other_items_as_torch_does():
    pair = collections.namedtuple("pair", "x y")
    for items in ([(np.ones(2), 1), (np.ones(2), 2)], [pair(1.0, 2), pair(3.0, 4)], [1, 2]):
        torch.testing.assert_close(SafeCollator()(items), default_collate(items))
    with pytest.raises(ConfigurationError, match="returned None"):
        SafeCollator()([None])


def test_a_custom_collator_gets_a_list_of_items(rows_file):
    subset = torch.utils.data.Subset(HDF5Dataset(rows_file, {"x": "x"}), [5, 3])
    (items,) = SafeDataLoader(subset, 2, collate_fn=lambda items: items)
    assert type(items) is list
    assert [item["x"].tolist() for item in items] == [[5] * 3, [3] * 3]
    (batch,) = SafeDataLoader(subset, 2)
    assert batch["x"].tolist() == [[5] * 3, [3] * 3]


def test_block_shuffle_keeps_to_its_window_and_moves_on_each_epoch():
    sampler = BlockShuffleSampler(range(100), window=2, block_size=10, seed=1)
    first, second = list(sampler), list(sampler)
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second
    for start in range(0, 100, 20):
        assert len({row // 10 for row in first[start : start + 20]}) == 2
    assert len({row // 10 for row in first[:10]}) == 2
    sampler.set_epoch(0)
    assert list(sampler) == first


def test_block_shuffle_gives_ranks_equal_shares_of_whole_blocks():
    shares = [
        list(BlockShuffleSampler(range(103), 2, 10, num_replicas=3, rank=rank)) for rank in range(3)
    ]
    assert {len(share) for share in shares} == {35}
    assert set().union(*shares) == set(range(103))
    assert all(len({row // 10 for row in share}) <= 6 for share in shares)


def test_block_shuffle_follows_the_chunks_and_the_loaders_seed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(64), chunks=(16,), compression="gzip")
    dataset = HDF5Dataset(tmp_path / "a.h5", "x")

    def batches(seed):
        sampler = {"type": "safeloader::block_shuffle", "window": "1"}
        return [
            b["x"].tolist() for b in from_config(dataset, batch_size=16, sampler=sampler, seed=seed)
        ]

    assert all(len({row // 16 for row in batch}) == 1 for batch in batches(1))
    assert batches(1) == batches(1) != batches(2)


def test_a_layout_that_makes_shuffling_slow_draws_one_warning(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4096, 1024), "uint8", chunks=(256, 1024), compression="gzip")
    dataset = HDF5Dataset(tmp_path / "a.h5", "x", cache_bytes=0)
    shuffled, in_order = SafeDataLoader(dataset, shuffle=True), SafeDataLoader(dataset)
    with pytest.warns(UserWarning, match="BlockShuffleSampler") as caught:
        for loader in (shuffled, shuffled, in_order):
            next(iter(loader))
    assert len(caught) == 1
