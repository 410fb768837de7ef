"""LMDB environments, named databases and read transactions."""

import gc
import os
import sys
import weakref
from contextlib import suppress
from typing import Any, NoReturn

from tango_safeloader._handles.held_files import held_path
from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.kinds.lmdb_links import MAIN_DATABASE, linked
from tango_safeloader._handles.proxy import Proxy, proxy_for, refuse_write, refusing, unwrap
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._hdf5.io.identity import Stamp
from tango_safeloader._util.errors import HandleError, Refusal
from tango_safeloader._util.library_errors import is_lmdb_already_open

_ENVIRONMENT = "lmdb.environment"
_DATA_FILE = "data.mdb"
_MAX_DATABASES = 256  # LMDB does not tell the limit that the environment was opened with.
_BEGIN_FIX = "Store the environment, and call env.begin() in __getitem__."

# LMDB allows a process one environment for a file, so every copy must share it.
_environments: "weakref.WeakValueDictionary[Any, Any]" = weakref.WeakValueDictionary()


class _EnvironmentProxy(Proxy):
    """An LMDB environment that refuses write transactions."""

    __slots__ = ()

    def begin(
        self, db: Any = None, parent: Any = None, write: bool = False, *a: Any, **k: Any
    ) -> Any:
        if write:
            refuse_write(self, "begin(write=True)")
        return self.__wrapped__.begin(db, unwrap(parent), False, *a, **k)

    def open_db(self, key: Any = None, txn: Any = None, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 3:  # Otherwise ``create`` is among them.
            kwargs["create"] = False
        return self.__wrapped__.open_db(key, unwrap(txn), *args, **kwargs)


def _stamp(env: Any) -> Stamp:
    flags, name = env.flags(), env.path()
    path = held_path(os.path.join(name, _DATA_FILE) if flags["subdir"] else name)
    return Stamp.of(path, changing=not flags["readonly"])


def _identity(stamp: Stamp) -> tuple[str, int | None]:
    return os.path.realpath(stamp.path), stamp.inode


def _describe_environment(env: Any) -> Recipe:
    import lmdb

    try:
        stamp, flags = _stamp(env), env.flags()
    except lmdb.Error:
        raise Refusal(
            "The LMDB environment is closed.",
            "Keep it open, or let each process open it: lazy(lmdb.open, path)",
        ) from None
    _environments[_identity(stamp)] = env
    return Recipe(_ENVIRONMENT, {name: flags[name] for name in ("subdir", "readahead")}, (stamp,))


def recipe_for_call(opener: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recipe | None:
    """The recipe for ``lazy(lmdb.open, path)``, an opener that pickle cannot name."""
    if opener is not getattr(sys.modules.get("lmdb"), "open", None):
        return None
    arguments = {**dict(zip(("path", "map_size", "subdir"), args, strict=False)), **kwargs}
    options = {name: bool(arguments.get(name, True)) for name in ("subdir", "readahead")}
    path = os.path.abspath(os.path.expanduser(os.fsdecode(arguments["path"])))
    stamp = Stamp(os.path.join(path, _DATA_FILE) if options["subdir"] else path)
    with suppress(HandleError):  # A missing file is an error only once it is needed.
        stamp = Stamp.of(stamp.path, changing=not arguments.get("readonly"))
    return Recipe(_ENVIRONMENT, options, (stamp,))


def _open_environment(recipe: Recipe) -> Any:
    import lmdb

    stamp = recipe.files[0]
    with suppress(KeyError, lmdb.Error):
        env = _environments[_identity(stamp)]
        env.flags()  # Raises if it has been closed since.
        return env
    path = os.path.dirname(stamp.path) if recipe.options["subdir"] else stamp.path
    try:
        # Without ``lock=False`` even a reader creates, and writes to, the lock file.
        env = lmdb.open(
            path, readonly=True, lock=False, create=False, max_dbs=_MAX_DATABASES, **recipe.options
        )
    except lmdb.Error as error:
        env = _find_environment(stamp) if is_lmdb_already_open(error) else None
        if env is None:
            raise HandleError(f"Cannot open {path} as an LMDB environment: {error}") from None
    _environments[_identity(stamp)] = env
    return env


def _find_environment(stamp: Stamp) -> Any:
    """The user's own environment for a file. The garbage collector sees only what holds one."""
    import lmdb

    held = gc.get_referents(*gc.get_objects())
    untracked = [obj for obj in held if type(obj) in (dict, tuple) and not gc.is_tracked(obj)]
    held += gc.get_referents(*untracked)
    for frame in sys._current_frames().values():
        while frame is not None:
            held += frame.f_locals.values()
            frame = frame.f_back  # type: ignore[assignment]
    for obj in held:
        env = linked(obj, "env") if type(obj) is lmdb.Transaction else obj
        if type(env) is lmdb.Environment:
            with suppress(lmdb.Error, Refusal):
                if _identity(_stamp(env)) == _identity(stamp):
                    return env
    return None


def _environment_of(obj: Any) -> Any:
    env = linked(obj, "env")
    if env is None:
        raise Refusal("Its environment is closed, or LMDB does not tell which it is.", _BEGIN_FIX)
    return env


def _database_options(env: Any, database: Any) -> dict[str, Any]:
    """A database knows only its number, so look for the name that opens with the same one."""
    import lmdb

    number = linked(database, "number")
    if number == MAIN_DATABASE:
        return {}
    with env.begin() as listing:
        for key in listing.cursor().iternext(values=False):
            transaction = env.begin()
            try:
                with suppress(lmdb.Error):
                    found = env.open_db(key, transaction, create=False)
                    if number is not None and linked(found, "number") == number:
                        return {"key": key.hex(), **database.flags()}
            finally:
                transaction.abort()  # Forgets a database that only this search opened.
    raise Refusal("The database's name cannot be found.", "Call env.open_db() in __getitem__.")


def _open_database(recipe: Recipe) -> Any:
    options = dict(recipe.options)
    key = bytes.fromhex(options.pop("key")) if options else None
    return unwrap(recipe.parts[0]).open_db(key, create=False, **options)


def _describe_database(database: Any) -> Recipe:
    env = _environment_of(database)
    parent = proxy_for(_describe_environment(env))
    return Recipe("lmdb.database", _database_options(env, database), parts=(parent,))


def _describe_transaction(transaction: Any) -> Recipe:
    import lmdb

    try:
        number, buffers = transaction.id(), not isinstance(transaction.cursor().key(), bytes)
    except lmdb.Error:
        raise Refusal("The LMDB transaction has ended.", _BEGIN_FIX) from None
    env = _environment_of(transaction)
    latest = env.info()["last_txnid"]
    if number > latest:
        raise Refusal(
            "It is an uncommitted write transaction, which no other process can see.",
            "Commit it, and begin one for reading.",
        )
    if number < latest:
        raise Refusal(
            "The store has changed since this transaction began, so a new one would differ.",
            _BEGIN_FIX,
        )
    database = _database_options(env, linked(transaction, "db"))
    options = {"buffers": buffers, "database": database}
    return Recipe("lmdb.transaction", options, parts=(proxy_for(_describe_environment(env)),))


def _open_transaction(recipe: Recipe) -> Any:
    named = recipe.options["database"]
    database = _open_database(Recipe("lmdb.database", named, parts=recipe.parts)) if named else None
    return unwrap(recipe.parts[0]).begin(database, buffers=recipe.options["buffers"])


def _refuse_cursor(cursor: Any) -> NoReturn:
    raise Refusal(
        "LMDB does not tell which database a cursor reads.",
        "Store the transaction, and call txn.cursor() where it is used.",
    )


def _is_unsafe_after_fork(handle: Any) -> bool:
    """Readers are noted in the lock file by process, and a fork would use its parent's entries."""
    import lmdb

    env = handle if type(handle) is lmdb.Environment else linked(handle, "env")
    with suppress(lmdb.Error):  # It is closed.
        return env is not None and (env.flags()["lock"] or not env.flags()["readonly"])
    return False


KINDS = [
    Kind(
        _ENVIRONMENT,
        "lmdb:Environment",
        _describe_environment,
        _open_environment,
        audience=Audience.EVERYWHERE,
        proxy=_EnvironmentProxy,
        unsafe_after_fork=_is_unsafe_after_fork,
        shared=True,
    ),
    Kind(
        "lmdb.database",
        "lmdb:_Database",
        _describe_database,
        _open_database,
        audience=Audience.EVERYWHERE,
        eager=True,
    ),
    Kind(
        "lmdb.transaction",
        "lmdb:Transaction",
        _describe_transaction,
        _open_transaction,
        audience=Audience.EVERYWHERE,
        proxy=refusing("put", "replace", "pop", "delete", "drop"),
        unsafe_after_fork=_is_unsafe_after_fork,
    ),
    Kind("lmdb.cursor", "lmdb:Cursor", _refuse_cursor, audience=Audience.EVERYWHERE),
]
