import numpy as np
import pytest
import torch
import toy

from tango_safeloader import SafeDataLoader

pytestmark = pytest.mark.usefixtures("no_leaks")


def through_workers(function, length, **options):
    dataset = toy.Calls(function, length)
    return SafeDataLoader(dataset, None, num_workers=2, collate_fn=lambda item: item, **options)


def tensors():
    image = torch.arange(2 * 3 * 40 * 40.0).reshape(2, 3, 40, 40)
    return [
        image,
        image.to(memory_format=torch.channels_last),
        image[:, 1, ::2],
        image.bfloat16(),
        image > 5,
        torch.ones(1).expand(9),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor(3),
        torch.empty(0, 4),
        torch.eye(3).to_sparse(),
        torch.ones(2, requires_grad=True),
        torch.nn.Parameter(torch.ones(2)),
    ]


def test_every_kind_of_tensor_arrives_as_it_was():
    (arrived,) = through_workers(lambda _: tensors(), 1)
    for got, sent in zip(arrived, tensors(), strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
        assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
    assert arrived[1].is_contiguous(memory_format=torch.channels_last)
    assert not arrived[0].is_shared()


def test_every_kind_of_array_arrives_writable():
    def arrays():
        grid = np.arange(20_000.0).reshape(100, 200)
        kinds = [grid.T, grid[::2], grid.astype(">i4"), grid.astype("M8[s]"), grid.astype(object)]
        return [grid, *kinds, np.array(1.5), np.zeros((0, 2)), np.zeros(2, "i4,f8")]

    (arrived,) = through_workers(lambda _: arrays(), 1)
    for got, sent in zip(arrived, arrays(), strict=True):
        np.testing.assert_array_equal(got, sent)
        assert got.flags.writeable


def test_kept_batches_of_any_size_are_never_overwritten():
    def batch(index):
        size = 3 ** (index % 13)
        return torch.full((size,), index), np.full(size, index), np.full((size, 2), index).T

    kept = list(through_workers(batch, 100, prefetch_factor=4))
    assert len(kept) == 100
    for index, parts in enumerate(kept):
        assert all((part == index).all() for part in parts)


def test_a_view_keeps_a_large_batch_from_being_overwritten():
    layout = {"memory_format": torch.channels_last}
    loader = through_workers(lambda index: torch.full((8, 3, 64, 64), index).to(**layout), 60)
    corners = []
    for index, batch in enumerate(loader):
        assert batch.is_contiguous(**layout) and batch.data_ptr() % 64 == 0
        if index % 10 == 0:
            corners.append(batch[-1, -1].numpy())
    assert [np.unique(corner).tolist() for corner in corners] == [[i] for i in range(0, 60, 10)]


def test_huge_tasks_and_results_do_not_deadlock():
    loader = SafeDataLoader(range(1_200_000), 200_000, num_workers=2, collate_fn=list)
    assert [batch[-1] for batch in loader] == list(range(199_999, 1_200_000, 200_000))


def test_a_pinning_thread_can_read_the_results_and_be_woken():
    """What torch does with pin_memory=True, which it turns off where there is no accelerator."""
    from concurrent.futures import ThreadPoolExecutor

    batches = iter(through_workers(lambda index: torch.full((9000,), index), 2))
    results = batches._worker_result_queue
    with ThreadPoolExecutor(1) as thread:
        got = [thread.submit(results.get, timeout=60).result() for _ in range(2)]
        waiting = thread.submit(results.get, timeout=60)
        results.put((None, None))
        assert waiting.result(timeout=30) == (None, None)
    assert sorted((index, batch[-1].item()) for index, batch in got) == [(0, 0), (1, 1)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_are_pinned_after_cuda_has_started():
    torch.ones(1, device="cuda")
    batches = list(through_workers(lambda index: torch.full((9000,), index), 4, pin_memory=True))
    assert [(batch.is_pinned(), batch[0].item()) for batch in batches] == [
        (True, i) for i in range(4)
    ]
