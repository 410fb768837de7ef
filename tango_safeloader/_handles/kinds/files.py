"""Plain files and the layers over them: buffering, text and compression."""

import gc
import importlib
import io
import os
import stat
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.proxy import proxy_for, recipe_of, refusing, unwrap
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._hdf5.io.identity import Stamp, path_of
from tango_safeloader._util.errors import OpenForWriting, Refusal

_FileProxy = refusing("write", "writelines", "truncate")


def refuse_writer(name: Any, mode: str, closed: bool) -> NoReturn:
    subject = name if isinstance(name, (str, os.PathLike)) and name else "The file"
    raise OpenForWriting(
        f"{subject} {'was' if closed else 'is'} open for writing (mode {mode!r}), "
        "and a copy of the handle could empty or corrupt it.",
        "Store its path instead, or close it and open it for reading.",
    )


def reader_recipe(kind: str, source: Any, options: dict[str, Any], *parts: Any) -> Recipe:
    """The recipe for something that reads the binary stream ``source``."""
    inner = recipe_of(source)  # Any refusal should name the outer object, which the user made.
    if inner and inner.kind in ("file.binary", "file.raw") and inner.files:
        return Recipe(kind, options, inner.files, parts)
    return Recipe(kind, options, parts=(*parts, proxy_for(inner) if inner else source))


def source_of(recipe: Recipe) -> Any:
    """What a ``reader_recipe`` recipe reads: a path, or a stream at its start."""
    if recipe.files:
        return recipe.files[0].path
    source = unwrap(recipe.parts[-1])
    source.seek(0)
    return source


def seek(stream: Any, recipe: Recipe) -> Any:
    stream.seek(recipe.options["position"])
    return stream


def position_of(stream: Any) -> int:
    if not stream.seekable():
        _refuse_stream()
    return stream.tell()


def closed_file(text: bool = False) -> Recipe:
    return Recipe("file.closed", {"mode": "r" if text else "rb"})


def _open_closed(recipe: Recipe) -> Any:
    with open(os.devnull, recipe.options["mode"]) as file:
        return file


def _refuse_stream() -> NoReturn:
    raise Refusal(
        "It is a pipe, socket or device, so what it gives cannot be read again.",
        "Save the data to a file, or let each worker open its own with lazy(...).",
    )


def _standard(stream: Any) -> Recipe | None:
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        text = getattr(sys, name)
        if stream is text or stream is getattr(text, "buffer", None):
            return Recipe("file.standard", {"stream": name, "binary": stream is not text})
    return None


def _open_standard(recipe: Recipe) -> Any:
    stream = getattr(sys, recipe.options["stream"])
    return stream.buffer if recipe.options["binary"] else stream


def _describe_binary(file: Any) -> Recipe:
    if recipe := _standard(file):
        return recipe
    raw = getattr(file, "raw", file)
    if not isinstance(raw, io.FileIO):  # A member of a tar file, say.
        if not isinstance(file, io.BufferedReader):
            refuse_writer(None, "wb", file.closed)
        if file.closed:
            return closed_file()
        return Recipe("file.binary", {"position": position_of(file)}, parts=(raw,))
    if raw.mode != "rb":
        refuse_writer(raw.name, raw.mode, raw.closed)
    if raw.closed:
        return closed_file()
    if not stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
        _refuse_stream()
    stamp = Stamp.of(path_of(raw.name, raw.fileno()))
    return Recipe("file.raw" if file is raw else "file.binary", {"position": file.tell()}, (stamp,))


def _open_binary(recipe: Recipe) -> Any:
    source = source_of(recipe)
    raw = io.FileIO(source) if recipe.files else source
    return seek(raw if recipe.kind == "file.raw" else io.BufferedReader(raw), recipe)


def _describe_text(file: io.TextIOWrapper) -> Recipe | None:
    if recipe := _standard(file):
        return recipe
    try:
        recipe_of(file.buffer)  # Refuses writers and pipes.
    except OpenForWriting:
        if hasattr(file, "mode"):  # From open(), so it has the mode that the user wrote.
            refuse_writer(getattr(file, "name", None), file.mode, file.closed)
        raise
    if type(file) is not io.TextIOWrapper:
        return None
    if file.closed:
        return closed_file(text=True)
    try:
        position = position_of(file)
    except OSError:
        raise Refusal(
            "Python cannot tell the position of a text file during next() or a for loop.",
            "Read lines with readline(), or call seek(0) afterwards.",
        ) from None
    options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline(file)}
    return reader_recipe("file.text", file.buffer, {**options, "position": position})


def _newline(file: io.TextIOWrapper) -> str | None:
    """``open``'s argument has no attribute, but the garbage collector can see it."""

    def held_strings() -> tuple[list[str], bool]:
        held = gc.get_referents(file)
        # Between the encoding and the errors: the argument, then decoded text; each if it is set.
        strings = [item for item in held if isinstance(item, str)][1:-1]
        return strings, any(isinstance(item, io.IncrementalNewlineDecoder) for item in held)

    strings, universal = held_strings()
    if universal and strings == [""]:
        file.seek(file.tell())  # Drops the decoded text, in case the empty string is that.
        strings, universal = held_strings()
    return strings[0] if strings and not (universal and strings[0]) else None


def _open_text(recipe: Recipe) -> Any:
    settings = {key: value for key, value in recipe.options.items() if key != "position"}
    layer: Any = open if recipe.files else io.TextIOWrapper
    return seek(layer(source_of(recipe), **settings), recipe)


def _describe_gzip(file: Any) -> Recipe:
    if file.writable():
        refuse_writer(file.name, "wb", file.closed)
    if file.closed:
        return closed_file()
    if file.myfileobj is None:
        _require_start(file, file.fileobj, lambda: type(file)(fileobj=file.fileobj, mode="rb"))
    return reader_recipe("file.gzip", file.fileobj, {"position": file.tell()})


def _describe_bz2_or_lzma(file: Any) -> Recipe | None:
    if file.closed:
        return None  # It has let go of its file, and pickles as it is.
    if file.writable():
        refuse_writer(getattr(file._fp, "name", None), "wb", closed=False)
    # LZMA's format and filters, which it keeps for rewinding.
    settings = {k: v for k, v in file._buffer.raw._decomp_args.items() if v}
    if not file._closefp:
        _require_start(file, file._fp, lambda: type(file)(file._fp, **settings))
    options = {**settings, "position": file.tell()}
    return reader_recipe(f"file.{type(file).__module__}", file._fp, options)


def _require_start(file: Any, source: Any, reopen: Callable[[], Any]) -> None:
    """Refuse a decompressor that began in the middle of ``source``: a copy begins at its start.

    None records where it began. So a second one reads from the start, and the two are compared.
    """
    inner = file._buffer.raw  # It has decoded `_pos` bytes; `_size` is negative until the end.
    if not inner._pos and inner._size < 0:
        same = position_of(source) == 0
    else:
        ahead, place = file.peek(1), position_of(source)
        try:
            source.seek(0)
            with reopen() as copy:
                copy.seek(file.tell())
                same = copy.read(len(ahead) or 1) == ahead
                copy.seek(0)
                copy._buffer.raw.seek(inner._pos)
                same &= getattr(copy._buffer.raw, "_crc", 0) == getattr(inner, "_crc", 0)  # gzip's.
        except Exception:  # Each library has its own for data that is not in its format.
            same = False
        finally:
            source.seek(place)
    if not same:
        raise Refusal(
            "It began reading in the middle of its file, and does not tell where.",
            "Open it and seek in a function, and let each worker call that: lazy(opener, path)",
        )


def _open_compressed(recipe: Recipe) -> Any:
    settings = {key: value for key, value in recipe.options.items() if key != "position"}
    library = importlib.import_module(recipe.kind.removeprefix("file."))
    return seek(library.open(source_of(recipe), **settings), recipe)


def _describe_temporary(wrapper: Any) -> Recipe | None:
    """Only the file inside travels, so that no copy deletes it."""
    return recipe_of(wrapper.file)


def _kind(name: str, cls: Any, describe: Any, open: Any = None, **traits: Any) -> Kind:
    return Kind(name, cls, describe, open, audience=Audience.PROCESSES, proxy=_FileProxy, **traits)


KINDS = [
    _kind("file.raw", io.FileIO, _describe_binary, _open_binary),
    _kind("file.binary", io.BufferedReader, _describe_binary, _open_binary),
    _kind("file.writer", io.BufferedWriter, _describe_binary),
    _kind("file.random", io.BufferedRandom, _describe_binary),
    _kind("file.text", io.TextIOWrapper, _describe_text, _open_text, subclasses=True),
    _kind("file.gzip", "gzip:GzipFile", _describe_gzip, _open_compressed),
    _kind("file.bz2", "bz2:BZ2File", _describe_bz2_or_lzma, _open_compressed),
    _kind("file.lzma", "lzma:LZMAFile", _describe_bz2_or_lzma, _open_compressed),
    _kind("file.temporary", "tempfile:_TemporaryFileWrapper", _describe_temporary),
    _kind("tar.member", "tarfile:ExFileObject", _describe_binary),
    Kind("file.closed", open=_open_closed, eager=True, is_data=False),
    Kind("file.standard", open=_open_standard, eager=True, is_data=False),
]
