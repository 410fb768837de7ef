"""A worker reads shards behind links and virtual datasets from their own files, as h5py would."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.storage.random_files import outcome
from tests.storage.test_unchanged_h5py import in_worker, settle

SELECTIONS = [0, 5, 6, 17, -1, 18, 99, np.int64(7), (), ..., np.s_[4:14], np.s_[3:3], np.s_[:, 1]]
SELECTIONS += [np.s_[7, 1:], np.s_[..., 2], np.s_[2, 9], np.s_[::5], [1, 8], np.s_[16:99, 0]]


@pytest.fixture
def path(tmp_path):
    sources = []
    for number in range(3):
        with h5py.File(tmp_path / f"{number}.h5", "w") as shard:
            options = {"chunks": (2, 3), "compression": "gzip"} if number == 1 else {}
            values = np.arange(18.0).reshape(6, 3) + 100 * number
            sources.append(h5py.VirtualSource(shard.create_dataset("g/x", data=values, **options)))
            shard["g/x"].attrs["shard"], shard["top"] = number, number
    lost = h5py.VirtualSource("lost.h5", "x", (6, 3))
    layouts = {
        "joined": [(np.s_[6 * n : 6 * n + 6], source) for n, source in enumerate(sources)],
        "parts": [(np.s_[0:4], sources[0][2:6]), (np.s_[4:6], sources[1][1:3])],
        "lost": [(np.s_[0:6], sources[0]), (np.s_[6:12], lost)],
        "overlapping": [(np.s_[0:6], sources[0]), (np.s_[4:10], sources[1])],
        "interleaved": [(np.s_[0:12:2], sources[0]), (np.s_[1:12:2], sources[1])],
        "columns": [(np.s_[0:6, 0:2], sources[0][:, 1:])],
    }
    with h5py.File(tmp_path / "all.h5", "w") as file:
        for name, mappings in (*layouts.items(), ("converted", layouts["joined"])):
            layout = h5py.VirtualLayout((18, 3), "i1" if name == "converted" else "f8")
            for place, source in mappings:
                layout[place] = source
            file.create_virtual_dataset(name, layout, fillvalue=-1)
        file["links/root"] = h5py.ExternalLink("1.h5", "/")
        file["links/rows"] = h5py.ExternalLink("2.h5", "g/x")
        file["links/lost"] = h5py.ExternalLink("lost.h5", "/")
    settle()
    return str(tmp_path / "all.h5")


def virtual_reads(path):
    with h5py.File(path) as file:
        names = [name for name in file if name != "links"]
        facts = [(file[n].shape, file[n].name, file[n].is_virtual, len(file[n])) for n in names]
        return facts, [outcome(file[n].__getitem__, each) for n in names for each in SELECTIONS]


def linked_reads(path):
    with h5py.File(path) as file:
        root, rows = file["links"]["root"], file["links/rows"]
        seen = [outcome(file.__getitem__, name) for name in ("links/lost", "links/root/no")]
        seen += [
            root["g/x"][2].tolist(),
            root["/top"][()],
            file["links/root/g"]["x"].attrs["shard"],
        ]
        seen += [(x.name, os.path.basename(x.file.filename), x.parent.name) for x in (root, rows)]
    return seen, bool(rows), rows[1].tolist()


@pytest.mark.parametrize("read", [virtual_reads, linked_reads])
def test_a_worker_sees_what_h5py_gives(path, read):
    assert in_worker(read, path) == read(path)


def opens_it_in_hdf5(path):
    with h5py.File(path) as file:
        total = file["joined"][4:14].sum() + file["links/root"]["g/x"][1].sum()
        return total, file._stored[0]._real is not None


def test_hdf5_is_not_asked_for_their_rows(path):
    with h5py.File(path) as file:
        total = file["joined"][4:14].sum() + file["links/root/g/x"][1].sum()
    assert in_worker(opens_it_in_hdf5, path) == (total, False)


def bytes_read_for_a_row(path):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    with h5py.File(path) as file:
        return file["link/x"][1].sum() + file["link"]["x"][2].sum(), so_far() - before


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="It counts the bytes read.")
def test_a_large_shard_behind_a_small_file_is_not_read_whole(tmp_path):
    with h5py.File(tmp_path / "shard.h5", "w") as shard:
        shard["x"] = np.ones((4096, 512))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file["link"] = h5py.ExternalLink(str(tmp_path / "shard.h5"), "/")
    settle()
    total, read = in_worker(bytes_read_for_a_row, str(tmp_path / "all.h5"))
    assert total == 1024
    assert read < 1 << 20
