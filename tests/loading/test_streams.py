"""An IterableDataset: dealing it out, noticing that it is not, and resuming it."""

import itertools
import json
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tango_safeloader import SafeDataLoader
from tango_safeloader._util.errors import InputError

pytestmark = pytest.mark.timeout(120)


class Shuffled(IterableDataset):
    """It draws as it goes, as a shuffling buffer does."""

    def __len__(self):
        return 21

    def __iter__(self):
        rows = list(range(21))
        while rows:
            yield rows.pop(random.randrange(len(rows)))


class Plain(IterableDataset):
    def __iter__(self):
        return ({"x": torch.tensor([row])} for row in range(21))


class ByWorker(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 21, worker.num_workers))


def noisy(rows):
    return [(row, random.random()) for row in rows]


@pytest.mark.parametrize("options", [{}, {"batch_size": 20}, {"in_order": False}], ids=str)
def test_workers_that_all_give_the_same_batches_are_an_error(options):
    if "in_order" in options and torch.__version__ < "2.6":
        pytest.skip("torch has had in_order since 2.6")
    with pytest.raises(
        InputError, match=r"Plain gives each of its 2 workers the same .*shard=True"
    ):
        list(SafeDataLoader(Plain(), num_workers=2, **options))
    batches = SafeDataLoader(Plain(), num_workers=2, shard=False, **options)
    assert sum(len(batch["x"]) for batch in batches) == 42


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.slow
def test_a_dealt_stream_gives_each_row_once_whatever_the_worker_count(seed):
    def epochs(workers):
        torch.manual_seed(0)
        loader = SafeDataLoader(
            Shuffled(), 2, num_workers=workers, collate_fn=noisy, seed=seed, shard=True
        )
        assert len(loader) == 11
        return [[row for batch in loader for row in batch] for _ in range(2)]

    before = random.getstate()
    first, second = epochs(0)
    assert random.getstate() == before
    assert sorted(row for row, _ in first) == list(range(21))
    assert [row for row, _ in first] != [row for row, _ in second]
    assert epochs(1) == epochs(3) == [first, second]


def test_a_stream_that_splits_itself_among_workers_loses_nothing_when_it_is_dealt():
    loader = SafeDataLoader(ByWorker(), 2, num_workers=2, shard=True)
    assert torch.cat(list(loader)).tolist() == list(range(21))


class Resumable(IterableDataset):
    """Notes each row that it reads in a file. Worker 0 has fewer rows than the others."""

    def __init__(self, log):
        self.log, self.place = log, 0

    def rows(self):
        worker = get_worker_info()
        return range(9) if worker is None else range(100 * worker.id, 105 * worker.id + 4)

    def read(self, place):
        with open(self.log, "a") as log:
            print(self.rows()[place], file=log)
        return self.rows()[place], random.random()


class KeepsItsPlace(Resumable):
    def __iter__(self):
        while self.place < len(self.rows()):
            self.place += 1
            yield self.read(self.place - 1)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class OwnIterator(KeepsItsPlace):
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == len(self.rows()):
            raise StopIteration
        self.place += 1
        return self.read(self.place - 1)


class HasAStatefulIterator(Resumable):
    def __iter__(self):
        return OwnIterator(self.log)


@pytest.mark.parametrize("cls", [KeepsItsPlace, OwnIterator, HasAStatefulIterator])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_stream_resumes_from_its_own_state_and_reads_no_row_again(tmp_path, cls, workers):
    def make(name):
        return SafeDataLoader(cls(tmp_path / name), 2, num_workers=workers, collate_fn=list, seed=1)

    loader = make("whole")
    batches, states = [], []
    for batch in loader:
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.state_dict())))
    for done, state in enumerate(states, 1):
        (tmp_path / str(done)).touch()
        (resumed := make(str(done))).load_state_dict(state)
        assert list(resumed) == batches[done:]
        read = sorted(map(int, (tmp_path / str(done)).read_text().split()))
        assert read == sorted(row for batch in batches[done:] for row, _ in batch)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("has_begun", [False, True])
def test_a_state_from_before_the_first_batch_has_the_streams_own(workers, has_begun):
    (stream := KeepsItsPlace(os.devnull)).place = 2
    loader = SafeDataLoader(stream, None, num_workers=workers)
    batches = iter(loader) if has_begun else loader
    resumed = SafeDataLoader(KeepsItsPlace(os.devnull), None, num_workers=workers)
    resumed.load_state_dict(loader.state_dict())
    assert [row for row, _ in resumed] == [row for row, _ in batches] != []


def test_a_state_from_the_end_of_a_pass_gives_a_whole_pass():
    class StartsWhereItWasTold(KeepsItsPlace):
        start = 0

        def __iter__(self):
            start, self.start = self.start, 0
            for self.place in range(start + 1, 10):
                yield self.place

        def load_state_dict(self, state):
            self.start = state["place"]

    loader, resumed = (SafeDataLoader(StartsWhereItWasTold(None), None) for _ in range(2))
    whole = list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == whole == list(range(1, 10))


def test_a_dealt_stream_resumes():
    def make():
        return SafeDataLoader(Shuffled(), 2, num_workers=2, collate_fn=noisy, seed=1, shard=True)

    batches = iter(loader := make())
    list(itertools.islice(batches, 3))
    (resumed := make()).load_state_dict(loader.state_dict())
    assert list(resumed) == list(batches)


class Buffered(IterableDataset):
    """A shuffling buffer, which forgets what it holds when it resumes."""

    def __init__(self, source):
        self.source, self.stored, self.read = source, np.random.default_rng(0), 0

    def __iter__(self):
        draw = {
            "random": random.randrange,
            "numpy": np.random.randint,
            "torch": lambda size: int(torch.randint(size, ())),
            "stored": self.stored.integers,
        }[self.source]
        buffer = []
        while self.read < 60:
            buffer.append(self.read)
            self.read += 1
            if len(buffer) > 8:
                yield buffer.pop(draw(len(buffer)))
        self.read = 0
        yield from buffer

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


def dealt(source, workers, **options):
    options.update(shard=True, seed=1, num_workers=workers, collate_fn=list)
    return SafeDataLoader(Buffered(source), 4, **options)


@pytest.mark.parametrize("source", ["random", "numpy", "torch", "stored"])
@pytest.mark.slow
def test_a_dealt_stream_draws_alike_in_all_workers_and_anew_in_each_epoch(source):
    alone, shared = dealt(source, 0), dealt(source, 2)
    first, second = list(shared), list(shared)
    assert [first, second] == [list(alone), list(alone)] and first != second
    assert sorted(itertools.chain(*first)) == list(range(60))


def test_workers_that_share_a_stream_resume_exactly_though_it_forgets_its_buffer():
    batches = iter(loader := dealt("numpy", 2))
    list(itertools.islice(batches, 5))
    (resumed := dealt("numpy", 2)).load_state_dict(loader.state_dict())
    assert list(resumed) == list(batches)


def test_persistent_workers_agree_on_a_dealt_stream_after_a_break():
    next(iter(loader := dealt("random", 2, persistent_workers=True)))
    assert sorted(itertools.chain(*loader)) == list(range(60))
