"""Loaders that other libraries build, given `multiprocessing_context=get_context()`."""

import pytest

STEPS = ("stateful_map", "stateful_stream", "graphs")


@pytest.fixture(scope="module")
def result(run_program, table):
    return run_program("loader_steps", **{name: {"type": name, "path": table} for name in STEPS})


@pytest.mark.parametrize("step", ["stateful_map", "stateful_stream"])
def test_a_stateful_loader_resumes_where_it_stopped(result, step):
    whole, head, rest = (result(step)[part] for part in ("whole", "head", "rest"))
    assert whole["workers"] == head["workers"] == rest["workers"] == 2
    assert sorted(whole["index"]) == list(range(32))
    assert head["index"] + rest["index"] == whole["index"]
    assert head["x"] + rest["x"] == [[i, -i] for i in whole["index"]]


def test_geometric_batches_come_back_whole(result):
    seen = result("graphs")
    assert seen["workers"] == 2
    assert seen["x"] == [[i, -i] for i in range(32)]
    assert seen["edges"] == [[0, 1], [2, 3], [4, 5], [6, 7]] * 8
