"""Zip, tar and ``.npz`` archives."""

import io
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.kinds import files
from tango_safeloader._handles.proxy import refusing
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._util.errors import HandleError, Refusal

_EMPTY_ZIP = b"PK\x05\x06" + bytes(18)


@cache
def _zip_attributes() -> set[str]:
    """What opening an archive sets. Anything else is a password, or a subclass's."""
    import zipfile

    return set(vars(zipfile.ZipFile(io.BytesIO(_EMPTY_ZIP)))) - {"pwd"}


def _describe_zip(archive: Any) -> Recipe:
    import zipfile

    if archive.mode != "r":
        files.refuse_writer(archive.filename, archive.mode, archive.fp is None)
    extras = {name: value for name, value in vars(archive).items() if name not in _zip_attributes()}
    cls = None if type(archive) is zipfile.ZipFile else type(archive)
    if archive.fp is None:  # It is closed, but its list of members can still be read.
        listing = {name: getattr(archive, name) for name in ("filename", "filelist", "NameToInfo")}
        return Recipe("zip.closed", parts=({**extras, **listing},), cls=cls)
    encoding = getattr(archive, "metadata_encoding", None)
    options = {"metadata_encoding": encoding} if encoding else {}
    return replace(files.reader_recipe("zip.file", archive.fp, options, extras), cls=cls)


def _open_zip(recipe: Recipe) -> Any:
    import zipfile

    if recipe.kind == "zip.closed":
        archive = zipfile.ZipFile(io.BytesIO(_EMPTY_ZIP))
        archive.close()
    else:
        archive = zipfile.ZipFile(files.source_of(recipe), **recipe.options)
    archive.__class__ = recipe.cls or zipfile.ZipFile
    vars(archive).update(recipe.parts[0])
    return archive


def _describe_zip_member(member: Any) -> Recipe:
    if member.closed:
        return files.closed_file()
    options = {
        "name": member.name,
        "crc": member._expected_crc,  # Names may repeat, or be in another encoding.
        "position": files.position_of(member),
    }
    return files.reader_recipe("zip.member", member._fileobj._file, options, member._pwd)


def _open_zip_member(recipe: Recipe) -> Any:
    import zipfile

    name, crc = recipe.options["name"], recipe.options["crc"]
    with zipfile.ZipFile(files.source_of(recipe)) as archive:  # The member keeps the file open.
        matches = [info for info in archive.infolist() if crc == info.CRC]
        if not matches:
            raise HandleError(f"{archive.filename} no longer has the same {name!r}.")
        info = next((info for info in matches if info.filename == name), matches[0])
        return files.seek(archive.open(info, pwd=recipe.parts[0]), recipe)


def _check_tar(archive: Any) -> None:
    """A tar file pickles as it is once its file does, which saves each worker a scan."""
    source = archive.fileobj
    if isinstance(source, io.BytesIO):
        return
    streamed = type(source).__name__ == "_Stream"
    if streamed and source._extfileobj:
        return
    if archive.mode != "r":
        files.refuse_writer(archive.name, archive.mode, archive.closed)
    if streamed and not archive.closed:
        raise Refusal(
            "A tar file in stream mode ('r|') cannot be reopened where it is.",
            "Open it with mode 'r', or let each worker open it: lazy(tarfile.open, path, 'r|')",
        )


def _describe_npz(archive: Any) -> Recipe | None:
    if archive.zip is None:
        return None
    options = {"allow_pickle": archive.allow_pickle, **(archive.pickle_kwargs or {})}
    options["max_header_size"] = archive.max_header_size
    return files.reader_recipe("npz.file", archive.zip.fp, options)


def _open_npz(recipe: Recipe) -> Any:
    return np.load(files.source_of(recipe), **recipe.options)


KINDS = [
    Kind(
        "zip.file",
        "zipfile:ZipFile",
        _describe_zip,
        _open_zip,
        audience=Audience.PROCESSES,
        proxy=refusing("write", "writestr", "mkdir"),
        subclasses=True,
    ),
    Kind("zip.closed", open=_open_zip, eager=True, is_data=False),
    Kind(
        "zip.member",
        "zipfile:ZipExtFile",
        _describe_zip_member,
        _open_zip_member,
        audience=Audience.PROCESSES,
    ),
    Kind("tar.file", "tarfile:TarFile", _check_tar, audience=Audience.PROCESSES, subclasses=True),
    Kind("npz.file", np.lib.npyio.NpzFile, _describe_npz, _open_npz, audience=Audience.PROCESSES),
]
