"""`Pool` and `ProcessPoolExecutor` inside a step behave as they do without the package."""

import json
import sys

OBSERVE = """
import json, multiprocessing, os, sys
from concurrent.futures import ProcessPoolExecutor

def describe(number):
    return {
        "square": number**2,
        "process": type(multiprocessing.current_process()).__name__,
        "method": multiprocessing.get_start_method(),
        "has_torch": "torch" in sys.modules,
        "child_of_step": multiprocessing.parent_process().pid == int(os.environ["STEP_PID"]),
    }

def error_of(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__

def observe():
    os.environ["STEP_PID"] = str(os.getpid())
    seen = {"method": multiprocessing.get_start_method()}
    seen["queue"] = str(type(multiprocessing.Queue()))
    with multiprocessing.Pool(2) as pool:
        seen["pool"] = pool.map(describe, range(4))
        seen["pool_error"] = error_of(lambda: pool.map(describe, ["a"]))
        seen["pool_lambda"] = error_of(lambda: pool.map(lambda x: x, [1]))
    with ProcessPoolExecutor(2) as executor:
        seen["executor"] = list(executor.map(describe, range(4)))
        seen["executor_error"] = error_of(executor.submit(describe, "a").result)
        seen["executor_lambda"] = error_of(executor.submit(lambda: 1).result)
    with open("seen.json", "w") as file:
        json.dump(seen, file)
"""
STOCK_STEP = """
import sys
from observing import observe
from tango import step

@step()
def work():
    observe()
    assert "tango_safeloader" not in sys.modules
"""
SAFE_STEP = """
import os
from observing import observe
from torch.utils.data import DataLoader
from tango_safeloader import safeloader_step

@safeloader_step()
def work():
    loader = DataLoader(range(8), num_workers=2, collate_fn=lambda rows: (*rows, os.getpid()))
    batches = iter(loader)
    first = next(batches)
    observe()  # While the loader's workers are alive.
    rows, pids = zip(first, *batches)
    assert rows == tuple(range(8)) and len(set(pids) - {os.getpid()}) == 2
"""


def observed(project, step):
    project.write("observing.py", OBSERVE)
    project.write("work_step.py", step)
    config, seen = project.config(work={"type": "work"}), project.folder / "seen.json"
    seen.unlink(missing_ok=True)
    project.run(sys.executable, "-m", "tango", "run", config, "-i", "work_step")
    return json.loads(seen.read_text())


def test_pools_in_a_safe_step_are_the_standard_ones(project):
    without = observed(project, STOCK_STEP)
    for kind in ("pool", "executor"):
        assert [result["square"] for result in without[kind]] == [0, 1, 4, 9]
        assert without[f"{kind}_error"] == "TypeError"
        assert without[f"{kind}_lambda"] is not None
    assert observed(project, SAFE_STEP) == without
