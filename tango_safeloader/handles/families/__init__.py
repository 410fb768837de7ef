"""One module for each family of handles. None imports its library until a handle is met."""

from tango_safeloader.handles.families import hdf5_objects

KINDS = [*hdf5_objects.KINDS]
