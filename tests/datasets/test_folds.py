"""The keys `stratify`, `folds` and `limit`."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from torch.utils.data import Subset

from tango_safeloader import HDF5Dataset
from tango_safeloader._util.errors import InputError

from .examples import column, columns, splits, step, write

pytestmark = pytest.mark.usefixtures("here")
THREE = {"train": 0.6, "validation": 0.2, "test": 0.2}
CLASSES = np.repeat([0, 1, 2], [170, 25, 5])
SUBJECTS = np.arange(200) // 5


@pytest.fixture
def keys(here):
    write("a.h5", x=range(200), y=CLASSES, who=SUBJECTS, site=SUBJECTS % 4, rare=SUBJECTS % 4 == 0)
    return {"path": "a.h5", "fields": "x"}


@pytest.mark.parametrize("seed", range(4))
def test_rows_keep_each_classes_share(keys, seed):
    parts = columns(splits(**keys, splits=THREE, stratify="y", seed=seed))
    counts = [np.bincount(CLASSES[rows]).tolist() for rows in parts.values()]
    assert counts == [[102, 15, 3], [34, 5, 1], [34, 5, 1]]


@pytest.mark.parametrize("seed", range(4))
def test_subjects_keep_each_classes_share(keys, seed):
    parts = columns(splits(**keys, splits=THREE, split_by="who", stratify="rare", seed=seed))
    assert [np.mean(SUBJECTS[rows] % 4 == 0) for rows in parts.values()] == [0.25] * 3


def test_subjects_with_several_classes_are_balanced_by_their_shares():
    sick = np.concatenate([np.arange(40) <= number for number in range(39)])
    write("a.h5", x=sick, who=np.arange(39).repeat(40))
    for seed in range(5):
        parts = HDF5Dataset("a.h5", "x").split(THREE, "who", seed, stratify="x")
        assert [np.mean(rows) for rows in columns(parts).values()] == pytest.approx(
            [0.5] * 3, abs=0.04
        )


def test_a_class_that_is_just_large_enough_is_in_every_split():
    write("a.h5", x=[1] * 3 + [0] * 97)
    parts = HDF5Dataset("a.h5", "x").split({"train": 0.9, "val": 0.05, "test": 0.05}, stratify="x")
    assert list(map(sum, columns(parts).values())) == [1, 1, 1]


@pytest.mark.parametrize("more", [{}, {"split_by": "who"}, {"split_by": "who", "stratify": "rare"}])
def test_each_row_validates_once_and_the_test_stays(keys, more):
    folds = [
        columns(splits(**keys, **more, splits={"test": 0.2}, folds=4, fold=n)) for n in range(4)
    ]
    rest = sorted(set(range(200)) - set(folds[0]["test"]))
    assert sorted(row for fold in folds for row in fold["validation"]) == rest
    for fold in folds:
        assert fold["test"] == folds[0]["test"] and len(fold["validation"]) == 40
        assert sorted(fold["train"] + fold["validation"]) == rest


def test_folds_in_time_never_train_on_the_future(keys):
    parts = splits(**keys, split_by="order", splits={"test": 0.2}, folds=3, fold=1)
    ends = {name: (rows[0], rows[-1]) for name, rows in columns(parts).items()}
    assert ends == {"train": (0, 79), "validation": (80, 119), "test": (160, 199)}


@pytest.mark.parametrize(
    "more", [{"folds": 3, "fold": 0}, {"splits": {"train": 0.7, "validation": 0.3}}], ids=str
)
def test_what_a_held_out_site_leaves_over_is_divided(keys, more):
    held = {"test": {"where": {"name": "site", "equals": 3}}}
    more = {**more, "splits": more.get("splits", {}) | held}
    parts = columns(splits(**keys, **more, split_by="who"))
    assert (
        sorted(parts["train"] + parts["validation"]) == np.flatnonzero(SUBJECTS % 4 != 3).tolist()
    )
    more["splits"]["test"]["where"] = {"name": "x", "min": 197}
    with pytest.raises(InputError, match="keeps together '39', but the split 'test'"):
        step(**keys, **more, split_by="who")


def test_folds_leave_out_a_test_file_that_their_glob_matches():
    write("a.h5", x=range(6)), write("test.h5", x=[8, 9])
    keys = {"path": "*.h5", "fields": "x", "split_by": "row", "splits": {"test": "test.h5"}}
    parts = columns(splits(**keys, folds=2, fold=0))
    assert sorted(parts["train"] + parts["validation"]) == list(range(6)) and parts["test"] == [
        8,
        9,
    ]


@pytest.mark.parametrize("stratify", [None, "y"])
def test_a_learning_curve_is_nested_and_moves_no_other_split(keys, stratify):
    def limited(limit):
        own = {"train": {"fraction": 0.8, "limit": limit}, "test": 0.2}
        return step(**keys, splits=own, stratify=stratify)

    curve = [columns(limited(limit).result()) for limit in (8, 0.25, "100", 1, 1000, None)]
    assert [len(each["train"]) for each in curve] == [8, 40, 100, 160, 160, 160]
    for small, large in itertools.pairwise(curve):
        assert set(small["train"]) <= set(large["train"]) and small["test"] == large["test"]
    assert limited(8).unique_id != limited(9).unique_id
    if stratify:
        assert np.bincount(CLASSES[curve[1]["train"]]).tolist() == [34, 5, 1]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"folds": 6, "fold": 0, "stratify": "y"}, "needs 6 rows.*'2' has 5"),
        (
            {"splits": THREE, "split_by": "who", "stratify": "y"},
            "needs 3 values of 'who'.*'2' has 1",
        ),
        ({"splits": THREE, "split_by": "order", "stratify": "y"}, "leaves no choice"),
        ({"stratify": "y"}, "there are none"),
        ({"folds": 5}, "go together"),
        ({"folds": 5, "fold": 5}, "counts from 0"),
        ({"folds": 5, "fold": 0, "splits": THREE}, "folds makes this split"),
        ({"folds": 5, "fold": 0, "splits": {"test": 1}}, "leave nothing"),
        ({"folds": 5, "fold": 0, "split_by": "site"}, r"fold \d would be empty"),
        ({"folds": 10**12, "fold": 0}, "more than the 200 rows"),
        ({"splits": {"train": {"limit": 2.5}}}, "limit must be"),
        ({"splits": {"train": {"limit": 0}}}, "limit must be"),
    ],
)
def test_what_cannot_be_divided_so(keys, more, message):
    with pytest.raises(InputError, match=message):
        step(**keys, **more)


def test_a_split_shows_its_size_and_shapes_and_is_stored_as_torchs_subset():
    write("a.h5", x=np.zeros((10, 3, 4), "f4"), y=list("ababababab"))
    dataset = HDF5Dataset("a.h5", {"x": "x", "y": {"name": "y", "classes": True}})
    train = dataset.split({"train": 0.8, "test": 0.2})["train"]
    assert "of 8 rows: {'x': float32 (3, 4), 'y': one of 2 classes} in " in repr(train)
    assert train.metadata == {"classes": {"y": ["a", "b"]}}
    assert type(stored := pickle.loads(pickle.dumps(train))) is Subset
    assert column(stored, "y") == column(train, "y")


@pytest.mark.parametrize(
    "more", [{}, {"stratify": "y"}, {"split_by": "who"}, {"split_by": "order"}]
)
@pytest.mark.slow
def test_filtering_and_splitting_take_at_most_16_bytes_a_row(more):
    rows, generator = 2_000_000, np.random.default_rng(0)
    write(
        "a.h5",
        x=generator.random(rows),
        y=generator.integers(3, size=rows),
        who=np.arange(rows) % 999,
    )
    tracemalloc.start()
    try:
        parts = HDF5Dataset("a.h5", "x", where={"name": "x", "min": 0.05}).split(THREE, **more)
        kept = sum(map(len, parts.values()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert kept == pytest.approx(0.95 * rows, rel=0.01) and peak <= 16 * rows
