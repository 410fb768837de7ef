"""Each error that is known only by its text, from the library itself, beside one that is not it."""

import ctypes
import inspect
import os
import pickle
import sqlite3
from contextlib import closing

import lmdb
import pytest
import torch

from tango_safeloader._util import library_errors


def raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("Nothing was raised.")


def test_errors_about_forking(tmp_path):
    with lmdb.open(str(tmp_path)):
        assert library_errors.is_about_forking(raised(lmdb.open, str(tmp_path)))
    assert library_errors.is_about_forking(raised(os.write, 10_000, b""))
    assert "Cannot re-initialize CUDA in forked" in inspect.getsource(torch.cuda._lazy_init)
    assert library_errors.is_about_forking(RuntimeError("Cannot re-initialize CUDA in forked"))
    for error in (KeyError("forked"), raised(open, "forked/a.png"), ValueError("no fork, a spoon")):
        assert not library_errors.is_about_forking(error)


def test_ctypes_pointer():
    assert library_errors.is_ctypes_pointer_refusal(raised(pickle.dumps, ctypes.c_char_p(b"a")))
    assert not library_errors.is_ctypes_pointer_refusal(raised(int, "a"))


def test_lmdb_already_open(tmp_path):
    with lmdb.open(str(tmp_path)):
        missing = raised(lmdb.open, str(tmp_path / "a" / "b"))
        assert not library_errors.is_lmdb_already_open(missing)
        try:
            lmdb.open(str(tmp_path)).close()
        except lmdb.Error as error:
            assert library_errors.is_lmdb_already_open(error)
        else:
            pytest.skip("This version of lmdb opens an environment twice.")


def test_sqlite_read_only():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("PRAGMA query_only = 1")
        assert library_errors.is_sqlite_read_only(raised(connection.execute, "CREATE TABLE t (n)"))
        assert not library_errors.is_sqlite_read_only(raised(connection.execute, "SELECT n"))


def test_python_names_the_class_that_lacks_something():
    assert library_errors.mentions_class(raised(len, Ellipsis), type(Ellipsis))
    assert not library_errors.mentions_class(raised(len, 1), type(Ellipsis))
