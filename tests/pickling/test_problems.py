"""A refusal names the user's own attribute, and offers the cures that would work."""

import contextlib
import ctypes
import logging.handlers
import os
import pickle
import queue
import re
import socket
import types

import h5py
import pytest
import torch
import toy
from harness import CLEAN
from torch.utils.data import ConcatDataset, Subset

from tango_safeloader import HDF5Dataset, SafeDataLoader, UnpicklableError, check, lazy, portable
from tango_safeloader._pickling.check.checker import problems_in
from tango_safeloader._pickling.check.problems import Cures

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="the messages offer fork"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def generator():
    return (i for i in range(3))


def holding(**attributes):
    return toy.Calls(int, 2, **attributes)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self._rows = generator()


class Waiting(queue.Queue):
    """Has a private attribute of its own, and one of its base class."""

    def __init__(self):
        super().__init__()
        self._mine = generator()


class Stack(contextlib.ExitStack):
    pass


def stack_with(cls, *values):
    stack = cls()
    for value in values:
        stack.callback(id, value)
    return stack


@pytest.mark.parametrize(
    ("make", "path", "target"),
    [
        (lambda: holding(a=stack_with(contextlib.ExitStack, generator(), generator())), ".a", "a"),
        (lambda: holding(a=stack_with(Stack, generator())), ".a", "a"),
        (lambda: holding(a=logging.handlers.QueueHandler(generator())), ".a", "a"),
        (lambda: holding(a=Waiting()), ".a._mine", "_mine"),
        (lambda: holding(a={"k": [generator()]}), ".a['k'][0]", "a[...][...]"),
        (lambda: holding(a=types.SimpleNamespace(b=generator())), ".a.b", "b"),
        (lambda: holding(a=torch.nn.Sequential(Layer())), ".a[0]._rows", "_rows"),
        (lambda: holding(a=torch.nn.ModuleDict({"b": Layer()})), ".a.b._rows", "_rows"),
        pytest.param(
            *(lambda: holding(a=torch.jit.script(torch.nn.ReLU())), ".a", "a"),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript"),
        ),
        (lambda: holding(a=portable(holding(b=generator()))), ".a.b", "b"),
        (lambda: holding(a=ctypes.pointer(ctypes.c_int())), ".a", "a"),
        (
            lambda: Subset(ConcatDataset([holding(a=generator())]), [0]),
            ".dataset.datasets[0].a",
            "a",
        ),
    ],
)
def test_the_path_ends_at_the_users_attribute_with_both_cures(make, path, target):
    (problem,) = check(make()).problems
    assert problem.path == f"dataset{path}"
    assert f"self.{target} = lazy(" in problem.fix
    assert 'start_method: "fork"' in problem.fix


def test_the_users_attribute_inside_a_librarys_object_is_told():
    (problem,) = check(holding(a=stack_with(contextlib.ExitStack, holding(b=generator())))).problems
    assert (problem.path, problem.type_name) == ("dataset.a", "contextlib.ExitStack")
    assert problem.reason.startswith("The cause is the generator in Calls.b.")


def test_both_cures_work_for_a_librarys_object():
    flags = pytest.importorskip("absl.flags")

    def parsed():
        values = flags.FlagValues()
        flags.DEFINE_integer("scale", 1, "A factor.", flag_values=values)
        values(["program", "--scale=3"])
        return values

    class Scaled(toy.Calls):
        def __getitem__(self, index):
            return index * self.options.scale

    def rows(options, **how):
        return list(SafeDataLoader(Scaled(None, 2, options=options), None, num_workers=1, **how))

    with pytest.raises(UnpicklableError, match=r"(?s)dataset\.options  .*options = lazy.*fork"):
        rows(parsed(), start_method=CLEAN)
    assert rows(parsed()) == rows(lazy(parsed), start_method=CLEAN) == [0, 3]
    assert rows(parsed(), start_method="fork") == [0, 3]


def test_fork_is_offered_only_where_it_would_help(rows_file):
    with h5py.File(rows_file) as closed:
        pass
    with socket.socket() as connection:
        problems = check(holding(closed=closed, connection=connection)).problems
    assert [re.findall(r"self\.\w+ = lazy|fork", problem.fix) for problem in problems] == [
        ["self.closed = lazy"],
        ["self.connection = lazy"],
    ]
    dataset = holding(rows=generator())
    with pytest.raises(UnpicklableError, match=r"self\.rows = lazy\(opener, \*arguments\)$"):
        pickle.dumps(portable(dataset))
    assert "lazy" not in problems_in(dataset, "batch", Cures.NONE)[0].fix


def test_no_path_shows_our_own_attributes(rows_file):
    class Mine(HDF5Dataset):
        pass

    dataset = holding(ours=HDF5Dataset(rows_file, "x"), call=lazy(iter, generator()))
    dataset.ours.transform = holding(rows=generator())
    report = check(dataset)
    assert [problem.path for problem in report.problems] == [
        "dataset.call",
        "dataset.ours.transform.rows",
    ]
    assert {handle.path for handle in report.handles} == {"dataset.call", "dataset.ours"}
    split = Subset(Mine(rows_file, "x"), [0])
    os.remove(rows_file)
    (problem,) = check(split).problems
    assert problem.path == "dataset.dataset"
    assert "rows.h5" in problem.reason and "fork" not in problem.fix
