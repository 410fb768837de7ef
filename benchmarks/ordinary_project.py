"""A dataset module as projects write them, with slow imports and a list of small records."""

import pandas  # noqa: F401
import scipy.signal  # noqa: F401
import sklearn.preprocessing  # noqa: F401

ROWS_READ = 640


class Annotations:
    def __init__(self, count: int) -> None:
        self.rows = [{"file": f"scans/{row}.png", "class": row % 10} for row in range(count)]

    def __len__(self) -> int:
        return ROWS_READ

    def __getitem__(self, index: int) -> object:
        return self.rows[index]["class"]
