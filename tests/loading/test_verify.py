import dataclasses
import datetime
import random
import types

import numpy as np
import pytest
import torch
import toy
from harness import CLEAN
from torch.utils.data import get_worker_info

from tango_safeloader import HDF5Dataset, SafeDataLoader, SafeLoaderStep
from tango_safeloader._loader.reading.comparison import difference
from tango_safeloader._util.errors import SafeLoaderWarning, SampleError


class Forgetful:
    """Its pickle drops the scale, which matters from index 3 on."""

    scale = 1

    def __init__(self):
        self.scale = 5

    def __getstate__(self):
        return {"other": None}

    def __len__(self):
        return 8

    def __getitem__(self, index):
        target = {"y": np.array([1, self.scale if index >= 3 else 0])}
        return {"x": torch.rand(2), "noise": np.random.default_rng().random(), "target": target}


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"skip_errors": 1}], ids=str)
@pytest.mark.slow
def test_a_difference_is_named_by_index_and_key(options, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    options = {**options, "start_method": CLEAN}
    batches = iter(SafeDataLoader(Forgetful(), 2, num_workers=2, verify=True, **options))
    next(batches)
    found = r"index 3, in item\['target'\]\['y'\]: 1 against 5 at \[1\].*-i.*PYTHONHASHSEED"
    with pytest.raises(SampleError, match=found):
        next(batches)


def test_a_collator_that_differs_is_named_by_its_batch(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    loader = SafeDataLoader(
        range(4), 2, num_workers=1, verify=True, collate_fn=lambda _: {"a": not get_worker_info()}
    )
    with pytest.raises(
        SampleError, match=r"indices \[0, 1\], in batch\['a'\]: False against"
    ) as caught:
        list(loader)
    assert "PYTHONHASHSEED" not in str(caught.value)


@pytest.mark.slow
def test_a_step_gives_the_option_to_its_loaders():
    class Reads(SafeLoaderStep):
        CACHEABLE = False

        def run(self):
            return list(self.dataloader(Forgetful(), batch_size=4))

    with pytest.raises(SampleError, match="index 3"):
        Reads(num_workers=1, worker_options={"verify": True, "start_method": CLEAN}).result()


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"start_method": CLEAN}], ids=str)
@pytest.mark.slow
def test_random_items_raise_no_alarm_and_nothing_changes(options):
    def run(verify):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        dataset = toy.Noisy()
        loader = SafeDataLoader(dataset, 3, True, num_workers=2, verify=verify, **options)
        draws = [batch["draws"].tolist() for _ in range(2) for batch in loader]
        return draws, random.random(), np.random.rand(), torch.rand(()), dataset.python.random()

    assert run(True) == run(False)


@pytest.mark.slow
def test_randomness_that_cannot_be_set_raises_no_alarm():
    def item(index):
        generator = random.SystemRandom()
        return {"flip": generator.random() < 0.5, "boxes": [np.ones(2)] * generator.randrange(3)}

    loader = SafeDataLoader(
        toy.Calls(item, 4), 1, num_workers=2, verify=True, persistent_workers=True
    )
    assert [len(list(loader)) for _ in range(10)] == [4] * 10


def test_a_file_that_is_opened_on_first_use_is_not_left_open_in_the_parent():
    class Lazy(toy.Calls):
        def __getitem__(self, index):
            self.handles.setdefault("a", (n for n in ()))
            return index

    loader = SafeDataLoader(Lazy(None, 2, handles={}), num_workers=1, verify=True)
    assert [len(list(loader)) for _ in range(2)] == [2, 2]
    assert loader.dataset.handles == {}


def test_whole_batches_of_an_hdf5_dataset_are_compared(rows_file):
    loader = SafeDataLoader(HDF5Dataset(rows_file, ["x", "y"]), 20, num_workers=2, verify=True)
    assert [batch["x"][0, 0].item() for batch in loader] == [0, 20]


def test_a_dataset_that_works_only_in_workers_draws_a_warning():
    loader = SafeDataLoader(
        toy.Calls(lambda _: get_worker_info().id, 1), num_workers=1, verify=True
    )
    with pytest.warns(SafeLoaderWarning, match="verify cannot compare.*index 0"):
        assert list(loader) == [0]


@dataclasses.dataclass
class Box:
    corner: object


@pytest.mark.parametrize(
    ("make", "found"),
    [
        (lambda n: [1, (2, n)], "[1][1]: 1 against 2"),
        (lambda n: {"a": 1, n: 0}, "[1]: int against nothing"),
        (lambda n: Box(torch.tensor([np.nan, n])), ".corner: 1.0 against 2.0 at [1]"),
        (lambda n: np.zeros(n, "f4"), "a float32 array of [1] against a float32 array of [2]"),
        (lambda n: np.array([None, "x" * n], object), "[1]: 'x' against 'xx'"),
        (lambda n: types.SimpleNamespace(a=object(), b={n}), ".b: ['1'] against ['2']"),
        (lambda n: 1.7e9 + n, "1700000001.0 against 1700000002.0"),
        (lambda n: datetime.date(2000, 1, n), "against"),
        (lambda n: torch.full((1,), n * 1e6, dtype=torch.bfloat16), "against"),
        (lambda n: torch.eye(2).mul(n).to_sparse(), "at [0, 0]"),
    ],
)
def test_difference(make, found):
    assert difference(make(1), make(1)) is None
    assert found in difference(make(1), make(2))


def test_rounding_is_no_difference():
    values = torch.rand(10_000, generator=torch.Generator().manual_seed(0))
    assert difference(values.sum(), values.sum().nextafter(torch.tensor(0.0))) is None
