import dataclasses
import errno
import json
import logging
import os
import random
import sys
import traceback

import h5py
import numpy as np
import pytest
import torch
import toy
from harness import CLEAN
from torch.utils.data import ConcatDataset, IterableDataset, Subset, get_worker_info

from tango_safeloader import HDF5Dataset, SafeDataLoader
from tango_safeloader._util.errors import InputError, SafeLoaderWarning, SampleError, WorkerError

ANY_WORKERS = pytest.mark.parametrize("workers", [0, 2])


class Corrupt(Exception):
    def __init__(self, path, *, offset):
        super().__init__(f"{path} is corrupt at {offset}")
        self.path, self.offset = path, offset


@dataclasses.dataclass
class Rejected(Exception):
    code: int

    def __str__(self):
        return f"code {self.code}"


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(errno.ENOENT, "gone", path)


def failing(make_error, bad=(4711,), length=4720):
    def item(index):
        if index in bad:
            raise make_error()
        return index

    return toy.Calls(item, length)


def shown(error):
    return "".join(traceback.format_exception(error))


def error_of(dataset, batch_size=500, **options):
    with pytest.raises(Exception) as caught:
        list(SafeDataLoader(dataset, batch_size, **options))
    return caught.value


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "start_method": "fork"}], ids=str
)
def test_an_error_names_the_index_and_keeps_its_class_and_fields(options):
    if "start_method" in options and not hasattr(os, "fork"):
        pytest.skip("no fork here")

    class Local(LookupError):
        def __init__(self, first, second):
            self.total, self.lock = first + second, (n for n in ())

    cases = [
        (lambda: ValueError("bad row"), []),
        (lambda: KeyError("label"), ["args"]),
        (lambda: Corrupt("a.png", offset=3), ["path", "offset"]),
        (lambda: Rejected(7), ["code"]),
        (lambda: Missing("b.png"), ["errno", "filename"]),
        (lambda: UnicodeDecodeError("ascii", b"\xff", 0, 1, "no"), ["object", "reason"]),
        (lambda: json.JSONDecodeError("cut short", "{", 1), ["pos", "doc"]),
        (lambda: InputError("bad name"), []),
        (lambda: getattr(np, "exceptions", np).AxisError(3, 1), ["axis", "ndim"]),
        (lambda: Local(1, 2), ["total"]),
    ]
    for make, fields in cases:
        error, original = error_of(failing(make), **options), make()
        assert type(error) is type(original)
        assert [getattr(error, f) for f in fields] == [getattr(original, f) for f in fields]
        said = "\n".join([str(error), *getattr(error, "__notes__", ())])
        assert said.startswith(str(original))
        assert "failed at index 4711." in said
        assert "main process" not in said
        assert "raise make_error()" in shown(error)


class Unfinished(Exception):
    def __init__(self):
        self.rows = (row for row in ())

    def __str__(self):
        return f"rows are left in {self.rows.__name__}"


def test_an_error_keeps_a_message_that_needs_what_cannot_leave_the_worker():
    error = error_of(failing(Unfinished), num_workers=1)
    assert isinstance(error, Unfinished)
    assert "Unfinished: rows are left in <genexpr>" in shown(error)
    assert "failed at index 4711." in shown(error)


def test_an_error_that_cannot_take_more_text_has_a_cause_that_does():
    """Python 3.10 and Tango's log show no notes."""

    def lookup(index):
        try:
            return 1 / 0
        except ZeroDivisionError as error:
            raise KeyError(index) from error

    error = error_of(toy.Calls(lookup))
    assert type(error.__cause__) is ZeroDivisionError
    assert str(error.__cause__.__cause__) == "The dataset failed at index 0."


@ANY_WORKERS
def test_the_index_is_followed_into_subsets_and_concatenations(workers):
    parts = ConcatDataset([toy.Calls(int, 10), failing(ValueError, [3], 5)])
    error = error_of(Subset(parts, [0, 1, 13]), num_workers=workers)
    assert "index 2 (index 3 of the Calls inside it)" in str(error)


@pytest.fixture
def damaged(tmp_path):
    """Forty rows in chunks of two, of which rows 6 and 7 cannot be decoded."""
    path = tmp_path / "damaged.h5"
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", data=np.arange(40), chunks=(2,), compression="gzip")
        x.id.write_direct_chunk((6,), b"not gzip")
    return path


@ANY_WORKERS
@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.slow
def test_a_damaged_row_of_an_hdf5_file_is_named_or_skipped(damaged, workers, transform):
    dataset = Subset(HDF5Dataset(damaged, "x", transform=transform), range(2, 40))
    error = error_of(dataset, 8, num_workers=workers)
    assert isinstance(error, OSError)
    assert "index 4 (row 6" in shown(error)
    assert "damaged.h5" in shown(error)
    loader = SafeDataLoader(dataset, 8, num_workers=workers, skip_errors=2)
    assert torch.cat([batch["x"] for batch in loader]).tolist() == [2, 3, 4, 5, *range(8, 40)]
    assert loader.skipped == [4, 5]


@ANY_WORKERS
@pytest.mark.parametrize("odd", [None, {"x": torch.zeros(3)}, {"y": 1}], ids=str)
@pytest.mark.parametrize("place", [20, 23])
def test_the_item_that_a_collator_cannot_take_is_named(workers, odd, place):
    dataset = toy.Calls(lambda index: odd if index == place else {"x": torch.zeros(2)}, 30)
    assert f"collate_fn failed at index {place}, in" in shown(
        error_of(dataset, 5, num_workers=workers)
    )


def test_a_collator_that_changes_its_items_does_not_put_the_blame_on_others():
    def pop_labels(items):
        return [1 // item.pop("label") for item in items]

    dataset = toy.Calls(lambda index: {"label": index - 2}, 4)
    assert "failed at index 2, in" in str(error_of(dataset, collate_fn=pop_labels))
    loader = SafeDataLoader(dataset, 4, collate_fn=pop_labels, skip_errors=3)
    assert (list(loader), loader.skipped) == ([[-1, -1, 1]], [2])


def test_a_broken_collator_is_not_skipped():
    error = error_of(range(9), 3, collate_fn=lambda items: 1 / 0, skip_errors=100)
    assert type(error) is ZeroDivisionError
    assert "collate_fn failed on the batch of indices [0, 1, 2]" in str(error)


@ANY_WORKERS
def test_an_iterable_datasets_error_keeps_its_class(workers):
    class Stream(IterableDataset):
        def __iter__(self):
            yield from range(4)
            raise Corrupt("shard", offset=4)

    error = error_of(Stream(), 2, num_workers=min(workers, 1))
    assert (type(error), error.offset) == (Corrupt, 4)
    assert "in its batch 2" in str(error)
    with pytest.raises(InputError, match="skip_errors needs a map-style"):
        SafeDataLoader(Stream(), skip_errors=1)


class Flaky(toy.Noisy):
    """A bad sample raises after it has made a part of its draws."""

    def __init__(self, bad=()):
        super().__init__()
        self.bad = bad

    def __getitem__(self, index):
        if index in self.bad:
            random.random(), np.random.rand(), self.python.random()
            raise OSError(f"cannot read \x1b[2J{index}")
        return super().__getitem__(index)


@pytest.mark.parametrize("seed", [None, 1])
@ANY_WORKERS
def test_skipping_leaves_the_order_and_the_other_draws_as_they_were(seed, workers, caplog):
    def rows(dataset, **options):
        torch.manual_seed(0)
        loader = SafeDataLoader(dataset, 4, True, seed=seed, collate_fn=list, **options)
        found = [[(i["index"], *i["draws"]) for batch in loader for i in batch] for _ in range(2)]
        return found, loader.skipped

    healthy, none = rows(Flaky(), skip_errors=3)
    with caplog.at_level(logging.WARNING, "tango_safeloader"):
        damaged, skipped = rows(Flaky({2, 3, 7}), skip_errors=3, num_workers=workers)
    assert damaged == [[row for row in epoch if row[0] not in (2, 3, 7)] for epoch in healthy]
    assert (none, sorted(skipped)) == ([], [2, 3, 7])
    assert [row[0] for row in rows(Flaky())[0][0]] == [row[0] for row in healthy[0]]
    assert len(np.unique(np.array(healthy)[:, :, 1:])) == 2 * 12 * 11
    assert len(caplog.records) == 6
    assert "index 7. OSError: cannot read \\x1b[2J7" in caplog.text


@ANY_WORKERS
def test_one_more_than_the_limit_is_an_error_that_lists_them(workers):
    error = error_of(failing(OSError, [1, 5, 9], 12), 2, skip_errors=2, num_workers=workers)
    assert type(error) is SampleError
    assert "skip_errors=2 allows. Their indices are [1, 5, 9]" in str(error)
    assert type(error.__cause__) is OSError


@ANY_WORKERS
def test_a_batch_that_loses_every_sample_is_left_out(workers):
    dataset = failing(OSError, [0, 1, 3, 6, 7], 8)
    batches = iter(SafeDataLoader(dataset, 2, skip_errors=5, num_workers=workers))
    assert [(batch.tolist(), batches.indices) for batch in batches] == [
        ([2], [2]),
        ([4, 5], [4, 5]),
    ]
    assert list(SafeDataLoader(dataset, None, skip_errors=5, num_workers=workers)) == [2, 4, 5]


def test_a_sample_that_is_drawn_often_counts_once():
    loader = SafeDataLoader(failing(OSError, [1]), 2, sampler=[1, 0, 1, 1, 2, 1], skip_errors=1)
    assert ([batch.tolist() for batch in loader], loader.skipped) == ([[0], [2]], [1])


@ANY_WORKERS
def test_skipping_hides_no_interrupt_death_or_lack_of_memory(workers):
    assert (
        type(error_of(failing(MemoryError, [1], 4), skip_errors=9, num_workers=workers))
        is MemoryError
    )
    if workers:
        dying = toy.Calls(lambda index: os._exit(3))
        assert type(error_of(dying, skip_errors=9, num_workers=workers)) is WorkerError
    else:
        with pytest.raises(KeyboardInterrupt):
            list(SafeDataLoader(failing(KeyboardInterrupt, [1], 4), skip_errors=9))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="its ranks are forked")
def test_ranks_give_as_many_batches_though_some_are_emptied(project):
    assert project.script("two_ranks.py", "skipping").count("rank is done") == 2


# What works in the main process and not in a worker


class OnlyInParent:
    def __init__(self, is_random=False):
        self.reads, self.file, self.is_random = 0, None, is_random

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.file = self.file or (line for line in ["cannot be pickled"])
        READ.append(index)
        if get_worker_info() and index == 5:
            raise LookupError("unknown codec")
        return random.random() if self.is_random else index


READ = []
IN_A_CLEAN_WORKER = {"num_workers": 1, "start_method": CLEAN}


@pytest.mark.skipif(sys.platform != "linux", reason="the main process tries it in a fork")
def test_an_item_that_fails_only_in_a_worker_is_diagnosed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    dataset, before = OnlyInParent(), random.getstate()
    READ.clear()
    text = str(error_of(dataset, 4, **IN_A_CLEAN_WORKER))
    assert "index 5. It fails in a worker, but works in the main process. Something" in text
    assert all(cure in text for cure in ("-i", "worker_init_fn", "PYTHONHASHSEED"))
    assert 'start_method="auto"' in text
    assert (READ, dataset.file) == ([], None)
    assert "may be chance" in str(error_of(OnlyInParent(is_random=True), 4, **IN_A_CLEAN_WORKER))
    assert random.getstate() == before
    assert "works in the main process" in str(
        error_of(failing_in_workers(), skip_errors=1, **IN_A_CLEAN_WORKER)
    )


def failing_in_workers():
    return toy.Calls(lambda index: 1 / (get_worker_info() is None))


@pytest.mark.parametrize("options", [{}, {"skip_errors": 1, "verify": True}], ids=str)
def test_a_write_that_a_worker_refused_is_not_tried_in_the_main_process(rows_file, options):
    def write(index):
        try:
            file["y"][index] = 9
        except OSError as error:
            raise ValueError("wrapped") from error

    with h5py.File(rows_file, "r+") as file:
        error_of(toy.Calls(write, 2), 1, num_workers=1, **options)
        assert file["y"][:2].tolist() == [0, 1]


@pytest.mark.parametrize("wrap", [np.asanyarray, torch.from_numpy], ids=["array", "tensor"])
def test_the_main_process_reads_no_sample_that_could_write_to_a_map(tmp_path, wrap):
    np.save(path := tmp_path / "rows.npy", np.zeros((2, 50_000)))
    rows = wrap(np.load(path, mmap_mode="r+"))

    def shifted(index):
        rows[index] += 1
        return 1 / (1 - index)

    loader = SafeDataLoader(toy.Calls(shifted, 2), verify=True, **IN_A_CLEAN_WORKER)
    with pytest.warns(SafeLoaderWarning, match="rows.npy"), pytest.raises(ZeroDivisionError):
        list(loader)
    assert not np.load(path).any()


def test_verify_writes_no_more_to_a_map_than_the_forked_worker_does(tmp_path):
    np.save(path := tmp_path / "rows.npy", np.zeros(2))
    rows = np.load(path, mmap_mode="r+")
    dataset = toy.Calls(lambda index: np.add.at(rows, index, 1) or index, 2)
    with pytest.warns(SafeLoaderWarning, match="rows.npy"):
        list(SafeDataLoader(dataset, num_workers=1, verify=True))
    assert np.load(path).tolist() == ([1, 1] if sys.platform == "linux" else [0, 0])
