"""A file that values are appended to, and that a kill at any moment leaves readable."""

import os
import pickle
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

_HEADER = struct.Struct("<QQ")  # A record's length and checksum.


class Spool:
    """Pickled records in a file. A kill may lose a whole HDF5 file, but only the last of these."""

    def __init__(self, path: Path) -> None:
        self.path, self._end = path, 0
        path.touch()

    def __iter__(self) -> Iterator[Any]:
        """The whole records. ``append`` goes on after the last one that was given."""
        self._end, size = 0, self.path.stat().st_size
        with open(self.path, "rb") as file:
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length, checksum = _HEADER.unpack(header)
                data = file.read(min(length, size - file.tell()))
                if xxhash.xxh3_64_intdigest(data) != checksum:
                    return
                self._end = file.tell()
                yield pickle.loads(data)

    def append(self, value: Any) -> None:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        try:
            with open(self.path, "r+b") as file:
                if file.seek(0, os.SEEK_END) != self._end:
                    file.truncate(file.seek(self._end))
                file.write(_HEADER.pack(len(data), xxhash.xxh3_64_intdigest(data)))
                file.write(data)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self._end += _HEADER.size + len(data)
