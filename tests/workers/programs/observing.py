import json
import multiprocessing
import os
import sys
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
