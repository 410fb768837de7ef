"""``run``: ``tango run`` with this package included, on one machine or under torchrun."""

import copy
import os
from pathlib import Path
from typing import Any

import click
from tango import __main__ as tango_command
from tango.cli import load_settings, prepare_workspace, tango_cli
from tango.settings import TangoGlobalSettings
from tango.workspaces import LocalWorkspace

from tango_safeloader._steps.ranks.cluster import Cluster
from tango_safeloader._steps.ranks.joining import join
from tango_safeloader._steps.ranks.team import RankLost
from tango_safeloader._util.errors import InputError

_SETTINGS = ("settings", "log_level", "file_friendly_logging")


@click.command(
    params=[
        *map(copy.copy, tango_command.run.params),
        *(copy.copy(each) for each in tango_command.main.params if each.name in _SETTINGS),
    ]
)
@click.pass_context
def run(context: click.Context, **flags: Any) -> None:
    """Run a config as `tango run` does. Under torchrun, steps can use all of its ranks."""
    settings = load_settings(flags.pop("settings"))
    for name in _SETTINGS[1:]:
        setattr(settings, name, flags.pop(name) or getattr(settings, name))
    context.obj = tango_command.SettingsObject(settings, False)
    flags["include_package"] = ("tango_safeloader", *flags["include_package"])
    with tango_cli(settings):
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            context.invoke(tango_command.run, **flags)
            return
        try:
            cluster = Cluster(join(_shared_folder(settings, flags)))
            if cluster.team.rank:
                cluster.serve()
                return
        except (InputError, RankLost) as error:
            raise click.ClickException(str(error)) from None
        with cluster.leading():
            context.invoke(tango_command.run, **flags)


def _shared_folder(settings: TangoGlobalSettings, flags: dict[str, Any]) -> Path:
    if flags["parallelism"] or settings.executor:
        raise InputError("Under torchrun, steps run one at a time: leave out -j and any executor.")
    url = flags["workspace"]
    if url and "://" not in url and os.environ["RANK"] != "0":
        return Path(url).absolute()  # Not opened: ranks that set up one workspace would collide.
    if not isinstance(workspace := prepare_workspace(settings, url), LocalWorkspace):
        raise InputError("Under torchrun, give -w a folder that all machines see.")
    return workspace.dir
