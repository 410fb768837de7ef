"""Looking into a file for a dataset, with errors that say what it does hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py

from tango_safeloader.errors import HandleError, InputError, did_you_mean
from tango_safeloader.handles.proxy import unwrap

_NAMES_SHOWN = 20
_NAMES_SEARCHED = 5_000


@contextmanager
def opened(file: Any) -> Iterator[h5py.File]:
    """The real file behind a proxy, let go of afterwards so that the user may write to it."""
    try:
        try:
            real = unwrap(file)
        except HandleError as error:
            raise InputError(str(error)) from None
        yield real
    finally:
        release(file)


def release(proxy: Any) -> None:
    """Unlike ``close()``, this does not open the file first."""
    proxy._proxy_slot.release()


def find_dataset(file: h5py.File, name: str, path: str) -> h5py.Dataset:
    """The dataset ``name``, which must have rows."""
    found = file.get(name)
    if found is None:
        link = file.get(name, getlink=True) if name in file else None
        if isinstance(link, (h5py.SoftLink, h5py.ExternalLink)):
            raise InputError(f"{name!r} in {path} is a link that leads nowhere: {link!r}.")
        names = _dataset_names(file)
        hint = did_you_mean(name.lstrip("/"), names)
        raise InputError(f"{path} has no dataset {name!r}.{hint} {_listing(names)}")
    if isinstance(found, h5py.Group):
        names = [f"{name.rstrip('/')}/{inner}" for inner in _dataset_names(found)]
        raise InputError(f"{name!r} in {path} is a group, not a dataset. {_listing(names)}")
    if not isinstance(found, h5py.Dataset):
        raise InputError(f"{name!r} in {path} is a named type, not a dataset.")
    if not found.shape:
        raise InputError(f"{name!r} in {path} is a scalar or empty dataset, so it has no rows.")
    return found


def _dataset_names(group: h5py.Group) -> list[str]:
    names: list[str] = []

    def collect(name: str, member: Any) -> bool | None:
        if isinstance(member, h5py.Dataset):
            names.append(str(name))
        return len(names) >= _NAMES_SEARCHED or None

    group.visititems(collect)
    return names


def _listing(names: list[str]) -> str:
    if not names:
        return "It holds no datasets."
    more = " and more" if len(names) > _NAMES_SHOWN else ""
    return f"It holds {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}."
