"""What a new sqlite3 connection needs in order to equal an open one, or why none can."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any

from tango_safeloader._handles.held_files import held_path
from tango_safeloader._handles.recipe import Recipe, bound_for_process
from tango_safeloader._hdf5.io.identity import Stamp
from tango_safeloader._util.errors import Refusal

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


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def plain_cursor(connection: Any) -> Iterator[Any]:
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
    for table in (quoted(name) for (name,) in tables):
        for _, name, declared, *_ in query(f"PRAGMA {schema}.table_info({table})"):
            if declared.replace("(", " ").split(" ")[0].upper() not in sqlite3.converters:
                continue
            column = quoted(name)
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
        schema = quoted(name)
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


def describe_connection(connection: Any) -> Recipe:
    import sqlite3

    try:
        with plain_cursor(connection) as cursor:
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
