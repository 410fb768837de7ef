"""Recipes, lazy-reopen proxies, and the table of handle kinds."""

import pkgutil

from tango_safeloader.handles import custom, families
from tango_safeloader.handles.custom import lazy, register_handle
from tango_safeloader.handles.proxy import rebuild
from tango_safeloader.handles.registration import install

__all__ = ["lazy", "rebuild", "register_handle"]

install(custom.KINDS)
for _module in pkgutil.iter_modules(families.__path__, f"{families.__name__}."):
    install(getattr(pkgutil.resolve_name(_module.name), "KINDS", ()))
