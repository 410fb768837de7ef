"""sqlite3 connections and cursors."""

import gc
import os
import sys
from contextlib import closing
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.kinds.sqlite_state import describe_connection, plain_cursor, quoted
from tango_safeloader._handles.proxy import Proxy, location, proxy_for, refuse_write, unwrap
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._util.errors import HandleError, Refusal
from tango_safeloader._util.library_errors import is_sqlite_read_only


class _StatementProxy(Proxy):
    """A connection or cursor that explains why a write is refused."""

    __slots__ = ()

    def execute(self, *args: Any) -> Any:
        return self._proxy_run("execute", args)

    def executemany(self, *args: Any) -> Any:
        return self._proxy_run("executemany", args)

    def executescript(self, *args: Any) -> Any:
        return self._proxy_run("executescript", args)

    def _proxy_run(self, method: str, args: tuple[Any, ...]) -> Any:
        real = self._proxy_slot.get()
        connection = getattr(real, "connection", real)
        idle = not connection.in_transaction
        try:
            result = getattr(real, method)(*args)
        except connection.OperationalError as error:
            if not is_sqlite_read_only(error):
                raise
            _require_no_hot_journal(connection, location(self._proxy_slot.recipe))
            if idle:
                connection.rollback()  # Python began a transaction for the write.
            refuse_write(self, f"{method}({args[0]!r})")
        return self if result is real else result


class _ConnectionProxy(_StatementProxy):
    """A connection whose cursors are proxies too."""

    __slots__ = ()

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        real = self.__wrapped__.cursor(*args, **kwargs)
        if type(real).__module__ != "sqlite3":
            return real
        cursor = proxy_for(Recipe("sqlite.cursor", {"arraysize": 1}, parts=(self, None)))
        cursor._proxy_slot.real = real
        return cursor


def _file_uri(path: PurePath) -> str:
    """SQLite accepts no host in a URI, so a Windows share's goes into the path."""
    return "file:///" + quote(os.fsencode(path.as_posix().removeprefix("/")), safe="/:")


def _require_no_hot_journal(connection: Any, where: str) -> None:
    """A reader cannot undo the half-made changes of a writer that died, so SQLite refuses it."""
    import sqlite3

    try:
        with plain_cursor(connection) as cursor:
            for _, name, _ in cursor.execute("PRAGMA database_list").fetchall():
                cursor.execute(f"PRAGMA {quoted(name)}.schema_version")
    except sqlite3.OperationalError as error:
        if is_sqlite_read_only(error):
            raise _hot_journal_error(where) from None


def _hot_journal_error(where: str) -> HandleError:
    return HandleError(
        f"A writer of {where} died during a transaction, and left a journal. "
        "Open the database with sqlite3.connect() and read from it, which undoes its changes."
    )


def _uri(path: str) -> str:
    import sqlite3

    uri = _file_uri(Path(path)) + "?mode=ro"
    # An immutable database would ignore a log, and a journal of changes that must be undone.
    if any(os.path.exists(os.path.realpath(path) + suffix) for suffix in ("-wal", "-journal")):
        return uri
    # Even a reader would create the log of a WAL database. Only those cannot open without locks.
    try:
        with closing(sqlite3.connect(f"{uri}&nolock=1", uri=True)) as probe:
            probe.execute("PRAGMA schema_version")
    except sqlite3.OperationalError:
        return f"{uri}&immutable=1"
    return uri


def _open_connection(recipe: Recipe) -> Any:
    import sqlite3

    options, (images, converters, attributes) = recipe.options, recipe.parts
    cls: Any = recipe.cls or sqlite3.Connection
    connection = cls.__new__(cls)  # A subclass's __init__ may write, or take other arguments.
    where = ", ".join(stamp.path for stamp in recipe.files) or "a copy in memory"
    try:
        paths = zip(options["schemas"], recipe.files, strict=True)
        uris = {name: _uri(stamp.path) for name, stamp in paths} | dict.fromkeys(images, ":memory:")
        sqlite3.Connection.__init__(
            connection,
            uris.pop("main"),
            uri=True,
            check_same_thread=False,
            detect_types=options["detect_types"],
            isolation_level=options["isolation_level"],
        )
        with closing(sqlite3.Cursor(connection)) as cursor:
            for name, uri in uris.items():
                cursor.execute("ATTACH ? AS ?", (uri, name))
            for name in filter(images.get, images):
                connection.deserialize(images[name], name=name)
            for name, value in {**options["pragmas"], "query_only": 1}.items():
                cursor.execute(f"PRAGMA {name} = {value:d}")
    except sqlite3.Error as error:
        if is_sqlite_read_only(error):
            raise _hot_journal_error(where) from None
        raise HandleError(f"Cannot open {where} as an SQLite database: {error}") from None
    _require_no_hot_journal(connection, where)
    for name, convert in converters.items():
        sqlite3.converters.setdefault(name, convert)
    for name, value in attributes.items():
        setattr(connection, name, value)
    return connection


def _has_rows_left(cursor: Any) -> bool:
    """A cursor has no attribute for this, but the garbage collector sees what it holds."""
    held = gc.get_referents(cursor)
    if sys.version_info < (3, 11):  # There, a cursor holds its next row.
        return any(type(part) is tuple and part is not cursor.description for part in held)
    return any(type(part).__name__ == "Statement" for part in held)  # Held until the last row.


def _describe_cursor(cursor: Any) -> Recipe:
    if _has_rows_left(cursor):
        raise Refusal(
            "The cursor has rows that were not fetched, which a new one would lack.",
            "Call fetchall() first, or store the connection alone.",
        )
    parts = (cursor.connection, cursor.row_factory)
    return Recipe("sqlite.cursor", {"arraysize": cursor.arraysize}, parts=parts)


def _open_cursor(recipe: Recipe) -> Any:
    import sqlite3

    cursor = sqlite3.Cursor(unwrap(recipe.parts[0]))
    cursor.arraysize, cursor.row_factory = recipe.options["arraysize"], recipe.parts[1]
    return cursor


def _is_unsafe_after_fork(handle: Any) -> bool:
    """A child lacks the locks that its copy believes it holds. A database in memory has none."""
    import sqlite3

    connection = getattr(handle, "connection", handle)
    try:
        if connection.in_transaction:
            return True
    except sqlite3.Error:  # It is closed.
        return False
    try:
        with plain_cursor(connection) as cursor:
            return any(path for _, _, path in cursor.execute("PRAGMA database_list").fetchall())
    except sqlite3.Error:  # It is locked, or belongs to another thread.
        return True


_TRAITS: dict[str, Any] = dict(
    audience=Audience.EVERYWHERE, unsafe_after_fork=_is_unsafe_after_fork
)

KINDS = [
    Kind(
        "sqlite.connection",
        "sqlite3:Connection",
        describe_connection,
        _open_connection,
        proxy=_ConnectionProxy,
        subclasses=True,
        **_TRAITS,
    ),
    Kind(
        "sqlite.cursor",
        "sqlite3:Cursor",
        _describe_cursor,
        _open_cursor,
        proxy=_StatementProxy,
        **_TRAITS,
    ),
]
