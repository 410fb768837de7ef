import itertools
import multiprocessing
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import toy
from torch.utils.data import IterableDataset, get_worker_info

from tango_safeloader import SafeDataLoader, portable
from tango_safeloader._loader.seeds import seeding
from tango_safeloader._util.errors import InputError, SafeLoaderWarning

pytestmark = [
    pytest.mark.usefixtures("no_leaks"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def epochs(count=2, seed=1, **options):
    generator = np.random.default_rng()

    def collate(items):
        return [(item["index"], *item["draws"], generator.random()) for item in items]

    options = {"shuffle": True, **options}
    loader = SafeDataLoader(toy.Noisy(), 3, collate_fn=collate, seed=seed, **options)
    return [list(itertools.chain(*loader)) for _ in range(count)]


@pytest.mark.parametrize(
    ("method", "workers", "persistent"),
    [
        ("forkserver", 1, False),
        ("forkserver", 3, False),
        ("forkserver", 2, True),
        ("spawn", 2, True),
        ("fork", 2, False),
        ("fork", 3, True),
    ],
)
@pytest.mark.slow
def test_batches_do_not_depend_on_the_workers(method, workers, persistent):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method} here")
    got = epochs(num_workers=workers, start_method=method, persistent_workers=persistent)
    assert got == epochs()


def test_generators_are_found_alike_in_local_classes_modules_and_portable_datasets():
    generator = np.random.default_rng(0)

    class Local:
        def __len__(self):
            return 4

        def noise(self):
            return generator.random()

        def crop(self):
            return generator.random()

        def __getitem__(self, index):
            return np.array([self.noise(), self.crop(), toy.MODULE_GENERATOR.random()])

    def draws(dataset, workers):
        return torch.cat(list(SafeDataLoader(dataset, seed=1, num_workers=workers))).tolist()

    assert draws(Local(), 0) == draws(Local(), 2) == draws(portable(Local()), 2)


def test_a_generator_beside_a_seed_changes_the_order_and_keeps_it_repeatable():
    def order(seed, own, epoch=0):
        generator = torch.Generator().manual_seed(own)
        loader = SafeDataLoader(range(20), 20, True, seed=seed, generator=generator)
        list(loader)
        loader.set_epoch(epoch)
        return tuple(next(iter(loader)).tolist())

    assert len({order(1, 1), order(1, 1), order(2, 1), order(1, 2), order(1, 1, epoch=1)}) == 4


def test_every_draw_differs_between_rows_epochs_seeds_and_generators():
    runs = epochs() + epochs(seed=2)
    draws = np.array(runs)[:, :, 1:]
    assert len(np.unique(draws)) == draws.size
    assert len({tuple(row[0] for row in run) for run in runs}) == 4


def test_set_epoch_repeats_that_epoch_and_goes_on_from_it():
    loader = SafeDataLoader(toy.Noisy(), 12, shuffle=True, seed=1)
    passes = [next(iter(loader))["draws"].tolist() for _ in range(3)]
    loader.set_epoch(1)
    assert [next(iter(loader))["draws"].tolist() for _ in range(2)] == passes[1:]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_users_sampler_follows_the_seed(workers):
    class Lottery:
        def __iter__(self):
            return iter(np.random.permutation(12)[: 6 + random.randrange(6)].tolist())

    for sampler in (Lottery(), torch.utils.data.WeightedRandomSampler([1] * 12, 12)):
        first, second = epochs(sampler=sampler, shuffle=False, num_workers=workers)
        assert [first, second] == epochs(sampler=sampler, shuffle=False)
        assert [row[0] for row in first] != [row[0] for row in second]


class Stream(IterableDataset):
    def __iter__(self):
        return (random.random() + np.random.randn() + torch.rand(()).item() for _ in range(4))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.slow
def test_loading_leaves_the_trainers_streams_alone(workers, streamed):
    def trainer_draws(load):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        dataset = toy.Noisy()
        own = dataset.nested["a"][0]
        options = {"seed": 3, "num_workers": workers}
        loader = (
            SafeDataLoader(Stream(), **options)
            if streamed
            else SafeDataLoader(dataset, 3, True, **options)
        )
        return [
            (random.gauss(0, 1), np.random.randn(), torch.rand(()).item(), own.random())
            for _ in itertools.islice(loader if load else itertools.count(), 4)
        ]

    assert trainer_draws(load=True) == trainer_draws(load=False)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_without_a_seed_stored_generators_do_not_repeat(persistent):
    draws = np.array(epochs(seed=None, num_workers=2, persistent_workers=persistent))[:, :, 1:]
    assert all(len(np.unique(column)) == 24 for column in draws.reshape(24, -1).T)


def test_a_worker_init_fn_has_the_last_word_when_there_is_no_seed():
    def reseed(worker_id):
        get_worker_info().dataset.python.seed(9)

    (run,) = epochs(1, seed=None, shuffle=False, num_workers=1, worker_init_fn=reseed)
    assert run[0][7] == random.Random(9).gauss(0, 1)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.slow
def test_an_iterable_dataset_that_shards_itself_is_left_as_it_is(seed):
    class Sharded(IterableDataset):
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def __iter__(self):
            worker = get_worker_info()
            return iter(self.generator.permutation(20)[worker.id :: worker.num_workers])

    with warnings.catch_warnings():
        warnings.simplefilter("error", SafeLoaderWarning)
        rows = [batch.item() for batch in SafeDataLoader(Sharded(), num_workers=2, seed=seed)]
    assert rows == np.random.default_rng(0).permutation(20).tolist()


def test_set_epoch_reaches_a_dataset_under_persistent_workers():
    class Curriculum(toy.Calls):
        def set_epoch(self, epoch):
            self.function = lambda index: epoch

    dataset = Curriculum(int)
    loader = SafeDataLoader(
        torch.utils.data.Subset(dataset, [0]), num_workers=1, persistent_workers=True
    )
    seen = []
    with pytest.warns(SafeLoaderWarning, match="set_epoch") as caught:
        for epoch, owner in enumerate((dataset, dataset, loader)):
            owner.set_epoch(epoch)
            seen += [batch.item() for batch in loader]
    assert seen == [0, 1, 2]
    assert len(caught) == 1


@pytest.mark.slow
def test_two_threads_get_what_each_would_get_alone():
    from concurrent.futures import ThreadPoolExecutor

    jobs = [{"seed": 1}, {"seed": 2}, {"seed": 3, "num_workers": 2}, {"seed": 4, "num_workers": 2}]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda job: epochs(5, **job), jobs))
    assert together == [epochs(5, seed=job["seed"]) for job in jobs]


def test_a_loader_that_waits_too_long_for_its_turn_mixes_no_draws(monkeypatch):
    def read_another_in_a_thread(rows):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(list, SafeDataLoader(range(2), seed=2)).result()

    monkeypatch.setattr(seeding, "_LOCK_SECONDS", 0.05)
    with pytest.raises(InputError, match="Give either of them workers"):
        list(SafeDataLoader(range(2), seed=1, collate_fn=read_another_in_a_thread))
