"""Making our errors the last thing that ``tango run`` prints, without a dozen frames above them."""

import atexit
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tango.common import logging as tango_logging

from tango_safeloader.errors import SafeLoaderError
from tango_safeloader.inputs import located

_last_words: list[str] = []


@contextmanager
def reading_config(step: str) -> Iterator[None]:
    """Name the step in any error of ours, and have Tango print that error bare."""
    try:
        with located(f'step "{step}"'):
            yield
    except SafeLoaderError:
        if _under_tango_cli():
            logging.root.addFilter(_drop_frames)
        raise


def repeat_at_exit(error: BaseException | None) -> None:
    """Tango follows a failed step with the other steps' output, and a table."""
    if isinstance(error, SafeLoaderError) and _under_tango_cli():
        if not _last_words:
            atexit.register(lambda: print(*_last_words, sep="\n", file=sys.stderr))
        text = f"{type(error).__name__}: {error}"
        if text not in _last_words:
            _last_words.append(text)


def _under_tango_cli() -> bool:
    return sys.excepthook is tango_logging.excepthook


def _drop_frames(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, SafeLoaderError):
        record.msg, record.args = "The config cannot be run.", ()
        record.exc_text = f"{type(error).__name__}: {error}"
    return True
