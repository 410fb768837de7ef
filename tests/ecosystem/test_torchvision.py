import numpy as np
import pytest


@pytest.fixture(scope="module")
def result(run_program, table):
    return run_program(
        "vision_steps",
        pcam_unchanged={"type": "pcam_unchanged"},
        pcam_with_lambdas={"type": "pcam_with_lambdas", "num_workers": 2},
        augmented={"type": "augmented", "workers": 2},
        augmented_in_process={"type": "augmented", "workers": 0},
        composed={"type": "composed", "path": table, "num_workers": 2},
    )


def test_pcam_in_a_stock_step_with_a_stock_loader(result):
    expected = {"value": list(range(0, 160, 10)), "label": [0, 1] * 8, "workers": 2}
    assert result("pcam_unchanged") == expected


def test_pcam_with_transforms_that_hold_lambdas(result):
    expected = {"value": list(range(1, 160, 10)), "label": [0, -1] * 8, "workers": 2}
    assert result("pcam_with_lambdas") == expected


def test_random_transforms_draw_the_same_with_any_worker_count(result):
    seen = result("augmented")
    assert seen["workers"] == 2
    assert seen["image"] == result("augmented_in_process")["image"]
    crops = np.array(seen["image"])[:, 0]
    corners = crops.min(axis=(1, 2), keepdims=True)
    assert (np.sort(crops) - corners == np.arange(64).reshape(8, 8)[:4, :4]).all()
    assert len(np.unique(crops, axis=0)) > 8


def test_random_split_of_a_concatenation_of_subsets(result):
    large, small = result("composed")
    assert sorted(large["index"] + small["index"]) == list(range(32))
    for part in (large, small):
        assert part["workers"] == 2
        assert part["x"] == [[i, -i] for i in part["wanted"]]
