"""HDF5Dataset as its users see it: arguments, pickles, and files that change."""

import copy
import json
import os
import pickle
import pickletools
import re
import sys

import h5py
import numpy as np
import pytest
from tango.common.det_hash import det_hash
from torch.utils.data import Subset

from tango_safeloader import BlockShuffleSampler, HDF5Dataset, SafeDataLoader, lazy
from tango_safeloader._dataset.files.links import files_behind
from tango_safeloader._dataset.files.paths import expand_paths
from tango_safeloader._hdf5.io.open_files import file_bound
from tango_safeloader._util.errors import (
    HandleError,
    InputError,
    MissingFileError,
    SafeLoaderWarning,
    UnpicklableError,
)

GZIP = dict(chunks=(8, 512), compression="gzip")
STORAGE = pytest.mark.parametrize("storage", [{}, GZIP], ids=["contiguous", "gzip"])


def write(path, first=0, rows=40, **storage):
    with h5py.File(path, "w") as file:
        labels = np.arange(first, first + rows)
        file["labels"] = labels
        file.create_dataset("scans/images", data=np.outer(labels, np.arange(512)), **storage)
        file["version"] = 3
    return path


def labels(dataset):
    return [item["labels"] for item in dataset]


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        ({"y": "/labels", "x": "scans/images", "again": "labels"}, ["y", "x", "again"]),
        (["labels", "scans/images"], ["labels", "scans/images"]),
        ("labels", ["labels"]),
    ],
)
def test_forms_of_fields(path, fields, keys):
    item = HDF5Dataset(path, fields)[-2]
    assert list(item) == keys and item[keys[0]] == 38


def test_forms_of_paths(tmp_path, monkeypatch):
    folder = tmp_path / "données [raw]"
    folder.mkdir()
    names = ["a 1.h5", "a[2].h5", "b.h5"]
    paths = [write(folder / name, first, 1) for first, name in reversed(list(enumerate(names)))]
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    assert labels(HDF5Dataset("~/données [raw]/*.h5", "labels")) == [0, 1, 2]
    assert labels(HDF5Dataset(paths, "labels")) == [2, 1, 0]
    assert expand_paths([b"b.h5", "a*"]) == [str(folder / names[i]) for i in (2, 0, 1)]
    relative = HDF5Dataset("a[2].h5", "labels")
    monkeypatch.chdir(tmp_path)
    assert labels(relative) == [1]


def test_open_files_and_proxies(path, tmp_path):
    with h5py.File(path) as file:
        dataset = HDF5Dataset([file, lazy(h5py.File, path)], "labels")
        assert expand_paths(file) == [str(path)]
    assert labels(dataset) == [*range(40)]
    with pytest.raises(InputError, match="closed"):
        HDF5Dataset(file, "labels")
    with h5py.File(tmp_path / "none", "w", driver="core", backing_store=False) as memory:
        memory["labels"] = [4, 5]
        dataset = HDF5Dataset(memory, "labels")
    assert labels(pickle.loads(pickle.dumps(dataset))) == [4, 5]


@pytest.mark.parametrize(
    ("paths", "fields", "options", "error", "message"),
    [
        ("b.h5", "labels", {}, MissingFileError, r"no file /.*b\.h5\. Did you mean 'a\.h5'"),
        ("*.hdf", "labels", {}, MissingFileError, r"No file matches /.*\*\.hdf"),
        (".", "labels", {}, InputError, "is a folder"),
        ([], "labels", {}, InputError, "paths is empty"),
        (None, "labels", {}, InputError, "got None"),
        ("notes.txt", "labels", {}, InputError, r"notes\.txt as an HDF5 file"),
        ("a.h5", "lables", {}, InputError, "'lables'. Did you mean 'labels'.*'scans/images'"),
        ("a.h5", "labels/x/y", {}, InputError, "no dataset 'labels/x/y'"),
        ("a.h5", "scans", {}, InputError, "is a group.*'scans/images'"),
        ("a.h5", "version", {}, InputError, "'version'.*scalar"),
        ("a.h5", "broken", {}, InputError, r"leads nowhere.*gone\.h5"),
        ("a.h5", ["labels", "few"], {}, InputError, "'labels' has 40, 'few' has 2"),
        ("a.h5", {}, {}, InputError, "got {}"),
        ("a.h5", {"x": 1}, {}, InputError, "got {'x': 1}"),
        ("a.h5", "labels", {"transform": "flip"}, InputError, "got 'flip'"),
        *(
            ("a.h5", "labels", {"cache_bytes": size}, InputError, f"got {size!r}")
            for size in (-1, "lots", None, True, float("nan"), float("inf"))
        ),
    ],
)
def test_bad_input(path, monkeypatch, paths, fields, options, error, message):
    monkeypatch.chdir(path.parent)
    (path.parent / "notes.txt").write_text("not HDF5")
    with h5py.File(path, "a") as file:
        file["few"], file["broken"] = [1, 2], h5py.ExternalLink("gone.h5", "x")
    with pytest.raises(error, match=message):
        HDF5Dataset(paths, fields, **options)


def test_bad_indices(path):
    dataset = HDF5Dataset(path, "labels")
    for index in (1.5, "labels", slice(2)):
        with pytest.raises(TypeError, match="indexed by integers"):
            dataset[index]
    with pytest.raises(IndexError):
        dataset[10**30]
    assert dataset.__getitems__([]) == []


@STORAGE
def test_a_transform_may_change_its_item_in_place(tmp_path, storage):
    def bump(item):
        item["x"] += 1
        return item["x"][1]

    path = write(tmp_path / "a.h5", **storage)
    dataset = HDF5Dataset(path, {"x": "scans/images"}, transform=bump)
    assert dataset.__getitems__([3, 3, 5]) == [4, 4, 6] and dataset[3] == 4
    assert dataset._read_batch(np.array([3])) is None


class Doubled(HDF5Dataset):
    def __init__(self, path, factor=2):
        super().__init__(path, "labels")
        self.factor = factor

    def __getitem__(self, index):
        return {"labels": super().__getitem__(index)["labels"] * self.factor}


class Reversed(HDF5Dataset):
    def __getitems__(self, indices):
        return super().__getitems__(indices)[::-1]


def test_overrides_are_honoured(path):
    doubled = pickle.loads(pickle.dumps(Doubled(path)))
    for dataset, wanted in ((doubled, [0, 2, 4]), (Reversed(path, "labels"), [2, 1, 0])):
        assert next(iter(SafeDataLoader(dataset, batch_size=3)))["labels"].tolist() == wanted


def test_a_pickle_is_plain_data_under_public_names(tmp_path):
    dataset = HDF5Dataset(write(tmp_path / "a.h5", **GZIP), ["labels", "scans/images"])
    data = pickle.dumps(dataset)
    words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    modules = {word for word in words if re.fullmatch(r"(tango|numpy|h5py)[\w.]*", word)}
    assert modules == {"tango_safeloader", "tango_safeloader.handles"}
    assert labels(pickle.loads(data)) == labels(copy.deepcopy(dataset)) == labels(dataset)
    assert pickle.dumps(dataset) == data  # Reading left no trace.


def test_a_later_format_is_refused(path):
    state = HDF5Dataset(path, "labels").__getstate__()
    text, *files = state["_hdf5"]
    state["_hdf5"] = (json.dumps({**json.loads(text), "format": 4}), *files)
    with pytest.raises(HandleError, match="Upgrade"):
        HDF5Dataset.__new__(HDF5Dataset).__setstate__(state)


def test_the_hash_follows_the_file(path):
    before = det_hash(HDF5Dataset(path, "labels"))
    assert det_hash(HDF5Dataset([str(path)], {"labels": "".join(["lab", "els"])})) == before
    assert det_hash(HDF5Dataset(write(path, first=1), "labels")) != before


@STORAGE
def test_the_file_can_be_written_after_construction_and_after_close(tmp_path, storage):
    path = write(tmp_path / "a.h5", **storage)
    dataset = HDF5Dataset(path, {"x": "scans/images"})
    for value in (7, 8):
        with h5py.File(path, "r+") as file:
            file["scans/images"][0] = value
        assert dataset._read_batch(np.array([0]))["x"][0, 0] == value
        dataset.close()


@STORAGE
@pytest.mark.slow
def test_a_file_with_a_writer(tmp_path, storage):
    path = write(tmp_path / "a.h5", **storage)
    with h5py.File(path, "r+") as file:
        dataset = HDF5Dataset(file, {"x": "scans/images"})
        for value, workers in ((7, 0), (8, 0), (9, 2)):
            file["scans/images"][:] = value
            loader = SafeDataLoader(dataset, batch_size=20, num_workers=workers)
            assert [batch["x"].unique().tolist() for batch in loader] == [[value]] * 2
        assert dataset._hdf5.sources.open(0).source() is None
    dataset.close()
    if not storage:  # With the writer gone, it is fast again.
        assert dataset._hdf5.selector.select(np.array([0]))["x"][0, 0] == 9


def corrupt(path):
    with open(path, "r+b") as raw:
        raw.write(bytes(os.path.getsize(path)))


@STORAGE
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (os.remove, "No such file"),
        (lambda path: os.replace(write(path.with_name("new.h5"), first=1), path), "replaced"),
        (lambda path: os.truncate(path, 3000), "truncated"),
        (corrupt, "HDF5 file"),
    ],
    ids=["deleted", "replaced", "truncated", "corrupt"],
)
@pytest.mark.slow
def test_a_file_that_is_lost_between_epochs(tmp_path, storage, workers, damage, message):
    path = write(tmp_path / "a.h5", **storage)
    options = dict(batch_size=8, num_workers=workers, persistent_workers=True)
    loader = SafeDataLoader(HDF5Dataset(path, "scans/images"), **options)
    assert len(list(loader)) == 5
    damage(path)
    fresh = SafeDataLoader(loader.dataset, **options)
    for again in (loader, fresh):  # With the file open and mapped, and before opening it.
        with pytest.raises((HandleError, UnpicklableError), match=message) as caught:
            list(again)
        assert str(path) in str(caught.value)


def test_a_dataset_that_changed_shape_is_refused(path):
    dataset = HDF5Dataset(path, "labels")
    with h5py.File(path, "r+") as file:
        del file["labels"]
        file["labels"] = np.zeros((400, 2))
    with pytest.raises(HandleError, match=r"'labels'.*another shape"):
        dataset[0]


def test_files_behind(tmp_path):
    def at(name):
        return str(tmp_path / name)

    with h5py.File(at("stored.h5"), "w") as file:
        file.create_dataset("x", data=[1, 2], external=at("raw.bin"))
    with h5py.File(at("virtual.h5"), "w") as file:
        layout = h5py.VirtualLayout((2,), "i8")
        layout[:] = h5py.VirtualSource("stored.h5", "x", (2,))
        file.create_virtual_dataset("group/x", layout)
    with h5py.File(at("hop.h5"), "w") as file:
        file["group"] = h5py.ExternalLink("virtual.h5", "group")
    with h5py.File(at("top.h5"), "w") as file:
        file["far"] = h5py.ExternalLink("hop.h5", "group")
        file["alias"], file["own"] = h5py.SoftLink("/far/x"), [1, 2]
    everything = [at(name) for name in ("top.h5", "hop.h5", "virtual.h5", "stored.h5", "raw.bin")]
    assert files_behind(at("top.h5"), ["own", "alias"]) == everything
    assert files_behind(at("top.h5"), ["own"]) == everything[:1]
    with pytest.raises(InputError, match="Did you mean 'own'"):
        files_behind(at("top.h5"), ["owns"])
    for name in everything[:-1]:
        h5py.File(name, "r+").close()  # None was left open.


def test_blocks_follow_the_heaviest_chunks_of_each_file(tmp_path):
    paths = [write(tmp_path / "a.h5", rows=20, **GZIP), write(tmp_path / "b.h5", rows=300)]
    starts = HDF5Dataset(paths, ["labels", "scans/images"])._block_starts()
    assert starts.tolist() == [0, 8, 16, 20, 276]


def test_advice_is_given_only_where_shuffling_is_slow(tmp_path):
    def advice(rows, cache_bytes):
        path = write(tmp_path / f"{rows}-{cache_bytes}.h5", chunks=(rows, 512), compression=1)
        return HDF5Dataset(path, "scans/images", cache_bytes=cache_bytes)._shuffle_advice()

    assert advice(1, 0) is None and advice(20, "auto") is None
    for text in (advice(20, 0), advice(20, 100_000)):
        for part in ("scans/images", "BlockShuffleSampler", "cache_bytes", "chunks=(1, 512)"):
            assert part in text


@pytest.mark.filterwarnings("error:Shuffled reads")
def test_shuffling_more_files_than_stay_open_is_warned_of(tmp_path):
    paths = [write(tmp_path / f"{number}.h5", rows=2) for number in range(file_bound() + 1)]
    dataset = HDF5Dataset(paths, "labels")
    iter(SafeDataLoader(HDF5Dataset(paths[1:], "labels"), shuffle=True))
    iter(SafeDataLoader(Subset(dataset, range(2, len(dataset))), shuffle=True))
    iter(SafeDataLoader(dataset, sampler=BlockShuffleSampler(dataset)))
    for rows in (dataset, Subset(dataset, range(1, len(dataset)))):
        with pytest.warns(SafeLoaderWarning, match=f"{len(paths)} HDF5 files will be slow"):
            iter(SafeDataLoader(rows, shuffle=True))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_thousands_of_files_under_a_low_descriptor_limit(project, tmp_path):
    with h5py.File(tmp_path / "model", "w") as file:
        # A filter makes it use the cache, and this one leaves a single number's bytes as they are.
        file.create_dataset("number", data=np.array([0x1122334455667788]), shuffle=True)
    model = (tmp_path / "model").read_bytes()
    for number in range(5000):
        own = model.replace(np.int64(0x1122334455667788).tobytes(), np.int64(number).tobytes())
        (tmp_path / f"{number:04}.h5").write_bytes(own)
    project.script("many_files.py")
