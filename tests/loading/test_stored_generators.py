"""Finding the generators that a dataset holds, and seeding only those that a batch uses."""

import copy
import importlib
import json
import random
import sys

import numpy as np
import pytest
import torch
import toy
from tango.common import Lazy
from tango.common import util as tango_util
from torch import manual_seed
from torch.utils.data import ConcatDataset

from tango_safeloader import SafeDataLoader, SafeLoaderStep
from tango_safeloader._loader import contents
from tango_safeloader._loader.seeds import seeding
from tango_safeloader._pickling.libraries import is_library

pytestmark = pytest.mark.timeout(120)


class Counting(random.Random):
    seedings = 0

    def seed(self, *args):
        Counting.seedings += 1
        super().seed(*args)


class Patient:
    def __init__(self, seed):
        self.python, self.numpy = Counting(seed), np.random.default_rng(seed)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.python.random() + self.numpy.random()


class Aliased(Patient):
    def __init__(self, seed):
        super().__init__(seed)
        self.draw = self.numpy.random

    def __getitem__(self, index):
        return self.draw()


class Copying(Patient):
    def __getitem__(self, index):
        return copy.deepcopy(self).numpy.random()


def own_wrapper(patients):
    return toy.Calls(lambda index: patients[index // 2][0], 2 * len(patients))


@pytest.mark.parametrize("wrap", [ConcatDataset, own_wrapper])
def test_a_batch_seeds_only_the_generators_that_it_uses(wrap):
    dataset = wrap([Patient(seed) for seed in range(300)])
    batches = iter(SafeDataLoader(dataset, 4, seed=0))
    Counting.seedings = 0
    next(batches)
    assert Counting.seedings == 2
    assert "python" not in vars(Patient)


@pytest.mark.parametrize("cls", [Patient, Aliased, Copying])
@pytest.mark.parametrize("options", [{}, {"skip_errors": 1}, {"num_workers": 2}], ids=str)
@pytest.mark.slow
def test_the_draws_are_those_of_seeding_them_all(monkeypatch, cls, options):
    def epochs(**options):
        patients = [cls(seed % 30) for seed in range(40)]
        loader = SafeDataLoader(ConcatDataset(patients), 4, True, seed=0, **options)
        draws = [batch.tolist() for _ in range(2) for batch in loader]
        assert patients[5].numpy.random() == np.random.default_rng(5).random()
        return draws

    on_first_use = epochs(**options)
    monkeypatch.setattr(seeding, "_MANY", 10**9)
    assert on_first_use == epochs(**{**options, "num_workers": 0})


def test_long_tables_that_lead_to_each_other_are_walked_once(monkeypatch):
    class Tables:
        def __init__(self):
            self.tables = [[lambda n=n: (self, n) for n in range(300)] for _ in range(12)]
            self.tables[-1][-1] = np.random.default_rng(0)

    scans, scan = [], contents.object_graph.scan
    monkeypatch.setattr(contents.object_graph, "scan", lambda *a: scans.append(1) or scan(*a))
    assert list(contents.search({"d": Tables()}).generators) == ["['d'].tables[11][299]"]
    assert len(scans) == 2 * 12


def test_a_generator_that_joins_a_long_list_later_is_found():
    records = [{"label": row} for row in range(5000)]
    assert not contents.search({"d": records}).generators
    records.append({"noise": random.Random(0)})
    assert list(contents.search({"d": records}).generators) == ["['d'][5000]['noise']"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a module into a folder as an installer would, and imports it."""

    def install(folder, name, source="", origin=None, installer="pip"):
        (record := tmp_path / folder / f"{name}-1.dist-info").mkdir(parents=True)
        (record / "RECORD").write_text(f"{name}.py,,\n")
        (record / "INSTALLER").write_text(installer)
        if origin:
            (record / "direct_url.json").write_text(json.dumps({"url": "file:///x", origin: {}}))
        (tmp_path / folder / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / folder)
        names.append(name)
        return importlib.import_module(name)

    names = []
    yield install
    for name in names:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("folder", "how", "expected"),
    [
        ("user/site-packages", {}, True),
        ("cluster/modules", {}, True),
        ("site-packages", {"origin": "archive_info"}, True),
        ("site-packages", {"origin": "dir_info", "installer": "conda"}, True),
        ("site-packages", {"origin": "dir_info"}, False),
        ("site-packages", {"origin": "vcs_info"}, False),
    ],
)
def test_what_counts_as_a_library(install, folder, how, expected):
    install(folder, "some_package", **how)
    assert is_library("some_package") is expected


def test_a_package_that_is_given_to_tango_is_the_project(install, monkeypatch):
    install("site-packages", "some_package")
    monkeypatch.setattr(tango_util, "_extra_imported_modules", {"some_package.steps"})
    assert not is_library("some_package")


def test_a_generator_on_a_librarys_class_repeats_in_no_worker_or_epoch(install):
    source = "import numpy\nclass Random: R = numpy.random.RandomState(0)\nclass Noise(Random): ..."
    noise = install("site-packages", "some_transforms", source).Noise()
    loader = SafeDataLoader(toy.Calls(lambda _: noise.R.rand()), 2, num_workers=2, collate_fn=list)
    assert len({draw for _ in range(2) for batch in loader for draw in batch}) == 16


class Orders(SafeLoaderStep):
    CACHEABLE = False

    def run(self, loader: Lazy[SafeDataLoader], random_seed=None):
        if random_seed is not None:
            manual_seed(random_seed)
        own = self.dataloader(range(30), batch_size=30, shuffle=True)
        return [next(iter(each)).tolist() for each in (own, loader.construct(dataset=range(30)))]


def test_a_step_that_seeds_torch_gets_loaders_that_follow_that_seed():
    def orders(seed, before=0):
        torch.manual_seed(before)
        loader = Lazy(SafeDataLoader, batch_size=30, shuffle=True)
        return Orders(loader=loader, random_seed=seed).result()

    assert orders(1) == orders(1, before=1)
    assert all(one != two for one, two in zip(orders(1), orders(2), strict=True))
    assert orders(None, before=1) == orders(None, before=2) == orders(42)
