"""Errors that a library tells apart only by their text. No other module matches an error's text.

``tests/test_library_errors.py`` provokes each one, so a library that rewords it fails a test.
"""

import re
from contextlib import suppress

_ABOUT_FORKS = re.compile(
    r"\bfork(ed|ing|-safe|\(\))|\b(after|across) (a )?fork\b"  # CUDA, fsspec, autograd and others.
    r"|CUDA error: initialization error|MDB_BAD_RSLOT|can only (join|test) a child process"
    r"|already open in this process|Bad file descriptor"
)


def is_about_forking(error: BaseException) -> bool:
    """Whether a library says that it cannot work in a fork, or has lost a descriptor there."""
    names_users_data = isinstance(error, (LookupError, FileNotFoundError))
    with suppress(Exception):  # Its __str__ may fail.
        return not names_users_data and bool(_ABOUT_FORKS.search(str(error)))
    return False


def is_ctypes_pointer_refusal(error: BaseException) -> bool:
    """ctypes raises a plain ``ValueError`` when asked to pickle a pointer."""
    return type(error) is ValueError and "containing pointers" in str(error)


def is_lmdb_already_open(error: BaseException) -> bool:
    """lmdb raises its base class when this process has the environment open already."""
    return "already open" in str(error)


def is_sqlite_read_only(error: BaseException) -> bool:
    """sqlite3's errors have no code before Python 3.11."""
    return "readonly database" in str(error)


def mentions_class(error: BaseException, cls: type) -> bool:
    """Python names the class of an object that lacks a method or a protocol only in the text."""
    return cls.__name__ in str(error)
