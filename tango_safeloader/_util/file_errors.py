"""The errors about files. Those about configs derive from Tango's, so are in ``errors.py``."""

import pickle


class HandleError(OSError):
    """A file cannot be reopened or read as it was."""

    def __str__(self) -> str:
        return printable(super().__str__())


class MissingObject(HandleError, FileNotFoundError):
    """A URL names no object."""


class Refusal(pickle.PicklingError, TypeError):
    """Reopening one handle would not give the same data. Picklers raise both base classes."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason, fix)
        self.reason, self.fix = reason, fix

    def __str__(self) -> str:
        return printable(f"{self.reason} {self.fix}".rstrip())


class SafeLoaderWarning(UserWarning):
    """The category of every warning from this package."""

    def __str__(self) -> str:
        return printable(super().__str__())


def is_storage_failure(error: BaseException) -> bool:
    """Whether bytes could not be had. HDF5's own errors about what they hold name no file."""
    return isinstance(error, HandleError) or bool(getattr(error, "filename", None))


def name_file(error: Exception, path: object) -> None:
    """Add the file to one of HDF5's errors, which never say which file is damaged."""
    place = printable(path)
    bare = type(error) in (OSError, RuntimeError) and len(error.args) == 1
    if bare and place not in str(error):
        error.args = (f"{error}, in {place}",)


_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in [*_CONTROLS, *range(0xD800, 0xE000)]}
_ESCAPES_BUT_NEWLINE = {**_ESCAPES, ord("\n"): "\n"}


def printable(text: object, *, one_line: bool = False) -> str:
    """Text with its control characters escaped, since a name in it could drive the terminal."""
    return str(text).translate(_ESCAPES if one_line else _ESCAPES_BUT_NEWLINE)
