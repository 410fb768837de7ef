"""A dataset module as projects write them, with a slow top level and a list of small records."""

import time

import pandas  # noqa: F401
import scipy.signal  # noqa: F401
import sklearn.preprocessing  # noqa: F401

ROWS_READ = 640

time.sleep(0.5)  # As if it read a vocabulary.


class Annotations:
    def __init__(self, count: int) -> None:
        self.rows = [{"file": f"scans/{row}.png", "class": row % 10} for row in range(count)]

    def __len__(self) -> int:
        return ROWS_READ

    def __getitem__(self, index: int) -> object:
        return self.rows[index]["class"]
