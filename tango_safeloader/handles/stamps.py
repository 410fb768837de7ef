"""``Stamp``, under the name by which users' own kinds of handle import it."""

from tango_safeloader.storage.identity import Stamp, path_of

__all__ = ["Stamp", "path_of"]
