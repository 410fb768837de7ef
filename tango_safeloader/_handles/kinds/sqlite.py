"""sqlite3 connections and cursors."""

import gc
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from tango_safeloader._handles.held_files import held_path
from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.proxy import Proxy, location, proxy_for, refuse_write, unwrap
from tango_safeloader._handles.recipe import Recipe, bound_for_process
from tango_safeloader._hdf5.io.identity import Stamp
from tango_safeloader._util.errors import HandleError, Refusal
from tango_safeloader._util.library_errors import is_sqlite_read_only

Query = Callable[[str], list[Any]]

_PRAGMAS = (
    "automatic_index",
    "busy_timeout",
    "cache_size",
    "foreign_keys",
    "mmap_size",
    "reverse_unordered_selects",
    "temp_store",
)
_LAZY_FIX = "Set it up in a function, and let each worker call that: self.db = lazy(connect, path)"


class _StatementProxy(Proxy):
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
    __slots__ = ()

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        real = self.__wrapped__.cursor(*args, **kwargs)
        if type(real).__module__ != "sqlite3":
            return real
        cursor = proxy_for(Recipe("sqlite.cursor", {"arraysize": 1}, parts=(self, None)))
        cursor._proxy_slot.real = real
        return cursor


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def _plain_cursor(connection: Any) -> Iterator[Any]:
    """A cursor that gives tuples of strings, whatever the connection's factories."""
    import sqlite3

    text_factory, connection.text_factory = connection.text_factory, str
    try:
        with closing(sqlite3.Cursor(connection)) as cursor:
            yield cursor
    finally:
        connection.text_factory = text_factory


def _callbacks(query: Query) -> set[Any]:
    functions = {row for row in query("PRAGMA function_list") if not row[1]}
    return functions | {(row[1],) for row in query("PRAGMA collation_list")}


def _pragmas(query: Query) -> dict[str, Any]:
    values = {name: row[0] for name in _PRAGMAS for row in query(f"PRAGMA {name}")}
    return {**values, "case_sensitive_like": query("SELECT 'a' NOT LIKE 'A'")[0][0]}


@cache
def _defaults() -> tuple[dict[str, Any], set[Any]]:
    import sqlite3

    with closing(sqlite3.connect(":memory:")) as fresh:

        def query(sql: str) -> list[Any]:
            return fresh.execute(sql).fetchall()

        pragmas = {"mmap_size": 0, **_pragmas(query)}
        query("PRAGMA case_sensitive_like = 1")  # Defines like() anew.
        return pragmas, _callbacks(query)


def _refuse_lost_state(connection: Any, query: Query) -> None:
    if connection.in_transaction and getattr(connection, "autocommit", None) is not False:
        raise Refusal(
            "The connection has an uncommitted transaction, which a new one would not see.",
            "Call commit() first.",
        )
    if connection.in_transaction and connection.total_changes:  # It is always in a transaction.
        raise Refusal("With autocommit=False, its changes may be uncommitted.", _LAZY_FIX)
    if names := [row[0] for row in query("SELECT name FROM sqlite_temp_master")]:
        raise Refusal(f"A new connection would lack the temporary {', '.join(names)}.", _LAZY_FIX)
    callbacks = _callbacks(query)
    added = {row[0].lower() for row in callbacks - _defaults()[1]}
    if sum(row[0] == "like" for row in callbacks) == 1:  # case_sensitive_like would define two.
        added.add("like")
    if names := sorted(added):
        raise Refusal(
            f"A new connection would lack the functions or collations {', '.join(names)}.",
            _LAZY_FIX,
        )
    if query("PRAGMA locking_mode") == [("exclusive",)]:
        raise Refusal("The connection locks all others out.", "Set PRAGMA locking_mode = NORMAL.")


def _converts_columns(query: Query, schema: str) -> bool:
    """Whether ``PARSE_DECLTYPES`` shows: ``+x`` has the value of ``x``, but no declared type."""
    import sqlite3

    tables = query(f"SELECT name FROM {schema}.sqlite_master WHERE type = 'table' AND rootpage")
    for table in (_quoted(name) for (name,) in tables):
        for _, name, declared, *_ in query(f"PRAGMA {schema}.table_info({table})"):
            if declared.replace("(", " ").split(" ")[0].upper() not in sqlite3.converters:
                continue
            column = _quoted(name)
            sql = f"SELECT {column}, +{column} FROM {schema}.{table} WHERE {column} NOT NULL"
            try:
                rows = query(f"{sql} LIMIT 1")
            except sqlite3.Error:
                raise
            except Exception:  # Only a converter can have raised it.
                return True
            if any(type(value) is not type(raw) or value != raw for value, raw in rows):
                return True
    return False


def _connection_recipe(connection: Any, cursor: Any) -> Recipe:
    import sqlite3

    def query(sql: str) -> list[Any]:
        return cursor.execute(sql).fetchall()

    _refuse_lost_state(connection, query)
    on_disk, stamps, images, detect_types = [], [], {}, 0
    for _, name, path in query("PRAGMA database_list"):
        schema = _quoted(name)
        if name == "temp":
            continue
        if _converts_columns(query, schema):
            detect_types = sqlite3.PARSE_DECLTYPES
        # A deserialized database is in memory, yet has a made-up file name.
        if os.path.isabs(path):
            if not bound_for_process():
                # Closing will move the log into the file, which must not count as a change.
                with suppress(sqlite3.OperationalError):
                    query(f"PRAGMA {schema}.wal_checkpoint(PASSIVE)")
            on_disk.append(name)
            stamps.append(Stamp.of(held_path(path), changing=True))
        elif query(f"PRAGMA {schema}.page_count") == [(0,)]:
            images[name] = b""
        elif hasattr(connection, "serialize"):
            images[name] = sqlite3.Connection.serialize(connection, name=name)
        else:
            raise Refusal("Copying a database in memory needs Python 3.11.", _LAZY_FIX)
    if cursor.execute('SELECT NULL AS "a [b]"').description[0][0] == "a":
        detect_types |= sqlite3.PARSE_COLNAMES
    options = {
        "schemas": on_disk,
        "detect_types": detect_types,
        "isolation_level": connection.isolation_level,
        "pragmas": dict(_pragmas(query).items() - _defaults()[0].items()),
    }
    converters = {
        name: convert
        for name, convert in sqlite3.converters.items()
        if detect_types and getattr(convert, "__module__", None) != "sqlite3.dbapi2"
    }
    return Recipe("sqlite.connection", options, tuple(stamps), (images, converters))


def _describe_connection(connection: Any) -> Recipe:
    import sqlite3

    try:
        with _plain_cursor(connection) as cursor:
            recipe = _connection_recipe(connection, cursor)
    except sqlite3.Error as error:  # It is closed or locked, or belongs to another thread.
        raise Refusal(f"The connection cannot be used: {error}", _LAZY_FIX) from None
    attributes = {
        "row_factory": connection.row_factory,
        "text_factory": connection.text_factory,
        **getattr(connection, "__dict__", {}),
    }
    cls = None if type(connection) is sqlite3.Connection else type(connection)
    return replace(recipe, parts=(*recipe.parts, attributes), cls=cls)


def _file_uri(path: PurePath) -> str:
    """SQLite accepts no host in a URI, so a Windows share's goes into the path."""
    return re.sub("^file://(?!/)", "file:////", path.as_uri())


def _require_no_hot_journal(connection: Any, where: str) -> None:
    """A reader cannot undo the half-made changes of a writer that died, so SQLite refuses it."""
    import sqlite3

    try:
        with _plain_cursor(connection) as cursor:
            for _, name, _ in cursor.execute("PRAGMA database_list").fetchall():
                cursor.execute(f"PRAGMA {_quoted(name)}.schema_version")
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
        with _plain_cursor(connection) as cursor:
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
        _describe_connection,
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
