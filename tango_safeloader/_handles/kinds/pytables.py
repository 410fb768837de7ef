"""PyTables files and nodes, and pandas' ``HDFStore``."""

import atexit
import itertools
import os
import warnings
from pathlib import Path
from typing import Any

from tango_safeloader._handles.held_files import held_path
from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.proxy import Proxy, proxy_for, refusing, unwrap
from tango_safeloader._handles.recipe import Recipe, bound_for_process
from tango_safeloader._hdf5.io.identity import Stamp, path_of
from tango_safeloader._util.errors import HandleError, Refusal

_MAX_SNAPSHOT_BYTES = 256 << 20
_CLOSE_FIX = "Close it, and open it with mode 'r'."
_CREATORS = "array carray earray vlarray table group hard_link soft_link external_link"
_NodeProxy = refusing(
    *"""__setitem__ __delitem__ append truncate remove remove_row remove_rows modify_rows move
    modify_column modify_columns modify_coordinates set_attr del_attr create_index _f_remove
    rename _f_move _f_rename _f_setattr _f_delattr""".split()  # noqa: SIM905
)

_snapshot_names = itertools.count()


class _FileProxy(Proxy):
    """A PyTables file that is reopened read-only."""

    __slots__ = ()
    _proxy_writers = frozenset(
        [f"create_{name}" for name in _CREATORS.split()]
        + [f"{verb}_node" for verb in ("copy", "move", "remove", "rename")]
        + ["set_node_attr", "del_node_attr", "copy_children"]
    )

    def _proxy_close(self) -> None:
        file = self._proxy_slot.real
        self._proxy_slot.release()
        # PyTables holds on to every open file, so close it, unless it is the user's writer.
        if file is not None and file.mode == "r":
            file.close()


class _StoreProxy(Proxy):
    """A pandas ``HDFStore`` that is reopened read-only."""

    __slots__ = ()
    _proxy_writers = frozenset(
        ["__setitem__", "__delitem__", "put", "append", "append_to_multiple", "remove"]
    )

    def _proxy_close(self) -> None:
        if self._proxy_slot.kind.name == "pandas.store":
            self._proxy_slot.recipe.parts[0].close()
        else:
            super()._proxy_close()


def _describe_file(file: Any) -> Recipe:
    import tables

    if not file.isopen:
        raise Refusal(
            "The PyTables file is closed.",
            "Keep it open, or let each process open it: lazy(tables.open_file, path)",
        )
    if reopened := getattr(file, "_safeloader_recipe", None):
        return reopened
    writing, driver = file.mode != "r", file.params["DRIVER"]
    if writing:
        file.flush()
    options = {
        name: value
        for name, value in file.params.items()
        if not name.startswith("DRIVER")
        and not name.endswith("_THREADS")  # These are filled in from the machine.
        and value != getattr(tables.parameters, name, value)
    }
    options["root_uep"] = file.root_uep
    if driver == "H5FD_CORE":
        return Recipe("pytables.file", options, parts=(file.get_file_image(),))
    if driver in (None, "H5FD_SEC2"):
        path = path_of(file.filename, file.fileno())
    elif driver == "H5FD_SPLIT":
        raise Refusal(
            "A PyTables file in two parts cannot be reopened.",
            "Let each worker open it: lazy(tables.open_file, name, driver='H5FD_SPLIT')",
        )
    else:
        path = held_path(file.filename)
    if writing and bound_for_process() and os.path.getsize(path) > _MAX_SNAPSHOT_BYTES:
        raise Refusal(
            f"{path} is open for writing, which locks PyTables in other processes out, and it is "
            "too large for each to read into memory.",
            _CLOSE_FIX,
        )
    return Recipe("pytables.file", options, (Stamp.of(path, changing=writing, hdf5=True),))


def _writer_of(path: str, root: str) -> Any:
    import tables

    for file in list(tables.file._open_files.handlers):
        on_disk = file.params["DRIVER"] in (None, "H5FD_SEC2")
        candidate = on_disk and file.mode != "r" and file.root_uep == root
        if candidate and os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            return file
    return None


def _open_snapshot(image: bytes, options: Any) -> Any:
    import tables

    return tables.open_file(
        f"tango_safeloader snapshot {next(_snapshot_names)}",
        driver="H5FD_CORE",
        driver_core_image=image,
        driver_core_backing_store=0,
        **options,
    )


def _open_file(recipe: Recipe) -> Any:
    import tables

    if not recipe.files:
        file = _open_snapshot(recipe.parts[0], recipe.options)
    elif writer := _writer_of(recipe.files[0].path, recipe.options["root_uep"]):
        return writer  # PyTables will not open a file for reading while this process writes it.
    else:
        stamp = recipe.files[0]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # About options in capitals.
                file = tables.open_file(stamp.path, **recipe.options)
        except (tables.HDF5ExtError, ValueError) as error:
            if not stamp.changing or os.path.getsize(stamp.path) > _MAX_SNAPSHOT_BYTES:
                reason = str(error).strip().splitlines()[-1]
                raise HandleError(
                    f"Cannot open {stamp.path}, which may be open for writing: {reason}"
                ) from None
            # PyTables cannot be told to ignore the writer's lock, but it can read from memory.
            file = _open_snapshot(Path(stamp.path).read_bytes(), recipe.options)
    file._safeloader_recipe = recipe
    atexit.unregister(_close_reopened)
    atexit.register(_close_reopened)  # Registered last, so it runs before PyTables' own.
    return file


def _close_reopened() -> None:
    """PyTables warns of each file that is open at exit, and the user cannot close these."""
    import tables

    for file in list(tables.file._open_files.handlers):
        if hasattr(file, "_safeloader_recipe"):
            file.close()


def _member(name: str, file: Any, node: str, **options: Any) -> Recipe:
    recipe = _describe_file(file)
    # Equal recipes share a file on disk. One in memory is shared through pickle's memo.
    parent = proxy_for(recipe) if recipe.files else file
    return Recipe(name, {"name": node, **options}, parts=(parent,))


def _node(recipe: Recipe) -> Any:
    return unwrap(recipe.parts[0]).get_node(recipe.options["name"])


def _node_kind(name: str, cls: str) -> Kind:
    def describe(node: Any) -> Recipe:
        if not node._v_isopen:
            raise Refusal("The node's file is closed.", "Keep it open while the node is in use.")
        return _member(f"pytables.{name}", node._v_file, node._v_pathname)

    return Kind(f"pytables.{name}", cls, describe, _node, proxy=_NodeProxy, **_TRAITS)


def _describe_column(column: Any) -> Recipe:
    return _member("pytables.column", column._table_file, column._table_path, path=column.pathname)


def _describe_columns(columns: Any) -> Recipe:
    path = columns._v_desc._v_pathname
    return _member("pytables.columns", columns._v__tableFile, columns._v__tablePath, path=path)


def _open_columns(recipe: Recipe) -> Any:
    columns, path = _node(recipe).cols, recipe.options["path"]
    return columns._f_col(path) if path else columns


def _describe_attributes(attributes: Any) -> Recipe:
    return _member("pytables.attributes", attributes._v__nodefile, attributes._v__nodepath)


def _describe_store(store: Any) -> Recipe | None:
    if not store.is_open:
        return None
    settings = {k: v for k, v in vars(store).items() if k not in ("_handle", "_path", "_mode")}
    return Recipe("pandas.store", parts=(proxy_for(_describe_file(store._handle)), settings))


def _open_store(recipe: Recipe) -> Any:
    import pandas

    # pandas sets itself up as it opens a store, but cannot be given a file that is open already.
    name = f"tango_safeloader scratch {next(_snapshot_names)}"
    store = pandas.HDFStore(name, "w", driver="H5FD_CORE", driver_core_backing_store=0)
    store.close()
    file, settings = recipe.parts
    stamps = file._proxy_slot.recipe.files
    path = stamps[0].path if stamps else file.filename
    vars(store).update(settings, _handle=unwrap(file), _path=path, _mode="r")
    return store


_TRAITS: dict[str, Any] = dict(audience=Audience.EVERYWHERE, shared=True)

KINDS = [
    Kind(
        "pytables.file",
        "tables:File",
        _describe_file,
        _open_file,
        proxy=_FileProxy,
        unsafe_after_fork=lambda file: bool(file.isopen) and file.mode != "r",
        **_TRAITS,
    ),
    _node_kind("root", "tables.group:RootGroup"),
    _node_kind("soft_link", "tables.link:SoftLink"),
    *(
        _node_kind(name.lower(), f"tables:{name}")
        for name in ("Group", "Array", "CArray", "EArray", "VLArray", "Table")
    ),
    *(
        Kind(f"pytables.{name}", cls, describe, _open_columns, proxy=_NodeProxy, **_TRAITS)
        for name, cls, describe in (
            ("column", "tables:Column", _describe_column),
            ("columns", "tables:Cols", _describe_columns),
        )
    ),
    Kind(
        "pytables.attributes",
        "tables.attributeset:AttributeSet",
        _describe_attributes,
        lambda recipe: _node(recipe)._v_attrs,
        proxy=_NodeProxy,
        **_TRAITS,
    ),
    Kind(
        "pandas.store",
        "pandas:HDFStore",
        _describe_store,
        _open_store,
        proxy=_StoreProxy,
        **_TRAITS,
    ),
]
