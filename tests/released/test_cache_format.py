"""Results and step ids that an earlier version stored must stay good. Never regenerate these."""

import os
import pickle
import shutil
import sqlite3
import sys
import warnings
from pathlib import Path

import h5py
import pytest
from tango import Step

from tango_safeloader._util.errors import HandleError

FIXTURES = Path(__file__).parent / "fixtures" / "cache_format_1"
MODIFIED = 1_700_000_000


class Consume(Step):
    VERSION = "001"

    def run(self, data):
        return len(data)


@pytest.fixture
def folder(tmp_path):
    for name in ("scans.h5", "index.db"):
        shutil.copyfile(FIXTURES / name, tmp_path / name)
        os.utime(tmp_path / name, (MODIFIED, MODIFIED))
    return tmp_path


def stored_result(folder):
    """Protocol 0 is text, so that the folder can be filled in."""
    return (FIXTURES / "result.pickle").read_text().replace("{folder}", folder.as_posix()).encode()


def test_a_stored_result_is_read(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = pickle.loads(stored_result(folder))
        assert list(result["file"]) == ["x"]
        assert result["dataset"][:].tolist() == [1, 2, 3]
        assert result["index"].execute("SELECT name FROM scans").fetchone()["name"] == "first"


def test_a_result_is_still_stored_in_the_same_words(folder):
    file, index = h5py.File(folder / "scans.h5"), sqlite3.connect(folder / "index.db")
    index.row_factory = sqlite3.Row
    result = {"file": file, "dataset": file["x"], "index": index}
    assert pickle.dumps(result, protocol=0) == stored_result(folder)


def test_a_newer_format_asks_for_an_upgrade(folder):
    with pytest.raises(HandleError, match="Upgrade"):
        pickle.loads(stored_result(folder).replace(b'"format": 1', b'"format": 2'))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that is the same everywhere")
def test_a_step_id_is_the_stored_one_until_the_file_changes(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def step_id():
        with h5py.File("/proc/self/cwd/scans.h5") as file:
            return Consume(data=file["x"]).unique_id

    stored = (FIXTURES / "step_id.txt").read_text().strip()
    assert step_id() == stored
    os.utime("scans.h5", (MODIFIED + 1, MODIFIED + 1))
    assert step_id() != stored
