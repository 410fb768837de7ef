import pytest

ROWS = list(range(32))


@pytest.fixture(scope="module")
def result(run_program, table):
    def step(kind, name, **keys):
        return {name: {"type": kind, "path": table, "name": name, **keys}}

    return run_program(
        "lightning_steps",
        **step("fit", "safe", workers=2),
        **step("fit", "in_process", workers=0),
        **step("fit", "plain", workers=2, plain=True),
        **step("fit_on_two_ranks", "built_before", built_in_rank=False),
        **step("fit_on_two_ranks", "built_in_rank", built_in_rank=True),
        **step("fit_on_two_ranks", "blocks", built_in_rank=False, blocks=True),
        predict={"type": "predict", "path": table},
        resume={"type": "fit_from_checkpoints", "path": table},
    )


@pytest.mark.parametrize("step", ["safe", "plain"])
def test_fit_reads_every_row_in_a_new_order_each_epoch(result, step):
    first, second = result(step)
    assert first["index"] != second["index"]
    for epoch in (first, second):
        assert epoch["workers"] == 2
        assert sorted(epoch["index"]) == ROWS
        assert epoch["x"] == [[i, -i] for i in epoch["index"]]


def test_the_worker_count_changes_no_batch(result):
    assert [{**epoch, "workers": 0} for epoch in result("safe")] == result("in_process")


def test_the_loader_that_predict_rebuilds_keeps_its_workers_and_its_seed(result):
    rebuilt, direct = result("predict")["rebuilt"], result("predict")["direct"]
    assert rebuilt["workers"] == 2
    assert rebuilt["x"] == [[i, -i] for i in ROWS]
    assert rebuilt == direct


@pytest.mark.parametrize("step", ["built_before", "built_in_rank", "blocks"])
def test_two_ranks_split_the_rows_once(result, step):
    zero, one = result(step)
    assert zero[0]["index"] != zero[1]["index"]
    for left, right in zip(zero, one, strict=True):
        assert sorted(left["index"] + right["index"]) == ROWS
        assert not set(left["noise"]) & set(right["noise"])
        for share in (left, right):
            assert share["workers"] == 2
            assert share["x"] == [[i, -i] for i in share["index"]]


@pytest.mark.parametrize("batches_done", [3, 8, 11])
def test_a_step_checkpoint_resumes_at_the_next_batch(result, batches_done):
    runs = result("resume")
    assert runs[f"step={batches_done}"] == runs["unbroken"][4 * batches_done :]


def test_an_epoch_checkpoint_resumes_with_the_next_epochs_order(result):
    runs = result("resume")
    assert runs["epoch=0"] == runs["unbroken"][32:] != runs["unbroken"][:32]
