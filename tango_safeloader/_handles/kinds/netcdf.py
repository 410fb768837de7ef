"""netCDF4 datasets, groups, variables and dimensions."""

import mmap
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tango_safeloader._handles.held_files import held_path, is_open_for_writing
from tango_safeloader._handles.kind_table import Audience, Kind
from tango_safeloader._handles.proxy import refusing, unwrap
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._hdf5.io.identity import Stamp
from tango_safeloader._util.errors import HandleError, Refusal

# What a variable does to the values that it reads, all on by default, and the setter for each.
_SWITCHES = {
    "mask": "set_auto_mask",
    "scale": "set_auto_scale",
    "always_mask": "set_always_mask",
    "chartostring": "set_auto_chartostring",
}
_NetCDFProxy = refusing(
    *"""__setitem__ assignValue createVariable createDimension createGroup createCompoundType
    createEnumType createVLType setncattr setncatts setncattr_string delncattr renameAttribute
    renameDimension renameGroup renameVariable""".split()  # noqa: SIM905
)

_opened_despite_lock: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _variables(group: Any) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield f"{group.path.rstrip('/')}/{name}", variable
    for child in group.groups.values():
        yield from _variables(child)


def _refuse_closed(dataset: Any) -> None:
    if not dataset.isopen():
        raise Refusal(
            "The netCDF file is closed.",
            "Keep it open, or let each process open it: lazy(netCDF4.Dataset, path)",
        )


def _describe_dataset(dataset: Any) -> Recipe:
    _refuse_closed(dataset)
    path = held_path(dataset.filepath())
    if writing := is_open_for_writing(path):
        with suppress(RuntimeError, OSError):  # The writer may be another handle.
            dataset.sync()
    off = {
        name: switches
        for name, variable in _variables(dataset)
        if (switches := [switch for switch in _SWITCHES if not getattr(variable, switch)])
    }
    options: dict[str, Any] = {"off": off}
    if getattr(type(dataset), "auto_complex", None) and dataset.auto_complex:
        options["auto_complex"] = True
    # Closing rewrites the header of the classic formats too, so they need the same digest.
    stamp = Stamp.of(path, changing=writing or dataset in _opened_despite_lock, hdf5=True)
    return Recipe("netcdf.dataset", options, (stamp,))


def _open_dataset(recipe: Recipe) -> Any:
    import netCDF4

    stamp, options = recipe.files[0], dict(recipe.options)
    off = options.pop("off")
    try:
        try:
            dataset = netCDF4.Dataset(stamp.path, **options)
        except OSError:
            if not stamp.changing:
                raise
            # The writer holds HDF5's lock, which does not cover a map of the file.
            with open(stamp.path, "rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            dataset = netCDF4.Dataset(stamp.path, memory=mapped, **options)
            _opened_despite_lock.add(dataset)
    except OSError as error:
        raise HandleError(f"Cannot open {stamp.path} as a netCDF file: {error}") from None
    for name, variable in _variables(dataset):
        for switch in off.get(name, ()):
            getattr(variable, _SWITCHES[switch])(False)
    return dataset


def _member(name: str, cls: str, collection: str) -> Kind:
    """A member's settings travel in its dataset's recipe, so all can share one open file."""

    def describe(member: Any) -> Recipe:
        root = parent = member.parent if collection == "groups" else member.group()
        while root.parent is not None:
            root = root.parent
        _refuse_closed(root)
        return Recipe(f"netcdf.{name}", {"name": member.name}, parts=(parent,))

    def open_member(recipe: Recipe) -> Any:
        return getattr(unwrap(recipe.parts[0]), collection)[recipe.options["name"]]

    return Kind(f"netcdf.{name}", cls, describe, open_member, **_TRAITS)


def _is_being_written(handle: Any) -> bool:
    """Even a read may flush a writer's caches, which forked workers would each have a copy of."""
    group = handle if hasattr(type(handle), "filepath") else handle.group()
    while group.parent is not None:
        group = group.parent
    with suppress(Refusal):  # It is in memory.
        return group.isopen() and is_open_for_writing(held_path(group.filepath()))
    return False


_TRAITS: dict[str, Any] = dict(
    audience=Audience.EVERYWHERE, proxy=_NetCDFProxy, unsafe_after_fork=_is_being_written
)

KINDS = [
    Kind("netcdf.dataset", "netCDF4:Dataset", _describe_dataset, _open_dataset, **_TRAITS),
    _member("group", "netCDF4:Group", "groups"),
    _member("variable", "netCDF4:Variable", "variables"),
    _member("dimension", "netCDF4:Dimension", "dimensions"),
]
