"""The mixin, on graphs built in Python and from parameters."""

import multiprocessing
import os
import random
import sys
import threading
import warnings

import h5py
import pytest
import torch
import toy
from harness import ref
from tango import Step, StepGraph
from tango.common import DatasetDict, Lazy, Params
from tango.common.exceptions import ConfigurationError
from tango.format import JsonFormat
from tango.integrations.torch import DataCollator, DataLoader, TorchTrainStep
from tango.workspaces import LocalWorkspace, MemoryWorkspace

from tango_safeloader import (
    HDF5Dataset,
    SafeDataLoader,
    SafeLoaderStep,
    UnpicklableError,
    lazy,
    safeloader_step,
)
from tango_safeloader._util.errors import SafeLoaderWarning

ENVIRONMENT = "TANGO_SAFELOADER_NUM_WORKERS"


def draws():
    return toy.Calls(lambda _: random.random(), 4)


def pids():
    return toy.Calls(lambda _: os.getpid(), 4)


def unpicklable(**attributes):
    return toy.Calls(int, rows=(i for i in range(3)), **attributes)


def result(step):
    workspace = MemoryWorkspace()
    workspace.step_cache.cache.clear()  # All memory workspaces share one.
    return step.result(workspace)


def build(**steps):
    return StepGraph.from_params(Params(steps))


@Step.register("tests::call")
class Call(SafeLoaderStep):
    CACHEABLE = False

    def run(self, body, seed=None):
        return body(self)


@SafeLoaderStep.register("tests::lazy")
class WithLazy(SafeLoaderStep):
    def run(self, loader: Lazy[DataLoader], dataset=None, model=None) -> list:
        loader = loader.construct(dataset=draws() if dataset is None else dataset)
        return [type(loader).__name__, loader.num_workers, [batch.tolist() for batch in loader]]


@safeloader_step("tests::function", bind=True)
def function_step(self, rows: int, seed: int = 5) -> list:
    loader = self.dataloader(toy.Calls(lambda _: random.random(), rows))
    return [loader.num_workers, torch.cat(list(loader)).tolist()]


def test_the_count_changes_neither_the_id_nor_the_result(monkeypatch):
    def step(**keys):
        return build(a={"type": "tests::lazy", "loader": {"batch_size": 2}, **keys})["a"]

    plain, keyed = step(), step(num_workers="2", worker_options={"prefetch_factor": 3.0})
    assert plain.unique_id == keyed.unique_id
    name, count, batches = result(plain)
    assert (name, count) == ("SafeDataLoader", 0)
    assert result(keyed) == [name, 2, batches]
    monkeypatch.setenv(ENVIRONMENT, "1")
    assert result(step())[1] == 1
    assert result(step(num_workers=0))[1] == 0
    own = build(a={"type": "tests::lazy", "loader": {"batch_size": 2, "num_workers": 3}})["a"]
    assert result(own)[1] == 3
    assert own.unique_id != plain.unique_id


def test_worker_options_fill_in_what_a_loader_leaves_out():
    def body(step):
        lent, own = step.dataloader(range(2)), SafeDataLoader(range(2), prefetch_factor=9)
        plain = torch.utils.data.DataLoader(range(2), num_workers=1)
        method = plain.multiprocessing_context.get_start_method()
        return lent.prefetch_factor, lent.timeout, lent.start_method, own.prefetch_factor, method

    options = {"prefetch_factor": 5, "timeout": 7, "start_method": "spawn"}
    assert result(Call(body=body, num_workers=1, worker_options=options)) == (
        5,
        7,
        "spawn",
        9,
        "spawn",
    )


def test_loaders_are_seeded_from_run_and_never_alike():
    def body(step):
        return [torch.cat(list(step.dataloader(draws()))).tolist() for _ in range(2)]

    first, second = result(Call(body=body))
    assert first != second
    assert result(Call(body=body, num_workers=2)) == [first, second]
    assert result(Call(body=body, seed=1)) == result(Call(body=body, seed=1)) != [first, second]


def test_the_decorator():
    workers, values = result(build(a={"type": "tests::function", "rows": 3, "num_workers": 2})["a"])
    assert workers == 2
    assert result(function_step(rows=3, seed=5)) == [0, values]
    assert result(function_step(rows=3, seed=6))[1] != values


def test_a_run_with_its_own_num_workers_keeps_it_in_the_id():
    @Step.register("tests::own")
    class Own(WithLazy):
        def run(self, num_workers: int = 1) -> tuple:
            return num_workers, self.dataloader(range(2)).num_workers

    default, given = build(
        a={"type": "tests::own"}, b={"type": "tests::own", "num_workers": 2}
    ).values()
    assert (result(default), result(given)) == ((1, 1), (2, 2))
    assert default.unique_id != given.unique_id


def test_it_sits_beside_another_base_class():
    class Other(Step):
        FORMAT, SKIP_ID_ARGUMENTS = JsonFormat(), {"note"}

        def __init__(self, *args, colour: str = "red", **kwargs):
            super().__init__(*args, **kwargs)
            self.colour = colour

        def run(self, note: str) -> list:
            return [self.colour, SafeDataLoader(range(2)).num_workers]

    @Step.register("tests::both")
    class Both(SafeLoaderStep, Other):
        pass

    step = build(a={"type": "tests::both", "note": "a", "colour": "blue", "num_workers": 2})["a"]
    assert result(step) == ["blue", 2]
    assert isinstance(step.format, JsonFormat)
    assert step.unique_id == Both(note="b").unique_id
    assert Step.by_name("safeloader::train").SKIP_ID_ARGUMENTS == TorchTrainStep.SKIP_ID_ARGUMENTS


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.slow
def test_a_generator_run_has_the_steps_settings_only_while_it_runs(tmp_path, local, no_leaks):
    class Streaming(SafeLoaderStep):
        def run(self):
            yield from map(int, self.dataloader(pids()))
            yield from map(int, torch.utils.data.DataLoader(pids(), num_workers=1))

    seen = set()
    for pid in Streaming(num_workers=2).result(
        LocalWorkspace(tmp_path) if local else MemoryWorkspace()
    ):
        assert SafeDataLoader(range(2)).num_workers == 0
        seen.add(pid)
    assert len(seen - {os.getpid()}) == 3


def test_plain_loaders_get_the_context_and_keep_their_count_and_seeding(no_leaks):
    def body(step):
        found = []

        def load():
            torch.manual_seed(0)
            loader = torch.utils.data.DataLoader(toy.Calls(lambda i: i), 8, True, num_workers=1)
            found.append(next(iter(loader)).tolist())

        thread = threading.Thread(target=load)
        thread.start(), thread.join()
        load()
        return found, torch.utils.data.DataLoader(range(2)).num_workers

    torch.manual_seed(0)
    expected = next(iter(torch.utils.data.DataLoader(range(8), 8, True))).tolist()
    step = Call(body=body, num_workers=2, worker_options={"start_method": "auto"})
    assert result(step) == ([expected, expected], 0)


@pytest.mark.slow
def test_nested_steps_keep_apart_and_leave_nothing_behind(no_leaks):
    class Stock(Step):
        def run(self):
            loader = SafeDataLoader(range(2))
            return loader.num_workers, loader.seed

    def fails(step):
        next(iter(step.dataloader(pids())))
        raise ZeroDivisionError

    def body(step):
        inner = result(
            Call(body=lambda inner: inner.dataloader(range(2)).num_workers, num_workers=1)
        )
        with pytest.raises(ZeroDivisionError):
            result(Call(body=fails, num_workers=2))
        return inner, result(Stock()), step.dataloader(range(2)).num_workers

    def global_state():
        classes = (torch.utils.data.DataLoader, Step)
        return [dict(vars(cls)) for cls in classes], multiprocessing.get_start_method(True)

    before = global_state()
    assert result(Call(body=body, num_workers=3)) == (1, (0, None), 3)
    assert global_state() == before


def test_a_step_upstream_gets_nothing_from_the_step_that_needs_it():
    class Upstream(Step):
        def run(self) -> int:
            return SafeDataLoader(range(2)).num_workers

    class Downstream(SafeLoaderStep):
        def run(self, value):
            return value

    assert result(Downstream(value=Upstream(), num_workers=2)) == 0


def test_a_loader_built_beforehand_takes_the_steps_count():
    class Takes(SafeLoaderStep):
        def run(self, loader):
            return loader.num_workers, torch.cat(list(loader)).tolist()

    loader = SafeDataLoader(range(9), 3, shuffle=True)
    assert result(Takes(loader=loader, num_workers=2)) == (2, result(Takes(loader=loader))[1])
    assert loader.num_workers == 0


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        raise AssertionError("it was read")


def test_an_iterable_dataset_is_not_read_for_dependencies_and_keeps_its_own_count():
    class Takes(SafeLoaderStep):
        def run(self, dataset):
            return self.dataloader(dataset).num_workers

    step = Takes(dataset=Endless(), num_workers=2)
    assert step.dependencies == set()
    with pytest.warns(SafeLoaderWarning, match="IterableDataset does not take"):
        assert result(step) == 0


@pytest.mark.parametrize(("closed", "streamed"), [(False, False), (True, False), (False, True)])
def test_a_result_with_a_file_open_for_writing_is_not_cached(request, tmp_path, closed, streamed):
    class Writes(SafeLoaderStep):
        def run(self):
            return map(self.write, [1]) if streamed else self.write()

        def write(self, *_):
            log = open(tmp_path / "log.txt", "w")
            request.addfinalizer(log.close)
            print("precious", file=log, flush=True)
            if closed:
                log.close()
            return {"log": log}

    with pytest.raises(UnpicklableError, match=r"(?s)cache 1 object.*result\['log'\].*mode 'w'"):
        Writes().result(LocalWorkspace(tmp_path / "space"))
    assert (tmp_path / "log.txt").read_text() == "precious\n"


@pytest.mark.parametrize("mode", ["w", "w+", "ab+"])
def test_a_writer_is_not_cached_as_an_iterator_of_lines(tmp_path, mode):
    with open(tmp_path / "log.txt", mode) as log:

        class Writes(SafeLoaderStep):
            def run(self):
                return log

        with pytest.raises(UnpicklableError, match=r"log\.txt is open for writing"):
            Writes().result(LocalWorkspace(tmp_path / "space"))


def test_an_iterator_is_judged_by_its_items_since_only_they_are_cached(tmp_path):
    with open(tmp_path / "log.txt", "w") as log:

        class Logs(SafeLoaderStep):
            def run(self):
                return map(lambda text: log.write(text), ["a", "bc"])

        assert list(Logs().result(LocalWorkspace(tmp_path / "space"))) == [1, 2]
    assert (tmp_path / "log.txt").read_text() == "abc"


def test_a_graph_built_in_python_keeps_its_keys_under_the_multicore_executor(project):
    project.add("counting_steps.py")
    output = project.script("multicore_graph.py")
    assert "results [4, 7] 3" in output
    assert len(project.pids()) == 2


@DataCollator.register("tests::streaming")
class StreamingCollator(DataCollator):
    def __init__(self, pad: int = 0):
        self.counter = (i for i in range(3))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_workers": -1}, "num_workers must be .* got -1"),
        ({"num_workers": True}, "got True"),
        ({"num_worker": 2}, "unknown key 'num_worker'. Did you mean 'num_workers'"),
        ({"worker_options": {"pin_memroy": True}}, "Did you mean 'pin_memory'"),
        ({"worker_options": {"timeout": "soon"}}, "worker_options: timeout .* 'soon'"),
        ({"worker_options": 3}, "must be an object; got 3"),
        (
            {"loader": {"batchsize": 2}},
            "loader: unknown key 'batchsize'. Did you mean 'batch_size'",
        ),
        ({"loader": {"batch_size": "big"}}, "loader: batch_size .* 'big'"),
        ({"loader": {"type": "safeloder"}}, "Did you mean 'safeloader'"),
        ({"loader": {"type": "default", "num_workers": "2"}}, "a stock loader refuses"),
        ({"loader": {"type": "default", "seed": 2}}, "unknown key 'seed'"),
        ({"loader": {"collate_fn": {"type": "tests::streaming", "pod": 1}}}, "Did you mean 'pad'"),
        ({"loader": {"sampler": "torch::RandomSampler", "shuffle": True}}, "together"),
        (
            {"num_workers": 1, "loader": {"collate_fn": "tests::streaming"}},
            r"loader\.collate_fn\.counter",
        ),
    ],
)
def test_mistakes_are_found_when_the_config_is_read(keys, message):
    with pytest.raises(ConfigurationError, match=f'(?s)^step "mine".*{message}'):
        build(mine={"type": "tests::lazy", "loader": {}, **keys})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda step: lazy(h5py.File, "a.h5", "w"), "a.h5 with mode 'w'"),
        (lambda step: HDF5Dataset("nowhere.h5", "x"), "no file .*nowhere.h5"),
        (lambda step: step.dataloader(range(2), batchsize=2), "Did you mean 'batch_size'"),
    ],
)
def test_bad_input_within_run_names_the_step(body, message):
    with pytest.raises(ConfigurationError, match=f'^step "mine": .*{message}'):
        result(Call(step_name="mine", body=body))


@pytest.mark.skipif(sys.platform != "linux", reason="needs the fork server")
def test_the_fork_server_starts_as_soon_as_a_step_is_known_to_need_it(project):
    assert project.script("count_children.py").splitlines() == ["0 workers: 0", "1 workers: 1"]


def test_a_bad_count_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv(ENVIRONMENT, "lots")
    with pytest.raises(ConfigurationError, match=f"{ENVIRONMENT} must be .* 'lots'"):
        Call(body=len)


def test_every_dataset_that_exists_is_checked_at_once(rows_file):
    with h5py.File(rows_file) as file:
        splits = DatasetDict({"train": unpicklable(), "test": toy.Calls(int, file=file)})
    with pytest.raises(UnpicklableError) as caught:
        WithLazy(loader=Lazy(DataLoader), dataset=splits, num_workers=2)
    found = [problem.path for problem in caught.value.problems]
    assert found == ["dataset['train'].rows", "dataset['test'].file"]


def test_what_never_goes_to_a_worker_is_not_refused():
    common = {"step_name": "a", "step_unique_id_override": "a", "loader": Lazy(DataLoader)}
    with warnings.catch_warnings():
        warnings.simplefilter("error", SafeLoaderWarning)
        assert result(WithLazy(dataset=unpicklable(), num_workers=0, **common))[1] == 0
        assert result(WithLazy(model=(i for i in ()), num_workers=1, **common))[1] == 1
    with pytest.warns(SafeLoaderWarning, match=r"model\.data_source\.rows"):
        WithLazy(model=torch.utils.data.SequentialSampler(unpicklable()), num_workers=1, **common)


def test_each_built_loader_is_judged_by_its_own_count():
    class Two(SafeLoaderStep):
        def run(self, a, b): ...

    loaders = {"a": SafeDataLoader(range(2), num_workers=1), "step_unique_id_override": "two"}
    with pytest.warns(SafeLoaderWarning, match=r"b\.dataset\.rows"):
        Two(b=SafeDataLoader(unpicklable(), num_workers=0), **loaders)
    with pytest.raises(UnpicklableError, match=r"b\.dataset\.rows"):
        Two(b=SafeDataLoader(unpicklable(), num_workers=1), **loaders)


@pytest.mark.parametrize(("data", "root"), [({}, "data"), (ref("first"), "dataset")])
def test_the_message_is_the_last_thing_on_the_screen(project, data, root):
    project.add("unpicklable_steps.py")
    second = {"type": "second", "data": data, "num_workers": 2}
    config = project.config(first={"type": "first"}, second=second)
    output = project.tango(config, "-i", "unpicklable_steps", fails=True)
    *heading, cure = output.splitlines()[-3:]
    assert heading == [
        'UnpicklableError: step "second" cannot send 1 object to its DataLoader workers.',
        f"  {root}.readers['[bold]train[/]'][0]    generator",
    ]
    assert cure.startswith("      A running generator cannot be copied. Store a list")
    assert ("first ran" in output) == ("Traceback" in output) == bool(data)
