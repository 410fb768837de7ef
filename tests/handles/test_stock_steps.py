"""Level 1: stock steps and loaders, with nothing but `-i tango_safeloader`."""

import h5py
import pytest
import torch
from harness import free_port, ref

STEPS = """
    import h5py, numpy as np, torch, toy
    from tango import Step
    from tango.common import DatasetDict, FromParams, Lazy
    from tango.integrations.torch import DataLoader, Model

    @Model.register("linear")
    class Linear(Model):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 2)
        def forward(self, x, y):
            return {"loss": torch.nn.functional.cross_entropy(self.layer(x), y)}

    def written(path):
        file = h5py.File(path, "w", libver="latest")
        file["x"] = np.arange(48, dtype="float32").reshape(16, 3)
        file["y"] = np.arange(16) % 2
        file.attrs["unit"] = "mm"
        return DatasetDict({"train": toy.Rows(file)})

    @Step.register("write")
    class Write(Step):
        def run(self) -> DatasetDict:
            print("writing")
            return written("relative.h5")

    @Step.register("write_again")
    class WriteAgain(Write):
        CACHEABLE = False

    @Step.register("total")
    class Total(Step):
        def run(self, data: DatasetDict, tag: str) -> None:
            rows = data["train"]
            print(tag, sum(rows[i]["x"].sum().item() for i in range(16)), rows.attributes["unit"])

    class Opened(toy.Rows, FromParams):
        def __init__(self, path: str):
            super().__init__(h5py.File(path))

    @Step.register("first_row")
    class FirstRow(Step):
        def run(self, rows: Opened) -> list:
            print("computed", rows[0]["x"].tolist())
            return rows[0]["x"].tolist()

    @Step.register("open")
    class Open(Step):
        CACHEABLE = False
        def run(self) -> toy.Rows:
            return toy.Rows(h5py.File("rows.h5"))

    @Step.register("count")
    class Count(Step):
        def run(self, loader: Lazy[DataLoader]) -> None:
            print("total", sum(batch["x"].sum().item() for batch in loader.construct()))
"""
FAILURE = "h5py objects cannot be pickled"


@pytest.fixture(autouse=True)
def steps(project):
    project.write("steps.py", STEPS)


def training(**keys):
    return {
        "type": "torch::train",
        "dataset_dict": ref("data"),
        "model": {"type": "linear"},
        "training_engine": {"optimizer": {"type": "torch::SGD", "lr": 0.01}},
        "train_epochs": 1,
        **keys,
    }


def test_workers_give_the_weights_of_no_workers(project):
    config = project.config(
        data={"type": "write_again"},
        two=training(train_dataloader={"batch_size": 4, "shuffle": True, "num_workers": 2}),
        none=training(train_dataloader={"batch_size": 4, "shuffle": True}),
    )
    project.write(
        "steps.py",
        STEPS.replace(
            '"relative.h5"', 'self.work_dir.parent / self.work_dir.name.replace(".", "_")'
        ),
    )
    assert FAILURE in project.tango(config, "-i", "steps", "-s", "two", package=False, fails=True)
    project.tango(config, "-i", "steps", "-w", "space", "-n", "run")
    assert len(project.pids()) == 2
    two, none = (
        torch.load(project.folder / "space/runs/run" / name / "work/weights.pt")
        for name in ("two", "none")
    )
    torch.testing.assert_close(two, none, rtol=0, atol=0)


def test_a_file_returned_open_is_cached_and_read_from_another_folder(project):
    def config(*tags):
        totals = {tag: {"type": "total", "data": ref("data"), "tag": tag} for tag in tags}
        return project.config(data={"type": "write"}, **totals)

    space = project.folder / "space"
    without = project.tango(config(), "-i", "steps", "-w", "other", package=False, fails=True)
    assert FAILURE in without
    output = project.tango(config("a", "b"), "-i", "steps", "-w", space, "-j", "2")
    assert "a 1128.0 mm" in output
    assert "b 1128.0 mm" in output
    stored = (project.folder / "relative.h5").read_bytes()
    (elsewhere := project.folder / "elsewhere").mkdir()
    output = project.tango(config("c"), "-i", "steps", "-w", space, cwd=elsewhere)
    assert "c 1128.0 mm" in output
    assert "writing" not in output
    assert "SafeLoaderWarning" not in output
    assert (project.folder / "relative.h5").read_bytes() == stored


def test_distributed_ranks_and_their_workers(project):
    loader = {"batch_size": 4, "num_workers": 1, "sampler": {"type": "torch::DistributedSampler"}}
    config = project.config(
        data={"type": "write_again"},
        train=training(train_dataloader=loader, device_count=2, distributed_port=free_port()),
    )
    assert 'Finished step "train"' in project.tango(config, "-i", "steps")
    assert len(project.pids()) == 2
    assert FAILURE in project.tango(config, "-i", "steps", package=False, fails=True)


def test_an_argument_is_hashed_and_its_id_follows_the_file(project, rows_file):
    config = project.config(first={"type": "first_row", "rows": {"path": "rows.h5"}})
    arguments = (config, "-i", "steps", "-w", "space")
    assert FAILURE in project.tango(*arguments, package=False, fails=True)
    assert "computed [0.0, 0.0, 0.0]" in project.tango(*arguments)
    assert "computed" not in project.tango(*arguments)
    with h5py.File(rows_file, "r+") as file:
        file["x"][0] = 7
    assert "computed [7.0, 7.0, 7.0]" in project.tango(*arguments)


def test_a_lazy_argument_is_deep_copied(project, rows_file):
    loader = {"dataset": ref("rows"), "batch_size": 10}
    config = project.config(rows={"type": "open"}, count={"type": "count", "loader": loader})
    assert "total 2340.0" in project.tango(config, "-i", "steps")
    assert FAILURE in project.tango(config, "-i", "steps", package=False, fails=True)


def test_importing_changes_no_id_and_no_start_method(project):
    output = project.python(
        """
        import gzip, io, logging, multiprocessing, threading, zipfile
        import h5py, numpy as np, torch
        from tango import Step
        from tango.common import Lazy, Params
        from tango.integrations.torch import DataLoader

        class Takes(Step):
            def run(self, value): ...

        np.arange(8.0).tofile("raw")
        with zipfile.ZipFile("a.zip", "w") as archive:
            archive.writestr("a", "b")
        values = [
            np.memmap("raw", mode="r"), np.arange(3), h5py, open("raw", "rb"), open("raw"),
            threading.Lock(), logging.getLogger("a"), zipfile.ZipFile("a.zip"), len, lambda: 1,
            io.BytesIO(b"a"), Lazy(DataLoader, Params({"num_workers": 2})),
        ]
        before = [Takes(value=value).unique_id for value in values]
        import tango_safeloader
        assert [Takes(value=value).unique_id for value in values] == before
        assert multiprocessing.get_start_method(allow_none=True) is None
        print("compared", len(set(before)))
        """
    )
    assert "compared 12" in output
