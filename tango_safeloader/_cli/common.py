"""What the commands share."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click
from tango.common.exceptions import ConfigurationError

from tango_safeloader._steps.config_graph import Config, read_config
from tango_safeloader._util.errors import explain, printable

CONFIG_ENDINGS = (".jsonnet", ".json", ".yml", ".yaml")


def config_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options with which ``tango run`` reads a config, and ``--json``."""
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts."),
        click.option(
            "--settings",
            type=click.Path(exists=True, dir_okay=False),
            help="Tango's settings file. Default: the tango.yml that tango would find.",
        ),
        click.option("-w", "--workspace", help="A workspace that holds results of earlier steps."),
        click.option(
            "-D",
            "--ext-var",
            "variables",
            multiple=True,
            metavar="NAME=VALUE",
            help="A jsonnet external variable.",
        ),
        click.option(
            "-o", "--overrides", default="", help="JSON that overrides parts of the config."
        ),
        click.option(
            "-i", "--include-package", "packages", multiple=True, help="A module to import first."
        ),
    ):
        command = option(command)
    return command


def load_config(path: str, **options: Any) -> Config:
    try:
        return read_config(os.path.abspath(path), **options)
    except Exception as error:
        raise click.ClickException(printable(f"Cannot read {path}: {explain(error)}")) from None


@contextmanager
def errors_reported() -> Iterator[None]:
    """End the command with a message. An error from users' own code keeps its traceback."""
    try:
        yield
    except click.ClickException:
        raise
    except Exception as error:
        complete = isinstance(error, (ConfigurationError, OSError))
        text = str(error) if complete else traceback.format_exc().rstrip()
        raise click.ClickException(printable(text)) from None


@contextmanager
def users_output_aside() -> Iterator[None]:
    """Send whatever users' code prints, here or in a worker, to stderr. stdout is the report's."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
