"""A real kernel, in which classes are defined in cells, then redefined and used again."""

import json

import pytest
from jupyter_client.manager import KernelManager

SETUP = """
import json, os, h5py, torch
from tango_safeloader import SafeDataLoader, SafeLoaderStep

def show(loader):
    batches = list(loader)
    workers = {pid for batch in batches for pid in batch.pids} - {os.getpid()}
    values = [value for batch in batches for value in batch.values]
    print(json.dumps([len(workers), all(type(batch) is Batch for batch in batches), values]))
"""
CLASSES = """
class Batch:
    def __init__(self, items):
        self.values, self.pids = zip(*items)

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.x = h5py.File(path)["x"]
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        return {factor} * int(self.x[index, 0]) + offset, os.getpid()
"""
LOAD = "show(SafeDataLoader(Rows(), 4, num_workers=2, collate_fn=Batch, start_method={!r}))"
STEP = """
class Load(SafeLoaderStep):
    CACHEABLE = False
    def run(self):
        show(self.dataloader(Rows(), batch_size=4, collate_fn=Batch))

Load(num_workers=2).result()
"""


@pytest.fixture(scope="module")
def cell(table, tmp_path_factory):
    """Runs a cell, and returns what it printed, or the error that it raised."""
    folder = tmp_path_factory.mktemp("notebook")
    manager = KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
    manager.start_kernel(cwd=folder)
    client = manager.client()

    def run(code):
        messages = []
        reply = client.execute_interactive(code, timeout=120, output_hook=messages.append)
        if reply["content"]["status"] != "ok":
            raise RuntimeError("{ename}: {evalue}".format(**reply["content"]))
        contents = (message["content"] for message in messages)
        return "".join(part["text"] for part in contents if part.get("name") == "stdout")

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        run(f"path = {table!r}{SETUP}")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    "load", [LOAD.format("auto"), LOAD.format("spawn"), STEP], ids=["auto", "spawn", "step"]
)
def test_workers_run_the_newest_definitions(cell, load):
    for factor, offset in [(1, 0), (3, 100)]:
        cell(f"offset = {offset}")
        cell(CLASSES.format(factor=factor))
        assert json.loads(cell(load)) == [2, True, [factor * i + offset for i in range(32)]]


def test_an_error_names_the_attribute_and_the_kernel_goes_on(cell):
    cell("offset = 0" + CLASSES.format(factor=1))
    cell("broken = Rows(); broken.stream = (i for i in range(3))")
    with pytest.raises(RuntimeError, match=r"(?s)UnpicklableError.*dataset\.stream"):
        cell("list(SafeDataLoader(broken, num_workers=2))")
    assert json.loads(cell(LOAD.format("auto"))) == [2, True, list(range(32))]
