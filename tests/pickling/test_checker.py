import collections
import ctypes
import dataclasses
import functools
import os
import pickle
import random
import re
import shutil
import socket
import sys
import threading
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
import toy
from harness import CLEAN

from tango_safeloader import SafeDataLoader, UnpicklableError, check, portable
from tango_safeloader._pickling.check.checker import report_on
from tango_safeloader._pickling.check.dry_run import DryRun


def generator():
    return (i for i in range(3))


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("__hidden", "empty", "shown")

    def __init__(self, shown, hidden=None):
        self.shown, self.__hidden = shown, hidden

    def method(self):
        return self.shown


class Repacked:
    def __init__(self, value):
        self.value, self.dropped = value, generator()

    def __getstate__(self):
        return {"packed": [self.value]}

    def __setstate__(self, state):
        self.value = state["packed"][0]


class Delegating:
    """Pickles, but recurses for ever on loading."""

    def __init__(self):
        self.inner = []

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __setstate__(self, state):
        self.inner.extend(state)


class RefusesToLoad:
    def __reduce__(self):
        return int, ("not a number",)


def paths(obj):
    return [problem.path for problem in check(obj).problems]


def test_the_message_gives_every_path_reason_and_fix():
    dataset = Box(readers={"train": Box(rows=generator())}, raster=ctypes.pointer(ctypes.c_int()))
    report = check(dataset)
    with pytest.raises(UnpicklableError) as caught:
        report.raise_if_failed("train")
    heading, *lines = str(caught.value).splitlines()
    assert heading == 'step "train" cannot send 2 objects to its DataLoader workers.'
    assert lines[0].startswith("  dataset.raster  ")
    assert "C pointer. Let each worker open it: self.raster = lazy(" in lines[1]
    assert lines[2:] == [
        "  dataset.readers['train'].rows    generator",
        "      A running generator cannot be copied. Store a list, or the function that makes it. "
        "Or let each worker open it: self.rows = lazy(opener, *arguments)"
        + '. Or set start_method: "fork", under which workers inherit it.'
        * hasattr(os, "fork"),
    ]
    assert pickle.loads(pickle.dumps(caught.value)).problems == report.problems


def test_the_shortest_path_is_given_through_cycles():
    bad = generator()
    dataset = Box(far=Box(transform=Box(steps=[1, 2, Box(client=bad)])), near=[bad])
    dataset.far.back = dataset
    assert paths(dataset) == ["dataset.near[0]"]
    dataset.near = None
    assert paths(dataset) == ["dataset.far.transform.steps[2].client"]


def test_closure_variables_and_class_attributes_are_named():
    rows = generator()

    class Local:
        source = generator()

        def __getitem__(self, index):
            return next(rows)

    by_class, by_closure = check(Local()).problems
    assert by_class.path == "dataset.__class__.source"
    assert by_closure.path == "dataset.__class__.__getitem__.__closure__[0].cell_contents"
    assert "closure variable 'rows'" in by_closure.type_name


def test_checking_changes_nothing(tmp_path):
    class Careful(Box):
        @property
        def costly(self):
            raise AssertionError("a property ran")

        def __iter__(self):
            raise AssertionError("it was iterated")

    class OwnsFile(Box):
        def __del__(self):
            self.path.unlink()

    (path := tmp_path / "owned").touch()
    method = Careful.__iter__
    dataset = Careful(
        rows=iter([1, 2]), bad=generator(), tensor=torch.ones(100_000), owner=OwnsFile(path=path)
    )
    assert paths(dataset) == ["dataset.bad"]
    assert (list(dataset.rows), list(dataset.bad)) == ([1, 2], [0, 1, 2])
    assert not dataset.tensor.is_shared()
    assert dataset.tensor.untyped_storage().resizable()
    assert Careful.__iter__ is method
    assert path.exists()


def test_a_setstate_that_works_in_place_changes_only_a_copy():
    class Halving(Box):
        def __setstate__(self, state):
            assert state["tensor"][0] == 1
            for data in state.values():
                data /= 2

    class Frozen(Box):
        def __setstate__(self, state):
            raise AttributeError("config is read-only")

    data = {"tensor": torch.ones(100_000), "array": np.ones(100_000)}
    data["shared"] = torch.ones(2).share_memory_()
    assert paths([Halving(**data), Frozen(a=1)]) == ["dataset[1]"]
    assert [values[0] for values in data.values()] == [1, 1, 1]


def test_like_problems_fold_into_one_line():
    report = check(Box(readers=[Box(rows=generator()) for _ in range(1000)]))
    assert len(report.problems) == 1000
    assert str(report).count("dataset.readers") == 1
    assert "the first of 1,000 like it" in str(report)


def test_what_fails_only_on_loading_is_caught():
    class Limited(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, min(value, self.limit))

    limited = Limited(a=1)
    limited.limit = 5
    report = check(Box(a=Delegating(), b=[RefusesToLoad()], c=limited))
    assert [problem.path for problem in report.problems] == [
        "dataset.a",
        "dataset.c",
        "dataset.b[0]",
    ]


def test_a_large_payload_is_warned_of_and_not_copied():
    dataset = Box(
        inner=Box(array=np.zeros(1 << 30, "uint8")), names=[str(i) for i in range(10_000)]
    )
    dataset.strided = np.zeros(1 << 29, "uint8")[::2]
    tracemalloc.start()
    try:
        report = check(dataset)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.ok
    assert "1,342 MB goes to clean workers" in report.warnings[0].reason
    assert peak < 20e6


def test_handles_are_listed(rows_file):
    with h5py.File(rows_file) as file, open(rows_file, "rb") as plain:
        report = check(Box(x=file["x"], plain=plain, lock=threading.Lock()), "data")
    assert [(h.path, h.type_name, h.location) for h in report.handles] == [
        ("data.x", "h5py.Dataset", f"{rows_file}:/x"),
        ("data.plain", "io.BufferedReader", str(rows_file)),
    ]
    assert len(report.warnings) == (sys.platform != "linux")  # Only there are positions private.
    (closed,) = check(Box(file=file)).problems
    assert (closed.path, closed.reason) == ("dataset.file", "The HDF5 file is closed.")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere forked workers share positions")
def test_only_handles_that_forked_workers_would_share_are_warned_of(tmp_path, rows_file):
    lmdb = pytest.importorskip("lmdb")
    np.savez(tmp_path / "arrays.npz", x=[1])
    shutil.copy(rows_file, updated := tmp_path / "updated.h5")
    with (
        open(rows_file, "rb") as read,
        h5py.File(read) as over_read,
        h5py.File(updated, "r+") as over_written,
        np.load(tmp_path / "arrays.npz") as archive,
        lmdb.open(str(tmp_path / "store")) as store,
    ):
        safe = Box(read=read, x=over_read["x"], archive=archive, wrapped=portable([1]))
        report = check(Box(safe=safe, x=over_written["x"], store=store))
    assert [warning.path for warning in report.warnings] == ["dataset.x", "dataset.store"]


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: Box(next=inner)])
@pytest.mark.slow
def test_nesting_too_deep_is_refused(wrap):
    chain = functools.reduce(lambda inner, _: wrap(inner), range(30_000), None)
    with pytest.raises(UnpicklableError, match=r"dataset\.chain(.|\n)*too deep"):
        list(SafeDataLoader(toy.Calls(int, chain=chain), num_workers=1, start_method=CLEAN))
    assert check(functools.reduce(lambda inner, _: wrap(inner), range(100), None)).ok


def closure_over(value):
    return lambda: value


def object_array(value):
    array = np.empty((2, 2), object)
    array[1, 0] = value
    return array


@dataclasses.dataclass(eq=False)
class Record:
    value: object


Pair = collections.namedtuple("Pair", "first second")
WRAPPERS = [
    lambda a, b: [a, 1, b],
    lambda a, b: (a, b),
    lambda a, b: [*range(50), (1, [a]), b],
    lambda a, b: {"it's [bold]": a, (1, "{b}"): b},
    lambda a, b: {Record(a): b},
    lambda a, b: {Record(a), Record(b)},
    lambda a, b: Box(one=a, **{"not a name": b}),
    lambda a, b: Slotted(a, b),
    lambda a, b: Slotted(a, b).method,
    lambda a, b: Repacked([a, b]),
    lambda a, b: Pair(a, b),
    lambda a, b: collections.deque([a, b]),
    lambda a, b: collections.OrderedDict(x=a, y=b),
    lambda a, b: collections.defaultdict(closure_over(a), x=b),
    lambda a, b: functools.partial(print, a, end=b),
    lambda a, b: lambda x=a: b,
    lambda a, b: object_array([a, b]),
    lambda a, b: torch.utils.data.Subset(a, [b]),
    lambda a, b: iter([a, b]),
]


@pytest.mark.slow
def test_random_graphs(rows_file, no_leaks):
    verdicts = collections.Counter()
    with h5py.File(rows_file) as file, socket.socket() as unconnected:
        for seed in range(150):
            chance = random.Random(seed)
            bad, handles, made = [], [], [root := toy.Calls(int, 1)]
            faults = [generator, RefusesToLoad, Delegating, lambda: unconnected]

            def grow(depth, chance=chance, bad=bad, handles=handles, made=made, faults=faults):
                roll = chance.random()
                if depth and roll < 0.7:
                    made.append(chance.choice(WRAPPERS)(grow(depth - 1), grow(depth - 1)))
                    return made[-1]
                roll = chance.random()
                if roll < 0.35:
                    planted, make = (
                        (bad, chance.choice(faults)) if roll < 0.1 else (handles, lambda: file["x"])
                    )
                    planted.append(make())
                    return planted[-1]
                return chance.choice([*made, 1, "text", np.ones(2), torch.ones(2), np])

            root.graph = grow(4)
            report = check(root)
            for found, planted in ((report.problems, bad), (report.handles, handles)):
                reached = [id(eval(entry.path, {"dataset": root})) for entry in found]
                assert sorted(reached) == sorted(set(map(id, planted))), (seed, str(report))
            if seed < 40:
                try:
                    shipped = (
                        len(list(SafeDataLoader(root, num_workers=1, start_method=CLEAN))) == 1
                    )
                except Exception as error:
                    assert re.search("cannot send|could not start", str(error))
                    shipped = False
                assert shipped == report.ok, seed
                verdicts[shipped] += 1
    assert min(verdicts[True], verdicts[False]) > 5


def test_a_setstate_that_reads_through_getattr_is_told_so():
    (problem,) = check(Box(inner=Delegating())).problems
    assert "not set yet" in problem.fix


@pytest.mark.parametrize("fault", [None, generator, RefusesToLoad, Delegating])
@pytest.mark.parametrize("record", [Record, lambda value: {"value": value}, lambda v: Pair(1, v)])
@pytest.mark.slow
def test_what_is_at_the_end_of_a_long_list_is_found(rows_file, record, fault):
    with h5py.File(rows_file) as file:
        records = [record(np.int64(n)) for n in range(1000)]
        report = check(Box(records=[*records, record(fault and fault()), record(file)]))
    assert [problem.path[:21] for problem in report.problems] == ["dataset.records[1000]"] * bool(
        fault
    )
    assert [handle.path[:21] for handle in report.handles] == ["dataset.records[1001]"]


def test_one_instance_of_many_that_fails_is_found():
    class Positive(Box):
        def __getstate__(self):
            return {"n": self.n, "inverse": 1 / (self.n - 700)}

        def __setstate__(self, state):
            assert state["n"] != 800

    assert paths([Positive(n=n) for n in range(1000)]) == ["dataset[700]", "dataset[800]"]


def test_many_records_are_left_to_the_pickler(rows_file):
    with h5py.File(rows_file) as file:
        records = [Box(text="x" * 10_000 + str(n), file=file) for n in range(12_000)]
        dry_run = DryRun(Box(records=records, inner=Box(deeper=Box(bad=generator())), file=file))
        report = report_on(dry_run, "dataset")
    assert len(dry_run.places) < 1000
    assert [problem.path for problem in report.problems] == ["dataset.inner.deeper.bad"]
    assert re.search(r"^12\d MB goes to", report.warnings[0].reason)
