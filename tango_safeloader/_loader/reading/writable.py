"""Whether reading a sample in the main process could write to one of the user's files.

A worker reopens each file read-only, or maps a private copy. The main process has the user's own
handle, on which the same code would change the file.
"""

from typing import Any

import torch

from tango_safeloader._handles.held_files import is_open_for_writing, region_at
from tango_safeloader._pickling.check.dry_run import DryRun
from tango_safeloader._pickling.payload import starting_a_process


def writable_file(*holders: Any) -> str | None:
    """The path of a file that they can write to through a handle or map that they hold, if any."""
    dry_run = DryRun(holders)
    storages = [place.obj for place in dry_run.places if type(place.obj) is torch.UntypedStorage]
    for recipe in dry_run.recipes.values():
        is_map = recipe.kind.startswith("map.")  # It can be written with no descriptor open.
        for stamp in recipe.files:
            if stamp.changing and (is_map or is_open_for_writing(stamp.path)):
                return stamp.path
    with starting_a_process():  # So that the list of mapped regions is read only once.
        for region in filter(None, (region_at(storage.data_ptr()) for storage in storages)):
            if region.shared and region.writable and not region.path.startswith("/dev/shm/"):
                return region.path
    return None
