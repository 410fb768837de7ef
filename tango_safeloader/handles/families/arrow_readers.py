"""Arrow's files, and its IPC and Parquet readers.

A reader does not tell which file it reads, so that is looked for among the files that this process
has open, by content.
"""

import gc
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tango_safeloader.errors import HandleError, Refusal
from tango_safeloader.handles import process
from tango_safeloader.handles.families.files import refuse_writer, seek
from tango_safeloader.handles.recipe import Recipe
from tango_safeloader.handles.stamps import Stamp, path_of
from tango_safeloader.handles.table import Kind, Reach

_BLOCK = 1 << 20

_found: "weakref.WeakKeyDictionary[Any, Stamp]" = weakref.WeakKeyDictionary()


def _remembered(reader: Any, search: Callable[[Any], str | None]) -> Stamp | None:
    """A search may read the whole file, so it is done once for each reader."""
    with suppress(KeyError, HandleError):
        known = _found[reader]
        if (stamp := Stamp.of(known.path)).inode == known.inode:
            return stamp
    path = search(reader)
    if path is None:
        return None
    _found[reader] = Stamp.of(path)
    return _found[reader]


def _same_bytes(file: Any, descriptor: int, offsets: Any) -> bool:
    return all(file.read_at(_BLOCK, at) == os.pread(descriptor, _BLOCK, at) for at in offsets)


def _search_file(file: Any) -> str | None:
    with suppress(OSError, ValueError):  # Only some kinds of file have a descriptor.
        descriptor = file.fileno()
        # Its only referent is the name that it was given.
        name = next((held for held in gc.get_referents(file) if isinstance(held, str)), None)
        return path_of(name, descriptor)
    size = file.size()
    matches = {
        path: descriptor
        for path, descriptor in process.open_files().items()
        if os.fstat(descriptor).st_size == size and not process.is_open_for_writing(path)
        if _same_bytes(file, descriptor, {0, max(0, size - _BLOCK)})
    }
    everything = range(0, size, _BLOCK) if len(matches) > 1 else ()
    return next((p for p in sorted(matches) if _same_bytes(file, matches[p], everything)), None)


def _source(file: Any, opener: str) -> tuple[tuple[Stamp, ...], tuple[bytes, ...]]:
    """The ``files`` and ``parts`` of a recipe for what ``file`` holds."""
    import pyarrow

    fix = f"Let each worker open it: self.reader = lazy({opener}, path)"
    if file is not None and file.closed:
        raise Refusal("The file is closed.", fix)
    if isinstance(file, pyarrow.BufferReader):
        return (), (file.read_at(file.size(), 0),)
    stamp = _remembered(file, _search_file) if file is not None and file.seekable() else None
    if stamp is None:
        raise Refusal("Arrow does not tell which file it reads, and no local one matches.", fix)
    return (stamp,), ()


def _open_source(recipe: Recipe) -> Any:
    import pyarrow

    if not recipe.files:
        return pyarrow.BufferReader(recipe.parts[0])
    opener = pyarrow.memory_map if recipe.options["memory_map"] else pyarrow.OSFile
    return opener(recipe.files[0].path)


def _is_mapped(file: Any) -> bool:
    return type(file).__name__ == "MemoryMappedFile"


def _describe_file(file: Any) -> Recipe:
    if not file.closed and file.writable():
        refuse_writer(None, file.mode, closed=False)
    files, parts = _source(file, "pyarrow.memory_map")
    options = {"memory_map": _is_mapped(file), "position": file.tell()}
    return Recipe("arrow.file", options, files, parts)


def _search_ipc(reader: Any) -> str | None:
    import pyarrow

    count, candidates = reader.num_record_batches, process.open_files()
    columns = reader.get_batch(0).columns if count else []
    buffer = next((held for column in columns for held in column.buffers() if held), None)
    region = process.region_at(buffer.address) if buffer else None
    if region and region.path in candidates:  # It reads from a map of this very file.
        candidates, to_compare = {region.path: candidates[region.path]}, 1
    else:
        to_compare = count
    for path, descriptor in sorted(candidates.items()):
        with suppress(OSError, pyarrow.ArrowException):
            if os.pread(descriptor, 6, 0) != b"ARROW1":
                continue
            other = pyarrow.ipc.open_file(pyarrow.memory_map(path))
            alike = other.num_record_batches == count and other.schema.equals(reader.schema, True)
            pairs = ((reader.get_batch(i), other.get_batch(i)) for i in range(to_compare))
            if alike and all(_same_batch(*pair) for pair in pairs):
                return path
    return None


def _same_batch(one: Any, other: Any) -> bool:
    # NaN equals nothing, and serializing leaves out dictionaries: so neither is enough alone.
    flat = all("dictionary" not in str(field.type) for field in one.schema)
    return one.equals(other) or (flat and one.serialize().equals(other.serialize()))


def _describe_ipc(reader: Any) -> Recipe:
    import pyarrow

    if stamp := _remembered(reader, _search_ipc):
        return Recipe("arrow.ipc", {"memory_map": True}, (stamp,))
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_file(sink, reader.schema) as writer:
        for index in range(reader.num_record_batches):
            writer.write_batch(*reader.get_batch_with_custom_metadata(index))
    return Recipe("arrow.ipc", parts=(sink.getvalue().to_pybytes(),))


def _open_ipc(recipe: Recipe) -> Any:
    import pyarrow

    return pyarrow.ipc.open_file(_open_source(recipe))


def _describe_parquet(parquet: Any) -> Recipe:
    import pyarrow

    held = gc.get_referents(parquet.reader)
    file = next((obj for obj in held if isinstance(obj, pyarrow.NativeFile)), None)
    files, parts = _source(file, "pyarrow.parquet.ParquetFile")
    schema = parquet.schema_arrow
    coded = [field.name for field in schema if pyarrow.types.is_dictionary(field.type)]
    options = {"memory_map": _is_mapped(file), "read_dictionary": coded}
    recipe = Recipe("arrow.parquet", options, files, parts)
    # The other options cannot be read back, but those that alter the data show in the schema.
    with suppress(OSError, pyarrow.ArrowException), _open_parquet(recipe) as reopened:
        if reopened.schema_arrow.equals(schema):
            return recipe
    raise Refusal(
        "It was opened with options that change what it reads, and Arrow does not tell which.",
        "Let each worker open it: self.reader = lazy(pyarrow.parquet.ParquetFile, path, ...)",
    )


def _open_parquet(recipe: Recipe) -> Any:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(_open_source(recipe), read_dictionary=recipe.options["read_dictionary"])


def _open_file(recipe: Recipe) -> Any:
    return seek(_open_source(recipe), recipe)


_TRAITS: dict[str, Any] = dict(reach=Reach.EVERYWHERE)

KINDS = [
    # Eager, as Arrow would take a proxy for a Python file, and copy all that it reads.
    Kind("arrow.file", "pyarrow:NativeFile", _describe_file, _open_file, eager=True, **_TRAITS),
    Kind("arrow.os_file", "pyarrow:OSFile", _describe_file, **_TRAITS),
    Kind("arrow.memory_map", "pyarrow:MemoryMappedFile", _describe_file, **_TRAITS),
    Kind("arrow.buffer_reader", "pyarrow:BufferReader", _describe_file, **_TRAITS),
    Kind("arrow.ipc", "pyarrow.ipc:RecordBatchFileReader", _describe_ipc, _open_ipc, **_TRAITS),
    Kind(
        "arrow.parquet", "pyarrow.parquet:ParquetFile", _describe_parquet, _open_parquet, **_TRAITS
    ),
]
