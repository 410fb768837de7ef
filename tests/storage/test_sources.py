"""Virtual sources are found where HDF5 finds them, and fill values never stand in for one."""

import io
import os
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
from h5py import h5d, h5p, h5s, h5t
from tango import Step

from tango_safeloader import HDF5Dataset, lazy
from tango_safeloader._util.errors import HandleError

MAIN = "data/main.h5"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, value, name="x"):
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file[name] = [value, value]


def virtual(*sources, path=MAIN):
    layout = h5py.VirtualLayout((2 * len(sources),), "i8")
    for number, source in enumerate(sources):
        layout[2 * number : 2 * number + 2] = h5py.VirtualSource(source, "x", (2,))
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)


def numbered(pattern):
    space, mappings = h5s.create_simple((0,), (h5s.UNLIMITED,)), h5p.create(h5p.DATASET_CREATE)
    space.select_hyperslab((0,), (h5s.UNLIMITED,), (2,), (2,))
    mappings.set_virtual(space, pattern, b"x", h5s.create_simple((2,)))
    with h5py.File(MAIN, "w") as file:
        h5d.create(file.id, b"x", h5t.NATIVE_INT64, space, mappings)


def by_prefix(monkeypatch):
    virtual("s.h5")
    write("data/s.h5", 0)  # HDF5 looks here only after the prefixes.
    monkeypatch.setenv("HDF5_VDS_PREFIX", os.pathsep.join(["nowhere", "far"]))


def through_symlink(monkeypatch):
    virtual("s.h5", path="far/real.h5")
    os.symlink(os.path.abspath("far/real.h5"), MAIN)


RULES = {
    "beside": (lambda _: virtual("s.h5"), "data/s.h5"),
    "working directory": (lambda _: virtual("s.h5"), "s.h5"),
    "absolute": (lambda _: virtual(os.path.abspath("far/s.h5")), "far/s.h5"),
    "absolute, then moved": (lambda _: virtual(os.path.abspath("old/s.h5")), "data/s.h5"),
    "percent": (lambda _: virtual("100%%.h5"), "data/100%.h5"),
    "prefix": (by_prefix, "far/s.h5"),
    "symlink": (through_symlink, "far/s.h5"),
    "numbered": (lambda _: (write("data/s0.h5", 0), numbered(b"s%b.h5")), "data/s1.h5"),
    "nested": (lambda _: (virtual("b.h5"), virtual("s.h5", path="data/b.h5")), "data/s.h5"),
}


def step_id(path):
    return Step.from_params({"type": "safeloader::hdf5", "path": path, "fields": "x"}).unique_id


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow
def test_values_and_step_id_follow_the_source(rule, monkeypatch):
    os.mkdir("data")
    arrange, source = RULES[rule]
    arrange(monkeypatch)
    ids = set()
    for value in (3, 4):
        write(source, value)
        os.utime(source, (1e9, 1e9))  # With an equal size and time, only the content differs.
        dataset = HDF5Dataset(MAIN, "x")
        assert dataset[-1]["x"] == value
        dataset.close()
        ids.add(step_id(MAIN))
    assert len(ids) == 2


READERS = {
    "proxy": lambda: lazy(h5py.File, MAIN)["x"][:].tolist(),
    "dataset": lambda: [item["x"] for item in HDF5Dataset(MAIN, "x")],
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (os.remove, r"b\.h5, a source .* cannot be found"),
        (lambda path: write(path, 2, "y"), r"b\.h5, a source .* has no dataset 'x'"),
        (lambda path: os.truncate(path, 100), r"b\.h5, a source .* cannot be opened"),
        (lambda path: virtual("gone.h5", path=path), r"gone\.h5, a source .* cannot be found"),
    ],
)
def test_a_source_that_cannot_be_read_is_named(read, spoil, message):
    write("data/a.h5", 1)
    write("data/b.h5", 2)
    virtual("a.h5", "b.h5")
    spoil("data/b.h5")
    with pytest.raises((OSError, ValueError), match=message):
        read()


WAYS_TO_A_MEMBER = {
    "bytes": lambda file: file[b"x"],
    "numpy text": lambda file: file[np.str_("x")],
    "values": lambda file: next(iter(file.values())),
    "items": lambda file: next(reversed(file.items()))[1],
    "visititems": lambda file: file.visititems(lambda name, member: [member])[0],
}


@pytest.mark.parametrize("member", WAYS_TO_A_MEMBER.values(), ids=WAYS_TO_A_MEMBER)
def test_sources_are_checked_however_a_proxy_hands_the_dataset_out(member):
    write("data/a.h5", 1)
    virtual("a.h5")
    virtual("gone.h5", path="data/broken.h5")
    assert member(lazy(h5py.File, MAIN))[:].tolist() == [1, 1]
    with pytest.raises(HandleError, match=r"gone\.h5, a source .* cannot be found"):
        member(lazy(h5py.File, "data/broken.h5"))


def part_of_source(stop, endless=False):
    os.mkdir("data")
    with h5py.File("data/a.h5", "w") as file:
        file.create_dataset("x", data=[1, 2, 3], maxshape=(None,))
    part, most = slice(1, h5s.UNLIMITED if endless else stop), (None,) if endless else None
    layout = h5py.VirtualLayout((stop - 1,), "i8", most)
    source = h5py.VirtualSource("a.h5", "x", (9,), maxshape=most)
    layout[: h5s.UNLIMITED if endless else None] = source[part]
    with h5py.File(MAIN, "w") as file:
        file.create_virtual_dataset("x", layout)


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("endless", [False, True])
def test_a_source_that_just_holds_its_part_is_read(read, endless):
    part_of_source(3, endless)
    assert read() == [2, 3]


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_source_that_is_shorter_than_its_part_is_refused(read):
    part_of_source(4)
    with pytest.raises((OSError, ValueError), match=r"a\.h5, a source .* \(3,\) .* least \(4,\)"):
        read()


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_an_external_file_that_was_cut_short_is_refused(read):
    os.mkdir("data")
    parts = [("one.bin", 8, 16), ("two.bin", 0, h5py.h5f.UNLIMITED)]
    with h5py.File(MAIN, "w") as file:
        file.create_dataset("x", data=np.int64([1, 2, 3, 4]), external=parts)
    assert read() == [1, 2, 3, 4]
    os.truncate("two.bin", 15)
    with pytest.raises((OSError, ValueError), match=r"two\.bin has 15 bytes, .* needs 16"):
        read()


def test_a_source_that_is_deleted_after_the_check_is_still_read():
    write("data/a.h5", 1)
    virtual("a.h5")
    dataset = lazy(h5py.File, MAIN)["x"]
    os.remove("data/a.h5")
    assert dataset[:].tolist() == [1, 1]


def test_more_sources_than_descriptors_are_refused():
    resource = pytest.importorskip("resource")
    write("data/a.h5", 1)
    virtual(*(shutil.copy("data/a.h5", os.path.abspath(f"{n}.h5")) for n in range(150)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 60, limits[1]))
    try:
        with pytest.raises(HandleError, match="ulimit -n"):
            READERS["proxy"]()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert READERS["proxy"]() == [1] * 300


class Tail(io.RawIOBase):
    """The rest of a file from some offset, under that file's name."""

    def __init__(self, path, start):
        self.name, self.file, self.start = path, io.FileIO(path), start
        self.readinto, self.fileno = self.file.readinto, self.file.fileno
        self.seek(0)

    def seek(self, offset, whence=0):
        return self.file.seek(offset + self.start * (whence == 0), whence) - self.start

    def readable(self):
        return True

    seekable = readable


def test_a_file_over_a_buffered_part_of_another_keeps_its_own_values():
    write("a.h5", 1)
    write("b.h5", 2)
    head = Path("a.h5").read_bytes()
    Path("both").write_bytes(head + Path("b.h5").read_bytes())
    with h5py.File(io.BufferedReader(Tail("both", len(head)))) as file:
        assert pickle.loads(pickle.dumps(file))["x"][:].tolist() == [2, 2]
