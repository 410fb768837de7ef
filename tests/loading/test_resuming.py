import io
import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch
import toy
from harness import wait_until
from torch.utils import data
from torchdata.stateful_dataloader import sampler as torchdata_samplers
from torchdata.stateful_dataloader.stateful import Stateful

from tango_safeloader import BlockShuffleSampler, SafeDataLoader, SafeLoaderStep
from tango_safeloader._loader.samplers.by_field import BalancedSampler, BucketBatchSampler
from tango_safeloader._util.errors import InputError

ROWS = range(14)
pytestmark = pytest.mark.filterwarnings("error::tango_safeloader._util.errors.SafeLoaderWarning")


class Own:
    """Shuffles its list in place with a generator that is different in each run, and counts."""

    def __init__(self):
        self.generator, self.indices, self.passes = np.random.default_rng(), list(ROWS), 0

    def __iter__(self):
        self.generator.shuffle(self.indices)
        self.passes += 1
        return iter(self.indices[self.passes % 2 :])


class Global:
    def __iter__(self):
        return (random.randrange(14) ^ int(np.random.rand() < 0.5) for _ in ROWS)


class Late:
    """Gives batches, and draws only when the first is asked for."""

    def __iter__(self):
        return self.batches()

    def batches(self):
        yield from (piece.tolist() for piece in torch.randperm(14).split(4))


class Counting:
    """Saves its own place, as text that nothing else could restore."""

    def __init__(self):
        self.place = "0 0"

    def __len__(self):
        return 14

    def __iter__(self):
        epoch, start = map(int, self.place.split())
        for number in range(start, 14):
            self.place = f"{epoch} {number + 1}"
            yield (number * 3 + epoch) % 14
        self.place = f"{epoch + 1} 0"

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def fresh_generator():
    return torch.Generator().manual_seed(random.SystemRandom().randrange(2**32))


# Those whose later epochs follow from the state alone, even without a seed.
SELF_CONTAINED = {
    "in order": lambda: {},
    "generator": lambda: {"shuffle": True, "generator": fresh_generator()},
    "own": lambda: {"sampler": Own()},
    "counting": lambda: {"sampler": Counting()},
    "torchdata random": lambda: {
        "sampler": torchdata_samplers.RandomSampler(ROWS, generator=fresh_generator())
    },
    "torchdata distributed": lambda: {
        "sampler": torchdata_samplers.StatefulDistributedSampler(ROWS, 1, 0)
    },
    "list": lambda: {"batch_size": 1, "batch_sampler": [[3, 1], [4], [1, 5, 9], [2, 6]]},
}
SAMPLERS = {
    **SELF_CONTAINED,
    "shuffle": lambda: {"shuffle": True},
    "drop_last": lambda: {"shuffle": True, "drop_last": True},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * 14, 14)},
    "global": lambda: {"sampler": Global()},
    "late": lambda: {"batch_size": 1, "batch_sampler": Late()},
    "blocks": lambda: {"sampler": BlockShuffleSampler(ROWS, 2, 3)},
    "balanced": lambda: {"sampler": BalancedSampler(ROWS, labels=[0] * 10 + [1] * 4)},
    "bucket": lambda: {
        "batch_size": 1,
        "batch_sampler": BucketBatchSampler(ROWS, None, 4, lengths=ROWS),
    },
}


def through_checkpoint(state):
    stream = io.BytesIO()
    torch.save(json.loads(json.dumps(state)), stream)
    stream.seek(0)
    return torch.load(stream, weights_only=True)


def run_with_states(loader, epochs):
    """Each batch, None at each epoch's end, and the state before each of those."""
    events, states = [], [loader.state_dict()]
    for _ in range(epochs):
        for batch in itertools.chain(loader, [None]):
            events.append(batch)
            states.append(loader.state_dict())
    return events, states


def go_on(loader, count):
    passes = (itertools.chain(loader, [None]) for _ in itertools.count())
    return list(itertools.islice(itertools.chain.from_iterable(passes), count))


def check_resuming(name, seed, before, after, every):
    def make(workers):
        dataset = toy.Calls(lambda index: (index, random.random() if seed else 0), 14)
        options = {"batch_size": 4, **SAMPLERS[name]()}
        return SafeDataLoader(dataset, collate_fn=list, seed=seed, num_workers=workers, **options)

    events, states = run_with_states(make(before), 3)
    ends = [place for place, event in enumerate(events) if event is None]
    for place in range(every - 1, ends[1] + 2, every):
        rest = events[place:]
        if not seed and name not in SELF_CONTAINED:  # Later epochs draw from the global generators.
            rest = rest[: rest.index(None) + 1] if states[place]["started"] else []
        loader = make(after)
        loader.load_state_dict(through_checkpoint(states[place]))
        assert go_on(loader, len(rest)) == rest, place


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.slow
def test_resuming_at_every_place_gives_the_rest(name, seed):
    check_resuming(name, seed, 0, 0, every=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed"),
    [("shuffle", 1), ("shuffle", None), ("own", None), ("counting", 1), ("generator", None)],
)
def test_the_worker_count_may_change(name, seed):
    check_resuming(name, seed, 2, 0, every=1)
    check_resuming(name, seed, 0, 1, every=4)


def test_nothing_is_read_twice_or_drawn_from_the_trainers_generators():
    read = []

    def make():
        return SafeDataLoader(toy.Calls(lambda i: read.append(i) or i, 1000), 10, shuffle=True)

    first = make()
    assert isinstance(first, Stateful)
    batches = iter(first)
    done = torch.cat(list(itertools.islice(batches, 70))).tolist()
    (second := make()).load_state_dict(first.state_dict())
    read.clear()
    before = torch.get_rng_state()
    next(iter(second))
    assert len(read) == 10
    assert not set(read) & set(done)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["shuffle", "own", "counting"])
def test_a_resumed_loader_can_be_saved_and_resumed_at_each_batch(name):
    def make():
        return SafeDataLoader(ROWS, 4, collate_fn=list, **SAMPLERS[name]())

    events, states = run_with_states(make(), 1)
    state, got = states[1], []
    for _ in range(3):
        (loader := make()).load_state_dict(state)
        assert loader.state_dict() == state
        batches = iter(loader)
        got.append(next(batches))
        state = loader.state_dict()
    assert got == events[1:4]


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch has had in_order since 2.6")
def test_batches_that_came_out_of_order_are_not_repeated(tmp_path):
    def make(**options):
        def item(index):
            wait_until(lambda: index or (tmp_path / "go").exists())
            return index

        return SafeDataLoader(toy.Calls(item, 12), **options)

    batches = iter(loader := make(num_workers=2, in_order=False))
    first = [batch.item() for batch in itertools.islice(batches, 3)]
    (tmp_path / "go").touch()
    assert 0 not in first
    (resumed := make()).load_state_dict(loader.state_dict())
    assert sorted(first + [batch.item() for batch in resumed]) == list(range(12))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_raised_is_read_again_unless_the_loop_went_past_it(workers):
    loader = SafeDataLoader(toy.Calls(lambda index: index // (index - 1), 4), num_workers=workers)
    batches = iter(loader)
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert loader.state_dict()["position"] == 1
    assert next(batches) == 2
    assert loader.state_dict()["position"] == 3


def test_skipped_samples_still_count_after_resuming():
    def make():
        dataset = toy.Calls(lambda index: random.random() / (index % 4), 12)
        return SafeDataLoader(dataset, 2, collate_fn=list, skip_errors=3)

    events, states = run_with_states(make(), 1)
    (loader := make()).load_state_dict(through_checkpoint(states[3]))
    assert go_on(loader, 4) == events[3:]
    assert loader.skipped == [0, 4, 8]


class ByEpoch(toy.Calls):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return 100 * self.epoch + index


@pytest.mark.parametrize("name", ["shuffle", "own"])
def test_set_epoch_goes_on_with_the_saved_epoch_or_starts_another(name):
    def make():
        return SafeDataLoader(ByEpoch(None, 14), 4, seed=1, collate_fn=list, **SAMPLERS[name]())

    (loader := make()).set_epoch(5)
    events, states = run_with_states(loader, 1)
    loader.set_epoch(6)
    sixth = list(loader)
    for epoch, expected in ((None, events[2:-1]), (5, events[2:-1]), (6, sixth)):
        (loader := make()).load_state_dict(states[2])
        if epoch:
            loader.set_epoch(epoch)
        assert list(loader) == expected


def test_a_state_brings_its_seed_and_holds_in_a_step_and_a_pickle():
    class Reads(SafeLoaderStep):
        CACHEABLE = False

        def run(self, loader):
            return list(loader)

    for saved_seed, own_seed in ((1, None), (1, 2), (None, None)):
        events, states = run_with_states(
            SafeDataLoader(ROWS, 4, True, collate_fn=list, seed=saved_seed), 1
        )
        loader = SafeDataLoader(ROWS, 4, True, collate_fn=list, seed=own_seed)
        loader.load_state_dict(states[2])
        assert Reads(loader=loader, num_workers=1).result() == events[2:-1]
        assert list(pickle.loads(pickle.dumps(loader))) == events[2:-1]


def test_a_position_alone_runs_a_sampler_through_its_earlier_passes():
    def make():
        (sampler := Own()).generator = np.random.default_rng(0)
        return SafeDataLoader(ROWS, 4, sampler=sampler, seed=1, collate_fn=list)

    events, _ = run_with_states(make(), 3)
    (loader := make())._resume_at(2, 1)
    assert list(loader) == events[11:-1]


def test_a_state_that_does_not_fit_is_refused():
    loader = SafeDataLoader(ROWS, 4)
    between = loader.state_dict()
    next(iter(loader))
    with pytest.raises(InputError, match="with batch_size 4, and this loader has batch_size 2"):
        SafeDataLoader(ROWS, 2).load_state_dict(loader.state_dict())
    with pytest.raises(InputError, match="dataset length 14"):
        SafeDataLoader(range(9), 4).load_state_dict(loader.state_dict())
    with pytest.raises(InputError, match=r"needs what SafeDataLoader.state_dict\(\) gave"):
        loader.load_state_dict({"_num_yielded": 3})
    other = SafeDataLoader(ROWS, 7)
    other.load_state_dict(between)
    other.load_state_dict({})
    assert len(list(other)) == 2


def test_a_sampler_that_cannot_be_repeated_is_refused_within_its_epoch():
    class Entropy:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000))

    loader = SafeDataLoader(range(1000), 100, sampler=Entropy())
    next(iter(loader))
    loader.load_state_dict(state := loader.state_dict())
    with pytest.raises(InputError, match="does not repeat the order"):
        list(loader)
    loader.load_state_dict(state)
    loader.set_epoch(1)
    assert len(list(loader)) == 10


class Stream(data.IterableDataset):
    def __init__(self):
        self.generator = random.Random()

    def __iter__(self):
        return ((self.generator.random(), torch.rand(()).item()) for _ in range(5))


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterable_dataset_is_read_up_to_the_place(seed, workers):
    def make(workers=workers):
        return SafeDataLoader(Stream(), 2, collate_fn=list, seed=seed, num_workers=workers)

    events, states = run_with_states(make(), 2)
    (loader := make()).load_state_dict(through_checkpoint(states[-4]))
    assert go_on(loader, 3) == events[-3:]
    with pytest.raises(InputError, match="num_workers"):
        make(1).load_state_dict(states[1])


def test_an_iterable_dataset_with_a_state_of_its_own_is_not_read_again():
    class Shards(data.IterableDataset):
        place = 0

        def __iter__(self):
            while self.place < 5:
                self.place += 1
                read.append(self.place)
                yield self.place, random.random()
            self.place = 0

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    read = []
    events, states = run_with_states(SafeDataLoader(Shards(), 2, collate_fn=list, seed=1), 1)
    for place, unread in ((2, [5]), (3, [])):
        loader = SafeDataLoader(Shards(), 2, collate_fn=list, seed=1)
        loader.load_state_dict(through_checkpoint(states[place]))
        read.clear()
        assert (list(loader), read) == (events[place:-1], unread)


@pytest.mark.parametrize("taken", [2, 4])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["shuffle", "in order", "torchdata distributed", "distributed"])
@pytest.mark.slow
def test_lightnings_way_of_driving_a_loader(name, workers, taken):
    """It sets the sampler's epoch after iter(), and stops by len()."""

    def make():
        options = {"sampler": data.DistributedSampler(ROWS, 1, 0)}
        options = SAMPLERS[name]() if name in SAMPLERS else options
        return SafeDataLoader(ROWS, 4, seed=1, num_workers=workers, collate_fn=list, **options)

    def name_epoch(loader, epoch):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)

    (unbroken := make()).set_epoch(taken // 4)
    expected = list(unbroken)[taken % 4 :]
    batches = iter(loader := make())
    name_epoch(loader, 0)
    list(itertools.islice(batches, taken))
    (resumed := make()).load_state_dict(loader.state_dict())
    batches = iter(resumed)
    name_epoch(resumed, taken // 4)
    assert list(batches) == expected
    assert "set_epoch" not in vars(resumed.sampler)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("distributed", [False, True])
def test_an_epoch_named_after_iter_holds_with_no_state_loaded(distributed, workers):
    """Lightning leaves the loader's state out when it resumes from the end of an epoch."""

    def make():
        order = {"sampler": data.DistributedSampler(ROWS, 1, 0)} if distributed else {"shuffle": 1}
        return SafeDataLoader(ROWS, 4, seed=1, num_workers=workers, collate_fn=list, **order)

    (unbroken := make()).set_epoch(1)
    batches = iter(resumed := make())
    resumed.sampler.set_epoch(1)
    assert pickle.loads(pickle.dumps(resumed.sampler)).epoch == 1
    assert list(batches) == list(unbroken) != list(make())


def test_the_loaders_own_set_epoch_is_for_the_next_pass():
    first, second = (SafeDataLoader(ROWS, 4, True, seed=1, collate_fn=list) for _ in range(2))
    batches = iter(first)
    first.set_epoch(1)
    assert list(batches) == list(second)
    assert list(first) == list(second)


def test_persistent_workers_and_a_generator_resume_with_the_next_epochs_order():
    def make():
        options = {"persistent_workers": True, "generator": torch.Generator().manual_seed(0)}
        return SafeDataLoader(ROWS, 14, True, num_workers=1, collate_fn=list, **options)

    list(loader := make())
    (resumed := make()).load_state_dict(through_checkpoint(loader.state_dict()))
    assert [list(resumed), list(resumed)] == [list(loader), list(loader)]
