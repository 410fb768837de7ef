"""The ``tango-safeloader`` command."""

import click

from tango_safeloader._cli.check import check
from tango_safeloader._cli.inspecting.command import inspect
from tango_safeloader._cli.profile import profile
from tango_safeloader._cli.run import run


@click.group(
    commands=[check, inspect, profile, run],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tango-safeloader")
def main() -> None:
    """Look into data, and check, tune and run a Tango config."""
