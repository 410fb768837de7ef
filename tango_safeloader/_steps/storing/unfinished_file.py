"""A file that HDF5 writes through Python, and that gets its name only once it is whole."""

import io
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SENT_AT_ONCE = 8 << 20


class UnfinishedFile(io.FileIO):
    """It keeps a failed write from HDF5, which would crash when it closed the file.

    The writer calls ``raise_any_error`` after each of its calls to HDF5.
    """

    def __init__(self, path: Path) -> None:
        for leftover in path.parent.glob(f"{path.name}.unfinished-*"):
            leftover.unlink(missing_ok=True)
        # A new name each time, as a rank of a killed run may still be writing to its own.
        super().__init__(f"{path}.unfinished-{secrets.token_hex(4)}", "w+")
        self._path, self._sent = path, 0
        self._error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        done = 0
        while done < len(view) and not self._error:
            done += self._noting_errors(super().write, view[done:])
        if (end := self.tell()) - self._sent > _SENT_AT_ONCE and hasattr(os, "posix_fadvise"):
            # Linux then starts to write them out, so that little is left for the final fsync.
            os.posix_fadvise(self.fileno(), self._sent, end - self._sent, os.POSIX_FADV_DONTNEED)
            self._sent = end
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        return self._noting_errors(super().truncate, size)

    def raise_any_error(self) -> None:
        if error := self._error:
            raise OSError(error.errno, error.strerror, str(self._path))

    def publish(self) -> None:
        self._noting_errors(os.fsync, self.fileno())
        self.raise_any_error()
        self.close()
        os.replace(self.name, self._path)

    def discard(self) -> None:
        """It does nothing after ``publish``."""
        self.close()
        Path(str(self.name)).unlink(missing_ok=True)

    def _noting_errors(self, call: Callable[[Any], Any], argument: Any) -> int:
        try:
            return call(argument)
        except OSError as error:
            self._error = self._error or error
            return 0
