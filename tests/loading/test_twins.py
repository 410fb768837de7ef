"""Generators that are seeded alike, so that an image and its mask get the same augmentation."""

import multiprocessing
import random

import numpy as np
import pytest
import torch

from tango_safeloader import SafeDataLoader

MAKERS = {
    "legacy": np.random.RandomState,
    "pcg": np.random.default_rng,
    "philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "python": random.Random,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}


def draw(generator):
    is_torch = isinstance(generator, torch.Generator)
    return torch.rand((), generator=generator).item() if is_torch else generator.random()


class Triples:
    """For each type of generator: one for images, one for masks, and one that has no twin."""

    def __init__(self, seeds=(5, 5, 6)):
        self.image, self.mask, self.noise = (
            {name: make(seed) for name, make in MAKERS.items()} for seed in seeds
        )

    def __len__(self):
        return 6

    def __getitem__(self, index):
        parts = (self.image, self.mask, self.noise)
        return np.array([[draw(generator) for generator in part.values()] for part in parts])


def epochs(loader, count=2):
    """Draws by part (image, mask, noise), then by row and type."""
    return torch.cat([batch for _ in range(count) for batch in loader]).transpose(0, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 1},
        {"skip_errors": 1},
        {"num_workers": 2},
        {"num_workers": 2, "seed": 1},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "seed": 1, "start_method": "fork", "persistent_workers": True},
        pytest.param(
            {"num_workers": 1, "start_method": "spawn", "persistent_workers": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_twins_draw_alike_and_nothing_else_does(options):
    if options.get("start_method", "spawn") not in multiprocessing.get_all_start_methods():
        pytest.skip("no fork here")
    image, mask, noise = epochs(SafeDataLoader(Triples(), 2, **options))
    assert torch.equal(image, mask)
    assert len(torch.stack([image, noise]).unique()) == 2 * image.numel()


def test_twins_do_not_depend_on_the_workers_or_change_another_stream():
    twins = epochs(SafeDataLoader(Triples(), 2, seed=1))
    assert torch.equal(twins, epochs(SafeDataLoader(Triples(), 2, seed=1, num_workers=2)))
    apart = epochs(SafeDataLoader(Triples((4, 5, 6)), 2, seed=1))
    assert not (apart[0] == apart[1]).any()
    assert torch.equal(apart[2], twins[2])


@pytest.mark.parametrize("workers", [0, 2])
def test_twins_remain_so_after_one_has_been_used_alone(workers):
    loader = SafeDataLoader(dataset := Triples(), 2, seed=1, num_workers=workers)
    list(loader)
    for generator in dataset.image.values():
        draw(generator)
    image, mask, _ = epochs(loader, 1)
    assert torch.equal(image, mask)


@pytest.mark.parametrize("workers", [0, 2])
def test_generators_that_replace_others_are_looked_at_anew(workers):
    loader = SafeDataLoader(dataset := Triples((1, 2, 2)), 2, seed=1, num_workers=workers)
    list(loader)
    dataset.__init__((7, 7, 8))
    image, mask, noise = epochs(loader, 1)
    assert torch.equal(image, mask)
    assert not (mask == noise).any()


def test_twins_that_a_worker_init_fn_makes():
    def make_generators(worker_id):
        torch.utils.data.get_worker_info().dataset.__init__()

    dataset = Triples.__new__(Triples)
    loader = SafeDataLoader(dataset, 2, seed=1, num_workers=2, worker_init_fn=make_generators)
    image, mask, noise = epochs(loader, 1)
    assert torch.equal(image, mask)
    assert not (mask == noise).any()
