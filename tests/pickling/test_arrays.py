"""Arrays keep their relations on the way to a worker, and bring no more memory than they need."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import toy
from numpy.lib.stride_tricks import sliding_window_view

from tango_safeloader import SafeDataLoader, check, get_context, portable
from tango_safeloader._pickling import payload


def as_for_a_worker(obj):
    packed = payload.dump(obj)
    buffers = list(map(bytearray, packed.buffers))
    size = len(packed.head) + sum(map(len, buffers))
    return payload.load(packed.head, buffers, packed.attachments)[0], size


def as_portable(obj):
    stored = pickle.dumps(portable(obj))
    return pickle.loads(stored).__wrapped__, len(stored)


either_way = pytest.mark.parametrize("send", [as_for_a_worker, as_portable])


def random_view(chance, array):
    for _ in range(chance.integers(4)):
        axis = chance.integers(array.ndim)
        length = array.shape[axis]
        match chance.integers(6):
            case 0:
                array = array.T
            case 1 if array.ndim < 4:
                array = sliding_window_view(array, chance.integers(min(length, 3)) + 1, axis)
            case 2 if array.ndim < 4:
                array = np.broadcast_to(array, (2, *array.shape))
            case 3 if array.flags.c_contiguous:
                array = array.reshape(-1).view(chance.choice(["u1", array.dtype.str]))
            case _:
                start = chance.integers(length)
                part = slice(start, start + chance.choice([1, 2, length]), chance.choice([1, 1, 3]))
                array = array[(slice(None),) * axis + (part,)]
                array = np.flip(array, axis) if chance.random() < 0.3 else array
    return array


@either_way
@pytest.mark.slow
def test_random_views_show_each_others_writes_as_the_originals_do(send):
    for seed in range(300):
        chance = np.random.default_rng(seed)
        base = chance.integers(99, size=(12, 20)).astype(chance.choice(["u1", ">i2", "i8"]))
        band = base[:, 3:6] if seed % 3 == 0 else base
        views = [random_view(chance, band)[...] for _ in range(chance.integers(1, 5))]
        views += [base] * (seed % 4 == 0)
        copies, _ = send(views)
        for turn, pair in enumerate(zip(views, copies, strict=True)):
            for view, copy in zip(views, copies, strict=True):
                np.testing.assert_array_equal(copy, view, err_msg=str(seed))
            if pair[0].flags.writeable:
                for array in pair:
                    array[...] = 100 + turn


@either_way
@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda table: table[5:7], 20_000),
        (lambda table: [table[:, 0], table[:, 1]], 20_000),
        (lambda table: [table[:10], table[5:15], table[-1]], 140_000),
        (lambda table: [table[:, 4:6], table[:10, 4:6]], 20_000),
        (lambda table: np.broadcast_to(table[0], (10**7, 1000)), 10_000),
        (lambda table: sliding_window_view(table[:, 7], 500), 10_000),
        (lambda table: sliding_window_view(table.ravel(), 4096), 8_010_000),
        (lambda table: [table.ravel()[n : n + 500_000] for n in range(500)], 4_100_000),
    ],
)
def test_only_the_memory_that_is_needed_is_sent(send, make, most):
    sent = make(np.arange(1e6).reshape(1000, 1000))
    tracemalloc.start()
    try:
        assert check(sent).warnings == []
        copy, size = send(sent)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size < most and peak < 80e6
    for ours, theirs in zip(copy[-2:], sent[-2:], strict=True):
        np.testing.assert_array_equal(ours, theirs)


@either_way
def test_tensors_subclasses_and_buffers_stay_related(send):
    array, tensor, raw = np.zeros(8), torch.zeros(8), bytearray(8)
    records = np.zeros(4, [("a", "u1"), ("b", "f8")])
    pairs = [
        (array[2:], torch.from_numpy(array)[2:]),
        (tensor[4:], tensor.numpy()[4:]),
        ((plain := torch.zeros(4))[1:], plain[1:2]),
        (raw, np.frombuffer(raw, "u1")),
        (other := bytearray(8), memoryview(other)[:2]),
        (records["b"], records.view(np.recarray)["b"][:1]),
    ]
    for index, (written, read) in enumerate(send(pairs)[0]):
        written[0] = 7
        assert read[0] == 7, index
    assert not array.any() and not any(raw)


def test_the_stored_form_of_unrelated_arrays_is_pickles_own():
    table = np.arange(100.0).reshape(10, 10)
    arrays = [table[:, 0], table[:, 1], np.ones((3, 2)).T, np.arange(9)[2:]]
    assert pickle.dumps(arrays, 5) in pickle.dumps(portable(arrays))


@pytest.mark.slow
def test_views_in_a_worker_follow_their_base_and_shared_memory_stays_shared():
    scratch = np.zeros((4, 50_000))
    column = scratch[:, 0]
    counts = np.frombuffer(get_context().RawArray("q", 4), "int64")
    marks = torch.zeros(4).share_memory_().numpy()

    def item(index):
        scratch[:] = counts[index] = marks[index] = index + 1
        return column.sum()

    sums = [batch.item() for batch in SafeDataLoader(toy.Calls(item, 4), num_workers=2)]
    assert sums == [4, 8, 12, 16]
    assert counts.tolist() == marks.tolist() == [1, 2, 3, 4]
    assert not scratch.any()
