"""Code written for h5py does the same in a worker, where h5py reads through ``storage``.

Each scenario is a function of a path. It is run with plain h5py, and twice in workers: the second
time, all that the first found out comes from the catalog.
"""

import itertools
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
from h5py import File
from h5py.h5f import OBJ_FILE
from harness import CLEAN

from tango_safeloader import SafeDataLoader, lazy
from tango_safeloader._hdf5 import catalog
from tango_safeloader._hdf5.io import file_version, open_files
from tango_safeloader._util.errors import HandleError
from tests.storage.random_files import outcome

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

ROWS = np.arange(4000, dtype="f4").reshape(40, 100)


def write(path, first=0, **options):
    with h5py.File(path, "w", **options) as file:
        if first:
            file["moves the others"] = np.zeros(first)
        file["x"] = ROWS + first
        file.create_dataset("packed", data=ROWS + first, chunks=(8, 50), compression="gzip")
        group = file.create_group("g", track_order=True)
        group.update({"z": 1.5, "é": "text", "a/b": [1, 2], "empty": h5py.Empty("f4")})
        group.attrs.update(unit="m", scale=np.array([1, 2], ">i2"), link=file["x"].ref)
        file["labels"] = [f"label {first + row}" for row in range(40)]
        file["table"] = np.array([(1, 2.5), (3, 4.5)], [("n", "i2"), ("v", "f8")])
        file.create_dataset("kinds", data=[0, 1], dtype=h5py.enum_dtype({"a": 0, "b": 1}, "i1"))
        file["limits"] = [1e300, -1e300, 3.4028235e38, 1e-50, 0.1, np.inf, 2**24 + 1]
        file["whole"] = np.array([-(2**31), 2**31 - 1, 2**24 + 1, 300], "i4")
        file["kind"], file.attrs["version"] = np.dtype("i4"), 3 + first
        file["alias"], file["dangling"] = h5py.SoftLink("/g/a"), h5py.SoftLink("/nowhere")
        file["far"] = h5py.ExternalLink("other.h5", "/")
        file["back"] = h5py.ExternalLink(os.path.basename(path), "/g")
    settle()
    return path


def settle():
    """A file that has only just changed is left to h5py."""
    time.sleep(0.03)


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["y"] = [7, 8]
    return str(write(tmp_path / "data.h5"))


class Calls:
    def __init__(self, *calls):
        self.calls = calls

    def __len__(self):
        return len(self.calls)

    def __getitem__(self, index):
        return self.calls[index]()


def first(items):
    return items[0]


def loader_of(*calls, **options):
    return SafeDataLoader(Calls(*calls), collate_fn=first, **{"num_workers": 1, **options})


def in_worker(function, *args, **options):
    return next(iter(loader_of(partial(function, *args), **options)))


def outcomes(*questions):
    return [outcome(question) for question in questions]


def open_in_hdf5():
    """The files that HDF5 has open, but for those that earlier tests left to this process."""
    return len({file.id for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)} - LEFT_OPEN)


LEFT_OPEN = set()


@pytest.fixture(autouse=True)
def note_files_left_open():
    LEFT_OPEN.update(file.id for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE))


def names(path):
    odd = ["x", "/x", "./x", "x/", "g//a", "g/a/b", "g/é", b"g", "", ".", "/", "..", "x/y", "no/y"]
    odd += ["alias", "alias/b", "dangling", "far", "far/y", "far/no", "kind", "g/empty", 1, "g/."]
    odd += [np.str_("g/a"), np.str_("no"), np.bytes_(b"x"), "g/é".encode(), b""]
    odd += ["back", "back/z"]
    with File(path) as file:
        return [
            outcomes(
                lambda: name in group,  # noqa: B023
                lambda: type(group[name]),  # noqa: B023
                lambda: type(group.get(name, 5)),  # noqa: B023
                lambda: group.get(name, getclass=True),  # noqa: B023
                lambda: group[name].name,  # noqa: B023
                lambda: len(group[name]),  # noqa: B023
                lambda: group[name][()],  # noqa: B023
            )
            for group in (file, file["g"], file["alias"], file["g\0ignored"])
            for name in [*odd, "a", "z", "b"]
        ]


def structure(path):
    with File(Path(path), mode="r") as file:
        group, visited = file["g"], []
        file.visititems(lambda name, member: visited.append((name, type(member))))
        return outcomes(
            lambda: (list(file), list(group.keys()), len(group), list(reversed(group)), visited),
            lambda: [(name, type(member)) for name, member in file.items()],
            lambda: (type(file), isinstance(file, h5py.Group), repr(file), repr(file["x"])),
            lambda: (file.filename, file.mode, file.driver, file.id.valid, bool(group)),
            lambda: (file["g/a"] == file["alias"], file["x"] == file["packed"], group.file == file),
            lambda: (file["x"].parent.name, len({file["x"], file["/x"]})),
            lambda: (list(group.attrs), group.attrs.get("no"), group.attrs["unit"]),
            lambda: group.attrs["scale"],
            lambda: group.attrs["scale"],
            lambda: file[group.attrs["link"]][3],
            lambda: list(file.attrs.items()),
            lambda: file.attrs[""],
            lambda: (file["packed"].compression, file["packed"].maxshape, file["x"].fillvalue),
            lambda: (group["é"].asstr()[()], group["empty"].shape, file["kind"].dtype),
            lambda: file["x"].astype("i1")[2],
            lambda: (file["table"]["v"], file["table"].fields("n")[1]),
            lambda: (np.array(file["x"], "f8"), np.sum(file["packed"]), np.array(group["z"])),
            lambda: file["x"].read_direct(out := np.zeros(100), np.s_[1]) or out,
            lambda: file["x"][file["x"].regionref[1:3, 2]],
            lambda: file["x"].no_such_thing,
            lambda: file["x"].__setitem__(0, 1),
            lambda: file.create_group("new"),
        )


def changed_enum(path):
    with File(path) as file:
        for dtype in (file["kinds"].dtype, file["kinds"][:].dtype, file["kinds"].dtype):
            h5py.check_enum_dtype(dtype)["dog"] = 2
    with File(path) as file:
        return [h5py.check_enum_dtype(x.dtype) for x in (file["kinds"], file["kinds"][:])]


def byte_order_marks(path):
    with File(path) as file:
        read = [(x, x[0], x[2:4, :3], np.array(x)) for x in (file["x"], file["packed"])]
        return [each.dtype.byteorder for group in read for each in group]


def after_closing_the_file_object(path):
    with open(path, "rb") as raw:
        file = File(raw, "r")
        rows = file["x"]
    seen = outcome(rows.__getitem__, 0)
    file.close()
    return seen


def conversions(path):
    with File(path) as file:
        pairs = itertools.product(
            ("x", "limits", "whole"), ("f2", "f4", "f8", "i1", "u2", "i8", ">f4")
        )
        return [outcome(np.array, file[name], dtype) for name, dtype in pairs]


def renamed_fields(path):
    with File(path) as file:
        file["table"][:].dtype.names = ("a", "b")
        return file["table"][:].dtype.names, file["table"].dtype.names


def after_close(path):
    seen = []
    for use in (lambda x: None, lambda x: (x[0], x.shape, x.dtype), lambda x: (x.name, x[0])):
        with File(path) as file:
            x, group, attributes = file["x"], file["g"], file["g"].attrs
            use(x)
        seen += [bool(file), bool(x), bool(group), repr(file), repr(x), file.id.valid]
        for function, *args in [
            *((x.__getitem__, 0), (getattr, x, "shape"), (getattr, x, "dtype"), (len, x)),
            *((file.__getitem__, "x"), (group.get, "z"), (group.__contains__, "z"), (list, group)),
            *((attributes.__getitem__, "unit"), (getattr, file, "attrs"), (file.close,)),
            *((getattr, file, name) for name in ("name", "filename", "mode")),
            *((getattr, each, "name") for each in (x, group)),
        ]:
            seen.append(outcome(function, *args))
    one, other = File(path), File(path)
    x = one["x"]
    x.file.close()
    return seen, bool(one), bool(x), outcome(other["x"].__getitem__, 1)


def closed_by_identifier(path):
    seen = []
    for close in (lambda file: file.id.close(), lambda file: File(file.id).close()):
        file = File(path)
        x = file["x"]
        seen += [x.name, file.name, x.id.close(), x.name, bool(x), close(file), bool(file)]
        seen += [outcome(getattr, file, name) for name in ("name", "filename", "mode")]
    return seen


def after_closing_the_file_with_the_link(path):
    with File(path) as file:
        z = file["back/z"]
    return outcomes(lambda: (bool(z), z.name, z[()]))


def name_once_the_file_has_gone(path):
    shutil.copy(path, copy := f"{path}.copy")
    settle()
    with File(copy) as file:
        x = file["x"]
        return x.name, os.remove(copy), x.name, file.filename


class WithDots(File):
    def __init__(self, path):
        super().__init__(path, "r", rdcc_nbytes=1 << 22)
        self.closings = 0

    def __getattr__(self, name):
        return self[name]

    def __getitem__(self, name):
        return super().__getitem__(name.lower())

    def close(self):
        self.closings += 1
        super().close()


def subclass(path):
    with WithDots(path) as file:
        seen = outcomes(lambda: (type(file), file.X[2], file["G"]["z"][()], file.filename))
    return seen, file.closings


def ways_to_open(path):
    def read(*args, **options):
        with File(*args, **options) as file:
            return file["x"][1], file["packed"][9, :3], file.swmr_mode, file.libver, file.driver

    def through(opener):
        with opener(path, "rb") as source:
            return read(source, "r")

    def elsewhere():
        before = os.getcwd()
        os.chdir(os.path.dirname(path))
        with File("data.h5") as file:
            os.chdir(before)
            return file["x"][1], file["packed"].compression

    import fsspec

    return outcomes(
        *(partial(read, name) for name in (path.encode(), path + "x", __file__, "/", None, "\0")),
        *(partial(read, path, "r", driver) for driver in ("core", "stdio")),
        *(partial(read, path, libver=version) for version in ("latest", "newest")),
        partial(read, path, swmr=True, libver="latest"),
        partial(read, path, locking=False),
        partial(read, path, no_such_option=1),
        partial(read, path, "rb"),
        partial(through, open),
        partial(through, fsspec.open),
        elsewhere,
    )


def writing_to_what_is_being_read(path):
    with File(path) as file:
        refused = outcomes(lambda: File(path, "w"), lambda: File(path, "r+"))
        return refused, outcome(file["x"].__getitem__, 39)


def threads(path):
    def read(row):
        with File(path) as file:
            return float(file["x"][row % 40, 1] + file["packed"][row % 40, 2])

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(read, range(200)))


SCENARIOS = [
    *(names, structure, renamed_fields, after_close, subclass, ways_to_open),
    *(closed_by_identifier, after_closing_the_file_with_the_link, name_once_the_file_has_gone),
    *(writing_to_what_is_being_read, threads, changed_enum, byte_order_marks),
    *(after_closing_the_file_object, conversions),
]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_a_worker_sees_what_h5py_gives(path, scenario):
    loader = loader_of(partial(scenario, path))
    got = [*loader, *loader]
    assert got == [scenario(path)] * 2


def common_reads(file):
    group = file["g"]
    return outcomes(
        lambda: (file["x"][3], file["x"][2:5, ::7], file["packed"][[1, 20], 40:60], group["z"][()]),
        lambda: (file[np.str_("x")][3], file[b"g"].get(np.bytes_(b"z"))[()], b"x" in file),
        lambda: (file["x"].shape, file["x"].dtype, len(file["packed"]), np.array(group["a/b"])),
        lambda: (list(group.keys()), len(file), "z" in group, "no/y" in file, file.get("no")),
        lambda: (group["é"][()], group.attrs["unit"], dict(file.attrs), group.attrs.get("no")),
    )


def opened_by(opener, path):
    before = open_in_hdf5()
    with opener(path) as file:
        return common_reads(file), open_in_hdf5() - before


def by_numpy_text(path):
    return File(np.str_(path))


def over_fsspec(path):
    import fsspec

    return File(fsspec.filesystem("file").open(path, "rb"), "r")


@pytest.mark.parametrize(
    "opener",
    [File, partial(File, mode="r", swmr=True, libver="latest"), over_fsspec, by_numpy_text],
)
@pytest.mark.slow
def test_a_later_epoch_does_not_even_open_the_file_in_hdf5(path, opener):
    loader = loader_of(partial(opened_by, opener, path))
    (early, opened_early), (late, opened_late) = [*loader, *loader]
    with File(path) as file:
        assert early == late == common_reads(file)
    assert opened_early and not opened_late


def names_of_things(path):
    os.chdir(os.path.dirname(path))
    before = open_in_hdf5()
    with File(path) as other, File(Path("data.h5")) as file:
        os.chdir("/")
        x, names = file["x"], ("/", ".", "g//a/", "alias/b", "g/é")
        seen = other.filename, file.filename, x.file.filename, file.mode, file.name, x.parent.name
        return seen, [file[name].name for name in names], open_in_hdf5() - before


def test_names_are_given_without_opening_the_file_in_hdf5(path):
    loader = loader_of(partial(names_of_things, path))
    early, late = [*loader, *loader]
    assert early[:2] == late[:2] == in_worker(names_of_things, path, fast_hdf5=False)[:2]
    assert late[0][:3] == (path, "data.h5", "data.h5") and not late[2]


def arrays_in_scalars(path):
    with File(path) as file:
        return [outcome(file[name].__getitem__, ()) for name in ("fixed", "ragged") * 2]


def test_changing_the_array_of_a_scalar_dataset_changes_no_later_read(tmp_path):
    with File(path := tmp_path / "scalars.h5", "w") as file:
        for name, dtype in [("fixed", np.dtype(("i4", 3))), ("ragged", h5py.vlen_dtype("i4"))]:
            file.create_dataset(name, (), dtype)[()] = np.int32([1, 2, 3])
    settle()
    assert in_worker(arrays_in_scalars, path) == arrays_in_scalars(path)


def each_read_whole(path):
    with File(path) as file:
        return {name: outcome(file[name].__getitem__, ()) for name in file}


def test_scalar_text_of_every_kind(tmp_path):
    padded = h5py.h5t.C_S1.copy()
    padded.set_size(6)
    padded.set_strpad(h5py.h5t.STR_SPACEPAD)
    with File(path := tmp_path / "text.h5", "w") as file:
        file.update(empty="", utf8="é", ascii=b"\xff", long="x" * 100_000)
        file.create_dataset("unwritten", (), h5py.string_dtype())
        file.create_dataset("unwritten and fixed", (), h5py.string_dtype(length=3))
        scalar = h5py.h5s.create(h5py.h5s.SCALAR)
        dataset = h5py.h5d.create(file.id, b"padded", padded, scalar)
        dataset.write(scalar, scalar, np.array(b"ab    "), padded)
        assert file["padded"][()] == b"ab"
    settle()
    loader = loader_of(partial(each_read_whole, path))
    assert [*loader, *loader] == [each_read_whole(path)] * 2


def test_a_small_dataset_that_hdf5_cannot_decode_is_named(tmp_path):
    with File(path := tmp_path / "lzf.h5", "w") as file:
        dataset = file.create_dataset("x", (4, 100), "f4", chunks=(4, 100), compression="lzf")
        dataset.id.write_direct_chunk((0, 0), b"\xff" * 20)
    settle()
    with pytest.raises(OSError, match=r"dataset '/x' in .*lzf\.h5"):
        in_worker(read_whole, path, "x")


def read_whole(path, name):
    with File(path) as file:
        return file[name][()]


def refreshed_rows(path, held=None):
    file, rows = held or File(path, "r", swmr=True), []
    packed = file["packed"]
    for row in range(0, 40, 8):
        packed.refresh()
        rows.append(float(packed[row, 1]))
    file.close()
    return rows


def test_refreshing_a_dataset_that_has_no_writer(path):
    wanted = ROWS[::8, 1].tolist()
    assert in_worker(refreshed_rows, path) == wanted
    settle_as_new(path)
    assert in_worker(refreshed_rows, path, lazy(File, path)) == wanted


def settle_as_new(*paths):
    """So that nothing that was learnt of these files holds any longer."""
    for path in paths:
        os.utime(path)
    settle()


def held_reads(file, dataset):
    mapped = [
        type(obj._stored[0].entry("/x")) is np.ndarray for obj in (file, dataset) if obj._stored
    ]
    return common_reads(file), dataset[1].tolist(), sum(mapped)


@pytest.mark.parametrize("method", ["auto", "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_held_objects_read_through_storage(path, method):
    with File(path) as file:
        got = in_worker(held_reads, file, file["x"], start_method=method)
        assert got == (common_reads(file), ROWS[1].tolist(), 2)


def is_patched():
    return hasattr(h5py.Dataset, "_stored")


def test_only_workers_are_patched_and_not_when_it_is_turned_off(path):
    assert in_worker(is_patched) and not is_patched()
    assert not in_worker(is_patched, fast_hdf5=False)
    with File(path) as file:
        assert in_worker(common_reads, file, fast_hdf5=False) == common_reads(file)


def private_parts(path):
    with File(path) as file, File(path, driver="core") as stock:
        return [
            (name, type(getattr(file[member], name)), type(value))
            for member in ("x", "g")
            for name, value in vars(stock[member]).items()
        ]


def test_every_private_part_of_h5pys_objects_is_made_on_demand(path):
    parts = in_worker(private_parts, path)
    assert {"_id", "_cache_props"} <= {name for name, *_ in parts}
    assert [name for name, ours, theirs in parts if ours is not theirs] == []


def rewrite(path):
    other = write(path + ".new", first=100)
    Path(path).write_bytes(Path(other).read_bytes())


def replace(path):
    os.replace(write(path + ".new", first=100), path)


def patch_in_place(path):
    """The same size and modification time, and no time for the clock to tick."""
    before, data = os.stat(path), Path(path).read_bytes()
    Path(path).write_bytes(data.replace(ROWS.tobytes(), (ROWS + 100).tobytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def read_around(change, path, held):
    def read():
        current = file if held else File(path)
        return [float(current["x"][39, 99]), float(current["packed"][39, 99])]

    file = File(path) if held else None
    for _ in range(50):
        before = read()
    change(path)
    try:
        return before, read()
    except OSError as error:
        return before, (type(error), str(error))


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        (rewrite, [4099, 4099]),
        (replace, [4099, 4099]),
        (patch_in_place, [4099, 3999]),
        (partial(os.chmod, mode=0o400), [3999, 3999]),
    ],
)
@pytest.mark.slow
def test_a_changed_file_gives_its_new_data(path, change, wanted, held):
    is_the_old_file = held and change is replace
    got = in_worker(read_around, change, path, held)
    assert got == ([3999, 3999], [3999, 3999] if is_the_old_file else wanted)


def cut_short(path):
    os.truncate(path, 3000)


@pytest.mark.parametrize(
    ("change", "held", "wanted"),
    [
        (cut_short, False, OSError),
        (cut_short, True, HandleError),
        (os.remove, False, FileNotFoundError),
    ],
)
def test_a_lost_file_is_an_error(path, change, held, wanted):
    _, (error, message) = in_worker(read_around, change, path, held)
    assert error is wanted and (path in message or not held)


def everything_after(change, path, let_go):
    with File(path) as file:
        change(path)
        settle()
        if let_go:
            file._stored[0].known.release()
        by_h5py = file["labels"][3], file["packed"].compression, file[file["x"].ref][0, 1]
        return common_reads(file), by_h5py, file.filename


def move(path):
    os.rename(path, f"{path}.moved")


@pytest.mark.parametrize("let_go", [False, True])
@pytest.mark.parametrize("change", [replace, os.remove, move])
@pytest.mark.slow
def test_an_open_file_is_the_file_that_was_opened(path, change, let_go):
    with File(path) as file:
        wanted = common_reads(file), (b"label 3", "gzip", 1), path
    assert in_worker(everything_after, change, path, let_go) == wanted


def test_so_is_one_that_a_worker_has_inherited(path):
    with File(path) as file:
        wanted = common_reads(file)
        replace(path)
        settle()
        assert in_worker(held_reads, file, file["x"]) == (wanted, ROWS[1].tolist(), 2)


def test_a_file_that_the_parent_holds_and_hdf5_remembers_is_read_afresh(path):
    with File(path) as file:
        assert file["x"][39, 99] == 3999
        rewrite(path)
        for method in (CLEAN, "auto"):
            assert in_worker(last_value, path, start_method=method) == 4099


def last_value(path):
    with File(path) as file:
        return float(file["x"][39, 99])


def test_a_closed_or_dropped_file_does_not_lock_a_writer_out(path):
    calls = partial(last_value, path), lambda: float(File(path)["packed"][39, 99])
    loader = loader_of(*calls, persistent_workers=True)
    assert list(loader) == [3999, 3999]
    for value in (1, 2):
        with File(path, "r+") as file:
            file["x"][39, 99] = file["packed"][39, 99] = value
            with pytest.raises(BlockingIOError):
                in_worker(last_value, path, start_method=CLEAN)
        assert list(loader) == [value, value]
        settle()
        assert list(loader) == [value, value]


def read_write_read(path):
    before = last_value(path)
    with File(path, "r+") as file:
        file["x"][39, 99] = 5
        during = last_value(path)
    return before, during, last_value(path)


def test_a_worker_may_write_to_a_file_that_it_has_closed(path):
    assert in_worker(read_write_read, path) == (3999, 5, 5)


def hold(path, kept=[]):  # noqa: B006
    last_value(path)
    kept.append(File(path))
    time.sleep(0.001)
    return float(kept[0]["x"][0, 1])


def test_an_open_file_keeps_writers_out_as_h5py_does(path):
    loader = loader_of(partial(hold, path), persistent_workers=True)
    assert list(loader) == [1]
    with pytest.raises(BlockingIOError):
        File(path, "r+")


def still_locked_after_a_child_has_closed_it(path):
    import fcntl

    with File(path) as file, open(path) as other:
        time.sleep(0.001)
        file["x"][0]
        if not (child := os.fork()):
            file["x"][1], file.close()
            os._exit(0)
        os.waitpid(child, 0)
        return outcome(fcntl.flock, other, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_forked_child_leaves_its_parents_lock(path):
    assert in_worker(still_locked_after_a_child_has_closed_it, path) == (
        "raises",
        "BlockingIOError",
    )


def growing_rows(path, kept=[]):  # noqa: B006
    if not kept:
        kept.append(File(path, "r", swmr=True, libver="latest")["x"])
    kept[0].refresh()
    with File(path, "r", swmr=True, libver="latest") as file:
        return kept[0][:].tolist(), file["x"][:].tolist()


def test_a_file_that_grows_under_swmr(tmp_path):
    path = str(tmp_path / "log.h5")
    loader = loader_of(partial(growing_rows, path), persistent_workers=True)
    with File(path, "w", libver="latest") as file:
        rows = file.create_dataset("x", (0,), "i4", maxshape=(None,), chunks=(4,))
        file.swmr_mode = True
        for length in (3, 9):
            rows.resize((length,))
            rows[:] = range(length)
            rows.flush()
            settle()
            assert list(loader) == [(list(range(length)),) * 2]


def netcdf_values(source):
    import h5netcdf

    with h5netcdf.File(source, "r") as file:
        heat = file["weather"]["heat"]
        return heat[1:3, ::2].tolist(), heat.dimensions, dict(heat.attrs), list(file.dimensions)


@pytest.mark.slow
def test_h5netcdf(tmp_path):
    h5netcdf, path = pytest.importorskip("h5netcdf"), str(tmp_path / "a.nc")
    with h5netcdf.File(path, "w") as file:
        file.dimensions = {"time": 40, "place": 100}
        heat = file.create_variable(
            "weather/heat", ("time", "place"), data=ROWS, compression="gzip"
        )
        heat.attrs["units"] = "K"
    settle()
    loader = loader_of(partial(netcdf_values, path))
    assert [*loader, *loader] == [netcdf_values(path)] * 2


def cells(path, held):
    import anndata

    data = anndata.read_h5ad(path, backed="r")
    found = data.X[3:5].toarray().tolist(), data.obs["kind"].tolist()
    data.file.close()
    sparse, table = anndata.io.sparse_dataset(held["X"]), anndata.io.read_elem(held["obs"])
    return found, sparse[7].toarray().tolist(), table["kind"].tolist()


@pytest.mark.slow
def test_anndata(tmp_path):
    anndata, path = pytest.importorskip("anndata"), str(tmp_path / "a.h5ad")
    counts = pytest.importorskip("scipy.sparse").csr_matrix(ROWS % 3)
    anndata.AnnData(counts, {"kind": ["a", "b"] * 20}).write_h5ad(path, compression="gzip")
    with File(path) as file:
        loader = loader_of(partial(cells, path, file))
        assert [*loader, *loader] == [cells(path, file)] * 2


def many_names(path, count):
    file_version._MAX_KNOWN = 512
    with File(path) as file:
        total = sum(int(file[str(number)][()]) for number in range(count))
        return total, len(file._stored[0].known.entries), open_in_hdf5()


@pytest.mark.slow
def test_a_worker_keeps_few_names_and_the_catalog_the_rest(tmp_path):
    with File(tmp_path / "many.h5", "w") as file:
        file.update({str(number): number for number in range(1000)})
    settle()
    loader = loader_of(partial(many_names, tmp_path / "many.h5", 1000))
    for (total, kept, opened), expected in zip([*loader, *loader], (1, 0), strict=True):
        assert (total, opened) == (499_500, expected) and kept <= 600


def metadata_cache_bytes(path, count):
    with File(path) as file:
        for number in np.random.default_rng(0).permutation(count):
            file[f"{number}/x"][()]
        return max(each.get_mdc_size()[0] for each in h5py.h5f.get_obj_ids(types=OBJ_FILE))


@pytest.mark.slow
def test_hdf5s_cache_of_metadata_does_not_grow_with_the_groups(tmp_path):
    with File(path := tmp_path / "groups.h5", "w") as file:
        file.update({f"{number}/x": number for number in range(12_000)})
    settle()
    ours = in_worker(metadata_cache_bytes, path, 12_000)
    assert ours <= 2 << 20 < metadata_cache_bytes(path, 12_000)


def many_files(paths):
    files = [File(path) for path in paths]
    total = sum(float(file["x"][0, 1]) for file in files)
    total += sum(last_value(path) for path in paths)
    return total, len(os.listdir("/proc/self/fd")) - open_in_hdf5()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_more_files_than_stay_mapped(path):
    paths = [shutil.copy(path, f"{path}{number}") for number in range(400)]
    settle()
    loader = loader_of(partial(many_files, paths))
    before = len(os.listdir("/proc/self/fd"))
    for total, descriptors in [*loader, *loader]:
        assert total == 400 * 4000
        assert descriptors - before < 400 + 2 * 128 + 30  # h5py too has one for each.


def two_passes(paths, opener, held=()):
    """With room for the files that h5py itself would hold, but not for much more."""
    import resource

    files, limits = list(held), resource.getrlimit(resource.RLIMIT_NOFILE)
    room = len(os.listdir("/proc/self/fd")) + len(paths) + 24
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, limits[1]))
    try:
        files += map(opener, paths)
        return [sum(float(file[name][9, 1]) for file in files) for name in ("packed", "x")]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("inherited", [False, True])
def test_as_many_files_can_be_held_as_with_h5py(path, inherited):
    paths = [shutil.copy(path, f"{path}{number}") for number in range(150)]
    settle()
    if inherited:
        sums = in_worker(two_passes, [], File, list(map(File, paths)), start_method="fork")
    else:
        sums = in_worker(two_passes, paths, File)
    assert sums == [150 * 901] * 2


def read_over_objects(paths):
    open_files._MAX_FILES = 4
    files = [File(open(path, "rb")) for path in paths]
    return [sum(float(file[name][9, 1]) for file in files) for name in ("packed", "x")]


def test_files_over_objects_are_read_on_after_they_were_let_go_of(path):
    paths = [shutil.copy(path, f"{path}{number}") for number in range(6)]
    settle()
    assert in_worker(read_over_objects, paths) == [6 * 901] * 2


def beside_other_drivers(path):
    with File(path, driver="stdio"), open(path, "rb") as source, File(source) as file:
        return common_reads(file)


def test_a_file_that_is_also_open_with_the_stdio_driver(path):
    assert in_worker(beside_other_drivers, path) == beside_other_drivers(path)


def message_of(function, *args):
    try:
        function(*args)
    except (OSError, RuntimeError) as error:
        return type(error), str(error)


def test_damage_is_reported_with_the_file_and_h5pys_class(path):
    def read_text(opener):
        return opener(path)["g/é"][()]

    def convert_text(opener):
        return np.asarray(opener(path)["g/é"])

    Path(path).write_bytes(Path(path).read_bytes().replace(b"GCOL", b"XXXX"))
    settle()
    proxy = partial(lazy, File)
    found = [message_of(read_text, proxy), message_of(convert_text, proxy)]
    found.append(in_worker(message_of, read_text, File))
    cut_short(path)
    found.append(in_worker(message_of, File, path))
    assert [(error, path in message) for error, message in found] == [(OSError, True)] * 4


def test_a_full_catalog_is_renewed_when_workers_start(path, monkeypatch):
    monkeypatch.setattr(catalog, "_MAX_BYTES", 0)
    monkeypatch.setattr(catalog, "_current", None)
    small = catalog.current()
    for number in range(8):
        small.add(1, str(number), bytes([number]) * 500_000, number)
    assert small.full and small.find(1, "7") is None and small.find(3, "1") is None
    assert small.find(1, "1") == (b"\1" * 500_000, 1)
    assert in_worker(last_value, path) == 3999 and not catalog.current().full


def booleans_under_two_settings(paths):
    kinds = [File(paths[0])["x"][:].dtype.kind]
    h5py.get_config().bool_names = ("no", "yes")
    return [*kinds, File(paths[1])["x"][:].dtype.kind]


def test_what_is_known_of_a_type_follows_h5pys_settings(tmp_path):
    paths = [tmp_path / "a.h5", tmp_path / "b.h5"]
    for path in paths:
        with File(path, "w") as file:
            file["x"] = [True, False]
    settle()
    assert in_worker(booleans_under_two_settings, paths) == ["b", "i"]


def test_the_catalog_grows_into_its_larger_tables():
    known = catalog.Catalog(catalog.arenas.Arena(32 << 20))
    for number in range(50_000):
        known.add(5, str(number), "value", number)
    assert all(known.find(5, str(number)) == ("value", number) for number in range(50_000))


@pytest.mark.slow
def test_a_filter_that_the_main_script_imported_reaches_workers(tmp_path):
    program = Path(__file__).with_name("programs") / "plugin_in_main.py"
    subprocess.run([sys.executable, program, tmp_path / "zstd.h5"], check=True)
