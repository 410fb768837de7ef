"""A recipe leads to the very data that its handle read, or the handle is refused."""

import bz2
import copy
import gzip
import io
import lzma
import os
import pickle
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path, PureWindowsPath

import h5py
import pytest
from handle_cases import inside

from tango_safeloader import lazy
from tango_safeloader._handles.kinds import sqlite
from tango_safeloader._hdf5.io import identity
from tango_safeloader._util.errors import HandleError, Refusal


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, value):
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["x"] = [value] * 4


class Download:
    """Its repr names no source, and changes as it is read."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def read(self, size=-1):
        return self.data.read(size)

    def seek(self, *where):
        return self.data.seek(*where)

    def tell(self):
        return self.data.tell()

    def __repr__(self):
        return f"<Download at {self.tell()}>"


@pytest.mark.parametrize("wrap", [lambda file: file, lambda file: Download(file.read())])
def test_hdf5_files_over_objects_that_look_alike_keep_their_own_data(wrap):
    sources = []
    for value in range(3):
        write(f"{value}/part.h5", value)
        with inside(str(value)):
            sources.append(wrap(open("part.h5", "rb")))
    with h5py.File(sources[0]) as first, h5py.File(sources[1]) as second:  # The last is a decoy.
        assert [file["x"][0] for file in pickle.loads(pickle.dumps([first, second]))] == [0, 1]


def test_a_file_object_is_sent_by_its_path_and_not_copied():
    """Fails if h5py's access lists stop holding a reference to the object."""
    with h5py.File("large.h5", "w") as file:
        file["x"] = range(100_000)
    with open("large.h5", "rb") as source, h5py.File(source) as file:
        assert len(pickle.dumps(file)) < 1000


@pytest.mark.parametrize("option", ["virtual_prefix", "efile_prefix"])
def test_a_prefix_carries_over_to_another_working_directory(option):
    write("elsewhere/source.h5", 7)
    Path("elsewhere/raw").write_bytes(bytes([7] * 4))
    with h5py.File("front.h5", "w") as file:
        layout = h5py.VirtualLayout((4,), "u1")
        layout[:] = h5py.VirtualSource("source.h5", "x", (4,))
        file.create_virtual_dataset("virtual_prefix", layout)
        file.create_dataset("efile_prefix", (4,), "u1", external=[("raw", 0, 4)])
    with h5py.File("front.h5") as file:
        stored = pickle.dumps(file.require_dataset(option, (4,), "u1", **{option: "elsewhere"}))
    os.mkdir("other")
    with inside("other"):
        assert pickle.loads(stored)[:].tolist() == [7] * 4


@pytest.mark.parametrize("library", [gzip, bz2, lzma], ids=lambda library: library.__name__)
@pytest.mark.parametrize("done", [0, 5, 30_000, 40_000])
def test_a_compressed_stream_is_copied_only_if_it_began_at_the_start(library, done):
    first, second = (random.Random(seed).randbytes(40_000) for seed in (1, 2))
    head = library.compress(first)
    Path("members").write_bytes(head + library.compress(second))
    with open("members", "rb") as source, library.open(source) as stream:
        stream.read(done)
        assert copy.deepcopy(stream).read() == stream.read() == first[done:] + second
    with open("members", "rb") as source:
        source.seek(len(head))
        with library.open(source) as stream:
            stream.read(done)
            with pytest.raises(Refusal, match="middle of its file"):
                copy.deepcopy(stream)
            assert stream.read() == second[done:]


@pytest.mark.parametrize("opened_before", [False, True])
def test_changes_of_a_dead_sqlite_writer_are_never_read(opened_before):
    with closing(sqlite3.connect("log.db")) as connection:
        connection.execute("CREATE TABLE log (state, text)")
        connection.executemany("INSERT INTO log VALUES ('kept', ?)", [("a" * 900,)] * 500)
        connection.commit()
        reader = copy.deepcopy(connection)
    query = "SELECT DISTINCT state FROM log"
    if opened_before:
        assert reader.execute(query).fetchall() == [("kept",)]
    subprocess.check_call([sys.executable, Path(__file__).parent / "programs/dying_writer.py"])
    with pytest.raises(HandleError, match=r"log\.db died during a transaction"):
        reader.execute(query)
    with closing(sqlite3.connect("log.db")) as connection:  # As the message says.
        connection.execute(query)
    assert reader.execute(query).fetchall() == [("kept",)]


def test_the_uri_of_a_windows_share_names_no_host():
    assert sqlite._file_uri(PureWindowsPath(r"\\host\data\a b.db")) == "file:////host/data/a%20b.db"
    assert sqlite._file_uri(PureWindowsPath(r"C:\a.db")) == "file:///C:/a.db"


def test_a_new_inode_alone_is_no_replacement_where_inodes_are_not_stable(monkeypatch):
    write("a.h5", 1)
    held, local, remote = h5py.File("a.h5"), lazy(h5py.File, "a.h5"), lazy(h5py.File, "a.h5")
    os.replace(shutil.copy2("a.h5", "copy"), "a.h5")
    with pytest.raises(HandleError, match="was replaced"):
        local["x"]
    monkeypatch.setattr(identity, "has_stable_inodes", lambda path: False)
    assert remote["x"][0] == pickle.loads(pickle.dumps(held))["x"][0] == 1


def test_a_url_is_shown_as_written():
    with pytest.raises(FileNotFoundError, match=r"^gs://bucket/a\.h5 is a URL.*Download"):
        lazy(h5py.File, "gs://bucket/a.h5")


def test_control_characters_in_a_name_are_escaped():
    with pytest.raises(HandleError) as caught:
        lazy(h5py.File, "a\x1b[2J\u202e.h5")["x"]
    assert r"a\x1b[2J\u202e.h5" in str(caught.value)
