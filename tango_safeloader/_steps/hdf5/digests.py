"""What stands for a file in a step's id: its content, or its size and time."""

import os

from tango.common.tqdm import Tqdm

from tango_safeloader._hdf5.io.content_digest import content_digest, known_digest
from tango_safeloader._hdf5.io.remote import urls
from tango_safeloader._hdf5.io.remote.credentials import is_url


def content_digests(paths: list[str]) -> list[str]:
    """Each file is read only if it may have changed since its digest was remembered."""
    digests = {path: stat_digest(path) if is_url(path) else known_digest(path) for path in paths}
    if unread := [path for path, digest in digests.items() if not digest]:
        total = sum(map(os.path.getsize, unread))
        with Tqdm.tqdm(total=total, desc="Hashing HDF5 files", unit="B", unit_scale=True) as bar:
            digests |= {path: content_digest(path, bar.update) for path in unread}
    return [str(digests[path]) for path in paths]


def stat_digest(path: str) -> str:
    if is_url(path):  # Without its host, so that a mirror gives the same id.
        found = urls.describe(path)
        return f"{path.split('/', 3)[-1]} {found.size} {found.tag}"
    stat = os.stat(path)
    return f"{path} {stat.st_size} {stat.st_mtime_ns}"
