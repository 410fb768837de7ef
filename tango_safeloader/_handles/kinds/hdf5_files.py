"""Describing and reopening ``h5py.File``, whatever its driver and mode."""

import gc
import importlib
import inspect
import io
import itertools
import operator
import os
import sys
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any

import h5py
import xxhash
from h5py import h5f, h5i, h5p

from tango_safeloader._handles.proxy import proxy_for, recipe_of, unwrap
from tango_safeloader._handles.recipe import Recipe, once_per_pickle
from tango_safeloader._hdf5.chunks.filters import imported_plugins
from tango_safeloader._hdf5.io.identity import Stamp, path_of
from tango_safeloader._hdf5.io.remote import urls
from tango_safeloader._hdf5.io.remote.credentials import is_url
from tango_safeloader._hdf5.io.remote.remote_bytes import RemoteBytes
from tango_safeloader._hdf5.through_h5py import FILE_HOLDERS, open_file_object
from tango_safeloader._util.errors import HandleError, Refusal
from tango_safeloader._util.file_errors import is_storage_failure

FILE = "hdf5.file"
_ONE_FILE_DRIVERS = (None, "sec2", "stdio", "windows", "direct")
_CACHE_OPTIONS = ("rdcc_nslots", "rdcc_nbytes", "rdcc_w0")
_SIGNATURE = inspect.signature(h5py.File)
_SPLIT_SUFFIXES = ("-m.h5", "-r.h5")
_ACCESS_LIST_COPIES = 7  # More references than another thread is likely to take meanwhile.
_LAZY_FIX = "Let each worker open it: self.file = lazy(h5py.File, name, 'r', driver=...)"

# The datasets of one in-memory file must share one copy of it.
_images: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_image_names = itertools.count()


def describe(file: h5py.File) -> Recipe:
    writing = file.mode != "r"
    if writing:
        file.flush()  # Otherwise a reader silently sees stale data.
    options, driver, name = _open_options(file), file.driver, file.filename
    changing = writing or file.swmr_mode
    if driver in _ONE_FILE_DRIVERS or driver == "mpio":
        descriptor = file.id.get_vfd_handle() if driver == "sec2" else None
        paths = [path_of(name, descriptor)]
        if driver in ("stdio", "direct"):
            options["driver"] = driver
    elif driver == "core" and not writing and os.path.isfile(name):
        paths = [path_of(name)]
        options.update(driver="core", backing_store=False)
    elif driver == "core":
        return _image_recipe(file, options)
    elif driver == "fileobj":
        return _describe_over_object(file, options)
    elif driver == "family":
        members = itertools.takewhile(os.path.exists, (name % i for i in itertools.count()))
        paths = [path_of(name % 0), *map(path_of, list(members)[1:])]
        member_size = file.id.get_access_plist().get_fapl_family()[0]
        options.update(driver="family", name=os.path.abspath(name), memb_size=member_size)
    elif all(os.path.exists(name + suffix) for suffix in _SPLIT_SUFFIXES):
        paths = [path_of(name + suffix) for suffix in _SPLIT_SUFFIXES]
        options.update(driver="split", name=os.path.abspath(name))
    else:
        raise Refusal(f"HDF5 does not tell how its {driver} driver was set up.", _LAZY_FIX)
    files = tuple(Stamp.of(path, changing=changing, hdf5=True) for path in paths)
    return Recipe(FILE, options, files, hints=_plugin_hints())


def proxy_of(file: h5py.File) -> Any:
    """A proxy for an open file, to be a part of another recipe."""
    recipe = describe(file)
    key = recipe.hints.get("image")
    return _images.setdefault(key, proxy_for(recipe)) if key else proxy_for(recipe)


def recipe_for_call(opener: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recipe | None:
    """The recipe for ``lazy(h5py.File, path)``, so that it gets all that an open file does."""
    if opener is not h5py.File:
        return None
    options = dict(_SIGNATURE.bind(*args, **kwargs).arguments)
    options.update(options.pop("kwds", {}))
    name = options.pop("name")
    options.pop("mode", None)
    plain = all(isinstance(value, (str, int, float, type(None))) for value in options.values())
    named = isinstance(name, (str, bytes, os.PathLike))
    if not (plain and named and options.get("driver") in _ONE_FILE_DRIVERS):
        return None
    stamp = Stamp(os.path.abspath(os.path.expanduser(os.fsdecode(name))), hdf5=True)
    with suppress(HandleError):  # A missing file is an error only once it is needed.
        stamp = Stamp.of(stamp.path, changing=bool(options.get("swmr")), hdf5=True)
    return Recipe(FILE, options, (stamp,))


def refresh(recipe: Recipe) -> Recipe:
    """Flush the file if this process has begun to write to it since the proxy was made."""
    writer = _writers().get(_identity(recipe.files[0].path)) if recipe.files else None
    if writer is not None:
        writer.flush()
        files = tuple(replace(stamp, changing=True) for stamp in recipe.files)
        swmr = {"swmr": True} if writer.swmr_mode else {}
        recipe = replace(recipe, files=files, options={**recipe.options, **swmr})
    return replace(recipe, hints={**recipe.hints, **_plugin_hints()})


def flush_writers() -> list[h5py.File]:
    """Flush the files that this process writes, so that a fork inherits nothing left to write."""
    writers = list(_open_here(h5f.ACC_RDWR, h5f.OBJ_FILE).values())
    for writer in writers:
        writer.flush()
    return writers


def open_file(recipe: Recipe) -> h5py.File:
    _load_plugins(recipe.hints)
    options = dict(recipe.options)
    if not recipe.files:
        source = recipe.parts[0]
        if isinstance(source, bytes):
            return _open_image(source, options)
        return open_file_object(unwrap(source), options)
    stamp = recipe.files[0]
    if is_url(stamp.path):
        return _open_remote(stamp.path)
    name = options.pop("name", stamp.path)
    try:
        return h5py.File(name, "r", **options)
    except OSError as error:
        failure = error
    # HDF5 refuses a second open with other flags in one process, so share the first.
    if (held := _open_here().get(_identity(stamp.path))) is not None:
        return held
    if stamp.changing:
        # The writer holds the lock, and has flushed for us.
        with suppress(OSError):
            return h5py.File(name, "r", **{**options, "locking": False})
        # Newer formats also mark the file as in use. Only the file-object driver ignores that.
        if options.pop("driver", None) in _ONE_FILE_DRIVERS:
            options.pop("swmr", None)
            with suppress(OSError):
                return open_file_object(open(name, "rb"), options)
    with suppress(OSError), open(stamp.path, "rb") as file:
        if file.read(4) in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            failure = OSError("it is a classic netCDF-3 file. Convert it: nccopy -k nc4 OLD NEW")
    raise HandleError(f"Cannot open {name} as an HDF5 file: {failure}") from None


def remote_file(url: str) -> Any:
    """A proxy for the version of an object that is there now."""
    return proxy_for(Recipe(FILE, {}, (Stamp.of(url, hdf5=True),)))


def _open_remote(url: str) -> h5py.File:
    try:
        return open_file_object(RemoteBytes(urls.describe(url)).as_file(), {})
    except OSError as error:
        if is_storage_failure(error):
            raise
        raise HandleError(f"Cannot open {url} as an HDF5 file: {error}") from None


def _open_options(file: h5py.File) -> dict[str, Any]:
    """The settings that matter to a reader, where they differ from HDF5's defaults."""
    access, default = file.id.get_access_plist(), h5p.create(h5p.FILE_ACCESS)
    caches = zip(_CACHE_OPTIONS, access.get_cache()[1:], default.get_cache()[1:], strict=True)
    options = {name: value for name, value, usual in caches if value != usual}
    if file.swmr_mode:
        options["swmr"] = True
    if hasattr(access, "get_file_locking") and not access.get_file_locking()[0]:
        options["locking"] = False
    if (pages := access.get_page_buffer_size())[0]:
        options.update(zip(("page_buf_size", "min_meta_keep", "min_raw_keep"), pages, strict=True))
    return options


def _describe_over_object(file: h5py.File, options: dict[str, Any]) -> Recipe:
    source = _object_read_by(file)
    if source is not None and not hasattr(source, "getbuffer"):
        if type(source).__module__ != "_io":
            inner = recipe_of(source)
            part = proxy_for(inner) if inner else source
            return Recipe(FILE, options, parts=(part,), hints=_plugin_hints())
        if type(getattr(source, "raw", source)) is not io.FileIO:
            return _image_recipe(file, options)  # Its name may be that of an archive around it.
        source.flush()
        path = path_of(source.name, source.fileno())
        # Changing even if it is read-only: open_file() gets past a writer's lock this way.
        return Recipe(
            FILE, options, (Stamp.of(path, changing=True, hdf5=True),), hints=_plugin_hints()
        )
    return _image_recipe(file, options)


def _object_read_by(file: h5py.File) -> Any:
    """The Python file object under ``file``, or ``None``. This infers what h5py does not tell.

    h5py keeps only the object's ``repr``, which others may share. But each copy of the file's
    access list holds a reference to the object, so its count of references tells which it is.
    """
    candidates = _file_objects().get(file.filename, [])
    before = list(map(sys.getrefcount, candidates))
    copies = [file.id.get_access_plist() for _ in range(_ACCESS_LIST_COPIES)]
    gained = list(map(operator.sub, map(sys.getrefcount, candidates), before))
    return candidates[gained.index(len(copies))] if gained.count(len(copies)) == 1 else None


@once_per_pickle
def _file_objects() -> dict[str, list[Any]]:
    """The open file objects of this process, by the name that h5py would give a file over each."""
    objects = gc.get_objects()
    classes = {cls for cls in set(map(type, objects)) if _is_file_class(cls)}
    found: dict[str, list[Any]] = {}
    for obj in objects:
        if type(obj) in classes:
            with suppress(Exception):
                if not getattr(obj, "closed", False):
                    found.setdefault(repr(obj).encode("ascii", "replace").decode(), []).append(obj)
    return found


def _is_file_class(cls: type) -> bool:
    return all(any(name in vars(base) for base in cls.__mro__) for name in ("read", "seek"))


def _image_recipe(file: h5py.File, options: dict[str, Any]) -> Recipe:
    image = file.id.get_file_image()
    cache = {name: value for name, value in options.items() if name.startswith("rdcc_")}
    hints = {
        **_plugin_hints(),
        "image": f"{xxhash.xxh3_128_hexdigest(image)}{sorted(cache.items())}",
    }
    known = _images.get(hints["image"])
    parts = (image,) if known is None else known._proxy_slot.recipe.parts
    return Recipe(FILE, cache, parts=parts, hints=hints)


def _open_image(image: bytes, options: dict[str, Any]) -> h5py.File:
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_fapl_core(backing_store=False)
    access.set_file_image(image)
    unused, *usual = access.get_cache()
    access.set_cache(unused, *map(options.get, _CACHE_OPTIONS, usual))
    name = b"tango_safeloader image %d" % next(_image_names)  # HDF5 tells files apart by name.
    return h5py.File(h5f.open(name, h5f.ACC_RDONLY, fapl=access))


@once_per_pickle
def _writers() -> dict[Any, h5py.File]:
    return _open_here(h5f.ACC_RDWR)


def _open_here(intent: int = 0, types: int = FILE_HOLDERS) -> dict[Any, h5py.File]:
    """The files on disk that this process has open with the given flags, by identity."""
    found = {}
    for identifier in h5f.get_obj_ids(types=types):
        with suppress(ValueError, RuntimeError):  # Another thread may be closing it.
            file_id = h5i.get_file_id(identifier)
            if file_id.get_intent() & intent == intent:
                file = h5py.File(file_id)
                source = file_id.get_vfd_handle() if file.driver == "sec2" else file.filename
                if identity := _identity(source):
                    found[identity] = file
    return found


def _identity(source: str | int) -> tuple[int, int] | None:
    try:
        stat = os.stat(source)
    except OSError:
        return None
    return stat.st_dev, stat.st_ino


def _plugin_hints() -> dict[str, Any]:
    paths = [os.fsdecode(h5py.h5pl.get(i)) for i in range(h5py.h5pl.size())]
    return {"import": imported_plugins(), "plugins": paths}


def _load_plugins(hints: Any) -> None:
    for name in hints.get("import", ()):
        importlib.import_module(name)
    known = _plugin_hints()["plugins"]
    for path in hints.get("plugins", ()):
        if path not in known:
            h5py.h5pl.append(os.fsencode(path))
