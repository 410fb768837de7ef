"""A worker's log records and warnings, handled in the parent as if they had been made there."""

import builtins
import logging
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any

from tango.common.logging import cli_logger

from tango_safeloader._util.patch import Patch

_PLAIN = (str, int, float, bool, type(None))

_shown: dict[Any, Any] = {}  # The registry in which `warnings` notes what it has shown.


def forward(send: Callable[[bytes], None]) -> None:
    """In a worker: pass on everything that would be logged or shown."""

    def show_warning(message: Any, category: type, filename: str, lineno: int, *_: Any) -> None:
        modules = list(sys.modules.items())
        files = {vars(m).get("__file__"): name for name, m in modules if type(m) is type(sys)}
        names = [(base.__module__, base.__name__) for base in category.__mro__]
        send(pickle.dumps((str(message), names, filename, lineno, files.get(filename))))

    Patch(warnings, "showwarning", lambda _: show_warning).apply()
    # A fork has its parent's handlers, which would show each record a second time.
    for logger in (cli_logger, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger) and (logger.handlers or logger is cli_logger):
            logger.handlers, logger.propagate = [], True
    logging.root.handlers, cli_logger.disabled = [_Forwarder(send)], False


def replay(message: bytes, worker_id: int) -> None:
    """In the parent: use its own handlers and warning filters."""
    report = pickle.loads(message)
    mark = f"[worker {worker_id}]"
    if isinstance(report, dict):
        record = logging.makeLogRecord(report)
        escape = "\\" if record.name == cli_logger.name else ""  # That logger reads markup.
        record.msg = f"{escape}{mark} {record.msg}"
        logging.getLogger(record.name).handle(record)
        return
    text, names, filename, lineno, module = report
    found = (getattr(sys.modules.get(owner, builtins), name, None) for owner, name in names)
    category = next(cls for cls in found if isinstance(cls, type))
    text = f"{text} {mark}"  # The mark goes last, since filters match the start of the text.
    warnings.warn_explicit(text, category, filename, lineno, module or "__main__", _shown)


class _Forwarder(logging.Handler):
    """Sends each record as text and plain fields, since its arguments may not pickle."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {name: value for name, value in vars(record).items() if type(value) in _PLAIN}
            fields.update(msg=self.format(record), args=(), exc_text=None, stack_info=None)
            self._send(pickle.dumps(fields))
        except Exception:
            self.handleError(record)
