"""HDF5Dataset and safeloader::hdf5 over a server on loopback."""

import gc
import os
import pickle
import sys
import threading
import time
import zipfile

import h5py
import numpy as np
import pytest
import torch
from harness import CLEAN, ref
from tango import Step
from tango.common.exceptions import ConfigurationError
from tango.workspaces import LocalWorkspace

from benchmarks.simulated.object_store import served
from tango_safeloader import HDF5Dataset, SafeDataLoader, SafeLoaderStep
from tango_safeloader._hdf5.io.remote import credentials, disk_cache, http_ranges, urls

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the server is forked")

X = np.arange(400 * 2048, dtype="f4").reshape(400, 2048)
SECRET = "open-sesame"


def write(path, first=0):
    with h5py.File(path, "w") as file:
        file["x"], file["y"] = X + first, np.arange(400) % 2
        file.create_dataset("packed", data=X + first, chunks=(4, 512), compression="gzip")
        file["names"] = [f"row {row}" for row in range(400)]
        file["far"] = h5py.ExternalLink("other.h5", "/")
        file.attrs["site"] = "north"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "_PAUSES", (0, 0, 0))
    (folder := tmp_path / "served" / "bucket").mkdir(parents=True)
    write(folder / "a.h5")
    return folder


@pytest.fixture
def server(folder):
    with served(folder.parent, 0.002) as (url, controls):
        yield f"{url}/bucket", controls


def column(dataset, key="x", **options):
    return torch.cat([batch[key] for batch in SafeDataLoader(dataset, 32, **options)]).numpy()


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "start_method": CLEAN}], ids=str
)
@pytest.mark.slow
def test_values_are_the_files_and_a_second_run_asks_for_no_data(server, options):
    url, controls = server
    fields = {"x": "x", "packed": "packed", "name": "names", "site": {"attr": "site"}}

    def check():
        dataset = HDF5Dataset(
            f"{url}/a.h5", fields, where={"name": "y", "equals": 1}, cache_bytes=0
        )
        for key in ("x", "packed"):
            assert (column(dataset, key, **options) == X[1::2]).all()
        assert [pickle.loads(pickle.dumps(dataset))[3][key] for key in ("name", "site")] == [
            b"row 7",
            "north",
        ]
        dataset.close()

    check()
    reads = controls.reads
    check()
    assert controls.reads == reads and controls.most_at_once > 8


def test_only_what_is_wanted_is_read(server):
    url, controls = server
    dataset = HDF5Dataset(f"{url}/a.h5", "x")
    before = controls.bytes
    assert (column(dataset, sampler=range(5, 400, 20)) == X[5::20]).all()
    assert controls.bytes - before <= 20 * (8192 + 4096)


@pytest.mark.slow
def test_globs_lists_and_other_drivers(server, folder, tmp_path):
    write(folder / "b.h5", first=1)
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        for name in ("a.h5", "b.h5"):
            archive.write(folder / name, name)
    url, fields = server[0], {"x": "x", "file": {"origin": "file"}}
    listed = [f"{url}/a.h5", folder / "b.h5", f"{url}/a.h5"]
    for paths in (
        f"{url}/*.h5",
        listed,
        f"file://{folder}/*.h5",
        f"zip://*.h5::{tmp_path}/both.zip",
    ):
        dataset = HDF5Dataset(paths, fields)
        assert (column(dataset, num_workers=2) == np.concatenate([X, X + 1])).all()
    assert HDF5Dataset(f"{url}/*.h5", fields)[400]["file"] == "b.h5"


@pytest.mark.slow
def test_failures_and_silence_are_tried_again_and_then_name_the_url(server, monkeypatch):
    url, controls = server
    monkeypatch.setattr(http_ranges, "_SILENT_SECONDS", 0.5)
    controls.failures_to_come = 2
    dataset = HDF5Dataset(f"{url}/a.h5", "x")
    controls.failures_to_come, controls.silences_to_come = 2, 1
    assert (dataset[100]["x"] == X[100]).all()
    controls.failures_to_come = 100
    with pytest.raises(OSError, match=f"{url}/a.h5, in 4 attempts.*503"):
        dataset[200]
    controls.failures_to_come = 0
    assert (dataset[200]["x"] == X[200]).all()


@pytest.mark.parametrize(
    ("path", "field", "control", "message"),
    [
        ("{url}/b.h5", "x", None, r"There is no object http://.*/b\.h5"),
        ("{url}/*.nc", "x", None, "No object matches"),
        ("{url}/a.h5", "x", "ignores_ranges", "does not give the ranges"),
        ("{url}/a.h5", "x", "hides_version", "a change to it could not be noticed"),
        ("{url}/text.h5", "x", None, r"text\.h5 as an HDF5 file"),
        ("{url}/a.h5", "xx", None, "has no dataset 'xx'"),
        ("{url}/a.h5", "far/x", None, "not followed from a URL"),
        ("nosuch://bucket/a.h5", "x", None, "nosuch.*Install fsspec's driver"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_read_is_named(server, folder, path, field, control, message):
    (folder / "text.h5").write_text("Not found, but with the status 200. " * 1000)
    if control:
        setattr(server[1], control, 1)
    with pytest.raises(ConfigurationError, match=message):
        HDF5Dataset(path.format(url=server[0]), field)


def step_over(url, **keys):
    return Step.by_name("safeloader::hdf5")(path=url, fields=["x"], **keys)


def test_an_object_that_changes_is_an_error_and_then_has_a_new_id_and_its_new_data(server, folder):
    url, controls = f"{server[0]}/a.h5", server[1]
    dataset, first_id = HDF5Dataset(url, "x"), step_over(url).unique_id
    stored = pickle.dumps(dataset)
    assert step_over(url).unique_id == first_id and controls.bytes < 100_000
    assert (dataset[10]["x"] == X[10]).all()
    time.sleep(0.02)
    write(folder / "a.h5", first=1)
    with pytest.raises(OSError, match=r"a\.h5 has changed"):
        dataset[300]
    assert step_over(url).unique_id != first_id
    assert (HDF5Dataset(url, "x")[10]["x"] == X[10] + 1).all()
    dataset.close()
    with pytest.raises(OSError, match=r"a\.h5 has changed"):
        pickle.loads(stored)[10]


def test_garbage_that_is_collected_on_another_thread_does_not_stop_hdf5(
    server, folder, monkeypatch
):
    def read_after_collecting(*arguments, stock=urls.read):
        if garbage:
            cycle = [garbage.pop()]
            cycle.append(cycle)
            del cycle
            (collector := threading.Thread(target=gc.collect)).start()
            collector.join()
        return stock(*arguments)

    garbage = [h5py.File(folder / "a.h5")]
    monkeypatch.setattr(urls, "read", read_after_collecting)
    assert len(HDF5Dataset(f"{server[0]}/a.h5", "x")) == 400 and not garbage


@pytest.mark.parametrize(
    "command", [["inspect"], ["profile", "--workers", "0", "--seconds", "0.1"]]
)
def test_commands_take_a_url_and_show_none_of_its_credentials(project, server, command):
    url = server[0].replace("://", "://me:hunter22@") + "/a.h5?token=hunter33"
    output = project.run("tango-safeloader", *command, url)
    assert "a.h5" in output and "400" in output and "hunter" not in output


def cached_bytes(tmp_path):
    return sum(path.stat().st_blocks * 512 for path in (tmp_path / "remote cache").iterdir())


def test_the_cache_keeps_to_its_bound_and_throws_out_what_is_not_in_use(
    server, folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("TANGO_SAFELOADER_CACHE_BYTES", "2e6")
    write(folder / "b.h5", first=1)
    for first, name in enumerate("ab"):
        dataset = HDF5Dataset(f"{server[0]}/{name}.h5", "x")
        assert (column(dataset) == X + first).all()
        dataset.close()
        assert 1e6 < cached_bytes(tmp_path) <= 2.2e6
        disk_cache._room.clear()
    assert len(os.listdir(tmp_path / "remote cache")) == 1


def test_a_write_that_fails_or_is_cut_off_leaves_nothing_that_is_believed(server, monkeypatch):
    def half_a_write(descriptor, data, offset):
        stock(descriptor, b"\xff" * (len(data) // 2), offset)
        raise OSError(28, "No space left on device")

    stock, dataset = os.pwrite, HDF5Dataset(f"{server[0]}/a.h5", "x")
    with monkeypatch.context() as full:
        full.setattr(os, "pwrite", half_a_write)
        assert (column(dataset) == X).all()
    dataset.close()
    assert (column(dataset) == X).all()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host/a.h5", "https://host/a.h5"),
        ("https://host/a.h5?X-Amz-Signature=1&X-Amz-Date=2", "https://host/a.h5"),
        ("https://host/a.h5?sv=1&se=2&sig=3", "https://host/a.h5"),
        ("zip://a.h5::sftp://me:pw@host/b.zip", "zip://a.h5::sftp://host/b.zip"),
        ("abfs://box/a.h5?sig=secret", "abfs://box/a.h5"),
        ("ftp://me:p/w@host/a.h5", "ftp://host/a.h5"),
        ("http://host:80/a@b.h5", "http://host:80/a@b.h5"),
        ("s3://bucket/a?.h5", "s3://bucket/a?.h5"),
    ],
)
def test_the_public_form_of_a_url(url, shown):
    assert credentials.public(url) == shown == credentials.public(shown)


def test_a_query_that_chooses_the_object_tells_urls_apart_and_is_not_shown():
    first, second = (credentials.public(f"https://host/get?shard=file{n}&token=t") for n in (1, 2))
    assert first != second and "file1" not in first


@pytest.mark.parametrize("by", ["header", "query"])
def test_credentials_reach_workers_and_nothing_that_is_kept(project, folder, by):
    def data(url, secret=SECRET):
        keys = {"storage_options": {"headers": {"X-Key": secret}}} if by == "header" else {}
        path = f"{url}/bucket/a.h5" + ("" if keys else f"?token={secret}")
        return {"type": "safeloader::hdf5", "path": path, "fields": ["x", "y"], **keys}

    train = {
        "type": "safeloader::train",
        "dataset_dict": ref("data"),
        "model": {"type": "tango_safeloader.demo.Classifier", "classes": 2},
        "train_dataloader": {"batch_size": 50},
        "training_engine": {"optimizer": {"type": "torch::SGD", "lr": 0}},
        "train_epochs": 1,
        "num_workers": 1,
        "worker_options": {"start_method": CLEAN},
    }
    with served(folder.parent, password=SECRET) as (url, _):
        config = project.config(data=data(url), train=train)
        flags = ("run", config, "-i", "tango_safeloader", "-w", "space")
        output = project.run("tango", "--log-level", "debug", *flags)
        one, other = (Step.from_params(data(url, SECRET + more)) for more in ("", "-renewed"))
        assert one.unique_id == other.unique_id
        pickled = pickle.dumps(one.result())
        with pytest.raises(ConfigurationError, match="403") as refused:
            Step.from_params(data(url, "wrong-secret"))
    assert "Finished run" in output and SECRET not in output
    assert "wrong-secret" not in str(refused.value) and SECRET.encode() not in pickled
    files = [path for path in (project.folder / "space").rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


def test_a_users_own_step_stores_no_credentials(tmp_path):
    @Step.register("count_at_a_url")
    class Count(SafeLoaderStep):
        def run(self, path: str, storage_options: dict) -> int:
            return 1

    keys = {"path": f"http://me:{SECRET}@127.0.0.1/a.h5", "storage_options": {"key": SECRET}}
    step = Step.from_params({"type": "count_at_a_url", **keys})
    step.result(workspace := LocalWorkspace(tmp_path / "space"))
    stored = workspace.step_info(step).config
    assert (stored["path"], stored["storage_options"]) == ("http://127.0.0.1/a.h5", "***")
