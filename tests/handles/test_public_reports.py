"""Five failures that people reported, each with the package and without it."""

import sys

import pytest


def test_a_step_loads_from_a_file_open_for_writing(project):
    project.add("open_writer.py")
    config = project.config(load={"type": "load"})
    assert "read [0, 1, 4, 9, 16, 25, 36, 49]" in project.tango(config, "-i", "open_writer")
    assert len(project.pids()) == 2
    without = project.tango(config, "-i", "open_writer", package=False, fails=True)
    assert "h5py objects cannot be pickled" in without


def test_that_dataset_with_no_length_is_told_so(project):
    project.add("no_length.py")
    config = project.config(plain={"type": "plain"}, safe={"type": "safe"})
    last_lines = project.tango(config, "-i", "no_length", fails=True).splitlines()[-2:]
    for step, line in zip(("plain", "safe"), last_lines, strict=True):
        assert f'step "{step}": the dataset, a Bare, has no __len__' in line


def test_a_dataset_that_stores_a_module_is_loaded_inside_ranks(project, rows_file):
    output = project.script("stored_module.py", rows_file, "with")
    assert "rank 0 [0.0, 2.0, 4.0, 6.0]" in output
    assert "rank 1 [1.0, 3.0, 5.0, 7.0]" in output
    assert len(project.pids()) == 2
    without = project.script("stored_module.py", rows_file, "without", fails=True)
    assert "cannot pickle 'module' object" in without


def test_an_iterable_dataset_defined_on_the_command_line(project):
    program = project.add("typed_in.py", "loader_choice.py").read_text()
    assert "read [0, 1, 2, 3, 4, 5]" in project.run(sys.executable, "-c", program, "spawn")
    assert len(project.pids()) == 2
    without = project.run(sys.executable, "-c", program, "stock", fails=True)
    assert "'Stream'" in without.partition("AttributeError")[2]


def test_datapipes_that_hold_lambdas(project):
    project.add("loader_choice.py")
    assert "read [0, 10, 20, 30, 40, 50]" in project.script("datapipes.py", "auto")
    assert len(project.pids()) == 2
    stock = project.start(sys.executable, "datapipes.py", "stock")  # It must import torch itself.
    assert "Can't pickle <function <lambda>" in project.finish(stock, fails=True)


@pytest.mark.parametrize("method", ["auto", "spawn"])
def test_a_script_with_no_guard_and_a_dash_in_its_name(project, method):
    project.add("loader_choice.py")
    output = project.script("no-guard.py", method)
    assert "read [1, 5, 9, 13]" in output
    assert output.count("script ran") == 1
    assert len(project.pids()) == 2
    if method == "spawn":
        assert "bootstrapping phase" in project.script("no-guard.py", "stock", fails=True)
