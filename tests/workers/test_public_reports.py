"""Public reports of "works with num_workers=0 or with fork, but not with spawn", re-created.

Each gives the right rows by default. From a clean start it does too, or else gives an error that
names a cure, and then that cure is shown to work.
"""

import collections
import functools
import io
import multiprocessing
import sys
from multiprocessing import shared_memory

import numpy as np
import pytest
import torch
import toy

from tango_safeloader import SafeDataLoader, UnpicklableError, get_context, lazy

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the reports compare with fork"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def rows(dataset, start_method="forkserver", **options):
    options |= {"num_workers": 2, "collate_fn": list, "start_method": start_method}
    return [row for batch in SafeDataLoader(dataset, 2, **options) for row in batch]


@pytest.mark.parametrize("method", ["auto", "forkserver"])
def test_a_named_tuple_whose_fields_are_known_at_run_time(method):
    """tensorwerk/hangar-py#135"""
    sample = collections.namedtuple("Sample", ["image", "label"])
    dataset = toy.Calls(lambda index: sample(np.full(2, index), index), 4)
    _, batch = SafeDataLoader(dataset, 2, num_workers=2, start_method=method)
    assert type(batch) is sample and batch.label.tolist() == [2, 3]


def retried(function):
    def attempt(*args):  # Without functools.wraps, so pickle cannot find it by its name.
        return function(*args)

    return attempt


@retried
def triple(index):
    return 3 * index


def test_a_function_behind_a_decorator():
    """pytorch/pytorch#22585"""
    assert rows(toy.Calls(triple, 4)) == [0, 3, 6, 9]


class Settings:
    __only = None

    def __init__(self):
        self.reader = "default"

    @staticmethod
    def get():
        Settings.__only = Settings.__only or Settings()
        return Settings.__only


def configured_reader(index):
    return Settings.get().reader


def test_a_singleton_that_was_configured_at_run_time(monkeypatch):
    """argonne-lcf/dlio_benchmark#116"""
    monkeypatch.setattr(Settings.get(), "reader", "chosen")
    assert rows(toy.Calls(configured_reader, 4)) == ["chosen"] * 4


def first_line(index):
    with open(f"remote://shard-{index}") as file:
        return file.readline()


def test_a_builtin_that_was_shadowed_in_the_datasets_module(monkeypatch):
    """huggingface/datasets#4375, where streaming gives a module its own ``open``."""
    monkeypatch.setitem(globals(), "open", lambda url: io.StringIO(url.upper()))
    assert rows(toy.Calls(first_line, 2)) == ["REMOTE://SHARD-0", "REMOTE://SHARD-1"]


def test_the_default_tensor_type():
    """pytorch/pytorch#39088"""
    torch.set_default_dtype(torch.float64)
    try:
        thirds = rows(toy.Calls(lambda index: torch.tensor(index / 3), 4))
    finally:
        torch.set_default_dtype(torch.float32)
    assert [third.item() for third in thirds] == [index / 3 for index in range(4)]


def test_workers_write_to_a_block_of_shared_memory():
    """mosaicml/streaming#106"""
    block = shared_memory.SharedMemory(create=True, size=32)
    try:
        seen = np.ndarray(4, "int64", block.buf)
        dataset = toy.Calls(lambda index: seen.put(index, index + 1) or index, 4, block=block)
        assert rows(dataset) == [0, 1, 2, 3]
        assert seen.tolist() == [1, 2, 3, 4]
    finally:
        block.unlink()


def count_worker(counter, worker_id):
    with counter.get_lock():
        counter.value += 1


def test_a_shared_value_from_the_fork_context():
    """pytorch/pytorch#105514"""

    def workers_started(context, **options):
        counter = context.Value("i", 0)
        rows(range(4), worker_init_fn=functools.partial(count_worker, counter), **options)
        return counter.value

    forked = multiprocessing.get_context("fork")
    with pytest.raises(
        UnpicklableError, match=r"(?s)worker_init_fn.args\[0\]  .*get_context.*fork"
    ):
        workers_started(forked)
    assert workers_started(get_context()) == workers_started(forked, start_method="auto") == 2


class Transformed(toy.Calls):
    def __getitem__(self, index):
        return self.transform(torch.tensor([index - 1.0])).item()


def scripted():
    return torch.jit.script(torch.nn.Sequential(torch.nn.ReLU()))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")
def test_a_transform_compiled_by_torchscript():
    """GLUS-video/GLUS#7 and pytorch/pytorch#61210"""
    with pytest.raises(UnpicklableError, match=r"(?s)dataset\.transform  .*self\.transform = lazy"):
        rows(Transformed(None, 4, transform=scripted()))
    assert rows(Transformed(None, 4, transform=lazy(scripted))) == [0, 0, 1, 2]
    assert rows(Transformed(None, 4, transform=scripted()), "auto") == [0, 0, 1, 2]


def test_a_dataset_that_holds_another_loaders_iterator():
    """deepmodeling/deepmd-kit#4686"""
    dataset = toy.Calls(int, 4, statistics=iter(torch.utils.data.DataLoader(range(9))))
    with pytest.raises(UnpicklableError, match=r"(?s)dataset\.statistics  .*lazy.*start_method"):
        rows(dataset)
    assert rows(dataset, "auto") == [0, 1, 2, 3]


def register_format(worker_id=None):
    from PIL import Image

    def decode(file, name):
        return Image.frombytes("L", (1, 1), file.read()[-1:])

    Image.register_open("DOT", decode, lambda start: start.startswith(b"one dot"))


def brightness(index):
    from PIL import Image

    return Image.open(io.BytesIO(b"one dot: " + bytes([index]))).getpixel((0, 0))


def test_an_image_format_that_was_registered_at_run_time(monkeypatch):
    """bigcat88/pillow_heif#277"""
    image = pytest.importorskip("PIL.Image")
    image.init()
    monkeypatch.setattr(image, "ID", list(image.ID))
    monkeypatch.setattr(image, "OPEN", dict(image.OPEN))
    register_format()
    with pytest.raises(image.UnidentifiedImageError, match=r"(?s)worker_init_fn.*auto"):
        rows(toy.Calls(brightness, 4))
    assert rows(toy.Calls(brightness, 4), worker_init_fn=register_format) == [0, 1, 2, 3]
    assert rows(toy.Calls(brightness, 4), "auto") == [0, 1, 2, 3]


def test_a_loader_inside_a_joblib_job(project):
    """pytorch/pytorch#44687"""
    pytest.importorskip("joblib")
    assert "rows [[0, 1, 4, 9]]" in project.script("loader_in_joblib.py")
