"""Five failures that people reported, each with the package and without it."""

import sys

import pytest

STEP_WITH_OPEN_FILE = """
    import h5py, torch, toy
    from tango import Step

    class Squares(torch.utils.data.Dataset):
        def __init__(self, path):
            self.file = h5py.File(path, "w")
            self.file["x"] = [i * i for i in range(8)]
        def __len__(self):
            return 8
        def __getitem__(self, index):
            toy.note_pid()
            return self.file["x"][index]

    @Step.register("load")
    class Load(Step):
        def run(self) -> None:
            loader = torch.utils.data.DataLoader(Squares("squares.h5"), num_workers=2)
            print("read", [batch.item() for batch in loader])
"""


def test_a_step_loads_from_a_file_open_for_writing(project):
    project.write("steps.py", STEP_WITH_OPEN_FILE)
    config = project.config(load={"type": "load"})
    assert "read [0, 1, 4, 9, 16, 25, 36, 49]" in project.tango(config, "-i", "steps")
    assert len(project.pids()) == 2
    without = project.tango(config, "-i", "steps", package=False, fails=True)
    assert "h5py objects cannot be pickled" in without


def test_that_dataset_with_no_length_is_told_so(project):
    project.write(
        "steps.py",
        """
        import h5py, torch
        from tango import Step
        from tango_safeloader import SafeLoaderStep

        class Bare(torch.utils.data.Dataset):
            def __init__(self, path):
                self.file = h5py.File(path, "w")
            def __getitem__(self, index):
                return None

        @Step.register("plain")
        class Plain(SafeLoaderStep):
            def run(self) -> None:
                list(torch.utils.data.DataLoader(Bare("a.h5"), num_workers=2))

        @Step.register("safe")
        class Safe(SafeLoaderStep):
            def run(self) -> None:
                list(self.dataloader(Bare("b.h5"), num_workers=2))
        """,
    )
    config = project.config(plain={"type": "plain"}, safe={"type": "safe"})
    last_lines = project.tango(config, "-i", "steps", fails=True).splitlines()[-2:]
    for step, line in zip(("plain", "safe"), last_lines, strict=True):
        assert f'step "{step}": the dataset, a Bare, has no __len__' in line


STORED_MODULE = """
    import sys
    import h5py, torch, toy
    from torch.utils.data import DataLoader, DistributedSampler
    if sys.argv[2] == "with":
        import tango_safeloader

    class Patches(torch.utils.data.Dataset):
        def __init__(self, path):
            self.h5py, self.path = h5py, path
        def __len__(self):
            return 8
        def __getitem__(self, index):
            toy.note_pid()
            with self.h5py.File(self.path) as file:
                return file["x"][index, 0]

    def rank(number, path):
        first = DataLoader(Patches(path), batch_size=2, num_workers=1)
        second = DataLoader(
            first.dataset, batch_size=first.batch_size, num_workers=first.num_workers,
            pin_memory=first.pin_memory,
            sampler=DistributedSampler(first.dataset, 2, number, shuffle=False),
        )
        sys.stdout.write(f"rank {number} {torch.cat(list(second)).tolist()}\\n")

    if __name__ == "__main__":
        torch.multiprocessing.spawn(rank, (sys.argv[1],), nprocs=2)
"""


def test_a_dataset_that_stores_a_module_is_loaded_inside_ranks(project, rows_file):
    output = project.python(STORED_MODULE, rows_file, "with")
    assert "rank 0 [0.0, 2.0, 4.0, 6.0]" in output
    assert "rank 1 [1.0, 3.0, 5.0, 7.0]" in output
    assert len(project.pids()) == 2
    without = project.python(STORED_MODULE, rows_file, "without", fails=True)
    assert "cannot pickle 'module' object" in without


def loader_named_load(package, method="spawn"):
    if package:
        name, how = "tango_safeloader import SafeDataLoader", f"start_method={method!r}"
    else:
        name, how = "torch.utils.data import DataLoader", "multiprocessing_context='spawn'"
    return f"""
import functools, torch, toy
from {name} as Loader
load = functools.partial(Loader, num_workers=2, {how})
"""


def test_an_iterable_dataset_defined_on_the_command_line(project):
    program = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        toy.note_pid()
        return iter(range(torch.utils.data.get_worker_info().id, 6, 2))
print("read", [batch.item() for batch in load(Stream())])
"""
    output = project.run(sys.executable, "-c", loader_named_load(True) + program)
    assert "read [0, 1, 2, 3, 4, 5]" in output
    assert len(project.pids()) == 2
    without = project.run(sys.executable, "-c", loader_named_load(False) + program, fails=True)
    assert "'Stream'" in without.partition("AttributeError")[2]


@pytest.mark.filterwarnings("ignore")
def test_datapipes_that_hold_lambdas(project):
    program = """
import pickle, sys
from torch.utils.data.datapipes.iter import IterableWrapper
def scale(x):
    toy.note_pid()
    return 10 * x
pipe = IterableWrapper(range(6)).sharding_filter().map(lambda x: scale(x))
print("read", [batch.item() for batch in load(pipe)])
"""
    output = project.python(loader_named_load(True, "auto") + program)
    assert "read [0, 10, 20, 30, 40, 50]" in output
    assert len(project.pids()) == 2
    # Tango brings dill, which torch would fall back on. The report came from people without it.
    no_dill = "import sys; sys.modules['dill'] = None\n"
    without = project.python(no_dill + loader_named_load(False) + program, fails=True)
    assert "Can't pickle <function <lambda>" in without


@pytest.mark.parametrize("method", ["auto", "spawn"])
def test_a_script_with_no_guard_and_a_dash_in_its_name(project, method):
    program = """
print("script ran")
def add_up(items):
    return sum(items)
print("read", list(load(toy.Calls(int), batch_size=2, collate_fn=add_up)))
"""
    output = project.python(loader_named_load(True, method) + program, name="my-script.py")
    assert "read [1, 5, 9, 13]" in output
    assert output.count("script ran") == 1
    assert len(project.pids()) == 2
    if method == "spawn":
        without = project.python(
            loader_named_load(False) + program, name="my-script.py", fails=True
        )
        assert "bootstrapping phase" in without
