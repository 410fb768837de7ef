import collections
import itertools
import os
import random

import h5py
import numpy as np
import pytest
import torch
import toy
from tango.common import Lazy, Params
from tango.common.exceptions import ConfigurationError
from tango.integrations.torch import DataLoader, Sampler
from torch.utils.data import ConcatDataset, DistributedSampler, Subset, TensorDataset

from tango_safeloader import BlockShuffleSampler, HDF5Dataset, SafeDataLoader
from tango_safeloader._loader.components import check_arguments
from tango_safeloader._loader.samplers import ordered
from tango_safeloader._loader.samplers.by_field import BalancedSampler, BucketBatchSampler
from tango_safeloader._loader.samplers.share import RankShare
from tango_safeloader._util.errors import InputError

LABELS = [0] * 40 + [1] * 15 + [2] * 5
LENGTHS = [1 + index * 7 % 20 for index in range(60)]


def from_config(dataset, **keys):
    return Lazy(DataLoader, Params({"type": "safeloader", **keys})).construct(dataset=dataset)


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


@pytest.fixture
def ragged(tmp_path):
    with h5py.File(tmp_path / "ragged.h5", "w") as file:
        file["y"], file["index"], file["starts"] = LABELS, range(60), np.cumsum([0, *LENGTHS])
        file["tokens"] = np.ones(sum(LENGTHS), "i4")
    fields = {"y": "y", "index": "index", "tokens": {"name": "tokens", "offsets": "starts"}}
    return HDF5Dataset(tmp_path / "ragged.h5", fields)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_both_samplers_give_the_same_over_a_file_its_parts_and_a_users_dataset(ragged, workers):
    own = toy.Calls(lambda i: {"y": "abc"[LABELS[i]], "index": i, "tokens": [1] * LENGTHS[i]}, 60)
    parts = ConcatDataset(
        [Subset(ragged, range(25)), Subset(own, range(25, 25)), Subset(ragged, range(25, 60))]
    )
    balanced = {"sampler": {"type": "safeloader::balanced", "field": "y"}, "batch_size": 6}
    bucket = {"batch_sampler": {"type": "safeloader::bucket", "field": "tokens", "batch_size": "6"}}
    for keys in (balanced, bucket):

        def epochs(dataset, seed=1, count=0, keys=keys):
            loader = from_config(dataset, seed=seed, num_workers=count, **keys)
            return [[batch["index"].tolist() for batch in loader] for _ in range(2)]

        first, second = epochs(ragged, count=workers)
        assert [first, second] == epochs(own) == epochs(parts)
        assert second != first != epochs(ragged, seed=2)[0]


def test_balanced_draws_each_class_equally_and_each_sample_as_evenly_as_it_can():
    dataset = TensorDataset(torch.zeros(60), torch.tensor(LABELS).reshape(60, 1))
    sampler = BalancedSampler(dataset, 1, seed=0)
    counts = collections.Counter(drawn := list(sampler))
    assert collections.Counter(LABELS[index] for index in drawn) == {0: 20, 1: 20, 2: 20}
    assert [{counts[i] for i in range(60) if LABELS[i] == y} for y in range(3)] == [
        {0, 1},
        {1, 2},
        {4},
    ]
    assert len({tuple(LABELS[index] for index in drawn[n : n + 3]) for n in range(0, 60, 3)}) > 6
    assert {index for _ in range(15) for index in sampler} == set(range(60))
    assert len(list(BalancedSampler(dataset, labels=LABELS, num_samples=7))) == 7


def test_ranks_get_equal_shares_for_random_sizes():
    generator = random.Random(0)
    for _ in range(300):
        size, batch, ranks = (generator.randint(1, most) for most in (50, 8, 4))
        drop_last, rows = generator.random() < 0.3, range(size)
        values = [generator.randrange(3) for _ in rows]
        each = [{"num_replicas": ranks, "rank": rank, "seed": 1} for rank in range(ranks)]

        buckets = [BucketBatchSampler(rows, None, batch, drop_last, 2, values, **o) for o in each]
        shares = [list(sampler) for sampler in buckets]
        assert {len(share) for share in shares} == {len(buckets[0])}
        batches = list(itertools.chain(*shares))
        indices = list(itertools.chain(*batches))
        assert all(1 <= len(b) <= batch and (len(b) == batch or not drop_last) for b in batches)
        assert len(set(indices)) == (size - size % (batch * ranks) if drop_last else size)
        assert len(indices) == max(len(set(indices)), len(batches))

        shares = [list(BalancedSampler(rows, labels=values, **options)) for options in each]
        assert {len(share) for share in shares} == {-(-size // ranks)}
        for drawn in (*shares, itertools.chain(*shares)):
            counts = collections.Counter(values[index] for index in drawn)
            assert np.ptp([counts[value] for value in set(values)]) <= 1


def test_buckets_hold_similar_lengths_in_a_shuffled_order():
    lengths = np.random.default_rng(0).integers(1, 200, 5000)
    longest = [
        lengths[b].max() for b in BucketBatchSampler(lengths, None, 10, lengths=lengths, seed=0)
    ]
    assert 10 * sum(longest) < 1.02 * lengths.sum()
    assert abs(np.corrcoef(longest[:100], range(100))[0, 1]) < 0.3


def test_a_sample_that_cannot_be_read_is_left_for_the_loader_to_name_or_skip():
    dataset = toy.Calls(lambda i: {"x": [1 // (i - 3)] * random.randint(1, 5), "y": i % 2}, 8)
    before = random.getstate()
    bucket = {"batch_sampler": {"type": "safeloader::bucket", "field": "x", "batch_size": 2}}
    balanced = {"sampler": {"type": "safeloader::balanced", "field": "y", "num_samples": 20}}
    for keys in (bucket, balanced):
        list(loader := from_config(dataset, seed=1, skip_errors=1, **keys))
        assert loader.skipped == [3]
        with pytest.raises(ZeroDivisionError, match="index 3"):
            list(from_config(dataset, seed=1, **keys))
    assert random.getstate() == before


def test_a_field_that_does_not_suit_is_named(ragged):
    for make, message in [
        (lambda: BalancedSampler(ragged, "token"), "'token' .*ragged.h5.* Did you mean 'tokens'"),
        (lambda: BalancedSampler(ragged, "tokens"), "'tokens' at index 1 holds 8 values"),
        (lambda: BalancedSampler([{"y": 0.5}], "y"), "index 0 is 0.5, and a class must"),
        (lambda: BalancedSampler([(1, 2)], "y"), "is missing: the item is a tuple"),
        (lambda: BalancedSampler([], "y"), "no samples"),
        (lambda: BalancedSampler(ragged, labels=[1]), "1 labels were given for 60 samples"),
        (lambda: BucketBatchSampler(ragged, "y", 2), "'y' .* has no length"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("sampler", {"type": "safeloader::balanced"}, "needs either field"),
        ("sampler", {"type": "safeloader::balanced", "feild": "y"}, "Did you mean 'field'"),
        ("sampler", {"type": "safeloader::balanced", "field": ["y"]}, "field must be"),
        ("sampler", {"type": "safeloader::block_shuffle", "window": 0}, "window must be"),
        ("batch_sampler", {"type": "safeloader::balanced", "field": "y"}, "goes under sampler"),
        ("batch_sampler", {"type": "safeloader::bucket", "field": "x"}, "batch_size must be"),
        (
            "sampler",
            {"type": "safeloader::bucket", "field": "x", "batch_size": 2},
            "under batch_sampler",
        ),
    ],
)
def test_a_config_is_checked_without_any_data(name, keys, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        check_arguments(name, keys, Sampler)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="its ranks are forked")
def test_samplers_states_and_huge_datasets_on_two_real_ranks(project):
    assert project.script("two_ranks.py", "sampling").count("rank is done") == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="its ranks are forked")
def test_which_loaders_split_their_rows_among_two_real_ranks(project):
    assert project.script("two_ranks.py", "sharding").count("rank is done") == 2


def test_shard_is_refused_for_a_sampler_whose_order_ranks_may_not_share():
    with pytest.raises(InputError, match="shard cannot split a list"):
        SafeDataLoader(range(4), sampler=[1, 0], shard=True)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("size", [1, 2, 10, 11])
def test_a_shard_has_the_order_of_torchs_distributed_sampler(shuffle, size):
    for rank in range(3):
        shard = ordered.Shard(range(size), shuffle, 5)
        expected = list(DistributedSampler(range(size), 3, rank, shuffle, shard.seed))
        assert shard.order(0, 5, RankShare(rank, 3))[:].tolist() == expected


@pytest.mark.parametrize("size", [10**11, 2**62, 2**63 - 1])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_a_huge_dataset_is_read_in_order_or_shuffled_and_resumed(size, batch_size):
    def first(loader):
        return np.ravel([np.asarray(batch) for batch in itertools.islice(loader, 100)]).tolist()

    assert first(SafeDataLoader(range(size), batch_size))[:4] == [0, 1, 2, 3]
    loader = SafeDataLoader(range(size), batch_size, shuffle=True)
    batches = iter(loader)
    assert 0.3 < np.mean(np.array(first(batches)) / size) < 0.7
    (resumed := SafeDataLoader(range(size), batch_size, shuffle=True)).load_state_dict(
        loader.state_dict()
    )
    assert first(resumed) == first(batches)


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_a_computed_order_is_a_permutation(size):
    order = ordered.HugeOrder(size, 7, range(size))[:]
    assert sorted(order) == list(range(size))
    assert size < 1000 or abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.1


def test_an_order_that_cannot_fit_in_memory_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"BlockShuffleSampler needs .* GB .*__len__"):
        BlockShuffleSampler(range(10**13), block_size=10)
    with pytest.raises(ValueError, match="BalancedSampler needs"):
        BalancedSampler(range(10**13), "y")
    monkeypatch.setattr(ordered, "available_memory", lambda: 10**9)
    with pytest.raises(ValueError, match=r"shuffle needs about 8\.0 GB"):
        next(iter(SafeDataLoader(range(10**9), shuffle=True)))
    with pytest.raises(ValueError, match=r"shuffle needs about 4\.8 GB"):
        SafeDataLoader(range(10**8), shuffle=True, generator=1)


def test_a_huge_dataset_is_shuffled_by_the_users_generator_and_resumed():
    def make(generator):
        return SafeDataLoader(range(10**12), 4, True, collate_fn=list, generator=generator)

    loader, resumed = make(1), make(2)
    first = next(batches := iter(loader))
    assert next(iter(make(1))) == first != next(iter(make(2)))
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed)) == next(batches)


def test_a_subclass_with_its_own_items_or_length_is_sampled_by_those(tmp_path):
    class Reversed(HDF5Dataset):
        def __getitem__(self, index):
            return super().__getitem__(len(self) - 1 - index)

    class Shorter(HDF5Dataset):
        def __len__(self):
            return 50

    with h5py.File(path := tmp_path / "labels.h5", "w") as file:
        file["y"] = LABELS
    backwards, shorter = Reversed(path, "y"), Shorter(path, "y")
    drawn = [backwards[index]["y"] for index in BalancedSampler(backwards, "y")]
    assert np.bincount(drawn).tolist() == [20, 20, 20]
    assert np.bincount([LABELS[i] for i in BalancedSampler(shorter, "y")]).tolist() == [25, 25]
    with pytest.raises(ConfigurationError, match="60 stored samples, but this Shorter has 50"):
        shorter.split({"train": 0.5, "test": 0.5})


def test_a_dataset_that_grows_is_read_whole_or_refused():
    rows = [0, 1, 2, 3]
    whole = [
        SafeDataLoader(rows, shard=True, shuffle=True),
        SafeDataLoader(rows, sampler=BlockShuffleSampler(rows, block_size=2)),
    ]
    refused = [
        SafeDataLoader(rows, sampler=BalancedSampler(rows, labels=[0, 0, 1, 1])),
        SafeDataLoader(rows, batch_sampler=BucketBatchSampler(rows, batch_size=1, lengths=rows)),
    ]
    assert [len(list(loader)) for loader in whole + refused] == [4] * 4
    rows += [4, 5, 6]
    for loader in whole:
        assert sorted(batch.item() for batch in loader) == rows and len(loader) == 7
    for loader in refused:
        with pytest.raises(InputError, match="has 7 samples, but had 4"):
            list(loader)
