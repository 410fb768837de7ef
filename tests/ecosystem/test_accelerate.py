"""`prepare` builds a loader of its own from ours, and splits its batches among the ranks."""

import pytest

ROWS = list(range(32))


@pytest.fixture(scope="module")
def result(run_program, table):
    return run_program(
        "accelerate_steps",
        one_process={"type": "one_process", "path": table, "num_workers": 2},
        two_ranks={"type": "two_ranks", "path": table},
    )


def test_a_prepared_loader_keeps_its_workers_and_reshuffles(result):
    first, second = result("one_process")
    assert first["index"] != second["index"]
    for epoch in (first, second):
        assert epoch["workers"] == 2
        assert sorted(epoch["index"]) == ROWS
        assert epoch["x"] == [[i, -i] for i in epoch["index"]]


def test_a_short_last_batch_loses_no_row(result):
    zero, one = (rank["uneven"] for rank in result("two_ranks"))
    assert sorted(set(zero["index"] + one["index"])) == ROWS


@pytest.mark.parametrize(
    "loader", ["plain", "built_before", "built_after", "seeded", "blocks", "buckets"]
)
def test_two_ranks_split_the_rows_once(result, loader):
    zero, one = (rank[loader] for rank in result("two_ranks"))
    assert sorted(zero["index"] + one["index"]) == ROWS
    for share in (zero, one):
        assert share["workers"] == 2
        assert share["x"] == [[i, -i] for i in share["index"]]
