"""Arrow's files, and its IPC and Parquet readers.

Arrow does not tell which file a reader reads, so that is looked for among the files that this
process has open.
"""

import gc
import os
import weakref
from contextlib import suppress
from typing import Any

from tango_safeloader._handles import held_files
from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.kinds.files import reader_recipe, refuse_writer, seek, source_of
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._hdf5.io.identity import Stamp, path_of
from tango_safeloader._util.errors import HandleError, Refusal

_PAST_THE_END = 7919  # Any distance at which no other descriptor is likely to be.

_ipc_files: "weakref.WeakKeyDictionary[Any, Stamp]" = weakref.WeakKeyDictionary()


def _position(file: Any) -> int:
    try:
        return file.tell()
    except (OSError, ValueError):  # After read_at(), there is none until the next seek.
        return 0


def _path(file: Any) -> str | None:
    with suppress(OSError, ValueError):  # Only some kinds of file tell their descriptor.
        descriptor = file.fileno()
        # Its only referent is the name that it was given.
        name = next((held for held in gc.get_referents(file) if isinstance(held, str)), None)
        return path_of(name, descriptor)
    if not file.seekable():
        return None
    position, mark = _position(file), file.size() + _PAST_THE_END
    try:
        with suppress(OSError, ValueError):
            file.seek(mark)  # The descriptor that moves is this file's. A mapped file moves none.
            for descriptor, path in held_files.open_files().items():
                if os.lseek(descriptor, 0, os.SEEK_CUR) == mark:
                    return path
        file.seek(0)
        region = held_files.region_at(file.read_buffer(1).address)
        return region.path if region and not region.offset else None
    finally:
        file.seek(position)


def _arrow_recipe(kind: str, file: Any, opener: str, **options: Any) -> Recipe:
    """The recipe for something that reads one of Arrow's files, or one of Python's."""
    import pyarrow

    fix = f"Let each worker open it: self.reader = lazy({opener}, path)"
    if getattr(file, "closed", False):
        raise Refusal("The file is closed.", fix)
    if isinstance(file, pyarrow.BufferReader):
        return Recipe(kind, options, parts=(file.read_at(file.size(), 0),))
    if isinstance(file, pyarrow.Buffer):
        return Recipe(kind, options, parts=(file.to_pybytes(),))
    if isinstance(file, (str, os.PathLike)):  # Arrow keeps the name only of a file that it maps.
        return Recipe(
            kind, {**options, "memory_map": True}, (Stamp.of(held_files.held_path(file)),)
        )
    if not isinstance(file, pyarrow.NativeFile) and hasattr(file, "read"):
        return reader_recipe(kind, file, options)
    path = _path(file) if isinstance(file, pyarrow.NativeFile) else None
    if path is None:
        raise Refusal("Its file was deleted, or is not one that can be found on this disk.", fix)
    if isinstance(file, pyarrow.MemoryMappedFile):
        options["memory_map"] = True
    return Recipe(kind, options, (Stamp.of(path),))


def _open_source(recipe: Recipe) -> Any:
    import pyarrow

    if recipe.files:
        opener = pyarrow.memory_map if recipe.options.get("memory_map") else pyarrow.OSFile
        return opener(recipe.files[0].path)
    if isinstance(recipe.parts[0], bytes):
        return pyarrow.BufferReader(recipe.parts[0])
    return source_of(recipe)


def _describe_file(file: Any) -> Recipe:
    if not file.closed and file.writable():
        refuse_writer(None, file.mode, closed=False)
    position = 0 if file.closed else _position(file)
    return _arrow_recipe("arrow.file", file, "pyarrow.memory_map", position=position)


def _ipc_stamp(reader: Any) -> Stamp | None:
    """The search may read the whole file, so it is done once for each reader."""
    with suppress(KeyError, HandleError):
        known = _ipc_files[reader]
        if (stamp := Stamp.of(known.path)).inode == known.inode:
            return stamp
    path = _search_ipc(reader)
    if path is None:
        return None
    _ipc_files[reader] = Stamp.of(path)
    return _ipc_files[reader]


def _search_ipc(reader: Any) -> str | None:
    import pyarrow

    count = reader.num_record_batches
    candidates = {path: descriptor for descriptor, path in held_files.open_files().items()}
    columns = reader.get_batch(0).columns if count else []
    buffer = next((held for column in columns for held in column.buffers() if held), None)
    region = held_files.region_at(buffer.address) if buffer else None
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

    if stamp := _ipc_stamp(reader):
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

    if parquet.closed:
        raise Refusal("The Parquet file is closed.", "Keep it open while it is in use.")
    source = gc.get_referents(parquet.reader)[0]  # It has no attribute for this.
    schema = parquet.schema_arrow
    coded = [field.name for field in schema if pyarrow.types.is_dictionary(field.type)]
    recipe = _arrow_recipe(
        "arrow.parquet", source, "pyarrow.parquet.ParquetFile", read_dictionary=coded
    )
    # The other options cannot be read back, but those that alter the data show in the schema.
    with suppress(OSError, pyarrow.ArrowException):
        if _open_parquet(recipe).schema_arrow.equals(schema):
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


_TRAITS: dict[str, Any] = dict(audience=Audience.EVERYWHERE)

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
