import re

import h5py
import pytest
from harness import ROOT
from manual import follow


@pytest.fixture(scope="module")
def result(run_program, table):
    return run_program(
        "huggingface_steps",
        arrow_table={"type": "arrow_table", "path": table, "num_workers": 2},
        stream={"type": "stream", "path": table},
        train={"type": "train", "path": table, "workers": 2},
        train_in_process={"type": "train", "path": table, "workers": 0},
    )


def assert_two_workers_read_every_row(seen):
    assert seen["workers"] == 2
    assert sorted(seen["index"]) == list(range(32))
    assert seen["x"] == [[i, -i] for i in seen["index"]]


def test_a_dataset_on_disk_with_a_lambda_over_an_open_file(result):
    seen = result("arrow_table")
    assert_two_workers_read_every_row(seen)
    assert seen["twice"] == [2 * i for i in seen["index"]]


def test_an_iterable_dataset_is_split_among_workers_and_follows_set_epoch(result):
    first, second = result("stream")
    assert_two_workers_read_every_row(first)
    assert_two_workers_read_every_row(second)
    assert first["index"] != second["index"]


def test_the_trainers_own_loader_gets_safe_workers(result):
    trained = result("train")
    assert_two_workers_read_every_row(trained)
    assert trained["before"] != trained["after"] == result("train_in_process")["after"]


def test_the_manuals_page_on_fine_tuning(project):
    """It downloads a small pretrained model."""
    words = {
        "good": ["loved", "enjoyed", "admired", "liked"],
        "bad": ["hated", "loathed", "regret"],
    }
    things = ["film", "book", "play", "song", "meal", "hotel", "show", "game", "trip", "café"]
    rows = [
        (f"{who} {word} this {thing}", label)
        for label in words
        for word in words[label]
        for thing in things
        for who in ("I", "We")
    ]
    with h5py.File(project.folder / "reviews.h5", "w") as file:
        file["text"], file["label"] = map(list, zip(*rows, strict=True))
    output = follow(project, ROOT / "docs" / "how-to" / "hugging-face.md")
    assert float(re.search(r"\n  accuracy +([\d.]+)", output)[1]) > 0.9
