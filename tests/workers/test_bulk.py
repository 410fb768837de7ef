"""Long containers of plain data, which the fork server keeps from one epoch to the next."""

import dataclasses
import gc
import random
import sys

import numpy as np
import pytest
import toy

from tango_safeloader import SafeDataLoader
from tango_safeloader.loading.generators import find_generators
from tango_safeloader.pickling import bulk, paths

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the fork server")
COUNT = 5000


def records():
    return [{"path": f"{i}.png", "boxes": [[i, 0.5]]} for i in range(COUNT)]


def epochs(function, **attributes):
    """Gives ``function(dataset)`` from a new worker at each call."""
    dataset = toy.Calls(lambda _: function(dataset), 1, **attributes)
    loader = SafeDataLoader(dataset, num_workers=1, collate_fn=list)
    return lambda: next(iter(loader))[0]


@linux
@pytest.mark.slow
def test_unchanged_records_are_loaded_once_and_dropped_with_their_dataset():
    def look(dataset):
        dataset.rows[0]["path"] += " changed in a worker"
        return bulk.is_kept(dataset.rows), id(dataset.rows[-1]), dataset.rows[0]["path"]

    run = epochs(look, rows=records())
    first = run()
    assert first[::2] == (True, "0.png changed in a worker")
    assert epochs(lambda other: bulk.is_kept(other.rows), rows=list(range(COUNT)))()
    assert run() == first
    del run
    gc.collect()
    assert epochs(lambda _: len(bulk.kept))() == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows[3000]["boxes"][0].__setitem__(1, 0.25),
        lambda rows: rows[1].update(boxes=[[True, 0.5]]),
        lambda rows: rows[3000].update(boxes=[(3000, 0.5)]),
        lambda rows: rows[3000].update(path=np.float32(1)),
        lambda rows: rows[3000].update(path=bytearray(b"3000.png")),
        lambda rows: rows[3000].update(path=range(3)),
        lambda rows: rows.pop(),
        random.Random(0).shuffle,
    ],
)
def test_a_change_between_epochs_is_never_missed(change):
    rows = records()
    run = epochs(lambda dataset: repr(dataset.rows), rows=rows)
    before = run()
    change(rows)
    assert before != run() == repr(rows)


def test_what_is_one_object_stays_one_and_equal_lists_stay_two():
    def look(dataset):
        return [
            dataset.rows is dataset.alias,
            dataset.rows is dataset.equal,
            dataset.chosen[0] is dataset.rows[7],
        ]

    rows, chosen = records(), [None]
    run = epochs(look, rows=rows, alias=rows, equal=records(), chosen=chosen)
    assert run() == [True, False, False]
    chosen[0] = rows[7]
    assert run() == [True, False, True]
    chosen[:] = rows[7:]
    assert run() == [True, False, True]


@dataclasses.dataclass
class Record:
    values: object


@pytest.mark.parametrize("make", [Record, np.atleast_1d, lambda i: [i] * 100])
def test_the_search_for_generators_does_not_walk_a_long_list(make, monkeypatch):
    visited, members = [], paths.members
    monkeypatch.setattr(paths, "members", lambda obj, *a: visited.append(obj) or members(obj, *a))
    rows, generator = list(map(make, range(COUNT))), random.Random()
    assert find_generators({"rows": rows, "own": generator}) == {"['own']": generator}
    assert len(visited) < 200
    rows[4000] = Record(np.array([None, generator]))
    assert find_generators({"rows": rows}) == {"['rows'][4000].values.flat[1]": generator}
