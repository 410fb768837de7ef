"""The keys `where` and `table`."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tango import Step
from tango.workspaces import LocalWorkspace

from tango_safeloader import HDF5Dataset
from tango_safeloader._util.errors import InputError

from .examples import column, columns, splits, step, write

pytestmark = pytest.mark.usefixtures("here")
TABLE = {"path": "labels.csv", "key": "id", "match": {"name": "id"}}
CLEAN = "id,kind,age,score\n007,cat,3,0.5\n12,dog,4,1.25\n3,cat,5,2\n"


@pytest.fixture
def rows(here):
    quality = np.float32([0.1, 0.5, np.nan, 0.9, 0.7, 0.3])
    names = [b"a", b"b", b"007", b"7", b"a", b""]
    ids = 2**60 + np.arange(6)
    return write("a.h5", x=range(6), q=quality, name=names, ok=quality > 0.4, big=ids, some=[1, 4])


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"name": "q", "min": 0.5}, [1, 3, 4]),
        ({"name": "q", "min": "0.1", "max": 0.3}, [0, 5]),
        ({"name": "q", "equals": 0.7}, [4]),
        ({"name": "q", "none_of": [None, 0.1]}, [1, 3, 4, 5]),
        ({"name": "ok", "equals": True}, [1, 3, 4]),
        ({"name": "name", "one_of": ["a", "007"]}, [0, 2, 4]),
        ({"name": "name", "equals": 7}, [3]),
        ({"name": "x", "one_of": ["003", 4.0]}, [3, 4]),
        ({"name": "big", "equals": str(2**60 + 1)}, [1]),
        ({"origin": "row", "one_of": {"name": "/some"}}, [1, 4]),
        ({"name": "key", "max": 1}, [0, 1]),
        ([{"name": "q", "min": 0.2}, {"name": "name", "none_of": ["a", ""]}], [1, 3]),
    ],
)
def test_conditions(rows, where, kept):
    assert column(HDF5Dataset(rows, {"x": "x", "key": "x"}, where=where)) == kept
    assert columns(splits(path=rows, fields={"x": "x", "key": "x"}, where=where)) == {"train": kept}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"name": "q", "min": 2}, "'q' min 2 leaves no sample.*'0.1', '0.5'"),
        ({"name": "name", "one_of": ["a", "A"]}, "lists 'A', which nothing in 'name' matches.*'b'"),
        ({"name": "name", "none_of": ["c"]}, "none_of lists 'c'"),
        ({"name": "name", "min": 1}, "needs numbers"),
        ({"name": "q", "mni": 1}, "unknown key 'mni'.*'min'"),
        ({"name": "q"}, "a condition is a field with one of"),
        ({"name": "q", "one_of": "ids.txt"}, "must be a list, {file"),
        ({"name": "q", "one_of": {"file": "ids.txt"}}, "There is no file .*ids.txt"),
        ({"origin": "row", "one_of": {"name": "ok"}}, "is a mask"),
        ({"name": "some", "min": 1}, "has 2 rows, and the fields have 6"),
        ({"table": "age", "min": 1}, "needs the key table"),
    ],
)
def test_bad_conditions_are_named_when_the_config_is_read(rows, where, message):
    with pytest.raises(InputError, match=message):
        step(path=rows, fields="x", where=where)


def test_a_window_or_a_source_is_kept_if_all_its_rows_are():
    write("a.h5", a__x=[0, 1, 2, 3, 4], b__x=[5, 6, 7])
    keys = {"groups": "*", "where": {"name": "x", "none_of": [2]}}
    assert column(HDF5Dataset("a.h5", "x", window=2, **keys)) == [[0, 1], [3, 4], [5, 6], [6, 7]]
    assert column(HDF5Dataset("a.h5", "x", window="all", **keys)) == [[5, 6, 7]]


@pytest.mark.parametrize(
    "text", [b"demo_0\n/data/demo_2", b"\xef\xbb\xbf\r\ndata/demo_0 \r\ndemo_2\r\n\r\n"]
)
def test_a_published_split(text):
    groups = {f"data__demo_{n}__x": [n, n + 10] for n in range(4)}
    write("a.h5", mask__valid=[b"demo_1"], **groups)
    Path("train.txt").write_bytes(text)
    lists = {
        "train": {"file": "train.txt"},
        "validation": {"name": "/mask/valid"},
        "test": ["demo_3"],
    }
    own = {name: {"where": {"origin": "group", "one_of": each}} for name, each in lists.items()}
    keys = {"path": "a.h5", "groups": "data/*", "fields": "x", "splits": own}
    assert columns(splits(**keys, where={"name": "x", "max": 12})) == {
        "train": [0, 10, 2, 12],
        "validation": [1, 11],
        "test": [3],
    }


def test_a_list_need_only_match_in_one_splits_files():
    write("a.h5", x=[1, 2]), write("b.h5", x=[3, 4])
    where = {"name": "x", "none_of": [1, 4]}
    parts = splits(fields="x", splits={"train": "a.h5", "test": "b.h5"}, where=where)
    assert columns(parts) == {"train": [2], "test": [3]}


def test_a_condition_is_relative_to_a_splits_group():
    write("a.h5", a__x=[1, 2], a__ok=[0, 1], b__x=[3, 4], b__ok=[1, 0])
    keys = {"path": "a.h5", "fields": "x", "splits": {"train": "a", "test": "b"}}
    assert columns(splits(**keys, where={"name": "ok", "equals": 1})) == {"train": [2], "test": [3]}


FIELDS = {"x": "x", "y": {"table": "kind", "classes": True}, "age": {"table": "age"}}
FIELDS |= {"score": {"table": "score"}, "kind": {"table": "kind"}}


@pytest.mark.parametrize("ids", [[3, 7, 12, 7], [b"3", b"007", b"12", b"007"]])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "\n" + CLEAN.replace("\n", "\n\n") + ",,,\n",
        CLEAN.replace("id,kind", " ID , Kind").replace(",cat", ', "cat"'),
        CLEAN.replace("\n", ",\n"),
    ],
)
@pytest.mark.slow
def test_a_table_as_people_save_it(text, ids):
    write("a.h5", x=range(4), id=ids)
    Path("labels.csv").write_bytes(text.encode())
    data = splits(path="a.h5", fields=FIELDS, table=TABLE)
    assert {key: column(data["train"], key) for key in FIELDS} == {
        "x": [0, 1, 2, 3],
        "y": [0, 0, 1, 0],
        "age": [5, 3, 4, 3],
        "score": [2, 0.5, 1.25, 0.5],
        "kind": ["cat", "cat", "dog", "cat"],
    }
    assert data.metadata == {"classes": {"y": ["cat", "dog"]}}
    assert data["train"][0]["age"].dtype == np.int64


def test_a_parquet_table_and_its_missing_library(monkeypatch):
    write("a.h5", x=range(2), id=[2**60 + 1, 2**60])
    pd.DataFrame({"ID": [2**60, 2**60 + 1], "score": [1.0, 2.0]}).to_parquet("t.parquet")
    keys = {"fields": {"x": "x", "y": {"table": "score"}}, "table": TABLE | {"path": "t.parquet"}}
    dataset = HDF5Dataset("a.h5", **keys)
    assert column(dataset, "y") == [2, 1] and dataset[0]["y"].dtype == float
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r"pip install 'tango-safeloader\[tables\]'"):
        HDF5Dataset("a.h5", **keys)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "12,cow,1,1\n", "several rows for one 'id': '12'"),
        (CLEAN + "7,cow,1,1\n", "several rows for one 'id': '7', '007'"),
        (CLEAN.replace("12,", "13,"), "no row for '12'.*'007', '13'.*missing: 'drop'"),
        (CLEAN.replace("dog", ""), "an empty 'kind' for '12'"),
        (CLEAN.replace(",4,", ",NA,"), "an empty 'age' for '12'"),
        (CLEAN.replace("kind", "kinds"), "no column 'kind'.*'kinds'"),
        (CLEAN.replace("score", "AGE"), "several columns named 'age'"),
        (CLEAN + "4,cat\n", "line 5 .* 2 cells, and the header has 4"),
        (CLEAN.replace(",4,", ',"4,000",'), "thousands"),
        (CLEAN.split("\n")[0], "no rows"),
        ("", "is empty"),
        (CLEAN.replace("0.5", "#DIV/0!"), "has numbers, and also '#DIV/0!'"),
        (CLEAN.replace("3,cat,5", "3,Cat,5"), "'Cat', 'cat', which would be different classes"),
        (CLEAN.replace(",", ";").replace(";4;", ";1.033;"), "'1.033', where the mark"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_table_is_named_with_its_values(text, message):
    write("a.h5", x=range(3), id=[3, 7, 12])
    Path("labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InputError, match=message):
        step(path="a.h5", fields=FIELDS, table=TABLE)


def test_samples_with_no_row_are_dropped_or_filtered_before_they_are_divided():
    write("a.h5", x=range(6), id=[3, 99, 7, 12, 99, 3])
    Path("labels.csv").write_text(CLEAN)
    keys = {"path": "a.h5", "fields": FIELDS, "splits": {"train": 0.5, "test": 0.5}}
    dropped = columns(splits(**keys, table=TABLE | {"missing": "drop"}))
    assert dropped == columns(splits(**keys, table=TABLE, where={"name": "id", "none_of": [99]}))
    assert sorted(dropped["train"] + dropped["test"]) == [0, 2, 3, 5] and len(dropped["test"]) == 2
    with pytest.raises(InputError, match="no row for '99'"):
        step(**keys, table=TABLE, where={"table": "age", "min": 4})


def test_a_table_of_files_gives_labels_conditions_and_subjects():
    for number in range(8):
        write(f"scan_{number}.h5", x=[number] * 3)
    lines = [f"scan_{n},s{n // 2},{20 + 10 * n}" for n in range(8)]
    Path("labels.csv").write_text("\n".join(["scan,subject,age", *lines]))
    parts = splits(
        path="scan_*.h5",
        window="all",
        fields={"x": "x", "who": {"table": "subject"}},
        table={"path": "labels.csv", "key": "scan", "match": {"origin": "file"}},
        where={"table": "age", "min": 40},
        split_by={"table": "subject"},
        splits={"train": 0.67, "test": 0.33},
    )
    who = columns(parts, "who")
    assert sorted(who["train"] + who["test"]) == ["s1", "s1", "s2", "s2", "s3", "s3"]
    assert len(set(who["test"])) == 1 and len(who["test"]) == 2


class File(Step):
    def run(self):
        return write(self.work_dir / "a.h5", x=range(3), id=[3, 7, 12])


class Kept(Step):
    def run(self, data):
        return data


@pytest.mark.parametrize("is_reference", [False, True])
@pytest.mark.slow
def test_tables_and_lists_are_in_the_id_and_in_the_cached_result(is_reference):
    def data(text, ids, name="labels.csv"):
        Path(name).write_text(text), Path("ids.txt").write_text(ids)
        return Step.by_name("safeloader::hdf5")(
            path=File() if is_reference else write("a.h5", x=range(3), id=[3, 7, 12]),
            fields=FIELDS,
            table=TABLE | {"path": name},
            where={"name": "id", "one_of": {"file": "ids.txt"}},
        )

    first = data(CLEAN, "3\n12").unique_id
    assert data(CLEAN, "3\n12", "copy.csv").unique_id == first
    assert data(CLEAN.replace("dog", "cow"), "3\n12").unique_id != first
    assert data(CLEAN, "3\n7").unique_id != first
    (kept := Kept(data=data(CLEAN, "3\n12"))).result(LocalWorkspace("space"))
    if not is_reference:
        Path("labels.csv").unlink()
    stored = LocalWorkspace("space").step_cache[kept]
    assert column(stored["train"], "kind") == ["cat", "dog"]
    assert stored.metadata["classes"] == {"y": ["cat", "dog"]}
