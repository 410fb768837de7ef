"""A step whose workers log and warn."""

import logging
import warnings

import toy
from tango.common.logging import cli_logger

from tango_safeloader import safeloader_step


def chatty(index):
    logging.getLogger("mine").warning("skipped [bold]row[/] %d", index)
    cli_logger.info("progress %d", index)
    warnings.warn("careful", stacklevel=1)
    return index


@safeloader_step(bind=True)
def load(self) -> None:
    list(self.dataloader(toy.Calls(chatty, 2)))
