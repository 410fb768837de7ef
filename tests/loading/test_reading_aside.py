"""Reading a sample to check a worker leaves the user's data as it was."""

import io
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from harness import CLEAN
from torch.utils.data import Subset, get_worker_info

from tango_safeloader import SafeDataLoader


class InPlace:
    """Harmless in a worker, which has its own copy for one epoch."""

    def __init__(self, length, width, fails=False):
        self.array = np.zeros((length, width), np.float32)
        self.tensor = torch.zeros(length, width)
        self.records = [{"label": 1, "box": [0]} for _ in range(length)]
        self.file, self.fails = io.BytesIO(b"text"), fails

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        if self.fails and get_worker_info():
            raise KeyError("only here")
        row, other, record = self.array[index], self.tensor[index], self.records[index]
        row -= 1
        other -= 2
        record["box"][0] += 3
        self.file.seek(2)
        return row[:1], other[:1], record.pop("label"), record["box"][0]

    def is_as_built(self):
        records = all(list(r.items()) == [("label", 1), ("box", [0])] for r in self.records)
        return records and not (self.array.any() or self.tensor.any() or self.file.tell())


@pytest.mark.parametrize("shape", [(8, 1), (2100, 2100)], ids=["small", "large"])
@pytest.mark.parametrize("method", ["auto", CLEAN])
@pytest.mark.slow
def test_verify_changes_no_later_epoch(shape, method):
    dataset = InPlace(*shape)
    loader = SafeDataLoader(
        Subset(dataset, [5, 6]), 2, num_workers=1, verify=True, start_method=method
    )
    for _ in range(2):
        [batch] = loader
        assert [part.ravel().tolist() for part in batch] == [[-1, -1], [-2, -2], [1, 1], [3, 3]]
    assert dataset.is_as_built()


@pytest.mark.slow
def test_where_no_fork_is_safe_a_dataset_that_reading_changes_is_not_read(tmp_path):
    with closing(sqlite3.connect(tmp_path / "index.db")) as index:
        dataset = InPlace(8, 1)
        dataset.index = index
        assert len(list(SafeDataLoader(dataset, 2, num_workers=1))) == 4
        with pytest.warns(UserWarning, match="verify cannot compare, as a second reading"):
            list(SafeDataLoader(dataset, 2, num_workers=1, verify=True))
    assert dataset.is_as_built()


def test_trying_a_failed_sample_changes_nothing():
    dataset = InPlace(8, 1, fails=True)
    with pytest.raises(KeyError) as caught:
        list(SafeDataLoader(dataset, 2, num_workers=1, start_method=CLEAN))
    assert "works in the main process" in caught.value.__notes__[0]
    assert dataset.is_as_built()
