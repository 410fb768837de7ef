"""Which environment and database an LMDB transaction belongs to.

The C extension keeps these links in its structs, with no attribute for them. Their offsets are
measured on a scratch environment, never assumed; one that is not found reads as ``None``.
"""

import ctypes
import tempfile
from functools import cache
from typing import Any

MAIN_DATABASE = 1


def _offset(field: Any, *samples: tuple[Any, int]) -> int | None:
    """The only offset at which each sample object holds its known value."""
    size = ctypes.sizeof(field)
    offsets = [
        offset
        for offset in range(
            object.__basicsize__, type(samples[0][0]).__basicsize__ - size + 1, size
        )
        if all(field.from_address(id(obj) + offset).value == value for obj, value in samples)
    ]
    return offsets[0] if len(offsets) == 1 else None


@cache
def _offsets() -> dict[tuple[type, str], int | None]:
    import lmdb

    pointer = ctypes.c_void_p
    with tempfile.TemporaryDirectory() as folder, lmdb.open(folder, 1 << 20, max_dbs=2) as env:
        databases = [env.open_db(name) for name in (None, b"a", b"b")]
        numbered = zip(databases, range(MAIN_DATABASE, MAIN_DATABASE + 3), strict=True)
        database = databases[1]
        with env.begin(db=database) as transaction:
            return {
                (type(transaction), "env"): _offset(pointer, (transaction, id(env))),
                (type(transaction), "db"): _offset(pointer, (transaction, id(database))),
                (type(database), "env"): _offset(pointer, (database, id(env))),
                (type(database), "number"): _offset(ctypes.c_uint, *numbered),
            }


def linked(obj: Any, name: str) -> Any:
    """A transaction's ``"env"`` or ``"db"``, or a database's ``"env"`` or ``"number"``."""
    offset = _offsets().get((type(obj), name))
    if offset is None:
        return None
    field = ctypes.c_uint if name == "number" else ctypes.py_object
    try:
        return field.from_address(id(obj) + offset).value
    except ValueError:  # Closing sets the pointer to null.
        return None
