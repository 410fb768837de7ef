"""Whether reading a sample with the main process's state could write to one of the user's files.

A clean worker maps a private copy, so its writes go unnoticed. The main process, and a fork of it,
has the user's own map, on which the same code would change the file.
"""

from typing import Any

import torch

from tango_safeloader._handles.held_files import Region, region_at, regions
from tango_safeloader._pickling.check.dry_run import DryRun
from tango_safeloader._pickling.payload import starting_a_process


def writable_map(*holders: Any) -> str | None:
    """The path of a file that they can write to through a memory map that they hold, if any."""
    if (mapped := regions()) and not any(map(_is_writable_file, mapped)):  # So nothing is pickled.
        return None
    dry_run = DryRun(holders)
    storages = [place.obj for place in dry_run.places if type(place.obj) is torch.UntypedStorage]
    for recipe in dry_run.recipes.values():
        if recipe.kind.startswith("map.") and recipe.files and recipe.files[0].changing:
            return recipe.files[0].path
    with starting_a_process():  # So that the list of mapped regions is read only once.
        for region in filter(None, (region_at(storage.data_ptr()) for storage in storages)):
            if _is_writable_file(region):
                return region.path
    return None


def _is_writable_file(region: Region) -> bool:
    return region.shared and region.writable and not region.path.startswith("/dev/shm/")
