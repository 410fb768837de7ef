"""Nothing is in two splits, time runs forwards, and no data is lost in silence."""

import os

import h5py
import numpy as np
import pytest
from tango import Step
from tango.step import StepIndexer
from tango.workspaces import LocalWorkspace

from tango_safeloader import HDF5Dataset
from tango_safeloader._util.errors import InputError

from .examples import column, columns, splits, step, write

pytestmark = pytest.mark.usefixtures("here")
HALVES = {"train": 0.5, "test": 0.5}


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_a_file_in_two_splits(link):
    write("a.h5", x=[1, 2]), write("test.h5", x=[3])
    if link:
        link("test.h5", "held.hdf5")
    keys = {"fields": "x", "splits": {"train": "*.h5", "test": "held.hdf5" if link else "test.h5"}}
    with pytest.raises(InputError, match=r"1 rows in common.*row 0 of .*test\.h5.*allow_overlap"):
        step(**keys)
    assert columns(splits(**keys, allow_overlap=True)) == {"train": [1, 2, 3], "test": [3]}


@pytest.mark.parametrize("link", ["hard", "soft", "external", "datasets"])
def test_a_group_in_two_splits(link):
    write("other.h5", g__x=[5, 6])
    with h5py.File(write("a.h5", train__a__x=[1, 2], train__b__x=[3, 4]), "a") as file:
        if link == "datasets":
            file["test/c/x"] = file["train/b/x"]
        elif link == "external":
            file["train/c"] = file["test/c"] = h5py.ExternalLink("other.h5", "/g")
        else:
            file["test/c"] = file["train/b"] if link == "hard" else h5py.SoftLink("/train/b")
    with pytest.raises(InputError, match=r"'/train/[bc]'.*also group '/test/c'"):
        step(path="a.h5", fields="x", groups="*", splits={"train": "train", "test": "test"})
    with pytest.raises(InputError, match="in common"):
        HDF5Dataset("a.h5", "x", groups="*/*").split(HALVES, "row", seed=1)


def test_splits_that_name_no_rows_of_their_own_or_whose_conditions_overlap():
    write("a.h5", x=range(10))
    with pytest.raises(InputError, match="10 rows in common"):
        step(path="a.h5", fields="x", splits={"train": {}, "test": {"stride": 1}})
    where = {
        "train": {"where": {"name": "x", "max": 7}},
        "test": {"where": {"name": "x", "min": 7}},
    }
    with pytest.raises(InputError, match="1 rows in common, beginning with row 7"):
        HDF5Dataset("a.h5", "x").split(where)


def test_windows_that_are_dealt_one_by_one():
    write("a.h5", x=range(40))
    with pytest.raises(InputError, match=r"share rows.*'order'"):
        HDF5Dataset("a.h5", "x", window=4).split(HALVES, "row")
    parts = HDF5Dataset("a.h5", "x", window=4, stride=4).split(HALVES, "row")
    assert sorted(np.ravel(list(columns(parts).values()))) == list(range(40))


def test_fractions_of_several_files_need_a_choice_that_keeps_the_id_of_one_file():
    write("a.h5", x=range(10)), write("b.h5", x=range(10, 20))
    with pytest.raises(InputError, match="With 2 files, fractions need a split_by"):
        step(path="*.h5", fields="x", splits=HALVES)
    keys = {"path": "a.h5", "fields": "x", "splits": HALVES}
    assert step(**keys).unique_id == step(**keys, split_by="row", allow_overlap=True).unique_id


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_with_two_names_is_read_once(link):
    write("v1.h5", x=[1]), write("v2.h5", x=[2])
    before = step(path="*.h5", fields="x").unique_id
    link("v2.h5", "latest.h5" if link is os.symlink else "w.h5")
    assert columns(splits(path="*.h5", fields="x")) == {"train": [1, 2]}
    assert step(path="*.h5", fields="x").unique_id == before


@pytest.mark.parametrize(("pattern", "link"), [("*.h5", "b.h5"), ("*/a.h5", "b"), ("b.h5", "b.h5")])
def test_a_link_that_leads_nowhere(pattern, link):
    os.mkdir("a")
    write("a.h5", x=[1]), write("a/a.h5", x=[1])
    os.symlink("unmounted/b", link)
    with pytest.raises(InputError, match="leads nowhere: there is no unmounted/b"):
        HDF5Dataset(pattern, "x")


@pytest.mark.parametrize(
    "names", [("train", "val", "test"), ("Training", "dev", "testing"), ("trn", "eval", "holdout")]
)
def test_order_knows_the_usual_names(names):
    parts = HDF5Dataset(write("a.h5", x=range(9)), "x").split(dict.fromkeys(names, 1 / 3), "order")
    assert [column(parts[name]) for name in names] == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


def test_order_refuses_names_that_do_not_say_which_comes_first():
    with pytest.raises(InputError, match="none of"):
        HDF5Dataset(write("a.h5", x=range(9)), "x").split({"past": 0.5, "future": 0.5}, "order")


def test_order_over_several_files():
    for day in (1, 2, 10, 11):
        write(f"day{day}.h5", x=[10 * day, 10 * day + 1])
    keys = {"path": "day*.h5", "fields": "x", "splits": HALVES, "split_by": "order"}
    with pytest.raises(InputError, match="4 files needs concatenate"):
        step(**keys)
    assert column(splits(**keys, concatenate=False)["train"]) == [10, 100, 110, 20]
    assert columns(splits(**keys, concatenate=True, window=3)) == {
        "train": [[10, 11, 20], [11, 20, 21]],
        "test": [[100, 101, 110], [101, 110, 111]],
    }


class Rows(Step):
    def run(self, data, split, after=None):
        return [int(item["x"]) for item in data[split]]


class Glob(Step):
    def run(self):
        return os.path.abspath("day*.h5")


@pytest.mark.parametrize("is_reference", [False, True])
@pytest.mark.slow
def test_all_steps_of_a_run_get_the_same_files(is_reference):
    for day in range(4):
        write(f"day{day}.h5", x=10 * day + np.arange(10))
    path = Glob() if is_reference else "day*.h5"
    data = Step.by_name("safeloader::hdf5")(path=path, fields="x", splits=HALVES, split_by="row")
    space = LocalWorkspace("workspace")
    train = Rows(data=data, split="train").result(space)
    write("day4.h5", x=range(40, 50))
    assert sorted(train + Rows(data=data, split="test").result(space)) == list(range(40))
    write("day0.h5", x=range(11))
    with pytest.raises(InputError, match=r"day0\.h5 has changed since this run began"):
        Rows(data=data, split="test", after=1).result(space)


@pytest.mark.parametrize("offsets", [[0, 3, 6], [3, 6, 10]], ids=["starts", "ends"])
def test_offsets_that_may_lose_a_row(offsets):
    write("a.h5", tokens=range(10), offsets=offsets, y=[0, 1])
    field = {"name": "tokens", "offsets": "offsets"}
    with pytest.raises(InputError, match=f"run from {offsets[0]} to {offsets[-1]}.*has 10 values"):
        HDF5Dataset("a.h5", {"x": field})
    assert len(HDF5Dataset("a.h5", {"x": field, "y": "y"})) == 2


def test_rows_in_no_window_are_counted(caplog):
    write("a.h5", x=range(70))
    splits(path="a.h5", fields="x", window=32, stride=32)
    HDF5Dataset("a.h5", "x", window=4, where={"name": "x", "none_of": [2, 40]})
    HDF5Dataset("a.h5", "x", window=4)
    assert [line for line in caplog.messages if "window" in line] == [
        "6 of 70 rows of split 'train' are in no window of 32 at a stride of 32.",
        "2 of 68 rows are in no window of 4 at a stride of 1.",
    ]


def test_a_linked_dataset_beside_labels_of_its_own():
    write("a.h5", train__x=np.ones((4, 3)), train__y=range(4), test__y=range(4))
    with h5py.File("a.h5", "a") as file:
        file["test/x"] = file["train/x"]
    with pytest.raises(InputError, match="4 rows in common"):
        step(path="a.h5", fields=["x", "y"], splits={"train": "train", "test": "test"})


def test_held_out_rows_that_a_stride_skips_stay_out_of_training():
    held = {"where": {"name": "x", "min": 20}, "stride": 5}
    parts = HDF5Dataset(write("a.h5", x=range(40)), "x").split({"train": 1.0, "test": held})
    assert columns(parts) == {"train": list(range(20)), "test": [20, 25, 30, 35]}


def test_two_conditions_do_not_share_a_subject():
    dataset = HDF5Dataset(write("a.h5", x=range(12), who=np.arange(12) // 4), "x")
    own = {
        name: {"where": {"name": "x", "one_of": rows}}
        for name, rows in [("a", [0, 1]), ("b", [2, 3])]
    }
    with pytest.raises(InputError, match="keeps together '0'"):
        dataset.split({"train": 1.0, **own}, "who")


class Seed(Step):
    def run(self):
        return 1


def test_the_id_follows_the_files_though_another_key_is_a_reference():
    def id_with(rows):
        write("a.h5", x=rows)
        keys = {"fields": "x", "splits": {"train": "a.h5"}, "seed": Seed()}
        return Step.by_name("safeloader::hdf5")(**keys).unique_id

    assert id_with([1]) == id_with([1]) != id_with([2])


def test_a_file_that_arrives_is_refused_though_another_key_is_a_reference():
    write("a.h5", x=[1])
    data = Step.by_name("safeloader::hdf5")(path="*.h5", fields="x", seed=Seed())
    write("b.h5", x=[2])
    with pytest.raises(InputError, match="appeared or changed since this run began"):
        data.result()


def joined(path, *parts):
    """A virtual dataset `x` of these rows of these files."""
    sources = [h5py.VirtualSource(name, "x", (10,), "i8")[rows] for name, rows in parts]
    layout, row = h5py.VirtualLayout((sum(each.shape[0] for each in sources),), "i8"), 0
    for source in sources:
        layout[row : (row := row + source.shape[0])] = source
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


def test_rows_that_a_virtual_dataset_gives():
    def splits_of(**keys):
        return splits(fields=["x"], **keys)

    write("a.h5", x=np.arange(10)), write("b.h5", x=np.arange(10, 20))
    joined("all.h5", ("a.h5", ...), ("b.h5", np.s_[:4]))
    joined("rest.h5", ("b.h5", np.s_[4:]))
    joined("more.h5", ("b.h5", np.s_[3:]))
    apart = splits_of(splits={"train": "all.h5", "test": "rest.h5"})
    assert columns(apart) == {"train": list(range(14)), "test": list(range(14, 20))}
    for test, count in (("b.h5", 4), ("more.h5", 1), ("a.h5", 10)):
        with pytest.raises(InputError, match=f"have {count} rows in common.*all.h5"):
            splits_of(splits={"train": "all.h5", "test": test})
    with pytest.raises(InputError, match="rows in common"):
        splits_of(path=["all.h5", "a.h5"], split_by="file", splits={"train": 0.5, "test": 0.5})


def test_virtual_rows_along_another_axis():
    write("a.h5", x=np.arange(40).reshape(4, 10))
    for name, columns_ in (("left.h5", np.s_[:5]), ("right.h5", np.s_[5:])):
        layout = h5py.VirtualLayout((4, 5), "i8")
        layout[:] = h5py.VirtualSource("a.h5", "x", (4, 10))[:, columns_]
        with h5py.File(name, "w") as file:
            file.create_virtual_dataset("x", layout)
    fields = {"x": {"name": "x", "axis": 1}}
    assert len(splits(fields=fields, splits={"train": "left.h5", "test": "right.h5"})["test"]) == 5
    with pytest.raises(InputError, match="5 rows in common"):
        splits(fields=fields, splits={"train": "left.h5", "test": "a.h5"})


def test_a_table_that_matches_the_key_of_an_origin():
    write("a.h5", x=[1]), write("b.h5", x=[2])
    with open("labels.csv", "w") as file:
        file.write("scan,y\nb,8\na,7\n")
    table = {"path": "labels.csv", "key": "scan", "match": "f"}
    fields = {"x": "x", "f": {"origin": "file"}, "y": {"table": "y"}}
    assert column(HDF5Dataset("?.h5", fields, table=table), "y") == [7, 8]


@pytest.mark.slow
def test_training_and_validation_splits_from_two_steps():
    def train(fold, **keys):
        def data(n, split):
            return StepIndexer(step(path="a.h5", fields=["x", "y"], folds=2, fold=n, **keys), split)

        both = {"train": data(0, "train"), "validation": data(fold, "validation")}
        return Step.from_params(
            {
                "type": "safeloader::train",
                "dataset_dict": {"splits": both},
                "validation_split": "validation",
                "train_dataloader": {"batch_size": 4},
                "model": {"type": "tango_safeloader.demo.Classifier", "classes": 2},
                "training_engine": {"optimizer": {"type": "torch::Adam"}},
                "train_steps": 1,
            }
        ).result(LocalWorkspace("workspace"))

    write("a.h5", x=np.arange(8.0), y=np.arange(8) % 2)
    with pytest.raises(InputError, match=r"have 4 rows in common.*different steps"):
        train(fold=1)
    for model in (train(fold=0), train(fold=1, allow_overlap=True)):
        assert model.layers[0].in_features == 1
