"""Errors that a library tells apart only by their text. No other module matches an error's text.

``tests/test_library_errors.py`` provokes each one, so a library that rewords it fails a test.
"""


def is_loader_timeout(error: BaseException) -> bool:
    """torch raises a plain ``RuntimeError`` when a batch is later than ``timeout``."""
    return type(error) is RuntimeError and str(error).startswith("DataLoader timed out")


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
