"""`Pool` and `ProcessPoolExecutor` inside a step behave as they do without the package."""

import json
import sys


def observed(project, step):
    project.add("observing.py", f"{step}.py")
    config, seen = project.config(work={"type": "work"}), project.folder / "seen.json"
    seen.unlink(missing_ok=True)
    project.run(sys.executable, "-m", "tango", "run", config, "-i", step)
    return json.loads(seen.read_text())


def test_pools_in_a_safe_step_are_the_standard_ones(project):
    without = observed(project, "stock_step")
    for kind in ("pool", "executor"):
        assert [result["square"] for result in without[kind]] == [0, 1, 4, 9]
        assert without[f"{kind}_error"] == "TypeError"
        assert without[f"{kind}_lambda"] is not None
    assert observed(project, "safe_step") == without


def test_a_loader_works_inside_a_pool_which_stays_a_daemon(project):
    assert "[0, 1, 2, 3] True" in project.script("inside_a_pool.py")
