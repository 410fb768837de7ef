import collections
import dataclasses
import errno
import gc
import mmap
import os
import socket

import numpy as np
import pytest
import torch
import toy

from tango_safeloader import SafeDataLoader, get_context
from tango_safeloader._workers.message_socket import MessageSocket, Selector, Topic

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


@pytest.mark.slow
def test_every_kind_of_tensor_arrives_as_it_was():
    (arrived,) = through_workers(lambda _: tensors(), 1)
    for got, sent in zip(arrived, tensors(), strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
        assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
    assert arrived[1].is_contiguous(memory_format=torch.channels_last)
    assert not arrived[0].is_shared()
    assert [tensor.data_ptr() % 64 for tensor in arrived[:8]] == [0] * 8


@pytest.mark.slow
def test_every_kind_of_array_arrives_writable():
    def arrays():
        grid = np.arange(20_000.0).reshape(100, 200)
        kinds = [grid.T, grid[::2], grid.astype(">i4"), grid.astype("M8[s]"), grid.astype(object)]
        return [grid, *kinds, np.array(1.5), np.zeros((0, 2)), np.zeros(2, "i4,f8")]

    (arrived,) = through_workers(lambda _: arrays(), 1)
    for got, sent in zip(arrived, arrays(), strict=True):
        np.testing.assert_array_equal(got, sent)
        assert got.flags.writeable


@pytest.mark.slow
def test_kept_batches_of_any_size_are_never_overwritten():
    def batch(index):
        size = 3 ** (index % 13)
        return torch.full((size,), index), np.full(size, index), np.full((size, 2), index).T

    kept = list(through_workers(batch, 100, prefetch_factor=4))
    assert len(kept) == 100
    for index, parts in enumerate(kept):
        assert all((part == index).all() for part in parts)


@pytest.mark.slow
def test_a_view_keeps_a_large_batch_from_being_overwritten():
    layout = {"memory_format": torch.channels_last}
    loader = through_workers(lambda index: torch.full((8, 3, 64, 64), index).to(**layout), 60)
    corners = []
    for index, batch in enumerate(loader):
        assert batch.is_contiguous(**layout) and batch.data_ptr() % 64 == 0
        if index % 10 == 0:
            corners.append(batch[-1, -1].numpy())
    assert [np.unique(corner).tolist() for corner in corners] == [[i] for i in range(0, 60, 10)]


@pytest.mark.slow
def test_huge_tasks_and_results_do_not_deadlock():
    loader = SafeDataLoader(range(1_200_000), 200_000, num_workers=2, collate_fn=list)
    assert [batch[-1] for batch in loader] == list(range(199_999, 1_200_000, 200_000))


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Sample:
    values: object


class Plain:
    def __init__(self, values):
        self.values = values


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.slow
def test_slices_of_a_memory_map_arrive_as_values(tmp_path, workers):
    np.ones((4, 50_000), "int64").tofile(path := tmp_path / "tokens.bin")
    mapped = np.memmap(path, "int64", "r", shape=(4, 50_000))
    whole = torch.from_file(str(path), True, mapped.size, dtype=torch.int64)
    with open(path, "rb") as file:
        raw = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def item(index):
        row = mapped[index]
        return {
            "arrays": [row, row[:3], mapped[:, index], np.asarray(row)[::2], row.view("m8[s]")],
            "tensors": Pair(torch.from_numpy(row), Sample(whole[index : index + 2])),
            "record": [Plain(row[:2])],
            "buffers": (np.frombuffer(raw, "int64", 2), memoryview(raw).cast("q")[:2]),
        }

    dataset = toy.Calls(item, 4)
    batches = list(SafeDataLoader(dataset, None, num_workers=workers, collate_fn=lambda x: x))
    with open(path, "r+b") as file:
        file.write(bytes(mapped.nbytes))
    assert not mapped.any()
    for batch in batches:
        tensors = batch["tensors"].first, batch["tensors"].second.values
        assert all(type(array) is np.ndarray and array.flags.writeable for array in batch["arrays"])
        for values in (*batch["arrays"], *tensors, *batch["buffers"], batch["record"][0].values):
            assert (np.asarray(values).astype("int64") == 1).all()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_one_record_of_a_structured_map_arrives_as_values(tmp_path, workers):
    table = np.memmap(tmp_path / "table.bin", [("label", "i4"), ("score", "f4")], "w+", shape=2)
    table["label"] = 1
    table.flush()
    dataset = toy.Calls(lambda index: (table[index], collections.deque([table[index:]])), 2)
    [batch] = SafeDataLoader(dataset, 2, num_workers=workers, collate_fn=list)
    table["label"] = 0
    assert [(record["label"], rest[0]["label"][0]) for record, rest in batch] == [(1, 1)] * 2


@pytest.mark.slow
def test_a_kept_item_is_not_changed_when_its_batch_gets_copies(tmp_path):
    np.arange(6).tofile(path := tmp_path / "tokens.bin")
    items = [{"tokens": (mapped := np.memmap(path, "int64", "r"))}]
    (batch,) = SafeDataLoader(items, collate_fn=list)
    assert type(batch[0]["tokens"]) is np.ndarray and items[0]["tokens"] is mapped


@pytest.mark.parametrize("size", [100, 50_000, 1 << 18])
@pytest.mark.slow
def test_a_numpy_view_keeps_its_values_when_its_tensor_is_shared(size):
    views = []
    for batch in through_workers(lambda index: torch.full((size,), index), 30):
        views.append(batch.numpy())
        batch.share_memory_()
        gc.collect(0)
    assert [np.unique(view).tolist() for view in views] == [[index] for index in range(30)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_forks_neither_spoil_a_held_batch_nor_grow_shared_memory():
    batches = iter(through_workers(lambda index: torch.full((1 << 17,), index), 60))
    reader, writer = os.pipe()
    children = []
    for index, batch in enumerate(batches):
        if index < 40 and (child := os.fork()) == 0:
            os.close(writer)
            os.read(reader, 1)  # Until the parent has dropped this batch and had all the others.
            os._exit(int((batch.numpy() != index).any()))
        children += [child] * (index < 40)
        if index == 50:
            buffers = [worker.batch_buffer for worker in batches._supply._pool._crew.workers]
            sizes = [os.fstat(buffer._segment.fd).st_size for buffer in buffers]
    os.close(writer)
    os.close(reader)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 40
    assert max(sizes) < 10 * 1.5 * batch.nbytes


@pytest.mark.slow
def test_a_lack_of_system_buffers_only_delays_a_message():
    class Short(socket.socket):
        refusals = [errno.ENOBUFS, 0, errno.ENOMEM, errno.ENOBUFS]

        def send(self, data):
            if self.refusals and (code := self.refusals.pop(0)):
                raise OSError(code, os.strerror(code))
            return super().send(data)

    near, far = socket.socketpair()
    sender, receiver = MessageSocket(Short(fileno=near.detach())), MessageSocket(far)
    sent, received = [(Topic.DATA, b"first" * 200_000), (Topic.REPORT, b"second")], []
    for message in sent:
        sender.send(*message)
    with Selector() as selector:
        selector.register(far, 1)
        while len(received) < 2 and selector.select(10):
            received += receiver.receive()
    assert received == sent and not Short.refusals


@pytest.mark.parametrize("timeout", [10**7, 10**9])
@pytest.mark.slow
def test_a_plain_loader_takes_a_long_timeout(timeout):
    options = {"num_workers": 1, "timeout": timeout, "multiprocessing_context": get_context()}
    assert [batch.item() for batch in torch.utils.data.DataLoader(range(2), **options)] == [0, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_are_pinned_after_cuda_has_started():
    torch.ones(1, device="cuda")
    batches = list(through_workers(lambda index: torch.full((9000,), index), 4, pin_memory=True))
    assert [(batch.is_pinned(), batch[0].item()) for batch in batches] == [
        (True, i) for i in range(4)
    ]
